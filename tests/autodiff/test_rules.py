"""Every rule in the op table: gradients against finite differences, and shapes against NumPy."""

import functools
import warnings

import numpy as np
import pytest
import scipy.special
from rule_cases import CASES

import parallel_device as pdev
from helpers import assert_same, check, check_op, program, run_python
from pdev_core.autodiff.backward import Backward
from pdev_core.model.gradients import Joint
from pdev_core.model.op import COLLECTIVE, OPS, TRANSFER

REAL_CASES = [case for case in CASES if not case.is_complex]
# These have tests of their own.
OTHER_ROLES = (COLLECTIVE, TRANSFER)
OTHER_MODULES = {"pdev_collectives", "moves", "custom", "nn", "draws", "tracing"}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def values_and_gradients(function, *arguments):
    """The weights vary too, so that the second order checks a rule's use of its upstream."""
    with pdev.GradientTape() as tape:
        tape.watch(arguments)
        results = [r for r in as_list(function(*arguments)) if r.dtype.kind in "fc"]
    weights = [np.cos(r / 8) for r in results]
    return results, tape.gradient(results, list(arguments), weights, unconnected="zero")


def gradients_of(function):
    return lambda *arguments: values_and_gradients(function, *arguments)[1]


def check_to_second_order(function, *arguments):
    pdev.check_gradients(functools.partial(values_and_gradients, function), *arguments)


def shards(case, rows):
    """Each argument's arrays, one for each device."""
    return [list(parts) for parts in zip(*map(case.arguments, rows))]


@each(CASES)
def test_gradients_to_second_order(case):
    check_to_second_order(case.function, *case.arguments())


@each(CASES[::9])
def test_gradients_on_ragged_shards(device, case):
    """Arguments with no rows are replicated, so that their gradients sum over the devices."""
    arguments = [
        device.replicate(parts[0]) if parts[0].shape == parts[1].shape else device.pack(parts)
        for parts in shards(case, (5, 3))
    ]
    check_to_second_order(case.function, *arguments)


@each(REAL_CASES)
def test_values_and_shapes_are_numpys(device, case):
    """In single precision, and without asking the devices for a shape that data does not decide."""
    parts = [[x.astype("float32") for x in argument] for argument in shards(case, (5, 3))]
    results = as_list(case.function(*map(device.pack, parts)))
    assert not case.has_static_shape or all(r._value.spec.shapes is not None for r in results)
    expected = [as_list(case.function(*arrays)) for arrays in zip(*parts)]
    for result, values in zip(results, zip(*expected), strict=True):
        check(device, result, [np.asarray(v, np.result_type(*values)) for v in values])


@each(REAL_CASES[::7])
def test_an_empty_shard_has_an_empty_gradient(device, case):
    parts = shards(case, (0, 3))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # the mean of nothing, and its like
        try:
            case.function(*[argument[0] for argument in parts])
        except (ValueError, IndexError, ZeroDivisionError):
            parts = shards(case, (4, 3))  # NumPy has no answer to compare with
        found = list(map(device.unpack, gradients_of(case.function)(*map(device.pack, parts))))
    alone = gradients_of(case.function)(*[pdev.asarray(argument[1]) for argument in parts])
    for (first, second), argument, expected in zip(found, parts, alone, strict=True):
        assert first.shape == argument[0].shape
        np.testing.assert_allclose(second, np.asarray(expected), atol=1e-9)


@pdev.function
def traced_eig(a):
    """In a trace, an op of its own decides whether the results are real."""
    return tuple(map(abs, np.linalg.eig(a)))


@pytest.mark.parametrize("a", [[[2.0, 1], [3, 5]], [[1.0, -2], [3, 1]]], ids=["real", "complex"])
def test_eig_in_a_traced_function(device, a):
    pdev.check_gradients(traced_eig, device.replicate(a))


def rules_of(op):
    return [op.gradient.rule] if isinstance(op.gradient, Joint) else list(op.gradient or ())


def is_tested_elsewhere(op):
    functions = [getattr(f, "func", f) for f in (op.kernel, *rules_of(op))]
    names = {name for f in functions for name in str(getattr(f, "__module__", "")).split(".")}
    return op.role in OTHER_ROLES or op.replicated is not None or bool(names & OTHER_MODULES)


