"""xarray's objects, whose data becomes global arrays and whose labels stay."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pdev_core.base.arguments import integer


def is_labelled(x: Any) -> bool:
    return type(x).__module__.partition(".")[0] == "xarray" and hasattr(x, "dims")


def dimension(x: Any, axis: Any) -> Any:
    dims = list(x.dims)
    if not isinstance(axis, str):
        return dims[integer("axis", axis)] if dims else None
    if axis not in dims:
        raise ValueError(f"there is no dimension {axis!r}: the dimensions are {dims}")
    return axis


def map_variables(function: Callable[[Any], Any], x: Any) -> Any:
    """A `DataArray` or `Dataset` with `function(variable)` as the data of each data variable."""
    if hasattr(x, "data_vars"):
        return x.copy(deep=False, data={name: function(one.variable) for name, one in x.items()})
    return x.copy(deep=False, data=function(getattr(x, "variable", x)))


def data_in(x: Any) -> list[Any]:
    return [one.data for one in x.values()] if hasattr(x, "data_vars") else [x.data]
