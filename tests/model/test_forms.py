"""What each op's form says of its axes, judged by its own kernel on pieces of NumPy's arrays."""

import contextlib
import warnings

import numpy as np
import pytest

import parallel_device as pdev
from autodiff.rule_cases import CASES
from helpers import assert_same, distinct, run_python
from pdev_collectives.ops.statistics import root
from pdev_core.eager import dispatch
from pdev_core.model import forms
from pdev_core.model.forms import Kind
from pdev_core.model.op import COMPUTE, OPS, Op

X, IMAGES, FILTERS = distinct((3, 4, 5)), distinct((2, 5, 4, 3)), distinct((2, 2, 3, 4))
LABELS = np.arange(12).reshape(3, 4) % 5
nn = pdev.nn

# What the cases of the gradient rules leave out. Each takes X, IMAGES and FILTERS.
OTHER_CALLS = [
    *(
        lambda x, *_, name=name: [getattr(np, name)(x, axis=axis) for axis in (-2, None)]
        for name in "argmax argmin nanargmax nanargmin count_nonzero any all argsort".split()  # noqa: SIM905
    ),
    *(
        lambda x, *_, name=name: getattr(np, name)(x, axis=(0, 2), where=X[0] > -9)
        for name in ("any", "all", "sum", "prod", "mean", "var", "std", "nansum", "nanmean")
    ),
    *(
        lambda x, *_, name=name: getattr(np, name)(x)
        for name in "fix iscomplex isreal isneginf isposinf round zeros_like ones_like".split()  # noqa: SIM905
    ),
    lambda x, *_: (np.isclose(x, x[0]), np.argpartition(x, 1, 1), np.linalg.matrix_rank(x)),
    lambda x, *_: (np.digitize(x, [0, 1]), np.searchsorted(np.arange(3), x), x.byteswap()),
    lambda x, *_: (x == "a", x != "a", x.view(np.int64), pdev.stop_gradient(x), x.imag),
    lambda x, *_: (x[:, 1], x[..., None, 1:], x[1:, :, ::-1], x[pdev.asarray(1)], x[None][0]),
    lambda x, *_: (np.take(x, [[0, 1]] * 3, 1), np.quantile(x, [0.1, 0.5], 1, keepdims=True)),
    lambda x, *_: (np.dot(x, x.mT), np.einsum("...ij,kij", x, x), x @ x[0, 0], x[0, :, 0] @ x),
    lambda x, *_: (nn.relu(x), nn.gelu(x), nn.sigmoid(x), nn.bias_add(x, x[0, 0])),
    lambda x, *_: (nn.softmax(x, 1), nn.log_softmax(x), nn.logsumexp(x, 0), nn.layer_norm(x)),
    lambda x, *_: (nn.sparse_softmax_cross_entropy(x, LABELS), nn.one_hot(LABELS, 5, axis=1)),
    lambda x, *_: (root(x * x), np.isin(x, x[0, 0])),
    lambda x, *_: (pdev.div_no_nan(x, x[0]), pdev.per_device(x), pdev.identity_n(x)),
    lambda _, images, w: (nn.conv2d(images, w), nn.max_pool(images, 2), nn.avg_pool(images, 2)),
]


def results_of(op, inputs, attrs):
    results = op.kernel(*inputs, **attrs)
    return list(map(np.asarray, results if op.results else [results]))


def cut(x, labels, label, part):
    """A length of 1 is broadcast, and so is not cut."""
    if label not in labels:
        return x
    return x[tuple(part if c == label and n > 1 else slice(None) for c, n in zip(labels, x.shape))]


def check_form(op, inputs, attrs):
    results = results_of(op, inputs, attrs)
    ranks = tuple(map(np.ndim, inputs)), tuple(map(np.ndim, results))
    axes = op.form.axes(*ranks, attrs)
    assert tuple(tuple(map(len, side)) for side in axes) == ranks, op.name
    pairs = [pair for x, labels in zip(inputs, axes.inputs) for pair in zip(labels, np.shape(x))]
    for label in {label for label, length in pairs if length > 1} - {forms.WHOLE}:
        first, rest = (
            [cut(x, labels, label, part) for x, labels in zip(inputs, axes.inputs)]
            for part in (slice(1), slice(1, None))
        )
        if label in "".join(axes.results):
            for piece, whole, labels in zip(results_of(op, rest, attrs), results, axes.results):
                expected = cut(whole, labels, label, slice(1, None))
                assert_same(piece, expected)
        elif op.form.kind is Kind.CONTRACTION:
            total = results_of(op, first, attrs)[0] + results_of(op, rest, attrs)[0]
            assert_same(total, results[0])
        else:
            assert op.form.kind is Kind.REDUCTION, (op.name, axes)


