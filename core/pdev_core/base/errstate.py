"""The caller's `np.errstate`, in a form that can be sent with an op."""

from __future__ import annotations

import contextvars
from typing import Any

import numpy as np

ErrorModes = tuple[tuple[str, str], ...]  # The items of `np.geterr()`.


def _find_errstate() -> contextvars.ContextVar[Any]:
    with np.errstate():
        return next(iter(contextvars.copy_context()))


# Where NumPy keeps `np.errstate`. Seeing that it is unset is much faster than `np.geterr`.
_errstate = contextvars.Context().run(_find_errstate)


def error_modes() -> ErrorModes | None:
    """None if `np.errstate` is not in use. A worker cannot call handlers, so it warns instead."""
    if _errstate.get(None) is None:
        return None
    modes = np.geterr().items()
    return tuple((kind, "warn" if mode in ("call", "log") else str(mode)) for kind, mode in modes)


def errstate(modes: ErrorModes | None) -> np.errstate:
    """A context, or a decorator, that sets these modes."""
    settings: dict[str, Any] = dict(modes or ())
    return np.errstate(**settings)
