"""Which ufuncs are machine instructions, and where NumPy keeps its loops for the others.

Only operations that IEEE 754 or two's complement defines exactly are instructions. All else is a
call of NumPy's own inner loop, which has NumPy's bits by construction.
"""

from __future__ import annotations

import ctypes
import functools
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import DType, private_part
from pdev_core.fusion.nodes import UnfusibleError

COMPARISONS = {
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}
# For each ufunc, the kinds of dtype for which it is an instruction or a few.
_KINDS = {
    **dict.fromkeys([*COMPARISONS, "add", "multiply", "absolute"], "biuf"),
    **dict.fromkeys(["subtract", "negative", "positive", "square", "conjugate"], "iuf"),
    **dict.fromkeys(["divide", "reciprocal", "sqrt", "isnan"], "f"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor", "invert"], "biu"),
    **dict.fromkeys(["logical_and", "logical_or", "logical_xor", "logical_not"], "b"),
    # Of two zeros, x86 gives the second.
    **dict.fromkeys(["maximum", "minimum"], "biuf" if platform.machine() == "x86_64" else "biu"),
}
_GETFPERR = 28  # Its place in the table of NumPy's C API for ufuncs.


def has_instruction(ufunc: np.ufunc, inputs: Sequence[DType]) -> bool:
    kinds = _KINDS.get(ufunc.__name__, "") if _is_numpys(ufunc) else ""
    return inputs[0].kind in kinds and all(dtype == inputs[0] for dtype in inputs)


def can_cast(source: DType, target: DType) -> bool:
    if "c" in (source.kind, target.kind):  # A complex number is only made of its real part.
        return source == target or source.char == target.char.lower()
    is_defined = target.kind == "i" and target.itemsize >= 4
    return source.kind != "f" or target.kind in "fb" or is_defined


def numpys_private(name: str) -> Any:
    if (found := private_part(name, "fewer ops are compiled")) is None:
        raise UnfusibleError(f"NumPy has no {name}")
    return found


def _is_numpys(ufunc: np.ufunc) -> bool:
    return getattr(numpys_private("_core.umath"), ufunc.__name__, None) is ufunc


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, which is part of NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
    )


@functools.cache
def inner_loop(ufunc: np.ufunc, dtypes: tuple[DType, ...]) -> tuple[int, int]:
    """The address of the loop for these inputs and result, and its last argument."""
    may_raise = ufunc is np.power and dtypes[0].kind != "f"
    if _is_numpys(ufunc) and not may_raise and (ufunc is np.matmul or not ufunc.signature):
        table = _Ufunc.from_address(id(ufunc))
        for place, types in enumerate(ufunc.types):
            if tuple(map(np.dtype, types.replace("->", ""))) == dtypes and table.functions[place]:
                return table.functions[place], (table.data[place] if table.data else 0) or 0
    raise UnfusibleError(f"{ufunc.__name__} has no loop to call")


@functools.cache
def flag_reader() -> int:
    """The address of `PyUFunc_getfperr`, which returns the floating-point flags and clears them."""
    signature: Any = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    unwrap = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_GetPointer", ctypes.pythonapi))
    capsule = numpys_private("_core._multiarray_umath._UFUNC_API")
    return int(ctypes.cast(unwrap(capsule, None), ctypes.POINTER(ctypes.c_void_p))[_GETFPERR])
