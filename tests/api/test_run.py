"""`device.run`: what goes in, what comes out, and the collectives inside."""

import collections
import contextlib
import dataclasses
import importlib
import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import parallel_device as pdev


def listed(device, tensor):
    return [part.tolist() for part in device.unpack(tensor)]


def output_of(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


# Arguments


@pytest.mark.parametrize("count", [1, 2, 4])
def test_runs_once_on_each_device(devices, count, tmp_path):
    def sign():
        time.sleep(0.02 * pdev.device_id())
        with open(tmp_path / "log", "a") as log:
            log.write(f"{pdev.device_id()} {pdev.device_count()} {os.getpid()}\n")

    device = devices(count)
    assert device.run(sign) is None
    expected = [f"{index} {count} {pid}" for index, pid in enumerate(device.pids)]
    assert sorted((tmp_path / "log").read_text().splitlines()) == expected


def test_device_id_is_the_place_among_the_components(devices):
    device = devices(["cpu:3", "cpu:1"])
    assert listed(device, device.run(lambda: pdev.device_id())) == [0, 1]


def test_tensors_arrive_as_each_devices_array_however_they_are_reached(device):
    x = device.pack([[1, 2], [3]])
    holder = SimpleNamespace(x=x)

    def inspect(positional, nested, *, keyword, default=x):
        arrays = [positional, nested["a"][0], keyword, default, x, holder.x]
        plain = all(type(array) is np.ndarray and not array.flags.writeable for array in arrays)
        return np.stack(arrays), plain

    stacked, plain = device.run(inspect, x, {"a": [x]}, keyword=x)
    assert listed(device, stacked) == [[[1, 2]] * 6, [[3]] * 6]
    assert listed(device, plain) == [True, True]


def test_a_view_arrives_with_its_present_values(device):
    x = device.shard(np.arange(6))
    view = x[1:]
    x += 10
    assert listed(device, device.run(np.copy, view)) == [[11, 12], [14, 15]]


@pytest.mark.parametrize("size", [4, 1_000_000])
def test_a_tensor_is_not_copied(device, size):
    x = device.shard(np.ones(size))
    kept = device.run(lambda array: SimpleNamespace(array=array), x)
    shared = device.run(lambda array, kept: np.shares_memory(array, kept.array), x, kept)
    assert listed(device, shared) == [True, True]


@pytest.mark.parametrize(
    "make",
    [
        lambda device: device.pack([[1], [1]]),
        lambda device: device.replicate([1]),
        lambda device: pdev.Variable(device.replicate([1])),
    ],
    ids=["per-device", "replicated", "replicated variable"],
)
def test_a_tensor_is_read_only_and_only_during_the_call(device, make):
    tensor = make(device)
    with pytest.raises(ValueError, match="read-only"):
        device.run(lambda array: array.fill(0), tensor)
    tensor += 1
    assert listed(device, tensor) == [[2], [2]]


@pytest.mark.parametrize("shape", [(), (3,), (500_000,)])
def test_a_per_device_variable_keeps_its_changes(device, shape):
    initial = device.pack([np.full(shape, 1.0), np.full(shape, 2.0)])
    variable = pdev.Variable(initial)

    def double(array):
        array *= 2

    device.run(double, variable)
    device.run(lambda: double(variable))
    assert listed(device, variable.min()) == [4, 8]
    assert listed(device, initial.max()) == [1, 2]


@pytest.mark.parametrize("size", [4, 500_000])
def test_variables_made_from_one_value_are_written_apart(device, size):
    initial = pdev.all_reduce(device.pack([np.ones(size)] * 2))
    variable = pdev.Variable(initial, replicated=False)
    device.run(lambda array: array.fill(pdev.device_id()), variable)
    assert listed(device, variable.max()) == [0, 1]
    assert float(initial.min()) == 2


def test_a_handle_arrives_as_its_object_and_keeps_its_changes(device):
    log = device.replicate(collections.deque())
    device.run(lambda log: log.append(pdev.device_id()), log)
    device.run(lambda: log.append("captured"))
    assert [list(part) for part in device.unpack(log)] == [[0, "captured"], [1, "captured"]]


@pytest.mark.parametrize("size", [4, 500_000])
def test_other_arguments_are_copied_for_each_device(device, size):
    array, items = np.zeros(size), []

    def change(array, items):
        array += pdev.device_id() + 1
        items.append(1)
        pdev.barrier()
        return array.max() + 10 * len(items)

    for _ in range(2):
        assert listed(device, device.run(change, array, items)) == [11, 12]
    assert not array.any()
    assert items == []


@pytest.mark.parametrize("captured", [False, True])
def test_a_numpy_generator_warns_that_all_devices_draw_the_same(device, captured):
    rng = np.random.default_rng(0)
    call = (lambda: rng.random(),) if captured else (lambda passed: passed.random(), rng)
    with pytest.warns(UserWarning):
        draws = device.run(*call)
    assert listed(device, draws) == [np.random.default_rng(0).random()] * 2


def test_a_tensor_of_another_device_is_refused(devices):
    foreign = devices(3).pack([1, 2, 3])
    with pytest.raises(pdev.PlacementError):
        devices(2).run(np.copy, foreign)


def test_an_argument_that_cannot_be_pickled_raises_in_the_caller(device):
    with pytest.raises(TypeError, match="lock"):
        device.run(print, threading.Lock())
    assert int(device.run(lambda: pdev.all_reduce(1))) == 2


# Results


@pytest.mark.parametrize(
    "value", [True, 3, 2.5, 1j, np.float32(2), np.arange(6, dtype="int16").reshape(2, 3).T]
)
def test_arrays_and_numbers_become_per_device_tensors(device, value):
    result = device.run(lambda: value)
    assert isinstance(result, pdev.Tensor)
    assert not result.replicated
    assert (result.shape, result.dtype) == (np.shape(value), np.asarray(value).dtype)
    assert listed(device, result) == [np.asarray(value).tolist()] * 2


def test_results_may_be_ragged_and_share_one_dtype(device):
    result = device.run(lambda: np.ones(3, "float32") if pdev.device_id() else np.ones(0, "int32"))
    assert result.shape == (None,)
    assert [part.dtype for part in device.unpack(result)] == [np.float64] * 2
    assert float(pdev.global_sum(result)) == 3


def test_a_result_keeps_its_structure(device):
    Pair = collections.namedtuple("Pair", "left right")

    @dataclasses.dataclass
    class Fit:
        loss: float

    def build():
        index = pdev.device_id()
        return {"pair": Pair(index, [np.full(1, index)]), "fit": Fit(index / 2)}, None, "text"

    tree, nothing, text = device.run(build)
    assert (type(tree["pair"]), type(tree["fit"]), nothing) == (Pair, Fit, None)
    assert listed(device, tree["pair"].left) == [0, 1]
    assert listed(device, tree["pair"].right[0]) == [[0], [1]]
    assert listed(device, tree["fit"].loss) == [0, 0.5]
    assert device.unpack(text) == ["text", "text"]


@pytest.mark.parametrize(
    "results",
    [["a", "b"], [{1}, {2}], [None, 1], [(1,), (1, 2)], [{"a": 1}, {"b": 1}], [1, "one"]],
    ids=repr,
)
def test_other_objects_and_unequal_structures_become_handles(device, results):
    handle = device.run(lambda: results[pdev.device_id()])
    assert isinstance(handle, pdev.Handle)
    assert device.unpack(handle) == results
    assert device.unpack(device.run(repr, handle)) == [repr(result) for result in results]


def test_a_result_stays_on_its_device_so_it_need_not_pickle(device):
    lock = device.run(lambda: threading.Lock())
    device.run(lambda lock: pdev.device_id() == 1 and lock.acquire(), lock)
    with pytest.raises(TypeError, match="lock"):
        device.unpack(lock)
    assert listed(device, device.run(lambda lock: lock.locked(), lock)) == [False, True]


def test_dropping_a_handle_frees_its_object(device, tmp_path):
    class Witness:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    handle = device.run(Witness)
    device.synchronize()
    assert os.listdir(tmp_path) == []
    del handle
    device.run(lambda: None)
    assert sorted(map(int, os.listdir(tmp_path))) == sorted(device.pids)


def test_a_returned_array_does_not_follow_the_object_that_it_came_from(device):
    model = device.run(lambda: SimpleNamespace(weights=np.zeros(2)))
    before = device.run(lambda model: model.weights, model)
    device.run(lambda model: model.weights.fill(1), model)
    assert listed(device, before) == [[0, 0], [0, 0]]


def test_runs_from_several_threads_get_their_own_results(device):
    def total(value):
        return int(device.run(lambda: pdev.all_reduce(value)))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(total, range(100))) == list(range(0, 200, 2))


