"""Ten times the job takes at most twelve times the calls, and no more descriptors or segments."""

import cProfile
import pstats
import threading

import numpy as np
import psutil
import pytest

import parallel_device as pdev
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.worker import here


def chain(x, length):
    for _ in range(length):
        x = np.tanh(x) + pdev.global_mean(x)
    return x


def gradient(x, length):
    with pdev.GradientTape() as tape:
        tape.watch(x)
        result = chain(x, length)
    return tape.gradient(result, x)


def many_live(x, count):
    return sum([x * i for i in range(count)])


def one_bucket(x, count):
    return pdev.all_reduce([x * i for i in range(count)])


def many_writes(x, count):
    y = x * 1
    for i in range(count):
        y[i % 2] += 1
    return y


@pytest.mark.parametrize("wrap", [lambda fn: fn, pdev.function], ids=["eager", "traced"])
@pytest.mark.parametrize("job", [chain, gradient, many_live, one_bucket, many_writes])
def test_the_callers_work_grows_no_faster_than_the_job(device, job, wrap):
    x = device.shard(np.linspace(0, 1, 4))

    def calls(size):
        with cProfile.Profile() as profile:
            wrap(job)(x, size)
        device.synchronize()
        return pstats.Stats(profile).total_calls

    calls(3)  # imports, and the caches of shapes
    assert calls(200) < 12 * calls(20)


def test_live_tensors_share_a_few_descriptors_and_segments(devices):
    device = devices(["cpu:64", "cpu:65"])

    def make(count):  # each is large enough to lie in shared memory, as its sum does
        tensors = [device.pack([np.full(9_000, i)] * 2) for i in range(count)]
        return tensors, [pdev.all_reduce(t) for t in tensors]

    def held():
        device.synchronize()
        workers = map(psutil.Process, device.pids)
        return np.array([(p.num_fds(), len(segments(p))) for p in workers])

    def segments(process):
        return [m for m in process.memory_maps(grouped=False) if "memfd" in m.path]

    make(2)
    before = held()
    _, totals = make(300)
    assert (held() - before).max() <= 2  # another arena or two
    assert [int(total[0]) for total in totals[::100]] == [0, 200, 400]


def test_a_bucket_that_fits_a_slot_takes_one_round_on_any_number_of_devices(devices):
    def rounds():
        link = here.current_member().link
        before = link.count
        assert pdev.all_reduce(np.ones(8_000))[0] == 5
        return link.count - before

    device = devices([f"cpu:{i}" for i in range(5)])
    assert device.unpack(device.run(rounds)) == [1] * 5


def test_a_busy_caller_sends_its_own_batches(device, monkeypatch):
    """Another thread would pickle them in a malloc arena of its own, which then creeps up."""
    x, send, by_caller = device.shard(np.ones(4)), controller.send_commands, []

    def counted(commands):
        by_caller.append(threading.current_thread() is threading.main_thread())
        send(commands)

    monkeypatch.setattr(controller, "send_commands", counted)
    while len(by_caller) < 150:
        x = x + sum(range(2_000))  # too slowly to fill a batch
    assert by_caller.count(False) < by_caller.count(True)
