"""An exception on a device reaches the caller, and costs only the values that depend on it."""

import inspect
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from fault_tools import (
    LARGE,
    SMALL,
    UnpicklableError,
    UnrebuildableError,
    listed,
    named_devices,
    notes,
    raise_before_collective,
    run_caller,
    survives,
    within,
)

import parallel_device as pdev


def this_line():
    return f"{Path(__file__).name}:{inspect.currentframe().f_back.f_lineno}"


def rows_and_index(device):
    """Return `rows` and `index` such that `rows[index]` is [11] on cpu:0 and fails on cpu:1."""
    return device.pack([[10.0, 11.0], [20.0, 21.0]]), device.pack([[1], [9]])


@pytest.mark.parametrize(
    "name",
    [
        "PlacementError",
        "DivergenceError",
        "CollectiveError",
        "DeviceLostError",
        "GradientError",
        "TraceError",
        "CheckpointError",
        "ClusterError",
    ],
)
def test_own_errors_share_a_base(name):
    assert issubclass(getattr(pdev, name), pdev.Error)


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize(("count", "victim"), [(1, 0), (2, 0), (2, 1), (4, 2)])
def test_the_caller_gets_the_exception_and_not_what_it_caused(devices, count, victim, size):
    device = devices(count)
    with survives(device), within(10), pytest.raises(KeyError, match="missing") as caught:
        device.run(raise_before_collective, victim, lambda: KeyError("missing"), size)
    assert device.components[victim] in named_devices(notes(caught.value))


@pytest.mark.parametrize("wait", [lambda: pdev.recv(1), lambda: pdev.barrier()])
def test_a_late_failure_releases_a_peer_that_is_already_waiting(device, wait):
    def fail_late():
        if pdev.device_id() == 0:
            return wait()
        time.sleep(0.2)
        raise KeyError("late")

    with survives(device), within(10), pytest.raises(KeyError, match="late"):
        device.run(fail_late)


def test_the_first_failure_wins_over_one_raised_while_handling_it(device):
    def fail():
        if pdev.device_id() == 1:
            raise KeyError("first")
        try:
            pdev.barrier()
        except BaseException as error:
            raise RuntimeError("second") from error

    with survives(device), pytest.raises(KeyError, match="first"):
        device.run(fail)


def test_an_exception_from_run_has_the_callers_line_and_the_devices_traceback(device):
    def divide_by_device_id():
        return 1 / pdev.device_id()

    with pytest.raises(ZeroDivisionError) as caught:
        _ = (line := this_line()), device.run(divide_by_device_id)
    assert line in notes(caught.value)
    assert "divide_by_device_id" in str(caught.value.__cause__)


def test_an_exception_of_a_local_class_keeps_its_type_and_attributes(device):
    class RowError(Exception):
        pass

    def make_error():
        error = RowError("bad row", 7)
        error.column = "age"
        return error

    with pytest.raises(RowError) as caught:
        device.run(raise_before_collective, 1, make_error)
    assert (caught.value.args, caught.value.column) == (("bad row", 7), "age")


@pytest.mark.parametrize(
    ("make_error", "kind", "message"),
    [
        (UnpicklableError, UnpicklableError, "holds a lock"),
        (lambda: UnrebuildableError(row=7), UnrebuildableError, "bad row 7"),
        (lambda: KeyError("odd argument", threading.Lock()), KeyError, "odd argument"),
    ],
)
def test_an_exception_that_does_not_pickle_keeps_its_type(device, make_error, kind, message):
    with survives(device), pytest.raises(kind) as caught:
        device.run(raise_before_collective, 1, make_error)
    assert message in str(caught.value)
    assert device.components[1] in notes(caught.value)


def test_an_exception_whose_class_does_not_pickle_arrives_as_its_base(device):
    def make_error():
        class GuardedError(LookupError):
            pass

        GuardedError.lock = threading.Lock()
        return GuardedError("no such row")

    with survives(device), pytest.raises(LookupError) as caught:
        device.run(raise_before_collective, 1, make_error)
    assert "GuardedError" in str(caught.value)
    assert "no such row" in str(caught.value)


