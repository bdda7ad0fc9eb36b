"""Checks of public arguments. Python's own errors for these do not say which one is wrong."""

import math
import operator
from typing import Any


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r:.60}") from None


def seconds(name: str, value: Any) -> float:
    try:
        is_nan = math.isnan(value)  # which takes any real number and, unlike `float`, no text
    except TypeError:
        raise TypeError(f"{name} must be a number of seconds, not {value!r:.60}") from None
    if is_nan:
        raise ValueError(f"{name} must be a number of seconds, not nan")
    return float(value)
