"""Float arguments while tracing. They stay inputs, so a new learning rate needs no new trace.

Arithmetic on one is recorded, and the caller repeats it in Python at each call. Whatever needs a
real answer (`if lr > 0`, `math.sqrt(lr)`) gets it, and leaves a *guard*: the trace then serves only
the calls that give the same answer.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from pdev_core.base.trees import substitute

_PLAIN = (bool, int, float, complex, np.number, np.bool_)


class TraceOfScalar(Protocol):
    is_open: bool

    def no_data_error(self) -> Exception: ...
    def add_scalar(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any: ...
    def apply_ufunc(self, ufunc: np.ufunc, inputs: Sequence[Any]) -> Any: ...
    def pin(self, scalar: Scalar) -> Any: ...


def _arithmetic(function: Callable[..., Any], ufunc: np.ufunc) -> tuple[Any, Any]:
    def combine(self: Scalar, *operands: Any) -> Any:
        if all(isinstance(x, (*_PLAIN, Scalar)) for x in operands):
            return self.trace.add_scalar(function, operands)
        return ufunc(*operands) if np.ndarray in map(type, operands) else NotImplemented

    return (
        lambda self, *other: combine(self, self, *other),
        lambda self, other: combine(self, other, self),
    )


class Scalar:
    """Stands for a Python or NumPy scalar. It is no subclass of float, which C code would read."""

    __slots__ = ("id", "is_argument", "trace", "value")

    id: int
    is_argument: bool  # Text that is made from one is fixed. Any other must give eager results.
    trace: TraceOfScalar
    value: Any  # in the call that is being traced

    ndim, shape, size = 0, (), 1

    def pinned(self) -> Any:
        return self.trace.pin(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the user's `isinstance(rate, float)` and `np.isscalar(rate)` hold."""
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__slots__:
            raise AttributeError(name)
        found = getattr(self.value, name)
        return found if name == "dtype" else getattr(self.pinned(), name)

    __add__, __radd__ = _arithmetic(operator.add, np.add)
    __sub__, __rsub__ = _arithmetic(operator.sub, np.subtract)
    __mul__, __rmul__ = _arithmetic(operator.mul, np.multiply)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, np.divide)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, np.floor_divide)
    __mod__, __rmod__ = _arithmetic(operator.mod, np.remainder)
    __pow__, __rpow__ = _arithmetic(operator.pow, np.power)
    __and__, __rand__ = _arithmetic(operator.and_, np.bitwise_and)
    __or__, __ror__ = _arithmetic(operator.or_, np.bitwise_or)
    __lt__, __gt__ = _arithmetic(operator.lt, np.less)
    __le__, __ge__ = _arithmetic(operator.le, np.less_equal)
    __eq__ = _arithmetic(operator.eq, np.equal)[0]
    __ne__ = _arithmetic(operator.ne, np.not_equal)[0]
    __neg__ = _arithmetic(operator.neg, np.negative)[0]
    __pos__ = _arithmetic(operator.pos, np.positive)[0]
    __abs__ = _arithmetic(operator.abs, np.absolute)[0]

    def __bool__(self) -> bool:
        return bool(pinned(self.trace.add_scalar(operator.truth, [self])))

    def __float__(self) -> float:
        return float(self.pinned())

    def __int__(self) -> int:
        return int(pinned(self.trace.add_scalar(int, [self])))

    def __complex__(self) -> complex:
        return complex(self.pinned())

    def __round__(self, *digits: int) -> Any:
        return pinned(self.trace.add_scalar(round, [self, *digits]))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __trunc__(self) -> int:
        return int(self)

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __format__(self, spec: str) -> str:
        return format(self._for_text(), spec)

    def __repr__(self) -> str:
        return repr(self._for_text())

    def _for_text(self) -> Any:
        return self.value if self.is_argument or not self.trace.is_open else self.pinned()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.value), (self.pinned(),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.pinned(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        everything = (*inputs, *kwargs.get("out", ()))
        if any(hasattr(x, "_value") for x in everything):
            return NotImplemented  # a tensor's turn
        if method != "__call__" or kwargs or ufunc.nout > 1:
            return getattr(ufunc, method)(*pinned(inputs), **kwargs)
        if all(isinstance(x, (*_PLAIN, Scalar)) for x in inputs):
            return self.trace.add_scalar(ufunc, inputs)
        return self.trace.apply_ufunc(ufunc, inputs)


def pinned(argument: Any) -> Any:
    return substitute(argument, Scalar, Scalar.pinned)


def check_guard(value: Any, expected: Any) -> bool:
    return repr(value) == repr(expected)  # which tells -0.0 from 0.0, and takes NaN as itself


# Operands that travel inside a command. Python's keep their weak promotion that way.
SCALARS = frozenset(
    [bool, int, float, complex, type(None), Scalar]
    + [np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]]
)
