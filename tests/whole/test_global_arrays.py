"""Making global arrays, and how they work with the rest of the library."""

import copy
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from whole_tools import compare

import parallel_device as pdev
from helpers import distinct

A = distinct((7, 4))


def test_layouts(devices):
    device = devices(3)
    x = device.distribute(A)
    assert (x.split, x.lengths, x.device, x.shape, len(x)) == (0, (3, 2, 2), device, (7, 4), 7)
    y = x.resplit(-1, [0, 4, 0])
    assert (y.split, y.lengths, y.resplit().lengths) == (1, (0, 4, 0), (2, 1, 1))
    y += 1
    tree = device.distribute({"a": device.replicate(A), "scale": 2.0, "x": x}, 1)
    assert tree["scale"].replicated and tree["a"].split == tree["x"].split == 1
    whole = [x, tree["a"], device.gather(x), device.replicate(x), x.to_device(devices(2))]
    compare([*whole, x.to_device("host"), pickle.loads(pickle.dumps(x)), copy.deepcopy(x)], [A] * 8)
    compare(device.unpack(x), np.array_split(A, 3))
    compare(device.unpack(device.run(len, x)), [3, 2, 2])
    compare(pdev.tree_map(np.mean, {"x": x})["x"], A.mean())


def test_local_passes_writes_and_gradients(device):
    t = device.shard(A, 1)
    x = pdev.from_local(t, 1)
    x[:, 1:3] = 0
    x.local[0] = 1
    expected = np.where(np.arange(7)[:, None] == 0, 1, A * [1, 0, 0, 1])
    compare([x, device.gather(t, 1)], [expected] * 2)
    slope = pdev.grad(lambda t: pdev.global_sum(pdev.from_local(t, 1)[:, 1:].local ** 2))(t)
    compare(device.gather(slope, 1), 2 * expected * [0, 1, 1, 1])


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda d, x: d.distribute(A, lengths=[3, 3]), ValueError, "add up to 7"),
        (lambda d, x: x.resplit(lengths=[8, -1]), ValueError, "none negative"),
        (lambda d, x: x.resplit(lengths=[7]), ValueError, "2 numbers"),
        (lambda d, x: d.distribute(A, 2), np.exceptions.AxisError, "axis 2"),
        (lambda d, x: d.distribute({"a": object()}), TypeError, r"object at \['a'\]"),
        (lambda d, x: pdev.from_local(d.shard(A), 1), ValueError, "do not join"),
        (lambda d, x: pdev.from_local(d.pack([1, 2])), ValueError, "do not join"),
        (lambda d, x: pdev.from_local(d.replicate(A)), ValueError, "distribute"),
        (lambda d, x: x + d.shard(A), pdev.PlacementError, r"from_local.*\.local"),
        (lambda d, x: d.shard(A) * x, pdev.PlacementError, "from_local"),
        (lambda d, x: x.__setitem__(0, d.device_ids), pdev.PlacementError, "from_local"),
        (lambda d, x: x[0].__iadd__(d.device_ids), pdev.PlacementError, "from_local"),
        (lambda d, x: pdev.all_reduce(x), pdev.PlacementError, "from_local"),
        (lambda d, x: pdev.halo([x]), pdev.PlacementError, "from_local"),
        (lambda d, x: x + pdev.ParallelDevice(3).distribute(A), pdev.PlacementError, "to_device"),
        (lambda d, x: x + d.distribute(A[:6]), ValueError, r"\(7, ?4\).*\(6, ?4\)"),
        (lambda d, x: pdev.zeros(4, distribute=0), ValueError, "parallel device"),
        (lambda d, x: bool(x), ValueError, "ambiguous"),
    ],
)
def test_bad_input(device, call, error, text):
    x = device.distribute(A)
    with pytest.raises(error, match=text):
        call(device, x)
    compare(x, A)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, **at: m.zeros((5, 3), "i2", **at),
        lambda m, **at: m.full((5, 3), [1, 2, 3.5], **at),
        lambda m, **at: m.arange(3, 40, 3, **at),
        lambda m, **at: m.arange(0.1, 9, 0.37, **at),
        lambda m, **at: m.arange(0.1, 9, 0.37, dtype="f4", **at),
        lambda m, **at: m.linspace(-1, 0.7, 23, **at),
        lambda m, **at: m.linspace(0, 9, 7, False, dtype=int, **at),
        lambda m, **at: m.eye(5, 7, 1, **at),
    ],
)
@pytest.mark.parametrize("axis", [0, -1])
def test_made_in_place_with_numpys_bits(devices, call, axis):
    with devices(3):
        x = call(pdev, distribute=axis)
    assert x.split == axis % x.ndim and x.dtype == call(np).dtype
    assert np.array_equal(np.asarray(x), call(np))
    assert isinstance(np.ones((4, 2), like=x), pdev.GlobalArray)