# Functions


def test_a_closure_is_copied_at_each_call(device):
    seen = []

    def count():
        seen.append("on the device")
        return len(seen)

    assert [int(device.run(count)), int(device.run(count))] == [1, 1]
    seen.append("in the caller")
    assert int(device.run(count)) == 2


def test_a_captured_lock_is_named(device):
    guard = threading.Lock()
    with pytest.raises(TypeError) as caught:
        device.run(lambda: guard.locked())
    assert "guard" in str(caught.value)
    assert "lock" in str(caught.value)


def test_only_a_large_capture_warns(device):
    small, large = np.ones(100_000), np.ones(2_000_000)
    tensor = device.replicate(large)
    assert float(device.run(lambda: small.sum() + tensor.sum())) == 2_100_000
    with pytest.warns(UserWarning):
        assert float(device.run(lambda: large.sum())) == 2_000_000


PROGRAM = """
import threading, warnings
import numpy as np
import parallel_device as pdev

device = pdev.ParallelDevice(2)
scale = 1
def helper(): return scale
def work(): return pdev.all_reduce(helper())
print(int(device.run(work)))
scale = 2
print(int(device.run(work)))
def helper(): return 10 * scale
print(int(device.run(work)))
def work(): return -1
print(int(device.run(work)))

class Model: version = 1
model = device.run(Model)
print(type(device.unpack(model)[0]) is Model)
class Model: version = 2
print(int(device.run(lambda: Model.version)))

table = np.ones(2_000_000)
with warnings.catch_warnings(record=True, action="always") as caught:
    device.run(lambda: table.sum())
print(caught[0].category.__name__)

guard = threading.Lock()
try:
    device.run(lambda: guard.locked())
except TypeError as error:
    print("guard" in str(error))
"""


