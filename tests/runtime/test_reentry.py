"""The user's code where it is least expected: signal handlers, `__del__` and `atexit`."""

import gc
import signal

import numpy as np
import pytest

import parallel_device as pdev
from helpers import program, run_python

HANDLER = """
    import signal
    device = pdev.ParallelDevice(2)
    w, x = pdev.Variable(device.replicate(0.0)), device.shard(np.ones(4))
    calls, is_armed = 0, False

    class Stop(Exception):
        pass

    def handler(*_):
        global calls, is_armed
        if is_armed:
            is_armed = False
            calls += 1
            {action}

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0007)
    while calls < 600:
        try:
            is_armed = True
            for i in range(20):
                w += pdev.global_sum(x * 2)
            float(w)
            is_armed = False
        except Stop:
            pass
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert signal.getsignal(signal.SIGALRM) is handler
    first, second = device.unpack(pdev.per_device(w))
    assert first == second and first % 8 == 0 and first > 0
"""


@pytest.mark.parametrize(
    "action", ["raise Stop", "float(w)", "device.gather(device.shard(np.ones(9000)))"]
)
def test_a_signal_handler_may_raise_or_use_tensors(action):
    run_python("-c", program(HANDLER.format(action=action)))


def test_saving_on_sigterm_and_at_exit(tmp_path):
    source = """
        import atexit, os, signal, sys, threading
        atexit.register(lambda: pdev.save("at exit", {"w": w, "n": np.ones(3)}))
        device = pdev.ParallelDevice(2)
        w = pdev.Variable(device.replicate(0))
        if sys.argv[1:]:
            signal.signal(signal.SIGTERM, lambda *_: (pdev.save("term", {"w": w}), sys.exit()))
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGTERM]).start()
        w += 1
        while sys.argv[1:]:
            w += 1
    """
    assert run_python("-c", program(source), cwd=tmp_path).stderr == ""
    assert int(pdev.load(tmp_path / "at exit")["w"]) == 1
    assert run_python("-c", program(source), "wait", cwd=tmp_path).stderr == ""
    assert int(pdev.load(tmp_path / "term")["w"]) == int(pdev.load(tmp_path / "at exit")["w"]) > 1


def test_a_finaliser_in_a_cycle_reads_its_tensor(device):
    seen = []

    class Logger:
        def __init__(self, tensor):
            self.tensor, self.cycle = tensor, self

        def __del__(self):
            seen.append(float(self.tensor))

    w = pdev.Variable(device.replicate(0.0))
    for _ in range(500):
        Logger(w + 1)
        w += 1
    gc.collect()
    assert sorted(seen) == np.arange(1.0, 501).tolist()


def test_a_signal_during_a_trace_sees_real_tensors(device):
    w, seen = pdev.Variable(device.replicate(3.0)), []
    step = pdev.function(lambda: (w.assign_add(1.0), signal.raise_signal(signal.SIGUSR1)))
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(float(w)))
    try:
        step()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (seen, float(w)) == ([3], 4)
