"""Hypothesis writes programs of views, writes, masks, reshapes and products. NumPy judges them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from whole_tools import compare, cut, no_gather  # noqa: F401

import helpers
import parallel_device as pdev
from helpers import distinct

pytestmark = pytest.mark.usefixtures("no_gather")
EXAMPLES = settings(max_examples=1500 if helpers.traces_everything else 150)


def slices(length):
    bound = st.none() | st.integers(-length - 1, length + 1)
    return st.builds(slice, bound, bound, st.sampled_from([None, 1, 2, 3, -1, -2]))


@st.composite
def indices(draw, shape):
    items = [draw(slices(n) | st.integers(-n, n - 1) if n else slices(n)) for n in shape]
    return (
        *items[: draw(st.integers(1, len(shape)))],
        *draw(st.sampled_from([(), (None,), (...,)])),
    )


@st.composite
def same_size(draw, size):
    first = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0] or [0]))
    rest = size // max(first, 1)
    return draw(st.sampled_from([(size,), (first, rest), (rest, 1, first)]))


@st.composite
def statement(draw, names, is_static):
    a, b = (draw(st.sampled_from([n for n, x in names.items() if np.ndim(x)])) for _ in "ab")
    x, new = names[a], f"v{len(names)}"
    axis, index = draw(st.integers(0, x.ndim - 1)), draw(indices(x.shape))
    head, tail = (f"[{':, ' * axis}{rows}]" for rows in (":-1", "1:"))
    lines = [
        f"{new} = {a}[{index}]",
        f"{new} = {a}[{index}] * 2",
        f"{new} = {a}.T",
        f"{new} = np.moveaxis({a}, {axis}, 0)",
        f"{new} = {a}.reshape({draw(same_size(x.size))})",
        f"{new} = {a}.ravel()",
        f"{new} = {a}{tail} - {a}{head}",
        f"{new} = np.roll({a}, {draw(st.integers(-3, 3))}, {axis})",
        f"{new} = np.concatenate([{a}, {a}{tail}], {axis})",
        f"{new} = np.cumsum({a}, {axis}) - {a}.sum({axis}, keepdims=True)",
        f"{new} = np.tensordot({a}, np.sin({a}), ({axis}, {axis}))" if x.ndim < 3 else "pass",
        f"{a}[{index}] = np.sin({b}).sum()",
        f"{a}[{index}] *= 0.5",
        f"{a}{tail} += {a}{head}",
        f"{a}[...] = np.flip({a}, {axis})",
        f"{a}[np.sin(9 * {a}) > 0.1] *= -1",
        f"{a}[np.sin(9 * {a}) > 0.1] = 0.3",
        f"{new} = np.round({a}).argmax() + 0.0" if x.size and not is_static else "pass",
        f"{new} = {a}[np.sin(9 * {a}) > 0.1]" if not is_static else "pass",
    ]
    return draw(st.sampled_from(lines))


def run(lines, x, y):
    names = {"x": x, "y": y}
    for line in lines:
        exec(line, {"np": np}, names)
    return list(names.values())


@st.composite
def programs(draw, is_static=False):
    shape = tuple(draw(st.lists(st.integers(1, 6), min_size=1, max_size=3)))
    arrays = [distinct(shape), distinct(shape[::-1], seed=1)]
    names, lines = {"x": arrays[0].copy(), "y": arrays[1].copy()}, []
    for _ in range(draw(st.integers(1, 7))):
        lines.append(draw(statement(names, is_static)))
        exec(lines[-1], {"np": np}, names)
    device, seed = pdev.ParallelDevice(draw(st.integers(1, 5))), draw(st.integers(0, 999))

    def spread():
        rng = np.random.default_rng(seed)
        return [cut(device, array, rng) for array in arrays]

    return lines, arrays, spread


@EXAMPLES
@given(programs())
def test_eager(program):
    lines, arrays, spread = program
    compare(run(lines, *spread()), run(lines, *map(np.copy, arrays)))


@EXAMPLES
@given(programs(is_static=True))
def test_traced(program):
    lines, arrays, spread = program
    traced, ours, theirs = pdev.function(run), spread(), list(map(np.copy, arrays))
    for _ in range(2):
        compare(traced(tuple(lines), *ours), run(lines, *theirs))


def loss(lines, x, y):
    return sum(np.sum(np.sin(value)) for value in run(lines, x * 1, y * 1))


@EXAMPLES
@given(programs(is_static=True), st.booleans())
def test_gradients(program, is_traced):
    lines, arrays, spread = program
    gradient = pdev.grad(loss, (1, 2))
    is_traced &= not any("] *= -1" in line for line in lines)  # A trace needs that one's length.
    found = (pdev.function(gradient) if is_traced else gradient)(tuple(lines), *spread())
    directions = [distinct(array.shape, seed=2) * 1e-7 for array in arrays]
    ends = [loss(lines, *[a + s * d for a, d in zip(arrays, directions)]) for s in (1, -1)]
    slope = sum(np.sum(np.asarray(g) * d) for g, d in zip(found, directions))
    assert slope / 1e-7 == pytest.approx((ends[0] - ends[1]) / 2e-7, rel=1e-4, abs=1e-4)
