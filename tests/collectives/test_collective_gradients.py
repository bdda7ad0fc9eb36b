"""Every collective's and transfer's gradient, against finite differences, to second order."""

from functools import partial

import numpy as np
import pytest

import parallel_device as pdev
from helpers import arrays, assert_same, check, distinct, parts_of

X = np.array([1.0, 2.0, 3.0])
EVEN, SCALARS = [(2, 3)] * 3, [()] * 3
RAGGED, SHORT = [(3, 2), (0, 2), (1, 2)], [(0, 2), (1, 2), (0, 2)]


def total(tree):
    """One number that is not linear in any of a structure's values."""
    terms = []
    pdev.tree_map(lambda x: terms.append(pdev.global_sum(np.sin(x).real.sum())), tree)
    return sum(terms)


def check_to_second_order(staged, fn, *args):
    pdev.check_gradients(staged(fn), *args)
    slopes = pdev.grad(lambda *args: total(fn(*args)), tuple(range(len(args))))
    pdev.check_gradients(staged(slopes), *args)


def eagerly(fn):
    return fn


def case(function, shapes, **options):
    name = ",".join([function.__name__, *map(str, options.values()), str(shapes[0])])
    return pytest.param(partial(function, **options), shapes, id=name.replace(" ", ""))


CASES = [
    *(
        case(function, EVEN, op=op)
        for function in (pdev.all_reduce, pdev.reduce_scatter, pdev.prefix_reduce)
        for op in ("sum", "mean", "prod", "min", "max")
    ),
    case(pdev.all_reduce, SCALARS, op="prod"),
    case(pdev.all_reduce, [(0, 2)] * 3),
    case(pdev.reduce_scatter, EVEN, axis=-1),
    case(pdev.prefix_reduce, SCALARS, op="sum", exclusive=True),
    case(pdev.prefix_reduce, EVEN, op="prod", exclusive=True),
    case(pdev.all_gather, EVEN),
    case(pdev.all_gather, SCALARS),
    case(pdev.all_gather, RAGGED, axis=0),
    case(pdev.all_gather, [(2, 1), (2, 0), (2, 3)], axis=-1),
    case(pdev.broadcast, RAGGED, root=2),
    case(pdev.broadcast, RAGGED, root=1),
    case(pdev.broadcast, [(2,), (), (1, 2)], root=1),
    case(pdev.all_to_all, RAGGED),
    case(pdev.all_to_all, RAGGED, split_axis=-2, concat_axis=0),
    case(pdev.all_to_all, RAGGED, split_axis=1, concat_axis=0),
    case(pdev.all_to_all, EVEN, split_axis=0, concat_axis=-1),
    case(pdev.shift, RAGGED),
    case(pdev.shift, SCALARS, offset=-1, wrap=False),
    case(pdev.shift, RAGGED, offset=5, wrap=False),
    case(pdev.permute_devices, RAGGED, pairs=[(0, 1), (0, 0), (0, 2)]),
    case(pdev.permute_devices, RAGGED, pairs=[(2, 0)]),
    *(
        case(pdev.halo, shapes, width=width, mode=mode)
        for shapes, width in [(RAGGED, 1), (RAGGED, 5), (SHORT, 2)]
        for mode in ("constant", "wrap", "edge")
    ),
    case(pdev.halo, EVEN, axis=-1, fill=2.5),
    case(pdev.halo, RAGGED, width=0),
    *(
        case(getattr(pdev, f"global_{name}"), shapes, **options)
        for name in ("sum", "mean", "var", "std", "min", "max")
        for shapes, options in [(RAGGED, {"axis": 0}), (RAGGED, {"keepdims": True}), (SCALARS, {})]
    ),
    case(pdev.global_std, RAGGED, axis=(1, 0), ddof=1),
]


@pytest.mark.parametrize(("collective", "shapes"), CASES)
def test_a_collective(devices, staged, collective, shapes):
    check_to_second_order(staged, collective, devices(3).pack(parts_of(shapes)))


ON_ANY_INPUT = [
    partial(pdev.all_reduce, op="max"),
    pdev.all_gather,
    pdev.broadcast,
    pdev.as_replicated,
    pdev.all_to_all,
    pdev.shift,
    pdev.prefix_reduce,
    lambda x: pdev.halo(pdev.per_device(x), mode="wrap"),
    pdev.per_device,
    pdev.global_mean,
    pdev.global_max,
    lambda x: pdev.all_reduce(pdev.per_device(x)),
    lambda x: pdev.reduce_scatter(pdev.per_device(x)),
]


