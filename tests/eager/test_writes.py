"""Assignment, in-place operators, out=, and the views through which they show."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import parallel_device as pdev
from helpers import arrays, check, distinct, groups, parts_of, shapes

IN_PLACE = ["add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]

# Each is executed twice: with x and y as tensors, and as one device's arrays.
STATEMENTS = """
    x[1] = 5
    x[0][1] = 5
    x[1:-1] += y[1:-1]
    x[:, ::-2] = np.array([7, 8])
    x[...] = y[0]
    x[1:] = x[:-1]
    x += x[::-1]
    x /= y
    x @= y.T @ y
    x[x > 0] = 0
    x[x > 0] *= y[x > 0]
    x[[0, 2], [1, 1]] = [3, 4]
    x[[0, 0, 1]] += 1
    x[y.argmax(0), np.arange(4)] = y.max(0)
    x[[0, 1]][0] = 99
    np.add(y, 1, out=x)
    np.exp(y, x)
    np.multiply(x[0], y[0], out=x[1])
    np.negative(y, out=x, where=y > 0)
    np.modf(y * 3, out=(x, y))
    np.matmul(y, np.eye(4)[::-1], out=x)
    np.sum(y, axis=0, out=x[0])
    np.cumsum(y, axis=1, out=x)
    np.clip(x, -0.5, 0.5, out=x)
    np.add.at(x, [0, 0, 1], 1)
    np.copyto(x, y, where=y > 0)
    np.fill_diagonal(x, 3)
    x.T[1] = 5
    x.reshape(-1)[::3] = 5
    x.T.reshape(-1)[0] = 99
    v = x[1]; x += 1; y[0] = v
    v = x.T; x *= 2; y[...] = v.T
    v = x[0, 0]; v += 1; y[0] = v
    v = x[0, 0]; x += 1; y[0] = v
    v = x[0, 0, ...]; v += 1
    v = x.sum(); w = v; v += 1; y[0] = w
    v = x.copy(); v += 1; y += v
    v = x + 0; x += 1; y += v
    x[...] = y; y += 1
    for p in (x, y): p -= 1
    for row in x[:2]: row *= 3
