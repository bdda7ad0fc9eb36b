"""The tables of the op tests, traced. The eager call is the judge, as NumPy is its judge there.

A sample runs by default, and all of them with --slow.
"""

import re

import numpy as np
import pytest

import parallel_device as pdev
from autodiff import rule_cases
from collectives import test_collectives
from eager import test_writes
from helpers import check, is_in_sample, parts_of
from ops import test_nn, test_ops, test_random
from pdev_core.base.trees import flatten

# NumPy warns from inside pickle, as it looks for the module of some of SciPy's ufuncs.
pytestmark = pytest.mark.filterwarnings("ignore:numpy.core is deprecated")

UNSAVED = r"special\.|^np\.(nonzero|unique|histogram|where\(x > 0\))"  # no ops of our own
ROWS = [(3, 4), (2, 4)]
CASES = {}  # a function of tensors, and each argument's parts


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def with_gradients(fn):
    def both(*arguments):
        with pdev.GradientTape() as tape:
            tape.watch(arguments)
            results = [r for r in flatten(fn(*arguments))[0] if r.dtype.kind in "fc"]
        weights = [np.cos(r / 8) for r in results]
        return results, tape.gradient(results, list(arguments), weights, unconnected="zero")

    return both


def statement(source):
    return lambda x, y: exec(source, {"np": np, "x": x, "y": y})


for source in lines(test_ops.EXPRESSIONS):
    CASES[source] = eval(f"lambda x, y: {source}"), [parts_of(ROWS, seed=s) for s in (0, 1)]
for source in lines(test_writes.STATEMENTS):
    for rows in (4, 40_000):
        parts = [parts_of([(rows, 4), (rows - 1, 4)], seed=s) for s in (0, 1)]
        CASES[f"{source}, {rows} rows"] = statement(source), parts
for case in rule_cases.CASES:
    if "real_if_close" in case.name:
        continue  # the data decides its dtype, and it has no op
    parts = [list(some) for some in zip(*map(case.arguments, (5, 3)))]
    CASES[f"gradient of {case.name}"] = with_gradients(case.function), parts
for name, (fn, _) in test_nn.CASES.items():
    CASES[f"nn {name}"] = with_gradients(fn), [parts_of([(2, 5, 4, 3), (1, 5, 4, 3)])]
for fn in test_collectives.SERIAL:
    options = test_collectives.required_options(fn, 2)
    CASES[fn.__name__] = (
        with_gradients(lambda x, fn=fn, options=options: fn(x, **options) * 1.0),
        [parts_of([(3, 4)] * 2)],
    )
for name in ("sum", "mean", "var", "std", "min", "max", "argmin", "argmax"):
    for axis in (None, 0):
        fn = getattr(pdev, f"global_{name}")
        CASES[f"global_{name} {axis}"] = (
            with_gradients(lambda x, fn=fn, axis=axis: fn(x, axis) * 1.0),
            [parts_of(ROWS)],
        )


def sample(names, one_in):
    return [name for name in names if is_in_sample(str(name), one_in)]


def check_against_eager(device, staged, fn, parts):
    """Twice, with other values, so that the second call meets the first one's buffers."""
    for scale in (1, 0.9):
        ours, theirs = ([device.pack([p * scale for p in some]) for some in parts] for _ in "ab")
        found, expected = flatten((staged(*ours), *ours))[0], flatten((fn(*theirs), *theirs))[0]
        for a, b in zip(found, expected, strict=True):
            check(device, a, np.asarray(b) if b.replicated else device.unpack(b))


@pytest.mark.parametrize("name", sample(CASES, 8))
def test_traced(device, name):
    fn, parts = CASES[name]
    check_against_eager(device, pdev.function(fn), fn, parts)


@pytest.mark.parametrize(
    "name", sample([name for name in CASES if not re.search(UNSAVED, name)], 19)
)
def test_saved(device, name):
    fn, parts = CASES[name]
    pdev.function(fn).trace(*map(device.pack, parts)).save("memory://every_op")
    with device:
        loaded = pdev.load_function("memory://every_op")
    check_against_eager(device, loaded, fn, parts)


@pytest.mark.parametrize("name", sample(CASES, 23))
def test_from_specs(device, name):
    """Some functions need a length that is not known, and must say so."""
    fn, parts = CASES[name]
    specs = [
        pdev.TensorSpec([m if m == n else None for m, n in zip(a.shape, b.shape)], a.dtype)
        for a, b in parts
    ]
    try:
        graph = pdev.function(fn).trace(*specs)
    except pdev.TraceError as error:
        assert "TensorSpec" in str(error) and not name.startswith(("nn", "global"))
        pytest.skip(str(error))
    check_against_eager(device, graph, fn, parts)


DRAWS = list(test_random.every_call())


@pytest.mark.parametrize("index", sample(range(len(DRAWS)), 8))
@pytest.mark.parametrize("replicated", [False, True])
def test_draws(device, index, replicated):
    ours, theirs = (test_random.make(device, replicated=replicated) for _ in "ab")
    traced = pdev.function(DRAWS[index])
    check_against_eager(device, lambda: traced(ours), lambda: DRAWS[index](theirs), [])
