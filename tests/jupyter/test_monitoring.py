"""Counters. Each test looks at how much they grow."""

import pickle
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device import monitoring


@contextmanager
def growth():
    before, grown = monitoring.snapshot(), {}
    yield grown
    grown.update({key: n - before.get(key, 0) for key, n in monitoring.snapshot().items()})


def test_a_counter_sums_over_devices_and_labels(device):
    rows = monitoring.Counter("rows", "split", "fold")
    rows.add(1, split="test", fold=0)
    device.run(lambda x: rows.add(len(x), fold=1, split="train"), device.shard(np.arange(7)))
    device.map(lambda n: rows.add(np.int64(n), split="test", fold=1), [10, 20, 30])
    assert monitoring.read("rows") == 68
    assert monitoring.read("rows", split="test") == 61
    assert monitoring.read("rows", split="test", fold=1) == 60
    assert monitoring.read("rows", split="train", device=device.components[0].upper()) == 4
    assert monitoring.read("rows", split="other") == 0
    assert monitoring.snapshot()["rows{split=train, fold=1}"] == 7
    monitoring.Counter("rows", "split", "fold").add(0.5, split="test", fold=0)
    assert monitoring.read("rows") == 68.5


def test_a_counter_can_be_made_on_a_device(device):
    device.run(lambda: pdev.monitoring.Counter("made_there", "kind").add(2, kind="a"))
    assert monitoring.read("made_there", kind="a") == 4


def test_threads_lose_no_counts():
    counter = monitoring.Counter("from_threads")
    threads = [
        threading.Thread(target=lambda: [counter.add() for _ in range(2000)]) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        monitoring.snapshot()
        thread.join()
    assert monitoring.read("from_threads") == 8000


def test_mistakes_list_what_is_known(device):
    counter = monitoring.Counter("hits", "cache")
    with pytest.raises(ValueError, match=r"no counter 'hit'.*bytes_uploaded.*hits"):
        monitoring.read("hit")
    with pytest.raises(ValueError, match=r"no label 'cash'.*cache, device"):
        monitoring.read("hits", cash=1)
    for labels in ({}, {"cash": 1}):
        with pytest.raises(ValueError, match=r"takes the labels \['cache'\]"):
            counter.add(1, **labels)
    with pytest.raises(TypeError, match="real number"):
        counter.add("1", cache=1)
    with pytest.raises(TypeError, match="strings"):
        monitoring.Counter("hits", ["cache"])
    with pytest.raises(ValueError, match="built-in"):
        monitoring.Counter("ops")
    with pytest.raises(pdev.Error, match="in the caller"):
        device.run(lambda: pdev.monitoring.read("ops"))
    assert monitoring.read("hits") == 0


@pytest.mark.parametrize("length", [10, 100_000])
def test_ops_and_bytes_are_exact(device, length):
    with growth() as grown:
        x = device.pack([np.ones(length), np.ones(length)])
        for _ in range(5):
            x = x * 2.0
        total = pdev.all_reduce(x)
        np.asarray(total), device.unpack(x)
    assert grown["ops"] == 2 * 6
    assert grown["bytes_uploaded"] == 2 * 8 * length
    assert grown["bytes_exchanged"] == 2 * 8 * length
    assert grown["bytes_fetched"] == 3 * 8 * length


def test_only_what_goes_to_a_peer_is_exchanged(device):
    x = device.shard(np.ones((2000, 10)))
    for call, expected in [(pdev.broadcast, 80_000), (pdev.all_to_all, 80_000)]:
        with growth() as grown:
            call(x)
        assert grown["bytes_exchanged"] == expected
    with growth() as grown:
        device.run(lambda x: pdev.recv(0) if pdev.device_id() else pdev.send(x, 1), x)
    assert 80_000 <= grown["bytes_exchanged"] < 81_000


def test_objects_count_by_their_pickles(device):
    with growth() as grown:
        device.unpack(device.replicate(slice("a" * 5000)))
    size = len(pickle.dumps(slice("a" * 5000)))
    assert grown["bytes_uploaded"] == pytest.approx(size, abs=50)
    assert grown["bytes_fetched"] == pytest.approx(2 * size, abs=100)


def test_traces_are_counted_by_function(device):
    @pdev.function
    def counted(x):
        return x + 1

    for length in (2, 2, 4, 2):
        counted(device.shard(np.ones(length)))
    assert monitoring.read("traces", function="counted") == 2


def test_memory_and_counts_of_a_device_that_is_then_closed(devices):
    device, counter = devices(["cpu:20"]), monitoring.Counter("before_closing")
    x = pdev.ones(5_000_000, device=device)
    view = x[::2]
    assert monitoring.read("live_bytes", device="cpu:20") == 40_000_000
    del x, view
    assert monitoring.read("live_bytes", device="cpu:20") == 0
    before = monitoring.read("peak_bytes", device="cpu:20")
    pdev.ones(15_000_000, device=device)
    assert monitoring.read("peak_bytes", device="cpu:20") > before + 60_000_000
    device.run(counter.add, 3)
    device.close()
    assert monitoring.read("before_closing") == 3


def test_reading_leaves_a_failure_for_the_next_wait(device):
    device.replicate([1])[device.pack([0, 5])]
    monitoring.snapshot()
    with pytest.raises(IndexError):
        device.synchronize()