def gradients(function, *arguments):
    with pdev.GradientTape() as tape:
        tape.watch(arguments)
        results = function(*arguments)
        results = results if isinstance(results, tuple | list) else [results]
        squares = [x * x for x in results if x.dtype.kind == "f"]
    with contextlib.suppress(pdev.GradientError):
        return tape.gradient(squares, list(arguments), unconnected="zero")
    return list(arguments)


def call_ufuncs(x):
    for ufunc in {u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature}:
        for given in (x, (x * 3).astype(int) % 3 + 1, x > 0, x.astype(int).astype("m8[s]")):
            with contextlib.suppress(TypeError):
                ufunc(*[given, given[0]][: ufunc.nin])
            for method in (ufunc.reduce, ufunc.accumulate):
                with contextlib.suppress(TypeError, ValueError):
                    method(given, axis=1)


def test_every_form_is_true_of_its_kernel(monkeypatch):
    checked, run = set(), dispatch._run_in_caller

    def checking(op, device, operands, attrs):
        results = run(op, device, operands, attrs)
        if op.role == COMPUTE:
            check_form(op, dispatch.host_arrays(operands), attrs)
            checked.add(op.name)
        return results

    monkeypatch.setattr(dispatch, "_run_in_caller", checking)
    calls = [(case.function, case.arguments()) for case in CASES if not case.is_complex]
    calls += [(function, (X, IMAGES, FILTERS)) for function in OTHER_CALLS]
    with warnings.catch_warnings(action="ignore"):
        for function, arguments in calls:
            gradients(lambda *xs, f=function: gradients(f, *xs), *map(pdev.asarray, arguments))
        call_ufuncs(pdev.asarray(X))
    claims = {op.name for op in OPS.values() if op.role == COMPUTE and op.form != forms.OPAQUE}
    assert len(claims) > 300
    # NumPy has no loop for these, whose results have another dtype than their inputs.
    assert claims - checked <= {"ldexp.accumulate"}


@pytest.mark.parametrize(
    ("kernel", "form"),
    [
        (lambda x: np.cumsum(x).reshape(x.shape), forms.along(0)),
        (lambda x: np.sort(x, 0), forms.along(-1)),
        (lambda x: x - x.mean(), forms.ELEMENTWISE),
        (lambda x: x.max(1), forms.subscripts("ijk->ik", Kind.CONTRACTION)),
    ],
)
def test_a_false_form_is_caught(kernel, form):
    with pytest.raises(AssertionError):
        check_form(Op("false", kernel, form), [X], {})


@pytest.mark.parametrize(
    ("name", "ranks", "attrs", "labels", "along"),
    [
        ("add", ((3, 1), (3,)), {}, "abc,c->abc", ()),
        ("sum", ((3,), (1,)), {"axis": (-1, 0)}, "abc->b", (0, 2)),
        ("sum", ((2,), (2,)), {"axis": -1, "keepdims": True}, "ab->a_", (1,)),
        ("cumsum", ((2,), (2,)), {"axis": -2}, "_b->_b", (0,)),
        ("sort", ((2,), (2,)), {}, "a_->a_", (1,)),
        ("moveaxis", ((3,), (3,)), {"source": 0, "destination": -1}, "abc->bca", ()),
        ("slice", ((3,), (3,)), {"pattern": (0, None, slice(None))}, "_ab->_ab", (0,)),
        ("matmul", ((3, 1), (2,)), {}, "aij,j->ai", (2,)),
        ("linalg.svd", ((3,), (3, 2, 3)), {}, "a__->a__,a_,a__", (1, 2)),
    ],
)
def test_a_form_keeps_all_the_axes_that_it_can(name, ranks, attrs, labels, along):
    axes = OPS[name].form.axes(*ranks, attrs)
    assert ("->".join(map(",".join, axes)), axes.along) == (labels, along)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.matmul(x, x, axes=[(0, 1)] * 3),
        lambda x: np.roll(x, (1, 1), (1, -2)),
        lambda x: np.linalg.norm(x, axis=np.True_),
        lambda x: np.sum(x, axis=np.array(1)),
    ],
)
def test_unusual_axes_are_traced(device, call):
    x = distinct((3, 3, 3))
    assert_same(pdev.function(call)(device.replicate(x)), call(x))


def test_an_array_among_the_attributes_makes_a_call_opaque():
    assert OPS["nan_to_num"].form.axes((2,), (2,), {"nan": np.ones(3)}) == (("__",), ("__",))


def test_no_two_ops_have_one_name():
    source = """
from pdev_core.model import op

class Table(dict):
    def __setitem__(self, name, value):
        assert name not in self, name
        super().__setitem__(name, value)

op.OPS = Table()
import parallel_device as pdev
[getattr(pdev, name) for name in dir(pdev)]
print(len(op.OPS))
"""
    assert int(run_python("-c", source).stdout) > 400