@pytest.mark.parametrize("where", ["host", "cpu:1", 1, 2])
def test_collectives_of_one_value_and_on_one_device(devices, staged, where):
    x = pdev.asarray(distinct((3, 2)), device=devices(where) if where in (1, 2) else where)
    check_to_second_order(staged, lambda x: [collective(x) for collective in ON_ANY_INPUT], x)


def test_a_bucket_of_mixed_dtypes_with_unused_results(devices, staged):
    device = devices(3)
    counts = device.pack(parts_of(EVEN, "int64"))

    def fn(a, b, c):
        collectives = pdev.all_reduce, pdev.shift, pdev.global_var, pdev.all_to_all
        results = [collective({"a": a, "n": counts, "b": b, "c": c}) for collective in collectives]
        return [(result["c"], result["a"]) for result in results]

    dtypes = ["float64", "float64", "complex128"]
    check_to_second_order(staged, fn, *[device.pack(parts_of(EVEN, dtype)) for dtype in dtypes])


@pytest.mark.parametrize("concat_axis", [0, 1])
def test_all_to_all_with_sizes(devices, concat_axis):
    device = devices(3)
    sizes = [[1, 0, 2], [0, 0, 3], [2, 1, 0]] if concat_axis == 0 else [[1, 0, 2]] * 3
    exchange = partial(pdev.all_to_all, concat_axis=concat_axis, sizes=device.pack(sizes))
    check_to_second_order(eagerly, exchange, device.pack(parts_of([(3, 2)] * 3)))


def test_collectives_of_shapes_that_depend_on_data(devices):
    collectives = [partial(pdev.all_gather, axis=0), pdev.shift, pdev.halo, pdev.all_to_all]
    collectives += [pdev.global_var, pdev.global_max, lambda kept: kept.components[0]]
    check_to_second_order(
        eagerly,
        lambda x: [collective(x[x > 0]) for collective in collectives],
        devices(3).pack(parts_of(RAGGED)),
    )


def test_a_halos_fill_can_be_a_tensor(device, staged):
    x, fill = device.shard(X), device.replicate(7.0)
    check(device, pdev.halo(x, fill=fill), arrays([7.0, 1, 2, 3], [2.0, 3, 7]))
    check_to_second_order(staged, lambda x, fill: pdev.halo(x, 2, fill=fill), x, fill)


def test_known_values(devices, staged):
    two, three = devices(2), devices(3)
    squares = staged(pdev.grad(lambda x: (pdev.all_gather(x) ** 2).sum()))
    check(two, squares(two.pack([1.0, 2.0])), [2.0, 4.0])
    weights = three.pack([10.0, 20.0, 30.0])
    shifted = staged(pdev.grad(lambda x: pdev.all_reduce(pdev.shift(x) * weights)))
    check(three, shifted(three.pack(X)), [20.0, 30.0, 10.0])


def test_ties_share_an_extremes_gradient_equally(device, staged):
    x = device.pack(arrays([5, 5], [5, 1], dtype="float32"))
    thirds = arrays([1 / 3, 1 / 3], [1 / 3, 0], dtype="float32")
    check(device, staged(pdev.grad(pdev.global_max))(x), thirds)
    over_devices = staged(pdev.grad(partial(pdev.all_reduce, op="max")))
    check(device, over_devices(x), arrays([0.5, 1], [0.5, 0], dtype="float32"))
    with_nan = device.pack([[1.0, np.nan], [2.0]])
    check(device, pdev.grad(pdev.global_min)(with_nan), arrays([0.0, 1], [0.0]))


def test_an_exclusive_maximum_and_a_product_with_a_zero(devices, staged):
    device = devices(3)
    running = staged(pdev.grad(partial(pdev.prefix_reduce, op="max", exclusive=True)))
    check(device, running(device.pack([2.0, 1.0, 3.0])), [2.0, 0.0, 0.0])
    product = staged(pdev.grad(partial(pdev.all_reduce, op="prod")))
    check(device, product(device.pack([2.0, 0.0, 3.0])), [0.0, 6.0, 0.0])