@pytest.mark.parametrize("how", ["script", "-c", "standard input"])
def test_functions_and_globals_of_a_program_with_no_main_guard(how, tmp_path):
    script = tmp_path / "program.py"
    script.write_text(PROGRAM)
    arguments = {"script": [script], "-c": ["-c", PROGRAM], "standard input": ["-"]}[how]
    lines = output_of(*arguments, input=PROGRAM).split()
    assert lines == ["2", "4", "40", "-1", "True", "2", "UserWarning", "True"]


def test_modules_are_imported_on_the_device_with_the_present_path(device, tmp_path, monkeypatch):
    device.run(lambda: None)
    (tmp_path / "late_module.py").write_text("import os\nPID = os.getpid()\ndef pid(): return PID")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("late_module")
    assert tuple(listed(device, device.run(module.pid))) == device.pids


def test_the_working_directory_is_the_callers_present_one(device, tmp_path, monkeypatch):
    for name in ["first", "second"]:
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        assert device.unpack(device.run(os.getcwd)) == [os.getcwd()] * 2


def test_a_deleted_working_directory(device, tmp_path, monkeypatch, request):
    x, gone = device.shard(np.arange(4)), tmp_path / "gone"
    monkeypatch.chdir(tmp_path)
    device.run(bool)
    gone.mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert device.unpack(device.run(np.sum, x)) == [1, 5]
    assert device.map(abs, [-1, -2]) == [1, 2]
    pdev.save(tmp_path / "saved", x)
    assert device.gather(pdev.load(tmp_path / "saved", device)).tolist() == [0, 1, 2, 3]
    if not request.config.getoption("--cluster"):  # whose ranks stay where they were
        with pytest.raises(FileNotFoundError, match="stray"):
            device.run(lambda: open("stray", "w").close())
    with pytest.raises(pdev.DeviceLostError, match=r"directory has been deleted.*os\.chdir"):
        pdev.ParallelDevice(["cpu:77"]).synchronize()
    os.chdir(tmp_path)
    assert int(pdev.ParallelDevice(["cpu:77"]).run(lambda: 5)) == 5


