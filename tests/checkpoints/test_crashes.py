"""A save that ends at any step leaves all of the old checkpoint or all of the new."""

import errno
import itertools
import os
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
from checkpoint_tools import assert_no_leftovers, fail_at, kill, set_hook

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
    variable = pdev.Variable(device.shard(np.zeros(6, int)))
    for step in range(3):  # as it creates its file, and before each half of it
        device.run(lambda step: fail_at(step, kill) if pdev.device_id() else None, step)
        with pytest.raises(pdev.DeviceLostError, match="cpu:61"):
            pdev.save(f"watched://{tmp_path}", state(device, NEW))
        assert version_in(tmp_path) == OLD
        device.restart()
    pdev.restore(tmp_path, {"x": variable, "host": None, "step": 0})  # which had lost a part
    assert device.gather(variable).tolist() == [OLD] * 6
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


def test_old_files_that_cannot_be_removed_are_a_warning(tmp_path, device):
    def protect(verb, path, *_):
        if verb == "remove" and path.endswith("-0.npz"):
            raise PermissionError("it is protected")

    manager = pdev.CheckpointManager(f"watched://{tmp_path}", keep=1)
    manager.save(1, state(device, OLD))
    set_hook(protect)
    try:
        for step, value in [(1, NEW), (1, NEXT), (2, OLD)]:
            with pytest.warns(UserWarning, match=r"files are left.*-0.npz.*it is protected"):
                manager.save(step, state(device, value))
            assert manager.steps == [step]
            assert version_in(tmp_path / f"step-{step}") == value
    finally:
        set_hook()
    assert [name[-6:] for name in os.listdir(tmp_path / "step-1")] == ["-0.npz"] * 3
    manager.save(3, 0)
    assert os.listdir(tmp_path) == ["step-3"]


def test_a_rename_that_falls_back_to_a_copy_on_a_full_disk(tmp_path, monkeypatch):
    def copy_half(source, target, **options):
        Path(target).write_bytes(Path(source).read_bytes()[:99])
        fill_disk("write")

    pdev.save(tmp_path, np.array(OLD))
    with monkeypatch.context() as patch, pytest.raises(pdev.CheckpointError, match="No space"):
        patch.setattr("os.rename", lambda *paths: fill_disk("rename"))
        patch.setattr("shutil.copyfile", copy_half)
        pdev.save(tmp_path, np.array(NEW))
    assert pdev.load(tmp_path) in (OLD, NEW)


@pytest.mark.parametrize("code", [errno.EIO, errno.EINVAL])
def test_a_folder_that_cannot_be_synced(tmp_path, monkeypatch, code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) and not list(tmp_path.glob("*.draft")):
            raise OSError(code, os.strerror(code))

    pdev.save(tmp_path, np.array(OLD))
    monkeypatch.setattr(os, "fsync", fsync)
    if code == errno.EINVAL:  # the filesystem has no such call
        pdev.save(tmp_path, np.array(NEW))
        assert_no_leftovers(tmp_path)
    else:  # a power cut could bring the old manifest back, so its data stays
        with pytest.raises(pdev.CheckpointError, match="Input/output error"):
            pdev.save(tmp_path, np.array(NEW))
        assert len(list(tmp_path.glob("*.npz"))) == 2
    assert pdev.load(tmp_path) == NEW


def save_while(folder, tree, meanwhile):
    """`meanwhile` is called before each write to a data file."""
    set_hook(lambda verb, path, *_: verb == "write" and path.endswith(".npz") and meanwhile(path))
    try:
        pdev.save(f"watched://{folder}", tree)
    finally:
        set_hook()


def test_an_array_that_changes_during_the_save_still_loads(tmp_path):
    buffer = np.zeros(100_000)
    save_while(tmp_path, buffer, lambda path: np.add(buffer, 1, out=buffer))
    assert pdev.load(tmp_path).shape == buffer.shape


def test_variables_are_saved_as_they_were_at_the_call(tmp_path, device):
    tree = [pdev.Variable(pdev.zeros(700_000, device=home)) for home in ("host", device)]
    save_while(tmp_path, tree, lambda path: [variable.assign_add(1) for variable in tree])
    assert [float(x.max()) for x in pdev.load(tmp_path)] == [0, 0]
    assert all(float(variable.min()) > 0 for variable in tree)


def test_a_save_whose_file_is_taken_away_replaces_nothing(tmp_path):
    pdev.save(tmp_path, np.array(OLD))
    with pytest.raises(pdev.CheckpointError, match="removed or changed during the save"):
        save_while(tmp_path, np.array(NEW), lambda path: Path(path).unlink(missing_ok=True))
    assert pdev.load(tmp_path) == OLD


def test_a_save_inside_a_save_is_refused(tmp_path):
    def like_a_signal_handler(path):
        with pytest.raises(pdev.CheckpointError, match="inside another save"):
            pdev.save(tmp_path / "link", np.array(NEXT))

    (tmp_path / "link").symlink_to("folder")
    save_while(tmp_path / "folder", np.array(NEW), like_a_signal_handler)
    assert pdev.load(tmp_path / "folder") == NEW


def test_a_manager_leaves_a_step_that_is_being_saved(tmp_path):
    manager, others = pdev.CheckpointManager(tmp_path), []

    def save_another(path):
        if not others:
            others.append(pool.submit(manager.save, 2, 0))
            wait(others, 0.1)

    with ThreadPoolExecutor(1) as pool:
        save_while(tmp_path / "step-1", np.array(NEW), save_another)
    others[0].result()
    assert manager.restore(None, step=1) == NEW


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
        while not (os.listdir(tmp_path) or other.done()):  # saving now would only slow its start
            wait([other], 0.005)
        while not other.done():
            list(pool.map(lambda value: pdev.save(tmp_path, state(device, value)), [OLD, NEXT]))
        other.result()
    assert version_in(tmp_path) in (OLD, NEW, NEXT)
    assert_no_leftovers(tmp_path)
