"""Other libraries' arrays, such as frames, where they meet ours in arithmetic or as an index."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from pdev_core.base.sites import frames, is_library, package_of, warn

_PANDAS_PRIORITY = 5000  # It is above that of pandas' own types.


def _is_called_by_pandas(name: str) -> bool:
    """Whether one of its two innermost functions has this name, with no other code in between."""
    callers = itertools.islice((frame for frame in frames() if not is_library(frame)), 2)
    return any(package_of(x) == "pandas" and x.f_code.co_name == name for x in callers)


def pandas_priority() -> int:
    """`frame + t` comes to us. `frame += t` must not, since pandas cannot leave that to others."""
    return 0 if _is_called_by_pandas("_inplace_method") else _PANDAS_PRIORITY


def refuse_mask_as_positions(own: Any, wanted: Any) -> None:
    """These are the dtypes of a conversion to a NumPy array."""
    if own.kind == "b" and wanted == np.intp and _is_called_by_pandas("take"):
        raise TypeError(
            "pandas knows a mask only as an array of its own or NumPy's, and would take this one "
            "for the positions 0 and 1. Pass np.asarray(mask)."
        )


def warn_of_lost_type(other: Any) -> None:
    warn(
        f"this gives a tensor, where NumPy would give the other operand's {type(other).__name__}. "
        "So any labels or units are lost, and its methods are NumPy's, which do not skip NaN. Pass "
        "np.asarray of the tensor for that type, or of the other operand for a tensor."
    )
