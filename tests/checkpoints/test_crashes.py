"""A save that ends at any step leaves all of the old checkpoint or all of the new."""

import errno
import itertools
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from checkpoint_tools import assert_no_leftovers, fail_at, set_hook

import parallel_device as pdev
from helpers import program, run_python

HERE = Path(__file__).parent
OLD, NEW, NEXT = 1, 2, 3


def state(device, value):
    return {"x": device.shard(np.full(6, value)), "host": np.full(3, value), "step": value}


def version_in(folder):
    loaded = pdev.load(folder, reshard=0)
    (value,) = {*loaded["x"].tolist(), *loaded["host"].tolist(), loaded["step"]}
    return value


def assert_next_save_works(folder, device):
    pdev.save(folder, state(device, NEXT))
    assert version_in(folder) == NEXT
    assert_no_leftovers(folder)


def kill(verb):
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk(verb):
    if verb != "remove":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def run_with_tools(source, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(HERE)}
    return run_python("-c", program(source), *arguments, env=environment).stdout


# Each victim is a fork, which saves an interpreter's start. It prints how many were killed.
KILL_AT_EACH_STEP = """
    import itertools, os, shutil, signal, sys
    from checkpoint_tools import fail_at

    root, action = sys.argv[1:]
    pdev.save  # imported before the forks
    for step in itertools.count():
        shutil.copytree(f"{root}/old", f"{root}/{step}")
        if not os.fork():
            fail_at(step, lambda verb: os.kill(os.getpid(), signal.SIGKILL))
            path = f"watched://{root}/{step}"
            tree = {"x": pdev.full(6, 2), "host": np.full(3, 2), "step": 2}
            if action == "save":
                pdev.save(path, tree)
            else:
                pdev.CheckpointManager(path, keep=1).save(2, tree)
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
            print(step)
            sys.exit(code)
"""


def test_the_caller_is_killed_at_each_step(tmp_path, device):
    pdev.save(tmp_path / "old", state(device, OLD))
    steps = int(run_with_tools(KILL_AT_EACH_STEP, tmp_path, "save"))
    folders = [tmp_path / str(step) for step in range(steps)]
    found = [version_in(folder) for folder in folders]
    assert found == [OLD] * (steps - 3) + [NEW] * 3  # the last steps remove the three old files
    assert steps > 10
    for folder in folders:
        assert_next_save_works(folder, device)


def test_a_manager_is_killed_at_each_step(tmp_path, device):
    pdev.CheckpointManager(tmp_path / "old").save(OLD, state(device, OLD))
    seen = set()
    for step in range(int(run_with_tools(KILL_AT_EACH_STEP, tmp_path, "manager"))):
        manager = pdev.CheckpointManager(tmp_path / str(step), keep=1)
        seen.add(tuple(manager.steps))
        for saved in manager.steps:
            assert version_in(tmp_path / f"{step}/step-{saved}") == saved
        manager.save(NEXT, 0)
        assert os.listdir(tmp_path / str(step)) == ["step-3"]
    assert seen == {(OLD,), (OLD, NEW), (NEW,)}


