"""The caller's `np.errstate`, in a form that can be sent with an op."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.base.sites import warn_for_op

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


class _AtUsersLine:
    def write(self, message: str) -> None:
        warn_for_op(message.removeprefix("Warning: ").rstrip(), RuntimeWarning)


@functools.lru_cache(64)
def _logging(state: object) -> object:
    modes = np.geterr()
    if {"call", "log"} & set(modes.values()):  # The user has a handler of their own.
        return _errstate.get()
    logged: dict[str, Any] = {kind: "log" for kind, mode in modes.items() if mode == "warn"}
    with np.errstate(call=_AtUsersLine(), **logged):
        return _errstate.get()


def warning_the_user(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a kernel in the caller. NumPy would put its floating-point warnings at our own line."""
    token = _errstate.set(_logging(_errstate.get(None)))
    try:
        return kernel(*args, **kwargs)
    finally:
        _errstate.reset(token)