def test_every_gradient_in_the_table_has_a_case(device, monkeypatch):
    visited, visit = set(), Backward._visit

    def noting(self, node, *rest):
        visited.add(node.op.name)
        return visit(self, node, *rest)

    monkeypatch.setattr(Backward, "_visit", noting)
    for case in REAL_CASES:
        # On the host all shapes are known, so some rules run only on workers.
        place = pdev.asarray if case.has_static_shape else device.replicate
        gradients_of(gradients_of(case.function))(*map(place, case.arguments()))
    gradients_of(traced_eig)(device.replicate(np.diag([1.0, 2])))
    if np.iscomplexobj(np.linalg.eigvals(np.eye(1))):  # from NumPy 2.5, no call leads to this op
        visited.add("linalg.real_eigen")
    with_rules = [op for op in OPS.values() if any(rules_of(op)) and not is_tested_elsewhere(op)]
    assert len(with_rules) > 200
    assert [op.name for op in with_rules if op.name not in visited] == []


def test_the_walk_catches_a_rule_that_is_slightly_wrong(monkeypatch):
    monkeypatch.setattr(OPS["sinh"], "gradient", (lambda g, _r, x: g * np.cosh(x) * 1.01,))
    with pytest.raises(AssertionError, match="is wrong"):
        check_to_second_order(np.sinh, np.array([0.3, 0.7]))


def test_the_walk_catches_a_rule_that_is_wrong_only_at_second_order(monkeypatch):
    rule = (lambda g, _r, x: g * pdev.stop_gradient(np.cosh(x)),)
    monkeypatch.setattr(OPS["sinh"], "gradient", rule)
    with pytest.raises(AssertionError, match="is wrong"):
        check_to_second_order(np.sinh, np.array([0.3, 0.7]))


def gradient(function, x):
    with pdev.GradientTape() as tape:
        tape.watch(x)
        target = function(x).sum()
    return tape.gradient(target, x)


