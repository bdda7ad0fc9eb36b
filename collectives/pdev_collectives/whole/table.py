"""Rules for single ops and functions, where their forms do not say enough.

A rule takes the op's inputs and attributes, or the function's arguments. It is tried before the
general ones, and may decline by returning NotImplemented.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
WRITE_RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str, writes: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        (WRITE_RULES if writes else RULES).update(dict.fromkeys(names, function))
        return function

    return register


def try_rule(function: Callable[..., Any] | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """A rule also declines the calls that its signature does not take."""
    if function is None:
        return NotImplemented
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:
            return NotImplemented
        raise
