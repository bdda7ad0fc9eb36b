"""Workers that share a core are parted, and never pinned."""

import os
import signal
import time

import pytest

from pdev_core.runtime.system import cores, linux

ALLOWED = os.sched_getaffinity(0)
pytestmark = pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two cores")


@pytest.mark.parametrize(
    ("places", "moves"),
    [
        ([1, 1], [{0}]),  # to the caller's core, which is about to be free
        ([0, 0, None], [{1, 2}]),
        ([0, 1, None], []),
        ([0, 1, 2, 2], []),
    ],
)
def test_one_of_two_on_a_core_goes_to_a_free_one(monkeypatch, places, moves):
    masks = []
    monkeypatch.setattr(linux, "running_on", places.__getitem__)
    monkeypatch.setattr(cores, "current_core", lambda: 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, mask: masks.append(mask))
    cores.spread(range(len(places)))
    assert masks == [mask for move in moves for mask in (move, {0, 1, 2})]


def test_the_kernel_says_where_a_process_runs():
    try:
        for core in sorted(ALLOWED)[:2]:
            os.sched_setaffinity(0, {core})
            assert linux.running_on(os.getpid()) == cores.current_core() == core
    finally:
        os.sched_setaffinity(0, ALLOWED)


def test_waits_leave_every_process_free_to_run_where_it_could(devices):
    def spin():
        deadline = time.monotonic() + 0.01
        while time.monotonic() < deadline:
            pass

    device = devices(2)
    x = device.replicate(1)
    for _ in range(10):
        device.run(spin)
        assert [int(x + i) for i in range(3)] == [1, 2, 3]
    assert [os.sched_getaffinity(pid) for pid in (0, *device.pids)] == [ALLOWED] * 3


def test_ctrl_c_in_the_middle_of_a_move_leaves_nothing_pinned(monkeypatch):
    set_affinity = os.sched_setaffinity

    def interrupted(pid, mask):
        set_affinity(pid, mask)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "sched_setaffinity", interrupted)
    monkeypatch.setattr(cores, "current_core", lambda: min(ALLOWED))
    try:
        with pytest.raises(KeyboardInterrupt):
            cores._move(0, {min(ALLOWED)})
        assert os.sched_getaffinity(0) == ALLOWED
    finally:
        set_affinity(0, ALLOWED)
