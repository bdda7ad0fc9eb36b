"""NumPy's whole namespace, for a program that changes only its import.

Only what makes arrays differs. Large results are global arrays, on the scope's parallel device or
else on one that has every core. Small ones are NumPy's own, or under a tape or a trace tensors.
"""

import sys as _sys
from typing import Any as _Any

import numpy as _np

from parallel_device import _making
from parallel_device.numpy import random as random

globals().update(_making.MAKERS)
__all__ = list(_np.__all__)

for _name in ("linalg", "fft", "lib", "ma", "polynomial", "testing", "typing", "exceptions"):
    # So that `from parallel_device.numpy.linalg import norm` works.
    _sys.modules[f"{__name__}.{_name}"] = _making.forwarding(f"{__name__}.{_name}", _name)


def __getattr__(name: str) -> _Any:
    return getattr(_np, name)


def __dir__() -> list[str]:
    return dir(_np)