"""


@pytest.mark.parametrize("source", [line.strip() for line in STATEMENTS.strip().splitlines()])
@pytest.mark.parametrize("rows", [4, 4000])
def test_a_write_does_what_numpy_does(device, source, rows):
    xs, ys = (parts_of([(rows, 4), (rows - 1, 4)], seed=seed) for seed in (0, 1))
    x, y = device.pack(xs), device.pack(ys) * 1
    for first, second in [(x, y), *zip(xs, ys)]:
        exec(source, {"np": np, "x": first, "y": second})
    check(device, x, xs)
    check(device, y, ys)


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place_operators_keep_the_object_and_its_dtype(device, name):
    op, parts = getattr(operator, f"i{name}"), arrays([5, 6, 7], [9], dtype="int16")
    t = device.pack(parts)
    assert op(t, device.pack([2, 3])) is t
    check(device, t, [op(p, other) for p, other in zip(parts, arrays(2, 3))])


def test_out_is_returned(device):
    t = device.pack(arrays([1], [2]))
    assert np.add(t, 1, out=t) is t


def test_assignment_casts_as_numpy_does(device):
    t = device.shard(np.arange(4))
    t[0] = device.pack([7.9, -7.9])
    check(device, t, arrays([7, 1], [-7, 3]))


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda t: operator.iadd(t, 0.5), TypeError),
        (lambda t: operator.itruediv(t, 2), TypeError),
        (lambda t: operator.iadd(t, np.ones((2, 1), int)), ValueError),
        (lambda t: operator.setitem(t, ..., np.arange(3)), ValueError),
        (lambda t: operator.setitem(t, 2, 9), IndexError),
        (lambda t: np.sqrt(t, out=t), TypeError),
    ],
)
def test_a_wrong_write_raises_at_its_own_line_and_changes_nothing(device, write, error):
    t = device.shard(np.arange(5))
    with pytest.raises(error):
        write(t)
    check(device, t, arrays([0, 1, 2], [3, 4]))


def test_a_per_device_value_cannot_be_written_into_a_host_array(device):
    out = np.zeros(2)
    with pytest.raises((TypeError, pdev.Error)):
        out += device.shard(np.arange(4.0))
    assert not out.any()


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize(
    "write",
    [
        lambda t, view, ids: operator.setitem(t, np.s_[1:], ids),
        lambda t, view, ids: operator.iadd(view, ids),
        lambda t, view, ids: np.add(view, ids, out=view),
        lambda t, view, ids: operator.setitem(view, ids == 1, 1),
    ],
    ids=["assign", "add", "out", "index"],
)
def test_a_per_device_write_makes_a_tensor_and_its_views_per_device(device, write, size):
    t = device.replicate(np.zeros(size, int))
    view, sibling, earlier = t[1:], t[:1], t + 1
    write(t, view, device.device_ids)
    check(device, t, [np.zeros(size, int), np.sign(np.arange(size))])
    check(device, view, [np.full(size - 1, i) for i in range(2)])
    check(device, sibling, arrays([0], [0]))
    check(device, earlier, np.ones(size, int))


def test_a_replicated_write_keeps_the_kind(device):
    one, many = device.replicate([1, 2]), device.shard([1, 2, 3])
    one += device.replicate(10)
    many[...] = one[0]
    check(device, one, np.array([11, 12]))
    check(device, many, arrays([11, 11], [11]))


@pytest.mark.parametrize("size", [4, 400_000])
@pytest.mark.parametrize(
    "share",
    [pdev.all_reduce, pdev.broadcast, pdev.all_gather, lambda t: pdev.all_gather(t, 0)],
    ids=["all_reduce", "broadcast", "stack", "concatenate"],
)
def test_a_write_to_a_shared_result_is_applied_once(devices, share, size):
    device, parts = devices(3), parts_of([(size,)] * 3, "int64")
    t = device.pack(parts)
    result, untouched = share(t), share(t)
    before = np.asarray(untouched)
    result += 1
    check(device, result, before + 1)
    result += device.device_ids
    check(device, result, [before + 1 + i for i in range(3)])
    check(device, untouched, before)
    check(device, t, parts)


def test_a_view_outlives_its_base(device):
    t = device.shard(np.arange(8))
    left, right = t[:3], t[1:]
    del t
    left *= 10
    check(device, right, arrays([10, 20, 3], [50, 60, 7]))


@st.composite
def derivations(draw, shape):
    """A function from an array of this shape to a view or a copy of it."""
    index = draw(npst.basic_indices(shape, allow_newaxis=True))
    new_shape = draw(st.sampled_from([(-1,), shape[::-1], (1, *shape)]))
    options = [
        operator.itemgetter(index),
        operator.attrgetter("T"),
        operator.methodcaller("reshape", new_shape),
        operator.methodcaller("copy"),
    ]
    return draw(st.sampled_from(options))


@st.composite
def writes(draw, shape):
    """A function that writes to an array of this shape, given another of the same shape."""
    index = draw(npst.basic_indices(shape, allow_newaxis=True))
    values = distinct(np.empty(shape)[index].shape, "int64", draw(st.integers(1, 99)))

    def assign(x, other):
        x[index] = values

    def add_at_index(x, other):
        x[index] += other[index]

    def subtract_into(x, other):
        np.subtract(1000, other, out=x)

    return draw(st.sampled_from([assign, add_at_index, subtract_into, operator.iadd]))


@settings(max_examples=200)
@given(groups, shapes(min_dims=1), st.sampled_from(["per-device", "replicated", "host"]), st.data())
def test_programs_of_views_and_writes(device, shape, kind, data):
    # A value is a list: the tensor, then the NumPy arrays that it must equal.
    parts = parts_of([shape] * len(device), "int64")
    if kind == "per-device":
        live = [[device.pack(parts), *parts]]
    else:
        device = "host" if kind == "host" else device
        live = [[pdev.asarray(parts[0], device=device), parts[0]]]
    frozen = []

    def pick(values):
        return values[data.draw(st.integers(0, len(values) - 1))]

    def verify(value):
        check(device, value[0], value[1:] if kind == "per-device" else value[1])

    actions = st.sampled_from(["derive", "derive", "write", "write", "compute", "read"])
    for action in data.draw(st.lists(actions, min_size=4, max_size=14)):
        value = pick(live)
        shape = value[1].shape
        if action == "derive":
            derived = list(map(data.draw(derivations(shape)), value))
            (live if isinstance(derived[1], np.ndarray) else frozen).append(derived)
        elif action == "write":
            write = data.draw(writes(shape))
            for x, other in zip(value, pick([v for v in live if v[1].shape == shape])):
                write(x, other)
        elif action == "compute":
            frozen.append([x + 1 for x in value])
        else:
            verify(value)
    for value in live + frozen:
        verify(value)


@pytest.mark.parametrize("staged", [lambda fn: fn, pdev.function], ids=["eager", "traced"])
@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("np.imag(x)[0] = 1", ValueError),
        ("x.imag[1:] += 1", ValueError),
        ("x[x > 0].imag[...] = 1", ValueError),
        ("x.imag = 1", TypeError),
    ],
)
def test_a_real_tensors_imaginary_part_is_read_only(device, staged, source, error):
    def statement(x):
        exec(source, {"np": np, "x": x})

    with pytest.raises(error):
        statement(np.ones(3))
    with pytest.raises(error):
        staged(statement)(device.replicate(np.ones(3)))


def test_a_bound_that_changes_after_the_slice_does_not_move_it(device):
    x, i = device.replicate(np.zeros(5)), np.array(1)
    view = x[i:]
    i += 2
    view[...] = 9
    assert x.tolist() == [0, 9, 9, 9, 9]