def test_draws_depend_on_neither_the_axis_nor_the_devices(devices):
    drawn = []
    for count, axis in [(1, 0), (2, 1), (3, 0)]:
        with devices(count) as device:
            x = pdev.random.default_rng(0).normal(size=(9, 5), distribute=axis)
            assert x.split == axis
            drawn += [x, device.gather(pdev.random.default_rng(0).normal(size=(9, 5), split=0))]
    compare(drawn, [drawn[1]] * 6)


def test_a_large_gather_warns_at_the_users_line_and_keeps_its_gradient(device):
    a = distinct((400, 400)) + 30 * np.eye(400)
    with pytest.warns(pdev.GatherWarning, match=r"linalg\.slogdet.*1\.2 MiB") as caught:
        slope = pdev.grad(lambda x: np.linalg.slogdet(x)[1])(device.distribute(a))
    assert caught[0].filename == __file__
    compare(slope, np.linalg.inv(a).T)


def sent_bytes():
    return pdev.monitoring.read("bytes_exchanged")


def test_a_jacobi_step_sends_only_its_halo_rows(device, staged):
    def step(u):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])

    a = distinct((64, 50))
    u, before = device.distribute(a), sent_bytes()
    staged(step)(u)
    assert sent_bytes() - before == 2 * 2 * a[0].nbytes  # Each device's first and last row.
    step(a)
    assert np.array_equal(np.asarray(u), a)


def test_a_product_of_two_large_matrices_visits_one_block_at_a_time(device):
    a, b = distinct((600, 900)), distinct((900, 600), seed=1)
    for axis in (0, 1):
        product = pdev.function(np.matmul).trace(device.distribute(a), device.distribute(b, axis))
        assert "(900, 600)" not in str(product)
        np.testing.assert_allclose(product(device.distribute(a), b), a @ b, atol=1e-10)


def test_a_variable_trains(device, staged):
    w, x = pdev.Variable(device.distribute(np.zeros(4))), device.distribute(A)
    assert isinstance(w, pdev.Variable) and isinstance(w, pdev.GlobalArray) and w.trainable

    @staged
    def step():
        with pdev.GradientTape() as tape:
            loss = pdev.global_mean((x @ w - 1) ** 2)
        w.assign_sub(0.1 * tape.gradient(loss, w))

    expected = np.zeros(4)
    for _ in range(3):
        step()
        expected -= 0.2 * A.T @ (A @ expected - 1) / 7
    compare(w, expected)
    compare(w.assign(device.distribute(A[0], lengths=(0, 4))), A[0])


def test_targets_weights_jacobians_and_custom_gradients(device, staged):
    @pdev.custom_gradient
    def reverse(x):
        return x[::-1] * 1, lambda g: g.resplit(1)[::-1] * 3

    @staged
    def slopes(x):
        with pdev.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y, z = reverse(x), x[:, 0] - x[:, 0].mean()
        return tape.gradient(y, x), tape.gradient(y, x, A), tape.jacobian(z, x)[..., 0]

    compare(slopes(device.distribute(A)), [A * 0 + 3, 3 * A[::-1], np.eye(7) - 1 / 7])
    second = pdev.grad(lambda x: pdev.grad(lambda x: (x[1:] * x[:-1] ** 2).sum())(x).sum())
    compare(second(device.distribute(A)), second(pdev.asarray(A)).numpy())


def test_names_that_a_traced_function_rebinds(device):
    u = device.distribute(A)

    @pdev.function
    def step():
        nonlocal u
        u = u - np.roll(u, 1, 0) / 2

    expected = A
    for _ in range(8):
        step()
        expected = expected - np.roll(expected, 1, 0) / 2
    compare(u, expected)


