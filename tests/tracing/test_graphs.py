"""Graphs: listings, shapes from specs, and files."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import parallel_device as pdev
from helpers import arrays, assert_same, check, distinct, program, run_python
from parallel_device import TensorSpec
from pdev_core.model.op import OPS
from pdev_core.tracing.graphs import saving
from pdev_core.tracing.graphs.catalogue import find_op

FORMAT_1 = Path(__file__).parent / "format-1.graph"


@pytest.mark.parametrize(
    ("fn", "shapes", "expected"),
    [
        (lambda a, b: a @ b, [(None, 3), (3, 2)], (None, 2)),
        (lambda a, b: a @ b, [(None, None), (3, 2)], (None, 2)),
        (lambda a, b: a + b, [(None, 1), (4,)], (None, 4)),
        (lambda a, b: a + b, [(None,), (4,)], (4,)),
        (lambda a, b: a + b, [None, (4,)], None),
        (lambda a: a.sum(), [None], ()),
        (lambda a: a.sum(0).T, [(None, 2, 5)], (5, 2)),
        (lambda a: a[:5], [(None, 2)], (None, 2)),
        (lambda a: a[100:], [(None,)], (None,)),
        (lambda a: a[a > 0.5], [(None, 2)], (None,)),
        (lambda a: a.reshape(-1, 8), [(None, 4)], (None, 8)),
        (lambda a: a.reshape(pdev.local_shape(a)[0], 2, 2), [(None, 4)], (None, 2, 2)),
        (lambda a, b: np.concatenate([a, b]), [(None, 3), (2, 3)], (None, 3)),
        (lambda a: np.linalg.inv(a), [(None, 3, 3)], (None, 3, 3)),
        (lambda a: pdev.global_mean(a, 0), [(None, 3)], (3,)),
        (lambda a: pdev.all_gather(a), [(3,)], (None, 3)),
        (lambda a: pdev.halo(a), [(4, None)], (6, None)),
    ],
)
def test_shapes_from_specs(fn, shapes, expected):
    graph = pdev.function(fn).trace(*[TensorSpec(shape, "float32") for shape in shapes])
    assert graph.output_specs == [TensorSpec(expected, "float32")]


def test_specs_that_cannot_fit():
    with pytest.raises(ValueError, match="mismatch"):
        pdev.function(lambda a, b: a @ b).trace(TensorSpec((None, 3)), TensorSpec((4, 2)))


def test_the_listing(device):
    w = pdev.Variable(device.replicate(np.ones((3, 2), "float32")))

    @pdev.function
    def step(x, rate):
        w.assign_sub(rate * pdev.all_reduce((x @ w).sum(axis=0)))

    assert str(step.trace(device.shard(np.ones((3, 3), "float32")), 0.1)).splitlines() == [
        "graph step(%0: float32 (None, 3) per-device, %1: float):",
        "  captured %2: float32 (3, 2)",
        "  %3: float32 (None, 2) per-device = matmul(%0, %2)",
        "  %4: float32 (2,) per-device = sum(%3, axis=0)",
        "  %5: float32 (2,) = all_reduce(%4, op='sum')",
        "  %6: float32 (2,) = multiply(%1, %5)",
        "  %7: float32 (3, 2) = subtract(%2, %6)",
        "  write %7 to %2",
        "  return",
    ]
    check(device, w, np.ones((3, 2), "float32"))


def training_step(w):
    def step(batch, rate, label):
        x, y = batch["x"], batch["y"]
        with pdev.GradientTape() as tape:
            error = np.tanh(x @ w) - y[:, None] * np.array([1.0, -1.0])
            loss = pdev.global_mean(error**2)
        gradient = tape.gradient(loss, w)
        w[...] -= pdev.cond(loss > 0, lambda: rate * 0.5 * gradient, lambda: gradient * 0)
        rounds = pdev.while_loop(lambda n: n < 3, lambda n: n + 1, 0)
        return loss, {label: rounds, "none": None}

    return step


def check_training(step, device, rows):
    """Two steps from weights of one half, against the same in NumPy."""
    x, y, w = distinct((rows, 3)), distinct((rows,), seed=1), np.full((3, 2), 0.5)
    batch = {"y": y, "x": x}
    for rate in (0.1, 0.3, 0.2):
        loss, rest = step(device.shard(batch) if device else batch, rate, "rounds")
        error = np.tanh(x @ w) - y[:, None] * [1, -1]
        w -= rate * x.T @ (error * (1 - np.tanh(x @ w) ** 2)) / error.size
        assert_same(loss, np.mean(error**2))
        assert (int(rest["rounds"]), rest["none"]) == (3, None)


def training_graph():
    step = pdev.function(training_step(pdev.Variable(np.full((3, 2), 0.5))))
    return step.trace({"x": TensorSpec((None, 3)), "y": TensorSpec((None,))}, 0.1, "rounds")


@pytest.mark.parametrize(("count", "rows"), [(0, 4), (1, 2), (2, 7), (4, 3)])
@pytest.mark.parametrize("source", ["memory", "file", "format 1"])
def test_a_graph_from_specs_takes_any_device_and_shards(devices, tmp_path, source, count, rows):
    device = devices(count) if count else None
    with device or pdev.on_device("host"):
        step = training_graph()
        if source == "file":
            step.save(tmp_path / "new" / "step")
        if source != "memory":
            step = pdev.load_function(tmp_path / "new" / "step" if source == "file" else FORMAT_1)
    check_training(step, device, rows)


def test_a_graph_from_tensors(devices, tmp_path):
    device = devices(2)
    step = pdev.function(training_step(pdev.Variable(device.replicate(np.full((3, 2), 0.5)))))
    graph = step.trace(device.shard({"x": np.ones((5, 3)), "y": np.ones(5)}), 0.1, "rounds")
    graph.save(tmp_path / "step")
    check_training(graph, device, 5)
    with device:
        loaded = pdev.load_function(tmp_path / "step")
    check_training(loaded, device, 5)
    with pytest.raises(pdev.TraceError, match=r"\['x'\].*TensorSpec"):
        check_training(loaded, device, 6)
    with devices(3), pytest.raises(pdev.CheckpointError, match="2 devices"):
        pdev.load_function(tmp_path / "step")


def test_a_saved_function_in_a_new_process(device, tmp_path):
    v = pdev.Variable(device.pack([-1.0, 3.0]))
    pdev.function(lambda: v * 2).trace().save(tmp_path / "double")
    source = """
        import sys
        with pdev.ParallelDevice(2) as device:
            print(*device.unpack(pdev.load_function(sys.argv[1])()))
    """
    assert run_python("-c", program(source), tmp_path / "double").stdout == "-2.0 6.0\n"


def test_a_saved_function_keeps_its_generator_and_its_writes(device):
    def fn(x):
        x[1:] *= np.median(x) + np.add.reduce(x)
        np.add.at(x, [0, 0], 1j.imag)
        return rng.normal(size=2), x[::-1]

    with device:
        rng = pdev.random.default_rng(0)
        pdev.function(fn).trace(device.shard(np.ones(6))).save("memory://graphs/f")
        loaded = pdev.load_function("memory://graphs/f")
    a, b = device.shard(np.arange(6.0)), device.shard(np.arange(6.0))
    for _ in range(2):
        for got, expected in zip(loaded(a), fn(b)):
            check(device, got, device.unpack(expected))
        check(device, a, device.unpack(b))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((np.ones(3, "float32"), 1.0, "a"), "float64"),
        ((np.ones((3, 1)), 1.0, "a"), "shapes"),
        ((np.ones(3), 1.0, "b"), "'a' when traced"),
        ((np.ones(3), 1.0), "items"),
        ((np.ones(3), -1.0, "a"), "float argument"),
    ],
)
def test_arguments_that_do_not_fit(args, cause):
    f = pdev.function(lambda x, rate, mode: x * rate if rate > 0 else x)
    graph = f.trace(TensorSpec((None,)), 2.0, "a")
    assert_same(graph(np.ones(2), 3.0, "a"), np.full(2, 3.0))
    with pytest.raises(pdev.TraceError, match=cause):
        graph(*args)


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (pdev.register_op("add", lambda x: x), "add"),
        (pdev.custom_gradient(lambda x: (x, abs)), "lambda"),
        (lambda x: (x, Path()), "Path"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(tmp_path, fn, name):
    (tmp_path / "f").write_text("old")
    with pytest.raises(pdev.CheckpointError, match=name):
        pdev.function(fn).trace(np.ones(2)).save(tmp_path / "f")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def edited(tmp_path, change):
    with np.load(FORMAT_1) as archive:
        members = dict(archive)
    document = json.loads(members["graph"].tobytes())
    change(document)
    members["graph"] = np.frombuffer(json.dumps(document).encode(), np.uint8)
    np.savez(tmp_path / "edited.npz", **members)
    return tmp_path / "edited.npz"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d.update(version=3), "format 3.*Upgrade"),
        (lambda d: d["program"]["nodes"][1].update(op=["save", "compute"]), "'save'"),
        (lambda d: d["program"]["nodes"].reverse(), "before it is made"),
        (lambda d: d.pop("captured"), "damaged"),
        (lambda d: d["program"]["nodes"][0].update(errstate=1), "damaged"),
        (lambda d: d["program"]["nodes"][0].update(attrs={"dict": [[1, 2]]}), "attrs.*matmul"),
        (lambda d: d["program"]["nodes"][0]["inputs"].append([]), "wrong input"),
        (lambda d: d.update(result={"given": 9}), "no input"),
        (lambda d: d.update(result={"slot": 2}), "missing result"),
        (lambda d: d.update(written=[-1]), "write to no input"),
        (lambda d: d["arguments"]["tuple"].pop(0), "wrong arguments"),
    ],
)
def test_a_wrong_file_is_refused_by_name(tmp_path, change, cause):
    with pytest.raises(pdev.CheckpointError, match=f"edited.npz.*{cause}"):
        pdev.load_function(edited(tmp_path, change))
    with pytest.raises(pdev.CheckpointError, match="absent"):
        pdev.load_function(tmp_path / "absent")


@given(st.integers(0, FORMAT_1.stat().st_size - 1), st.booleans())
def test_a_damaged_file_is_refused_or_unharmed(tmp_path, position, cut):
    data = bytearray(FORMAT_1.read_bytes())
    data[position] ^= 0x55
    (tmp_path / "f").write_bytes(data[:position] if cut else data)
    try:
        step = pdev.load_function(tmp_path / "f")
    except pdev.CheckpointError as error:
        assert str(tmp_path / "f") in str(error)
    else:  # the byte was a date or padding
        check_training(step, None, 2)


def test_an_op_that_does_not_fit_names_its_file(tmp_path):
    path = edited(tmp_path, lambda d: d["program"]["nodes"][0]["inputs"].reverse())
    with pytest.raises(ValueError, match=r"edited\.npz"):
        check_training(pdev.load_function(path), None, 4)


def test_nothing_is_pickled():
    with zipfile.ZipFile(FORMAT_1) as archive:
        loaded = [np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()]
    assert loaded and not any(array.dtype.hasobject for array in loaded)


def test_names_and_strings_never_become_code(device):
    hostile = "'''\"\n); raise SystemExit #"
    op = pdev.register_op(hostile, lambda x, text: np.char.add(x, text))
    f = pdev.function(lambda x: op(x, text=hostile))
    check(device, f(device.pack(["a", "b"])), arrays("a" + hostile, "b" + hostile))


def test_a_function_that_needs_lengths_is_recorded_whole(device):
    def loss(x):
        return pdev.global_sum(np.hstack([x, np.diff(x, prepend=0)]) ** 2), np.nonzero(x > 1)

    fn = pdev.grad(loss, has_aux=True)
    graph = pdev.function(fn).trace(TensorSpec((None, 2)))
    assert graph.output_specs == [TensorSpec((None, 2)), *[TensorSpec((None,), int)] * 2]
    graph.save("memory://graphs/whole")
    x = device.shard(distinct((5, 2)))
    found = pdev.load_function("memory://graphs/whole")(x)
    pdev.tree_map(lambda a, b: check(device, a, device.unpack(b)), found, fn(x))


@pytest.mark.parametrize(
    "fn", [lambda x: x.sum() / x.shape[0], lambda x: x.reshape(x.shape[0], 2), len, np.atleast_3d]
)
def test_a_length_that_a_spec_leaves_unknown(fn):
    with pytest.raises(pdev.TraceError, match="TensorSpec"):
        pdev.function(fn).trace(TensorSpec((None, 2)))


def test_a_saved_gradient_that_uses_a_constant(device, tmp_path):
    weights, x = np.array([1.0, 2, 3]), distinct((3,))
    gradient = pdev.function(pdev.grad(lambda x: np.sum(np.sin(x[[0, 0, 2]]) * weights)))
    gradient.trace(TensorSpec((None,))).save(tmp_path / "g")
    with device:
        found = pdev.load_function(tmp_path / "g")(device.replicate(x))
    check(device, found, np.cos(x) * [3, 0, 3])


def live_and_loaded(graph, path):
    graph.save(path / "g")
    return graph, pdev.load_function(path / "g")


@pytest.mark.parametrize(
    "length",
    [
        lambda x: len(x[1_000_000:]),
        lambda x: (x[1_000_000:] * 2).shape[0],
        lambda x: x[::1_000_000].size - 1,
    ],
)
def test_a_guessed_length_is_checked(length, tmp_path):
    graph = pdev.function(lambda x: x.sum() + length(x)).trace(TensorSpec((None,)))
    for f in live_and_loaded(graph, tmp_path):
        assert float(f(np.ones(5))) == 5
        with pytest.warns(UserWarning, match="in this call it has"):
            f(np.ones(1_000_003))


def test_a_guess_that_nobody_read_is_no_matter():
    graph = pdev.function(lambda x: x[1_000_000:].sum()).trace(TensorSpec((None,)))
    assert float(graph(np.ones(1_000_003))) == 3


@pytest.mark.parametrize("make", [pdev.asarray, pdev.Variable])
def test_a_graph_traced_with_its_own_tensor_takes_others(make, tmp_path):
    w = make(np.array([1.0, 2.0]))
    held = {"w": w}
    for fn in (lambda a: a - w, lambda a: a - held["w"]):
        for f in live_and_loaded(pdev.function(fn).trace(w), tmp_path):
            assert f(make(np.array([5.0, 5.0]))).tolist() == [4, 3]
            assert f(w).tolist() == [0, 0]


def bump(a, b):
    a += 1
    return b * 2


def slope(a, b):
    with pdev.GradientTape() as tape:
        tape.watch(a)
        loss = (a * b).sum()
    return tape.gradient(loss, a)


@pytest.mark.parametrize("fn", [bump, slope])
@pytest.mark.parametrize("traced_with", range(3))
@pytest.mark.parametrize("called_with", range(3))
def test_overlap_gives_the_eager_result_or_is_refused(fn, traced_with, called_with, tmp_path):
    def pair(overlap):
        a = pdev.asarray(np.arange(3.0))
        return a, [a + 5, a, a[::-1]][overlap]

    live, loaded = live_and_loaded(pdev.function(fn).trace(*pair(traced_with)), tmp_path)
    expected = fn(*pair(called_with)).tolist()
    assert live(*pair(called_with)).tolist() == expected
    if called_with:
        with pytest.raises(pdev.TraceError, match="shares its memory"):
            loaded(*pair(called_with))
    else:
        assert loaded(*pair(called_with)).tolist() == expected


def test_a_graph_with_an_integer_copyto_is_saved(tmp_path):
    def fill(a):
        out = np.zeros_like(a)
        np.copyto(out, a + 1, where=a > 0)
        return out

    for f in live_and_loaded(pdev.function(fill).trace(pdev.arange(3)), tmp_path):
        assert f(pdev.arange(3)).tolist() == [0, 2, 3]


def test_every_op_that_format_1_lacks_raises_the_version():
    released = Path(__file__).with_name("format-1-ops.txt").read_text().split()
    assert find_op("scan", "control")
    assert OPS.keys() - {*released} == {*saving._SINCE_VERSION_2.split()}


def test_a_gradient_from_specs_leaves_out_what_came_before_the_watch(device, tmp_path):
    def slopes(x):
        with pdev.GradientTape() as outer:
            outer.watch(x)
            with pdev.GradientTape() as tape:
                y = x * 2
                tape.watch(y)
                early = y * x
                tape.watch(x)
                total = (early * x).sum()
            slope = tape.gradient(total, x)  # It is `early`, which is 2 * x**2.
        return slope, outer.gradient(slope, x)

    graph = pdev.function(slopes).trace(pdev.TensorSpec((None,)))
    graph.save(tmp_path / "slopes")
    for fn in slopes, graph, pdev.load_function(tmp_path / "slopes"):
        assert [x.tolist() for x in fn(device.replicate([3.0]))] == [[18], [12]]


def test_a_custom_gradient_from_specs_may_use_what_no_tape_saw(device):
    @pdev.custom_gradient
    def clipped(x):
        is_positive = x > 0
        return np.maximum(x, 0), lambda g: 2 * g * is_positive

    graph = pdev.function(pdev.grad(lambda x: clipped(x).sum())).trace(pdev.TensorSpec((None,)))
    assert graph(device.replicate([-1.0, 1.0])).tolist() == [0, 2]


def test_an_unknown_length_as_a_shape(device, tmp_path):
    def column(x):
        return x.reshape(pdev.local_shape(x)[0], 1) * 2

    graph = pdev.function(column).trace(pdev.TensorSpec((None,)))
    assert "%0.shape[0]" in str(graph)
    graph.save(tmp_path / "column")
    for fn in graph, pdev.load_function(tmp_path / "column"):
        assert device.gather(fn(device.shard(np.arange(3.0)))).tolist() == [[0], [2], [4]]
