"""Attributes of ops that are not one plain value on every device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from pdev_core.base.trees import substitute
from pdev_core.model.values import Value


class Dimension:
    """An op's attribute that is the length of an axis, in a trace that does not know it."""

    def __init__(self, value: Value, axis: int) -> None:
        self.value, self.axis = value, axis

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ((self.value.id, self.axis),)  # only ever pickled for a cache's key


class PerDevice:
    """An op's attribute that has one value for each device, such as a ragged dimension."""

    __slots__ = ("values",)

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = tuple(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return PerDevice, (self.values,)


def per_rank(values: Iterable[Any]) -> Any:
    """The one value if all are equal, else a `PerDevice` of them."""
    values = tuple(values)
    return values[0] if values.count(values[0]) == len(values) else PerDevice(values)


def localize(attrs: Any, rank: int) -> Any:
    """Attributes as device `rank` sees them."""
    return substitute(attrs, PerDevice, lambda attr: attr.values[rank])


_PLAIN = frozenset([int, float, bool, str, type(None)])


def are_plain(attrs: dict[str, Any]) -> bool:
    return _PLAIN.issuperset(map(type, attrs.values()))


def frozen_attrs(attrs: dict[str, Any]) -> dict[str, Any]:
    """Attributes to keep for later, with copies of the arrays and lists that a user may change."""
    return (
        attrs if are_plain(attrs) else cast(dict[str, Any], substitute(attrs, np.ndarray, np.copy))
    )
