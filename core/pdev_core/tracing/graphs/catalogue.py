"""The ops and the sorts of value that a saved graph can name. A file can bring no others."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pdev_core.base.trees import Slot
from pdev_core.model.attributes import Dimension, PerDevice
from pdev_core.model.op import OPS, Op
from pdev_core.model.program import GUARD, MACROS, scalar_op
from pdev_core.ops import fallback, ufunc_methods
from pdev_core.tracing.capture.templates import Given, ViewOf
from pdev_core.tracing.control import conditional, loop, remat  # noqa: F401 (they declare ops)
from pdev_core.tracing.graphs.abstract import CHECK_SHAPE, GRADIENT, NUMPY

_OPERATORS = "add sub mul truediv floordiv mod pow lt gt le ge eq ne neg pos abs truth and_ or_"

# For each tag: its class, how to write one in simpler values, and how to make it of those again.
TAGS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, float.__repr__, float),
    "complex": (complex, complex.__repr__, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "slice": (slice, lambda x: [x.start, x.stop, x.step], lambda parts: slice(*parts)),
    "ellipsis": (type(...), lambda _: None, lambda _: ...),
    "per_device": (PerDevice, lambda x: list(x.values), PerDevice),
    "dimension": (Dimension, lambda x: [x.value, x.axis], lambda parts: Dimension(*parts)),
    "slot": (Slot, lambda x: x.index, Slot),
    "given": (Given, lambda x: x.place, Given),
    "view": (ViewOf, list, ViewOf._make),
    "tuple": (tuple, list, tuple),  # It comes after the named tuples that have tags of their own.
}


def _ops_named(name: str) -> Iterator[Op]:
    yield from (GUARD, CHECK_SHAPE, GRADIENT, NUMPY, scalar_op(int), scalar_op(round))
    yield from MACROS.values()
    if name in _OPERATORS.split():
        yield scalar_op(getattr(operator, name))
    if name in OPS:
        yield OPS[name]
    # A variant is named after its ufunc, as in "add.at" and "add with where=".
    ufunc = getattr(OPS.get(name.replace(".", " ").partition(" ")[0]), "kernel", None)
    if isinstance(ufunc, np.ufunc):
        yield from ufunc_methods.variants(ufunc)
        yield scalar_op(ufunc)
    yield from fallback.ops_named(name)


@functools.lru_cache(4096)
def find_op(name: str, role: str) -> Op | None:
    """After "numpy.", a name means NumPy's own function, even if the table has such an op."""
    plain = name.removeprefix("numpy.")
    ops = _ops_named(name) if plain == name else fallback.ops_named(plain)
    return next((op for op in ops if (op.name, op.role) == (plain, role)), None)
