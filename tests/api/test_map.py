"""`device.map`: one call for each item, on whichever device is free."""

import os
import threading
import time
import warnings

import numpy as np
import pytest

import parallel_device as pdev


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("length", [0, 1, 3, 500])
def test_results_are_in_order(devices, count, length):
    assert devices(count).map(pow, range(length), 2) == [item**2 for item in range(length)]


def test_order_does_not_depend_on_which_item_finishes_first(device):
    delays = [0.15, 0.0, 0.05, 0.01]
    assert device.map(lambda delay: time.sleep(delay) or delay, delays) == delays


def test_items_may_come_from_an_iterator(device):
    assert device.map(str.upper, (letter for letter in "abc")) == ["A", "B", "C"]


def test_results_are_the_callers_own_objects(device):
    items = [None, "text", {"a": (1, 2.5)}, np.arange(500_000)]
    *objects, array = device.map(lambda item: item, items)
    assert objects == items[:3]
    assert type(array) is np.ndarray
    array += 1
    np.testing.assert_array_equal(array, items[3] + 1)


def test_each_item_runs_once_and_a_busy_device_holds_none_back(device, tmp_path):
    log = tmp_path / "log"
    log.touch()

    def work(item):
        deadline = time.monotonic() + 10
        while item == 0 and len(log.read_text()) < 9 and time.monotonic() < deadline:
            time.sleep(0.005)
        with open(log, "a") as file:
            file.write(str(item))
        return os.getpid()

    slow, *others = device.map(work, range(10))
    assert log.read_text() == "1234567890"
    assert set(others) == set(device.pids) - {slow}


def test_args_are_sent_once(device):
    pickled = []

    class Five:
        def __reduce__(self):
            pickled.append(1)
            return int, (5,)

    assert device.map(lambda item, five: item + five, range(50), Five()) == list(range(5, 55))
    assert len(pickled) <= len(device)


def test_a_replicated_tensor_arrives_as_an_array(device):
    table = device.replicate(np.arange(5) * 10)

    def look_up(item, passed):
        return type(passed), passed.flags.writeable, passed[item] + table[item]

    assert device.map(look_up, [4, 1], table) == [(np.ndarray, False, 80), (np.ndarray, False, 20)]


def test_a_progress_bar_is_shown_only_on_request(device, capsys):
    device.map(abs, range(7))
    assert capsys.readouterr() == ("", "")
    assert device.map(abs, range(7), progress=True) == list(range(7))
    assert "7/7" in capsys.readouterr().err


def test_output_and_warnings_come_back(device, capsys):
    def speak(item):
        print("item", item)
        warnings.warn("careful", UserWarning, stacklevel=1)
        return os.getpid()

    with pytest.warns(UserWarning, match="careful"):
        pids = device.map(speak, range(3))
    names = dict(zip(device.pids, device.components))
    expected = [f"[{names[pid]}] item {item}" for item, pid in enumerate(pids)]
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(expected)


def test_an_exception_ends_the_map_and_leaves_no_stale_result(device, tmp_path):
    def reciprocal(item):
        (tmp_path / str(item)).touch()
        time.sleep(0.01)
        return 1 / item

    with pytest.raises(ZeroDivisionError) as caught:
        device.map(reciprocal, range(-3, 1000))
    assert "cpu:" in "".join(caught.value.__notes__)
    assert "reciprocal" in str(caught.value.__cause__)
    assert device.map(abs, [-1, -2, -3]) == [1, 2, 3]
    assert len(os.listdir(tmp_path)) < 500


def broken_items():
    yield from range(5)
    raise KeyError("no more")


@pytest.mark.parametrize(
    ("fn", "make_items", "kind"),
    [
        (repr, lambda: [1, 2, threading.Lock()], TypeError),
        (lambda item: threading.Lock(), lambda: range(3), TypeError),
        (repr, broken_items, KeyError),
    ],
    ids=["item does not pickle", "result does not pickle", "iterator raises"],
)
def test_a_failure_outside_the_function_leaves_the_device_working(device, fn, make_items, kind):
    with pytest.raises(kind):
        device.map(fn, make_items())
    assert device.map(abs, [-1, -2, -3]) == [1, 2, 3]
    assert int(pdev.all_reduce(device.pack([1, 2]))) == 3