KILLED_WHILE_DEVICES_WRITE = """
    import os, signal, sys, time
    from checkpoint_tools import fail_at

    if not os.fork():
        caller, device = os.getpid(), pdev.ParallelDevice(2)
        device.run(fail_at, 2, lambda verb: (os.kill(caller, signal.SIGKILL), time.sleep(60)))
        pdev.save(f"watched://{sys.argv[1]}", device.shard(np.full(6, 2)))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_the_caller_is_killed_while_devices_write(tmp_path, device):
    pdev.save(tmp_path, state(device, OLD))
    assert int(run_with_tools(KILLED_WHILE_DEVICES_WRITE, tmp_path)) == -signal.SIGKILL
    assert len(os.listdir(tmp_path)) > 5
    assert version_in(tmp_path) == OLD
    assert_next_save_works(tmp_path, device)


def test_a_worker_is_killed_at_each_step(tmp_path, devices):
    device = devices(["cpu:60", "cpu:61"])
    pdev.save(tmp_path, state(device, OLD))
    for step in range(3):  # as it creates its file, and before each half of it
        device.run(lambda step: fail_at(step, kill) if pdev.device_id() else None, step)
        with pytest.raises(pdev.DeviceLostError, match="cpu:61"):
            pdev.save(f"watched://{tmp_path}", state(device, NEW))
        assert version_in(tmp_path) == OLD
        device.restart()
    assert_next_save_works(tmp_path, device)


@pytest.mark.parametrize("scheme", ["watched", "callers"])
def test_the_disk_fills_at_each_step(tmp_path, device, scheme):
    pdev.save(tmp_path, state(device, OLD))
    for step in itertools.count():
        fail_at(step, fill_disk)
        try:
            pdev.save(f"{scheme}://{tmp_path}", state(device, NEW))
            break
        except pdev.CheckpointError as error:
            assert f"cannot write {tmp_path}/pdev-" in str(error)
            assert "No space left on device" in str(error)
        finally:
            set_hook()
        assert version_in(tmp_path) == OLD
        assert_no_leftovers(tmp_path)
    assert step > 6
    assert version_in(tmp_path) == NEW


def test_the_kernel_refuses_a_devices_write(tmp_path, device):
    pdev.save(tmp_path, state(device, OLD))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    tensor = pdev.per_device(pdev.zeros(1 << 20, device=device))
    device.run(lambda: None)  # so that the group's shared files exist before the limit
    resource.prlimit(device.pids[1], resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(pdev.CheckpointError, match=r"cannot write .*-2.npz.*too large.*room"):
            pdev.save(tmp_path, tensor)
    finally:
        resource.prlimit(device.pids[1], resource.RLIMIT_FSIZE, limits)
    assert version_in(tmp_path) == OLD
    assert_no_leftovers(tmp_path)


def test_ctrl_c_at_each_step(tmp_path, device):
    def interrupt(verb):
        set_hook()
        raise KeyboardInterrupt

    found = []
    for step in itertools.count():
        pdev.save(tmp_path, state(device, OLD))
        fail_at(step, interrupt)
        try:
            pdev.save(f"watched://{tmp_path}", state(device, NEW))
            break
        except KeyboardInterrupt:
            found.append(version_in(tmp_path))
            assert_no_leftovers(tmp_path)
        finally:
            set_hook()
    assert found == [OLD] * (step - 3) + [NEW] * 3


def test_a_failed_tensor_is_not_saved(tmp_path, device):
    pdev.save(tmp_path, state(device, OLD))
    failed = device.shard(np.arange(4))[device.pack([[0], [9]])]
    with pytest.raises(IndexError):
        pdev.save(tmp_path, {"host": np.ones(2), "x": failed})
    assert version_in(tmp_path) == OLD
    assert_no_leftovers(tmp_path)


def test_files_are_synced_before_the_manifest_is(tmp_path, device):
    log, folder = tmp_path / "log", tmp_path / "checkpoint"

    def note(text):
        with open(log, "a") as file:
            print(text, file=file)

    def watch_syncs(on):
        import posix

        def fsync(descriptor):
            posix.fsync(descriptor)
            note(os.readlink(f"/proc/self/fd/{descriptor}"))

        os.fsync = fsync if on else posix.fsync

    device.run(watch_syncs, True)
    watch_syncs(True)
    set_hook(lambda verb, *_: verb == "rename" and note(verb))
    try:
        pdev.save(f"watched://{folder}", state(device, OLD))
    finally:
        set_hook()
        watch_syncs(False)
        device.run(watch_syncs, False)
    events = log.read_text().splitlines()
    assert events[0] == str(tmp_path)  # which has the new folder's name
    assert events[-4::2] == [str(folder), "rename"]
    assert events[-3].endswith(".draft")
    assert events[-1] == str(folder)
    assert set(map(str, folder.glob("*.npz"))) <= set(events[:-4])
    assert len(os.listdir(folder)) == 4


def test_saves_to_one_folder_take_turns(tmp_path, device):
    source = """
        import sys
        for _ in range(30):
            pdev.save(sys.argv[1], {"x": pdev.full(6, 2), "host": np.full(3, 2), "step": 2})
    """
    with ThreadPoolExecutor(3) as pool:
        other = pool.submit(run_with_tools, source, tmp_path)
        while not other.done():
            list(pool.map(lambda value: pdev.save(tmp_path, state(device, value)), [OLD, NEXT]))
        other.result()
    assert version_in(tmp_path) in (OLD, NEW, NEXT)
    assert_no_leftovers(tmp_path)