# Output and warnings


def test_output_is_labelled_by_device(device, capsys):
    def speak():
        print("one", pdev.device_id(), end="")
        print(" and a half\ntwo \N{SNOWMAN}")
        print("trouble", file=sys.stderr)
        print("unfinished", end="")

    device.run(speak)
    out, err = capsys.readouterr()
    for index, name in enumerate(device.components):
        label = f"[{name}] "
        lines = [line.removeprefix(label) for line in out.splitlines() if line.startswith(label)]
        assert lines == [f"one {index} and a half", "two \N{SNOWMAN}", "unfinished"]
    assert sorted(err.splitlines()) == [f"[{name}] trouble" for name in device.components]


def test_output_appears_while_the_function_runs(device, tmp_path):
    path, names = tmp_path / "out", device.components

    def see_own_line():
        print("started")
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            if f"[{names[pdev.device_id()]}] started" in Path(path).read_text():
                return True
            time.sleep(0.005)
        return False

    with open(path, "w", buffering=1) as out, contextlib.redirect_stdout(out):
        assert listed(device, device.run(see_own_line)) == [True, True]


def test_much_output_before_a_failure_arrives_whole(device, capsys):
    def babble():
        for line in range(3000):
            print(line, "x" * 100)
        pdev.barrier()
        raise KeyError

    with pytest.raises(KeyError):
        device.run(babble)
    lines = capsys.readouterr().out.splitlines()
    label = f"[{device.components[1]}]"
    assert [line for line in lines if line.startswith(label)] == [
        f"{label} {line} {'x' * 100}" for line in range(3000)
    ]


@pytest.mark.parametrize("category", [UserWarning, DeprecationWarning])
def test_a_warning_comes_back_from_each_call(device, category):
    for _ in range(2):
        with pytest.warns(category, match="careful"):
            device.run(lambda: warnings.warn("careful", category, stacklevel=1))


# Collectives. A case is the call on one device, and NumPy's result for device i from all arrays.


def padded(arrays, i, width, **options):
    start = sum(map(len, arrays[:i]))
    whole = np.pad(np.concatenate(arrays), [(width, width), (0, 0)], **options)
    return whole[start : start + len(arrays[i]) + 2 * width]


def part(array, arrays, i, axis=0):
    return np.array_split(array, len(arrays), axis)[i]


def all_reduce_case(op):
    return lambda x: pdev.all_reduce(x, op), lambda xs, i: getattr(np, op)(xs, axis=0)


def global_case(name, **options):
    return (
        lambda x: getattr(pdev, f"global_{name}")(x, **options),
        lambda xs, i: getattr(np, name)(np.concatenate(xs), **options),
    )


def all_to_last(x):
    sizes = np.zeros(pdev.device_count(), int)
    sizes[-1] = len(x)
    return pdev.all_to_all(x, sizes=sizes)


