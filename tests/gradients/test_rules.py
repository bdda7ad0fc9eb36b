"""Every rule in the op table: gradients against finite differences, and shapes against NumPy."""

import warnings

import numpy as np
import pytest
from rule_cases import CASES

import parallel_device as pdev
from helpers import check
from pdev_core.autodiff.backward import Backward
from pdev_core.autodiff.rules import Joint
from pdev_core.op import OPS, TRANSFER
from pdev_core.runtime.member import COLLECTIVE

# These have tests of their own.
OTHER_ROLES = (COLLECTIVE, TRANSFER)
OTHER_MODULES = {"pdev_collectives", "moves", "custom", "nn", "sampling", "tracing"}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def gradients_of(function):
    """The gradients of a target whose own slope varies, so that a rule's use of `g` is checked."""

    def gradients(*arguments):
        with pdev.GradientTape() as tape:
            tape.watch(arguments)
            results = [r for r in as_list(function(*arguments)) if r.dtype.kind in "fc"]
        weights = [np.cos(r / 8) for r in results]
        return tape.gradient(results, list(arguments), weights, unconnected="zero")

    return gradients


def check_to_second_order(function, *arguments):
    pdev.check_gradients(function, *arguments)
    pdev.check_gradients(gradients_of(function), *arguments)


def shards(case, rows):
    """Each argument's arrays, one for each device."""
    return [list(parts) for parts in zip(*map(case.arguments, rows))]


@each(CASES)
def test_gradients_to_second_order(case):
    check_to_second_order(case.function, *case.arguments())


@each(CASES[::7])
def test_gradients_on_ragged_shards(device, case):
    """Arguments with no rows are replicated, so that their gradients sum over the devices."""
    arguments = [
        device.replicate(parts[0]) if parts[0].shape == parts[1].shape else device.pack(parts)
        for parts in shards(case, (5, 3))
    ]
    check_to_second_order(case.function, *arguments)


@each([case for case in CASES if not case.is_complex])
def test_values_and_shapes_are_numpys(device, case):
    """In single precision, and without asking the devices for a shape that data does not decide."""
    parts = [[x.astype("float32") for x in argument] for argument in shards(case, (5, 3))]
    results = as_list(case.function(*map(device.pack, parts)))
    assert not case.has_static_shape or all(r._value.spec.shapes is not None for r in results)
    expected = [as_list(case.function(*arrays)) for arrays in zip(*parts)]
    for result, values in zip(results, zip(*expected), strict=True):
        check(device, result, [np.asarray(v, np.result_type(*values)) for v in values])


@each([case for case in CASES if not case.is_complex][::3])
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
    for case in CASES:
        # On the host all shapes are known, so some rules run only on workers.
        place = pdev.asarray if case.has_static_shape else device.replicate
        gradients_of(gradients_of(case.function))(*map(place, case.arguments()))
    with_rules = [op for op in OPS.values() if any(rules_of(op)) and not is_tested_elsewhere(op)]
    assert len(with_rules) > 200
    assert [op.name for op in with_rules if op.name not in visited] == []
