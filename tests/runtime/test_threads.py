"""Threads and tasks that share workers."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import parallel_device as pdev


def test_threads_that_read_from_different_devices_lose_no_op(devices):
    def count_up(device):
        total = device.replicate(0)
        for step in range(1, 300):
            if step % 3 == 0:
                device.synchronize()
            total = total + 1
            assert int(total) == step
        assert device.unpack(pdev.per_device(total)) == [step] * len(device)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(count_up, [devices(n) for n in (2, 3, 4)]))
    finally:
        sys.setswitchinterval(interval)


def test_a_message_is_not_taken_for_a_leftover_of_the_run_before(devices):
    device = devices(4)

    def pass_on(value):
        i, n = pdev.device_id(), pdev.device_count()
        pdev.send(value, (i + 1) % n)
        return pdev.recv((i - 1) % n)

    with ThreadPoolExecutor(3) as pool:
        received = list(pool.map(lambda value: int(device.run(pass_on, value)), range(60)))
    assert received == list(range(60))


@pytest.mark.parametrize(
    "call", [pdev.all_reduce, pdev.global_mean, pdev.recv, lambda to: pdev.send(1, to)]
)
def test_inside_run_other_threads_cannot_talk_to_peers(device, call):
    def from_threads():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(call, [0, 1]))

    with pytest.raises(pdev.CollectiveError, match="only in the thread"):
        device.run(from_threads)
    assert int(pdev.all_reduce(device.pack([1, 2]))) == 3


def in_two_threads(work):
    threads = [threading.Thread(target=work) for _ in range(2)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("through_a_view", [False, True])
def test_no_update_is_lost(device, staged, through_a_view):
    w = pdev.Variable(device.replicate(np.zeros(2)))
    target = w[::-1] if through_a_view else w
    add = staged(lambda: np.add(target, 1.0, out=target))
    in_two_threads(lambda: [add() for _ in range(1500)])
    assert target.tolist() == w.tolist() == [3000, 3000]


def test_two_threads_never_draw_the_same_number(device):
    with device:
        rng = pdev.random.default_rng(0, replicated=True)
    drawn = []
    in_two_threads(lambda: drawn.extend([rng.random() for _ in range(300)]))
    assert sorted(map(float, drawn)) == sorted(np.random.default_rng(0).random(600))