EQUAL_SHAPES = {
    **{
        f"all_reduce {op}": all_reduce_case(op)
        for op in ["sum", "prod", "min", "max", "mean", "any", "all"]
    },
    "all_gather stacked": (lambda x: pdev.all_gather(x), lambda xs, i: np.stack(xs)),
    "reduce_scatter": (lambda x: pdev.reduce_scatter(x), lambda xs, i: part(sum(xs), xs, i)),
    "reduce_scatter of columns": (
        lambda x: pdev.reduce_scatter(x, "max", axis=1),
        lambda xs, i: part(np.max(xs, axis=0), xs, i, axis=1),
    ),
    "prefix_reduce": (lambda x: pdev.prefix_reduce(x), lambda xs, i: sum(xs[: i + 1])),
    "prefix_reduce exclusive": (
        lambda x: pdev.prefix_reduce(x, "prod", exclusive=True),
        lambda xs, i: np.prod([np.ones_like(xs[0]), *xs[:i]], axis=0),
    ),
}
ANY_LENGTHS = {
    "all_gather": (lambda x: pdev.all_gather(x, axis=0), lambda xs, i: np.concatenate(xs)),
    "broadcast": (lambda x: pdev.broadcast(x, root=pdev.device_count() - 1), lambda xs, i: xs[-1]),
    "all_to_all": (
        lambda x: pdev.all_to_all(x),
        lambda xs, i: np.concatenate([part(x, xs, i) for x in xs]),
    ),
    "all_to_all of columns": (
        lambda x: pdev.all_to_all(x, split_axis=1, concat_axis=0),
        lambda xs, i: part(np.concatenate(xs), xs, i, axis=1),
    ),
    "all_to_all with sizes": (
        all_to_last,
        lambda xs, i: np.concatenate(xs) if i == len(xs) - 1 else xs[0][:0],
    ),
    "permute_devices": (
        lambda x: pdev.permute_devices(x, [(0, pdev.device_count() - 1)]),
        lambda xs, i: xs[0] if i == len(xs) - 1 else np.zeros_like(xs[i]),
    ),
    "shift": (lambda x: pdev.shift(x), lambda xs, i: xs[i - 1]),
    "shift with no wrap": (
        lambda x: pdev.shift(x, -1, wrap=False),
        lambda xs, i: xs[i + 1] if i + 1 < len(xs) else np.zeros_like(xs[i]),
    ),
    "halo": (lambda x: pdev.halo(x, fill=7), lambda xs, i: padded(xs, i, 1, constant_values=7)),
    "halo wrap": (
        lambda x: pdev.halo(x, 3, mode="wrap"),
        lambda xs, i: padded(xs, i, 3, mode="wrap"),
    ),
    "halo edge": (
        lambda x: pdev.halo(x, 2, mode="edge"),
        lambda xs, i: padded(xs, i, 2, mode="edge"),
    ),
    "global_sum": global_case("sum"),
    "global_mean": global_case("mean", axis=0),
    "global_var": global_case("var", axis=0, ddof=1),
    "global_std": global_case("std", keepdims=True),
    "global_min": global_case("min", axis=0),
    "global_max": global_case("max", axis=(0, 1)),
    "global_argmin": global_case("argmin"),
    "global_argmax": global_case("argmax", axis=0),
    "global_index": (
        lambda x: pdev.global_index(x),
        lambda xs, i: sum(map(len, xs[:i])) + np.arange(len(xs[i])),
    ),
}
LENGTHS = {
    "small": [5, 5, 5, 5],
    "large": [90_001] * 4,  # 2 MB each
    "small ragged": [4, 0, 1, 7],
    "large ragged": [90_001, 0, 2, 130_000],
}


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("lengths", LENGTHS)
def test_collectives_agree_with_numpy(devices, count, lengths):
    device, rng = devices(count), np.random.default_rng(count)
    # Whole numbers, for exact sums, with ties and zeros.
    arrays = [rng.integers(-9, 10, (rows, 3)).astype(float) for rows in LENGTHS[lengths][:count]]
    x = device.pack(arrays)
    cases = ANY_LENGTHS if "ragged" in lengths else EQUAL_SHAPES | ANY_LENGTHS
    for name, (call, reference) in cases.items():
        for index, actual in enumerate(device.unpack(device.run(call, x))):
            expected, where = np.asarray(reference(arrays, index)), f"{name} on device {index}"
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), where
            if not np.array_equal(actual, expected):
                np.testing.assert_allclose(actual, expected, rtol=1e-9, err_msg=where)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "float16", "float32", "complex64"])