@pytest.mark.parametrize("reduction", [pdev.global_mean, pdev.global_max])
def test_more_half_precision_values_than_half_precision_can_count(device, reduction):
    x = device.shard(np.full(100_000, 60_000, np.float16))
    with pdev.GradientTape() as tape:
        tape.watch(x)
        y = reduction(x)
    assert_same(100 * device.gather(tape.gradient(y, x, 1000)), np.ones(100_000, np.float16))


# Transfers

TRANSFERS = {
    "shard": lambda device, x: device.shard(x),
    "shard columns": lambda device, x: device.shard(x, axis=-1),
    "replicate": lambda device, x: device.replicate(x),
    "per_device": lambda device, x: pdev.per_device(device.replicate(x)),
    "pack": lambda device, x: device.pack([x * x, x[:0], np.ones((1, 2))]),
    "pack twice": lambda device, x: device.pack([x, x, x.real]),
    "components of one value": lambda device, x: device.replicate(x).components[1:],
    "components": lambda device, x: device.shard(x).components[:2],
    "reversed": lambda device, x: device.pack(device.shard(x).components[::-1]),
    "to the host": lambda device, x: x.to_device("host"),
    "to a worker": lambda device, x: x.to_device("cpu:3"),
    "to other workers": lambda device, x: device.shard(x).to_device(
        pdev.ParallelDevice(["cpu:3", "cpu:1", "cpu:0"])
    ),
    "scalars that agree": lambda device, x: device.pack([x[0, 0]] * 3).to_device("host"),
}


@pytest.mark.parametrize("name", TRANSFERS)
@pytest.mark.parametrize("where", ["host", "cpu:1", "parallel"])
def test_a_transfer(devices, name, where):
    device = devices(3)
    x = pdev.asarray(distinct((4, 2)), device=device if where == "parallel" else where)

    def fn(x):
        moved = TRANSFERS[name](device, x)
        return pdev.tree_map(lambda t: pdev.global_mean(t**3).to_device("host"), moved)

    check_to_second_order(eagerly, fn, x)


def test_silent_copies_bring_gradients_home(device, staged):
    on_host, on_worker = pdev.Variable(2.0), pdev.Variable(pdev.asarray(3.0, device="cpu:2"))

    @staged
    def slopes(x):
        with pdev.GradientTape() as tape:
            loss = pdev.global_sum(x * on_host * on_worker + np.exp(on_host)) + on_host * on_worker
        return tape.gradient(loss, [on_host, on_worker])

    for_host, for_worker = slopes(device.shard(X))
    check("host", for_host, 18 + 3 * np.exp(2) + 3)
    check("cpu:2", for_worker, 12.0 + 2)


def test_a_scope_does_not_move_gradients(device):
    w = pdev.Variable(X)
    with pdev.GradientTape(persistent=True) as tape:
        y = w * w
        w += 1
        y = y + w
    for scope in device, pdev.on_device("cpu:1"):
        with scope:
            found = tape.gradient(y, w), tape.jacobian(y, w)
        check("host", found[0], 2 * X + 1)
        check("host", found[1], np.diag(2 * X + 1))


def test_the_backward_pass_needs_no_silent_copies(devices):
    device = devices(3, placement="explicit")
    x = device.pack(parts_of(RAGGED))
    collectives = pdev.halo, pdev.all_to_all, pdev.global_max, pdev.global_std, pdev.shift
    check_to_second_order(eagerly, lambda x: [collective(x) for collective in collectives], x)
    with pdev.GradientTape() as tape:
        tape.watch(x)
        y = pdev.global_sum(x)
    check(device, tape.gradient(y, x, 2.0), [np.full(shape, 2.0) for shape in RAGGED])


def test_nested_devices(devices):
    pair = devices(["cpu:0", "cpu:1"])
    nested = devices([pair, "cpu:2"])

    def fn(x, w):
        inner, single = (x * w).components
        shared, _ = w.components
        return (
            nested.pack([pdev.all_reduce(inner**2), single]),
            nested.pack([pdev.shift(inner) * shared, single**2]),
            pdev.all_reduce(x * x),
        )

    check_to_second_order(eagerly, fn, nested.shard(distinct((6,))), nested.replicate(0.7))
