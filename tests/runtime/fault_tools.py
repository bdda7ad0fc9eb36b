"""Faults, and the checks that follow them, for the tests here and for the chaos run."""

import contextlib
import ctypes
import faulthandler
import itertools
import math
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import parallel_device as pdev

SMALL, LARGE = 4, 500_000  # float64 elements
CAUSES = {"kill": "SIGKILL", "segfault": "SIGSEGV", "exit": "exit code 3"}

_unused_indices = itertools.count(30)


def private_names(count):
    """Name workers that no other test shares, and that may therefore be killed or stopped."""
    return [f"cpu:{next(_unused_indices)}" for _ in range(count)]


# Checks


@contextlib.contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    elapsed = time.monotonic() - start
    assert elapsed < seconds, f"took {elapsed:.2f} s, and {seconds} s are allowed"


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.005)


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


def named_devices(text):
    return set(re.findall(r"(?:task:\d+/)?cpu:\d+", str(text)))


def listed(device, tensor):
    return [part.tolist() for part in device.unpack(tensor)]


def assert_works(device):
    """Check that all_reduce of (1 | 2 | ...) is right, as an op and inside `run`."""
    count = len(device)
    values = device.pack(list(range(1, count + 1)))
    expected = [count * (count + 1) // 2] * count
    assert listed(device, pdev.all_reduce(values)) == expected
    assert listed(device, device.run(lambda value: pdev.all_reduce(value), values)) == expected


@contextlib.contextmanager
def survives(device):
    """Check that the block leaves the workers, their collectives and older tensors intact."""
    rows = np.arange(7.0)
    sharded, replicated = device.shard(rows), device.replicate(rows)
    assert_works(device)
    pids = device.pids
    yield
    with within(10):
        assert_works(device)
    assert device.pids == pids
    np.testing.assert_array_equal(device.gather(sharded), rows)
    np.testing.assert_array_equal(replicated.numpy(), rows)


class Training:
    """Least squares on a target that moves, so that the weights tell which step they are from."""

    RATE = 0.01

    def __init__(self, device, seed=0):
        rng = np.random.default_rng(seed)
        self.device = device
        self.data = rng.normal(size=(31, 5)), rng.normal(size=(31, 2))
        self.expected = np.zeros((5, 2))
        self.weights = pdev.Variable(device.replicate(self.expected))
        self.checked = self.finished = self.issued = 0
        self.load_data()

    def load_data(self):
        self.shards = self.device.shard(self.data)

    @staticmethod
    def gradient(x, y, weights, step):
        return x.T @ (x @ weights - y * math.cos(step))

    def issue(self, steps):
        for _ in range(steps):
            self.issued += 1
            gradient = self.gradient(*self.shards, self.weights, self.issued)
            self.weights -= self.RATE * pdev.all_reduce(gradient)

    def train(self, steps):
        self.issue(steps)
        self.device.synchronize()
        self.finished = self.issued

    def train_until_a_fault(self):
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            self.train(5)

    def check(self, may_have_lost=0):
        """Check that every device holds serial NumPy's weights, and go on from their step."""
        first, *others = self.device.unpack(self.device.run(np.copy, self.weights))
        for other in others:
            np.testing.assert_array_equal(other, first)
        step, earliest = self.checked, self.issued - may_have_lost
        while step < earliest or not np.allclose(first, self.expected, rtol=0, atol=1e-11):
            assert step < self.issued, f"the weights are of no step in {earliest}..{self.issued}"
            step += 1
            self.expected -= self.RATE * self.gradient(*self.data, self.expected, step)
        self.checked = self.finished = self.issued = step

    def recover(self):
        """Restart. Steps that were queued may be lost, but none that was seen to finish."""
        self.device.restart()
        self.load_data()
        self.check(may_have_lost=self.issued - self.finished)


# Work for the devices


def compute_for(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        np.sin(np.arange(1000.0))


def reduce_forever(size):
    values = np.ones(size)
    while True:
        total = pdev.all_reduce(values)
        assert total.min() == total.max() == pdev.device_count()


def hold_the_interpreter():
    """Stay in C for many minutes, where no signal handler and no other Python thread can run."""
    sum(range(10**11))


def raise_before_collective(victim, make_error, size=SMALL):
    if pdev.device_id() == victim:
        raise make_error()
    return pdev.all_reduce(np.ones(size))


class UnpicklableError(ValueError):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class UnrebuildableError(ValueError):
    """Pickles, but cannot be unpickled: its `args` do not fit its constructor."""

    def __init__(self, *, row):
        super().__init__(f"bad row {row}")


def _next_device():
    return (pdev.device_id() + 1) % pdev.device_count()


# Each call takes `odd`, which is true on one device. The words must appear in the error.
MISMATCHES = {
    "shape": (lambda odd: pdev.all_reduce(np.ones(17 if odd else 19)), ["17", "19"]),
    "shape of equal size": (
        lambda odd: pdev.all_reduce(np.ones((17, 19) if odd else (19, 17))),
        ["17", "19"],
    ),
    "small and large": (
        lambda odd: pdev.all_reduce(np.ones(SMALL if odd else LARGE)),
        ["all_reduce"],
    ),
    "large shapes": (lambda odd: pdev.all_reduce(np.ones(LARGE + odd)), ["all_reduce"]),
    "dtype": (
        lambda odd: pdev.all_reduce(np.ones(4, "int32" if odd else "float32")),
        ["int32", "float32"],
    ),
    "op": (lambda odd: pdev.all_reduce(1.0, op="max" if odd else "prod"), ["max", "prod"]),
    "root": (lambda odd: pdev.broadcast(1.0, root=int(odd)), ["broadcast"]),
    "offset": (lambda odd: pdev.shift(1.0, offset=int(odd)), ["shift"]),
    "structure": (lambda odd: pdev.all_reduce({"a" if odd else "b": 1.0}), ["all_reduce"]),
    "collective": (
        lambda odd: pdev.all_gather(1.0) if odd else pdev.all_reduce(1.0),
        ["all_gather", "all_reduce"],
    ),
    "barrier": (
        lambda odd: pdev.barrier() if odd else pdev.all_reduce(np.ones(LARGE)),
        ["barrier", "all_reduce"],
    ),
    "early return": (lambda odd: None if odd else pdev.all_reduce(1.0), ["all_reduce"]),
    "one call more": (lambda odd: [pdev.all_reduce(1.0) for _ in range(3 + odd)], ["all_reduce"]),
    "recv in a circle": (lambda odd: pdev.recv(_next_device()), ["recv"]),
    "recv and collective": (
        lambda odd: pdev.recv(_next_device()) if odd else pdev.all_reduce(1.0),
        ["recv", "all_reduce"],
    ),
    "never sent": (lambda odd: pdev.recv(_next_device()) if odd else None, ["recv"]),
    "never received": (lambda odd: pdev.send(1.0, _next_device()) if odd else None, ["send"]),
    "large, never received": (
        lambda odd: pdev.send(np.ones(LARGE), _next_device()) if odd else None,
        ["send"],
    ),
}


def run_mismatch(device, name, odd_device):
    call, _ = MISMATCHES[name]
    device.run(lambda: call(pdev.device_id() == odd_device))


# Faults of whole processes


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def die(how):
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "segfault":
        faulthandler.disable()  # Keeps the output of the chaos run readable.
        segfault()
    else:
        os._exit(3)


def doom(device, victim, how, delay):
    """Make one worker die after `delay` seconds, whatever it is doing by then."""

    def arm():
        if pdev.device_id() == victim:
            threading.Timer(delay, die, [how]).start()

    device.run(arm)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(device, victim):
    process = psutil.Process(device.pids[victim])
    process.kill()
    wait_until(lambda: has_ended(process))


@contextlib.contextmanager
def stopped(device, victim):
    process = psutil.Process(device.pids[victim])
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


@contextlib.contextmanager
def environment(name, value):
    previous = os.environ.get(name)
    os.environ[name] = str(value)
    try:
        yield
    finally:
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous


def at_startup(folder, code):
    """Make each interpreter that starts inside the block run `code` first."""
    Path(folder, "sitecustomize.py").write_text(code)
    return environment("PYTHONPATH", folder)


def leads_own_session():
    return os.getsid(0) == os.getpid()


def interrupt(work, delay, group=False):
    """Send this process SIGINT during `work()`, and check that it gives way within a second."""
    assert leads_own_session() or not group, "the group may hold processes that are not ours"
    sent = []

    def send():
        sent.append(time.monotonic())
        (os.killpg if group else os.kill)(os.getpid(), signal.SIGINT)

    timer = threading.Timer(delay, send)
    try:
        timer.start()
        work()
    except KeyboardInterrupt:
        if not sent:
            raise
        elapsed = time.monotonic() - sent[0]
        assert elapsed < 1, f"KeyboardInterrupt came after {elapsed:.2f} s"
    else:
        raise AssertionError("no KeyboardInterrupt was raised")
    finally:
        timer.cancel()


# Callers of their own


@contextlib.contextmanager
def python(*arguments, **variables):
    """Start Python in a new session, and end it and its descendants afterwards."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                kill_all([*parent.children(recursive=True), parent])


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def caller(function, *args, **variables):
    """Start `function(*args)`, from a module of this folder, as a program."""
    code = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r});"
        f"from {function.__module__} import {function.__name__} as main; main(*{args!r})"
    )
    return python("-c", code, **variables)


def run_caller(function, *args):
    """Return the standard output and error of a `caller`, which must succeed."""
    with caller(function, *args) as process:
        out, err = process.communicate(timeout=60)
    assert process.returncode == 0, out + err
    return out, err
