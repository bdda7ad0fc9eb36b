"""`numpy.random`, with NumPy's own numbers for a seed. Large draws become global arrays."""

from typing import Any as _Any

import numpy as _np

from parallel_device._making import drawing as _drawing
from parallel_device._making import on_host as _on_host

__all__ = list(_np.random.__all__)


class _StandsFor(type):
    """NumPy's own generators pass for instances."""

    def __instancecheck__(cls, x: object) -> bool:
        is_ours = cls.__module__ == __name__
        return isinstance(x, cls.__bases__) if is_ours else super().__instancecheck__(x)


def _with_placed_draws(kind: type) -> type:
    names = [name for name in vars(kind) if name[0] != "_" and callable(getattr(kind, name))]
    methods = {name: _drawing(getattr(kind, name)) for name in names}
    return _StandsFor(kind.__name__, (kind,), {**methods, "__module__": __name__})


Generator = _with_placed_draws(_np.random.Generator)
RandomState = _with_placed_draws(_np.random.RandomState)


def default_rng(seed: _Any = None) -> _Any:
    if type(seed) is Generator:
        return seed
    return Generator(_np.random.default_rng(_on_host(seed)).bit_generator)


def __getattr__(name: str) -> _Any:
    found = getattr(_np.random, name)
    if hasattr(_np.random.RandomState, name) and name[0] != "_":
        found = globals()[name] = _drawing(found)
        found.__module__, found.__qualname__ = __name__, name  # Pickle finds it by these.
    return found