def test_masks_in_a_trace(device):
    def f(x):
        kept = x[x[:, 0] > 0]
        x[x < -1] = 0
        return kept * 2, kept.mean(0), (kept - kept.max()).sum(), np.flatnonzero(x)

    traced = pdev.function(f)
    for a in (A, -A):
        compare(traced(device.distribute(a)), f(a.copy()))


def test_control_flow_whatever_the_layouts(device):
    x = device.distribute(A)
    for test in (True, False):
        found = pdev.cond(device.replicate(test), lambda: x * 2, lambda: x.resplit(1)[::-1])
        compare(found, A * 2 if test else A[::-1])
    last = pdev.while_loop(lambda u: abs(u).max() > 0.1, lambda u: u.resplit(1) / 2, x)
    compare(last, A / 16)


def test_checkpoints_remember_the_axis(devices, tmp_path):
    x = devices(2).distribute(A, 1, (3, 1))
    pdev.save(tmp_path, {"x": x, "w": pdev.Variable(x), "plain": A})
    loaded = pdev.load(tmp_path, devices(3))
    assert (loaded["x"].split, loaded["x"].lengths) == (1, (2, 1, 1))
    assert isinstance(loaded["w"], pdev.Variable)
    compare([loaded["x"], loaded["w"], pdev.load(tmp_path)["x"]], [A] * 3)
    for place in (lambda a: devices(3).distribute(a, 0), devices(3).replicate, x.device.distribute):
        variables = {name: pdev.Variable(place(A * 0)) for name in loaded}
        pdev.restore(tmp_path, variables)
        compare(list(variables.values()), [A] * 3)
    with pytest.raises(pdev.CheckpointError, match=r"\(7, 4\).*\(4, 7\)"):
        pdev.restore(tmp_path, {"x": None, "w": pdev.Variable(x.T), "plain": None})


@pytest.mark.parametrize("split", [0, 1])
@pytest.mark.parametrize("reshard", [0, 1, -1, -2])
def test_a_global_variable_is_restored_whatever_the_axes(devices, tmp_path, split, reshard):
    two = devices(2)
    saved = [A, two.replicate(A), two.shard(A, reshard), two.distribute(A, reshard)]
    pdev.save(tmp_path, saved)
    variables = [pdev.Variable(devices(3).distribute(A * 0, split)) for _ in saved]
    pdev.restore(tmp_path, variables, reshard)
    compare(variables, [A] * 4)
    assert {x.split for x in variables} == {split}
    pdev.save(tmp_path, two.pack([1.0, 2.0]))
    with pytest.raises(pdev.CheckpointError, match="Scalars have no axis"):
        pdev.restore(tmp_path, variables[0], reshard)


def test_a_graph_saves_and_takes_any_layout(devices, tmp_path):
    def f(x):
        return np.diff(x, axis=0) - x.mean(0), x[2], np.sort(x[:, 0])

    device = devices(2)
    pdev.function(f).trace(device.distribute(A)).save(tmp_path / "g")
    with device:
        loaded = pdev.load_function(tmp_path / "g")
    compare(loaded(device.distribute(-A, 1)), f(-A))
    with devices(3), pytest.raises(pdev.CheckpointError, match="2 devices"):
        pdev.load_function(tmp_path / "g")


def test_it_shows_as_one_array(device):
    a = np.arange(12_000.0).reshape(400, 30)
    x = device.distribute(a, lengths=(300, 100))
    assert repr(x).partition("\n")[2].split() == f"{np.array2string(a, separator=', ')}>".split()
    assert "(400, 30), split along axis 0 as 300 | 100" in repr(x)
    titles = [f"{name} [{rows}]" for name, rows in zip(device.components, ["0:300", "300:400"])]
    assert re.findall(r'title="(.*?)"', x._repr_html_()) == titles


def test_matplotlib_and_pandas_take_it(device):
    x, axes = device.distribute(A), Figure().subplots()
    compare(axes.plot(x[:, 0], x[:, 1])[0].get_xydata(), A[:, :2])
    compare(axes.hist(x[:, 0])[0], np.histogram(A[:, 0])[0].astype(float))
    compare(axes.imshow(x).get_array().data, A)
    compare([pd.Series(x[:, 0]).to_numpy(), pd.DataFrame(x).to_numpy()], [A[:, 0], A])
    compare(pd.DataFrame({"a": x[:, 0]})["a"].to_numpy(), A[:, 0])