def test_system_exit_ends_neither_the_worker_nor_the_caller(device):
    with survives(device), pytest.raises(pdev.Error) as caught:
        device.run(raise_before_collective, 1, lambda: SystemExit(47))
    assert "SystemExit" in str(caught.value)
    assert "47" in str(caught.value)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda device: device.run(lambda: np.empty(2**57)),
        lambda device: device.run(raise_before_collective, 1, lambda: bytearray(2**60)),
        lambda device: pdev.ones(2**57, device=device),
    ],
)
def test_a_refused_allocation_is_a_memory_error(device, allocate):
    with survives(device), pytest.raises(MemoryError):
        device.unpack(allocate(device))


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        (lambda x: x + np.ones(5), ValueError),
        (lambda x: x @ x, ValueError),
        (lambda x: x & x, TypeError),
    ],
)
def test_a_wrong_shape_or_dtype_raises_at_the_op(device, op, kind):
    x = device.shard(np.ones((4, 3)))
    with survives(device), pytest.raises(kind):
        op(x)


def test_the_next_wait_raises_whatever_is_read(device):
    rows, index = rows_and_index(device)
    with survives(device):
        _, line = rows[index], this_line()
        with pytest.raises(IndexError) as caught:
            device.unpack(rows)
    assert device.components[1] in notes(caught.value)
    assert line in notes(caught.value)
    assert "Traceback" in str(caught.value.__cause__)


def test_the_sync_executor_raises_at_the_op(devices):
    device = devices(2, executor="sync")
    singular = device.pack([np.eye(2), np.zeros((2, 2))])
    with survives(device), pytest.raises(np.linalg.LinAlgError):
        np.linalg.inv(singular)


def test_each_read_of_a_dependent_value_raises_and_no_other_does(device):
    rows, index = rows_and_index(device)
    with survives(device):
        failed = rows[index]
        dependents = [failed, failed * 2, pdev.all_reduce(failed)]
        independent = pdev.all_reduce(rows)
        with pytest.raises(IndexError):
            device.synchronize()
        for tensor in dependents * 2:
            with pytest.raises(IndexError):
                device.unpack(tensor)
        assert independent.numpy().tolist() == [30, 32]


def test_run_on_a_failed_value_raises_its_error(device):
    rows, index = rows_and_index(device)
    with survives(device):
        failed = rows[index]
        with pytest.raises(IndexError):
            device.synchronize()
        with within(10), pytest.raises(IndexError):
            device.run(lambda values: pdev.all_reduce(values), failed)


def test_of_two_failures_the_wait_raises_the_first_and_only_a_read_the_second(device):
    rows, index = rows_and_index(device)
    singular = device.pack([np.zeros((2, 2)), np.eye(2)])
    with survives(device):
        _, second = rows[index], np.linalg.inv(singular)
        with pytest.raises(IndexError):
            device.synchronize()
        device.synchronize()
        with pytest.raises(np.linalg.LinAlgError):
            device.unpack(second)


@pytest.mark.parametrize(
    ("write", "written"),
    [
        (lambda target, value: target.assign(value), 11),
        (lambda target, value: target.assign_add(value), 12),
        (lambda target, value: target.__iadd__(value), 12),
        (lambda target, value: target.__setitem__(slice(1), value), 11),
        (lambda target, value: np.negative(value, out=target), -11),
    ],
    ids=["assign", "assign_add", "+=", "setitem", "out"],
)
def test_a_write_of_a_failed_value_is_skipped_where_it_failed(device, write, written):
    rows, index = rows_and_index(device)
    target = pdev.Variable(device.pack([[1.0], [2.0]]))
    write(target, rows[index])
    with pytest.raises(IndexError):
        device.synchronize()
    assert listed(device, target) == [[written], [2]]


def test_a_failed_step_leaves_replicated_weights_as_they_were(device):
    rows, index = rows_and_index(device)
    weights = device.replicate([5.0])
    weights -= pdev.all_reduce(rows[index])
    weights += 1
    with pytest.raises(IndexError):
        device.synchronize()
    assert listed(device, device.run(np.copy, weights)) == [[6], [6]]


def fail_and_exit(wait):
    device = pdev.ParallelDevice(2)
    rows, index = rows_and_index(device)
    rows[index]
    if wait:
        with pytest.raises(IndexError):
            device.synchronize()


def test_an_error_that_was_never_raised_is_printed_at_exit():
    _, err = run_caller(fail_and_exit, False)
    assert "IndexError" in err
    assert "cpu:1" in err


def test_an_error_that_was_raised_is_not_printed_at_exit():
    assert run_caller(fail_and_exit, True) == ("", "")


def test_a_warning_from_an_op_comes_back_each_time(device):
    values = device.pack([1.0, 0.0])
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="divide by zero"):
            assert listed(device, np.log(values)) == [0, -np.inf]


def test_a_warning_turned_into_an_error_harms_nothing(device):
    values = device.pack([1.0, 0.0])
    with survives(device), warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        device.unpack(np.log(values))
