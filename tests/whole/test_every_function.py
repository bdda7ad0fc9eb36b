"""The tables of the tensors' tests, on global arrays. Serial NumPy is the judge of values, and the
same function on the host that of gradients, which finite differences judge in turn."""

import re

import numpy as np
import pytest
from whole_tools import compare, cut, layouts, quietly

import parallel_device as pdev
from autodiff import rule_cases
from eager import test_writes
from helpers import distinct, is_in_sample
from numpy_api import test_numpy_dispatch as tables
from ops import test_nn, test_ops
from pdev_core.base.trees import leaves_of

pytestmark = pytest.mark.filterwarnings("ignore:numpy.core is deprecated")


def spread(variables, device, rng):
    return {name: cut(device, array, rng) for name, array in variables.items()}


@tables.each_line(
    tables.UFUNCS, tables.METHODS, tables.INDEXING, tables.FUNCTIONS, tables.TEXT_AND_DATES
)
def test_snippets(snippet):
    expected = quietly(tables.outcome, snippet, tables.inputs(0))
    for device, rng in layouts(snippet):
        variables = spread(tables.inputs(0), device, rng)
        quietly(lambda: compare(tables.outcome(snippet, variables), expected))  # noqa: B023


@tables.each_line(tables.MISTAKES)
def test_mistakes_raise_what_numpy_does_and_change_nothing(snippet):
    with pytest.raises(Exception) as expected:
        tables.outcome(snippet, tables.inputs(0))
    for device, rng in layouts(snippet):
        variables = spread(tables.inputs(0), device, rng)
        with pytest.raises(expected.type):
            tables.outcome(snippet, variables)
            device.synchronize()
        compare(list(variables.values()), list(tables.inputs(0).values()))


@tables.each_line(test_ops.EXPRESSIONS, test_writes.STATEMENTS)
def test_expressions_and_writes(snippet):
    def inputs():
        return {"x": distinct((5, 4)), "y": distinct((5, 4), seed=1)}

    snippet = snippet.strip().replace("slogdet(x @ y.T)", "slogdet(x.T @ y)")  # Not singular.
    expected = tables.outcome(snippet, inputs())
    for device, rng in layouts(snippet):
        compare(tables.outcome(snippet, spread(inputs(), device, rng)), expected)


def with_gradients(fn):
    def both(*arguments):
        with pdev.GradientTape() as tape:
            tape.watch(arguments)
            results = [r for r in leaves_of(fn(*arguments)) if r.dtype.kind in "fc"]
        weights = [np.cos(r / 8) for r in results]
        return results, tape.gradient(results, list(arguments), weights, unconnected="zero")

    return both


def check_gradients(name, fn, arrays, may_trace=True):
    both = with_gradients(fn)
    expected = [[x.numpy() for x in some] for some in both(*map(pdev.asarray, arrays))]
    for device, rng in layouts(name, 1):
        given = [cut(device, array, rng, place > 0) for place, array in enumerate(arrays)]
        results, gradients = both(*given)
        compare((results, gradients), expected)
        assert list(map(type, gradients)) == list(map(type, given))
        if may_trace and is_in_sample(name, 4):
            compare(pdev.function(both)(*given), expected)


# NumPy's own `arctan2.reduce` and `power.reduce` are wrong along an axis that is contiguous.
CASES = [x for x in rule_cases.CASES if not re.search(r"(arctan2|power)\.reduce", x.name)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_gradients(case):
    may_trace = case.has_static_shape and "real_if_close" not in case.name
    check_gradients(case.name, case.function, case.arguments(5), may_trace)


@pytest.mark.parametrize("name", test_nn.CASES)
def test_the_ops_of_nn(name):
    check_gradients(name, test_nn.CASES[name][0], [distinct((3, 5, 4, 3))])