@pytest.mark.parametrize("op", ["sum", "mean", "max"])
def test_all_reduce_has_numpys_dtype(devices, dtype, op):
    device = devices(3)
    arrays = [np.array([0, 100, 3 * index]).astype(dtype) for index in range(3)]
    result = device.run(lambda x: pdev.all_reduce(x, op), device.pack(arrays))
    for actual in device.unpack(result):
        np.testing.assert_array_equal(actual, getattr(np, op)(arrays, axis=0), strict=True)


def test_collectives_take_numbers_structures_and_strided_arrays(device):
    def reduce():
        scale = pdev.device_id() + 1
        strided = (scale * np.arange(6).reshape(2, 3)).T[::2]
        total = pdev.all_reduce({"count": scale, "more": (0.5, strided)})
        return total["count"], *total["more"], type(total["more"][1]) is np.ndarray

    results = [listed(device, result) for result in device.run(reduce)]
    assert results == [[value] * 2 for value in [3, 1.0, [[0, 9], [6, 15]], True]]


def test_a_replicated_tensor_counts_as_per_device_inside(device):
    totals = device.run(lambda x: (pdev.all_reduce(x), pdev.global_sum(x)), device.replicate([2]))
    assert [listed(device, total) for total in totals] == [[[4], [4]], [4, 4]]


@pytest.mark.parametrize("size", [7, 400_000])
def test_every_device_and_every_rerun_gets_the_same_bits(devices, size):
    device = devices(4)
    x = device.shard(np.random.default_rng(0).lognormal(sigma=8, size=4 * size))
    runs = [device.unpack(device.run(lambda x: pdev.all_reduce(x), x)) for _ in range(3)]
    assert len({total.tobytes() for totals in runs for total in totals}) == 1


@pytest.mark.parametrize("size", [3, 300_000])
def test_results_of_collectives_are_not_overwritten_by_later_ones(device, size):
    def reduce_many():
        values, totals = np.zeros(size), []
        for step in range(10):
            values[:] = step
            totals.append(pdev.all_reduce(values))
        return np.array([[total.min(), total.max()] for total in totals])

    assert listed(device, device.run(reduce_many)) == [[[2 * step] * 2 for step in range(10)]] * 2


def test_barrier_waits_for_all(devices, tmp_path):
    def meet():
        time.sleep(0.05 * pdev.device_id())
        (tmp_path / str(pdev.device_id())).touch()
        pdev.barrier()
        return len(os.listdir(tmp_path))

    device = devices(3)
    assert listed(device, device.run(meet)) == [3, 3, 3]


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize(("messages", "size"), [(2000, 1), (6, 500_000)])
def test_send_never_waits_and_recv_is_in_order(devices, count, messages, size):
    def ring():
        index, buffer = pdev.device_id(), np.empty(size)
        for number in range(messages):
            buffer[:] = 10 * number + index
            pdev.send(buffer, (index + 1) % count)
        pdev.barrier()
        return np.array([pdev.recv((index - 1) % count).mean() for _ in range(messages)])

    device = devices(count)
    assert listed(device, device.run(ring)) == [
        [10 * number + (index - 1) % count for number in range(messages)] for index in range(count)
    ]


def test_send_does_not_wait_for_a_receiver_that_is_busy_elsewhere(device, tmp_path):
    def hand_over():
        if pdev.device_id() == 0:
            pdev.send(np.ones(2_000_000), 1)
            (tmp_path / "sent").touch()
            return True
        deadline = time.monotonic() + 10
        while not (sent := (tmp_path / "sent").exists()) and time.monotonic() < deadline:
            time.sleep(0.005)
        return pdev.recv(0).sum() == 2_000_000 and sent

    assert listed(device, device.run(hand_over)) == [True, True]


def test_recv_picks_by_source_and_tag(devices):
    def collect():
        if pdev.device_id() == 0:
            return np.array([pdev.recv(source, tag) for tag in (7, 0) for source in (2, 1)])
        pdev.send(pdev.device_id(), 0)
        pdev.send(70 + pdev.device_id(), 0, tag=7)
        return np.zeros(0, int)

    device = devices(3)
    assert device.gather(device.run(collect)).tolist() == [72, 71, 2, 1]
