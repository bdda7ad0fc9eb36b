"""A process forked after the import, and before any worker started, may have its own."""

from helpers import program, run_python


def test_a_forked_child_reuses_its_shared_memory_and_watches_only_its_own_workers():
    body = """
        import os
        from pdev_core.runtime.caller.controller import controller

        parents_poller = controller._poller.fileno()

        def shared_bytes():
            paths = [entry.path for entry in os.scandir("/proc/self/fd")]
            paths = [path for path in paths if os.path.exists(path)]
            files = [os.stat(path) for path in paths if "parallel-device" in os.readlink(path)]
            return sum({file.st_ino: file.st_blocks * 512 for file in files}.values())

        if os.fork() == 0:
            device = pdev.ParallelDevice(1)
            for _ in range(20):
                assert float(pdev.global_sum(device.shard(np.ones(1 << 17)))) == 1 << 17
            with open(f"/proc/{os.getppid()}/fdinfo/{parents_poller}") as watched:
                print(shared_bytes() >> 20, watched.read().count("tfd:"))
        else:
            assert os.wait()[1] == 0
    """
    megabytes, watched = map(int, run_python("-c", program(body)).stdout.split())
    assert 1 <= megabytes < 5
    assert watched == 0