@pytest.mark.parametrize(
    ("source", "x", "expected"),
    [
        ("np.max(x)", [0.6, 0.6, 0.3], [0.5, 0.5, 0]),
        ("np.min(x, 1)", [[1, 1, 1, 1], [2, 3, 2, 4]], [[0.25] * 4, [0.5, 0, 0.5, 0]]),
        ("np.maximum(x, 1)", [0, 1, 2], [0, 0.5, 1]),
        ("np.minimum(x, x)", [3], [1]),
        ("np.clip(x, 0, 1)", [-1, 0, 0.5, 1, 2], [0, 1, 1, 1, 0]),
        ("x[[0, 0, 2]]", [1, 2, 3], [2, 0, 1]),
        ("x**0", [0, 2], [0, 0]),
        ("x**0.0", [0, 2], [0, 0]),
        ("x**1", [0, 2], [1, 1]),
        ("x ** np.arange(3, dtype='uint8')", [0, 0, 0], [0, 1, 0]),
        ("0.0**x", [1, 2], [0, 0]),
        ("abs(x)", [-2, 0, 2], [-1, 0, 1]),
        ("np.linalg.norm(x)", [0, 0], [0, 0]),
        ("np.linalg.norm(x, 3)", [0, 0], [0, 0]),
        ("np.linalg.norm(x, np.inf)", [0, 0], [0, 0]),
        ("np.linalg.norm(x, axis=1)", [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
        ("np.std(x)", [2, 2], [0, 0]),
        ("np.hypot(x, 0)", [0], [0]),
        ("np.sinc(x)", [0], [0]),
        ("np.prod(x)", [2, 0, 3], [0, 6, 0]),
        ("np.prod(x)", [0, 0, 3], [0, 0, 0]),
        ("np.cumprod(x)", [2, 0, 3], [1, 8, 0]),
        ("np.linalg.det(x)", [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        ("np.linalg.eigvalsh(x)", [[1, 0], [0, 1]], [[1, 0], [0, 1]]),
        ("np.linalg.cholesky(x)[1, 0]", [[1, 9], [0, 1]], [[0, 0], [1, 0]]),
        ("np.logaddexp(x, -np.inf)", [-np.inf, 0], [0, 1]),
        ("np.divide(1, x, out=np.zeros_like(x), where=x != 0)", [0, 2], [0, -0.25]),
        ("np.floor(x) + (x > 0) + np.argmax(x) + x", [0.5, 1.5], [1, 1]),
        ("np.median(x)", [4, 1, 3, 2], [0, 0, 0.5, 0.5]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_where_differences_cannot_judge(device, source, x, expected, dtype):
    function, x = eval(f"lambda x: {source}"), np.array(x, dtype)
    assert_same(gradient(function, pdev.asarray(x)), np.array(expected, dtype))
    check(device, gradient(function, device.pack([x, x])), [np.array(expected, dtype)] * 2)


def test_an_infinite_slope_does_not_reach_the_loser_of_a_maximum():
    with np.errstate(divide="ignore"):
        found = gradient(lambda x: np.sqrt(np.maximum(x, 0)), pdev.asarray([-1.0, 4.0]))
    assert_same(found, [0, 0.25])


@pytest.mark.parametrize(
    "source",
    [
        "np.tanh(x @ x.T) ** 2",
        "2**x / 3",
        "x**2.5",
        "np.maximum(x, 0.5).mean(0)",
        "x.max(1) * x.std()",
        "np.linalg.norm(np.linalg.svd(x).S)",
        "abs(np.fft.irfft(np.fft.rfft(x)))",
    ],
)
def test_single_precision_is_never_widened_on_the_way(device, source):
    x = device.shard(np.arange(1, 21, dtype="float32").reshape(5, 4) ** 2 / 400)
    with pdev.GradientTape() as outer:
        outer.watch(x)
        gradient(eval(f"lambda x: {source}"), x)
    dtypes = {result.spec.dtype.name for node in outer._log.nodes for result in node.results}
    assert dtypes - {"complex64"} == {"float32"}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.pad(x, 1, "mean"), "pad with mode='mean'"),
        (lambda x: np.quantile(x, x[0]), "the q of quantile"),
        (lambda x: np.interp(x, x, x, period=2), "interp with a period"),
        (lambda x: scipy.special.gammainc(x, 1), "scipy.special.gammainc"),
        (lambda x: scipy.special.spence(x), "spence"),
        (lambda x: np.add.reduceat(x, [0]), "add.reduceat"),
        (lambda x: x.ravel("K"), "memory layout"),
    ],
)
def test_a_form_with_no_gradient_says_so(function, message):
    with pytest.raises(pdev.GradientError, match=message):
        gradient(function, pdev.asarray([0.25, 0.5]))


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("np.linalg.inv(x)", np.linalg.LinAlgError, "square"),
        ("np.linalg.solve(x @ x.T, x.T)", ValueError, "70 is different from 50"),
        ("np.dot(x, x)", ValueError, r"\(50,70\)"),
        ("np.einsum('ij,ij', x, x.T)", ValueError, "broadcast"),
        ("np.tensordot(x, x, 1)", ValueError, "mismatch"),
        ("np.take_along_axis(x, x.T.argsort(), 1)", IndexError, "mismatch"),
        ("np.partition(x, 70)", ValueError, "out of bounds"),
        ("np.repeat(x, [1, 2], 0)", ValueError, "broadcast"),
        ("np.pad(x, -1)", ValueError, "negative"),
        ("np.fft.fft(x, 0)", ValueError, "data points"),
        ("x.sum(where=x.T > 0)", ValueError, "broadcast"),
    ],
)
def test_wrong_shapes_raise_at_the_line(device, source, error, message):
    with pytest.raises(error, match=message):
        eval(source, {"np": np, "x": device.replicate(np.ones((50, 70)))})
    device.synchronize()


@each([case for case in REAL_CASES if case.has_static_shape and "out=" not in case.name][::7])
def test_integers_give_what_numpy_gives(device, case):
    parts = [[np.asarray(3 * x).astype("int16") for x in each] for each in shards(case, (5, 3))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        check_op(device, case.function, *parts, may_fail=True)
        device.synchronize()


def test_a_reduction_never_uses_its_input_as_scratch(device):
    parts = [np.array([3.0, 1, 2]), np.array([9.0, 8])]
    x = device.pack(parts) + 0
    np.median(x, overwrite_input=True)
    check(device, x, parts)


def test_the_table_loads_no_optional_module():
    source = """
        import sys
        pdev.asarray([1.0]).sum()
        print(*sys.modules)
    """
    loaded = set(run_python("-c", program(source)).stdout.split())
    assert not loaded & {"numpy.fft", "numpy.random", "scipy"}
