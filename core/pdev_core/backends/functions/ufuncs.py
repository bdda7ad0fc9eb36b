"""NumPy's ufuncs. NumPy says which dtypes to compute in, and the library computes."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from pdev_core.backends.array import (
    DeviceArray,
    Function,
    api,
    call_library,
    implements,
    into,
    library_function,
    on_device,
    to_host,
)
from pdev_core.backends.functions import indexing, reductions
from pdev_core.backends.library import library

_STANDARD_NAMES = {
    **{f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{"absolute": "abs", "fabs": "abs", "conjugate": "conj", "rint": "round"},
    **{"invert": "bitwise_invert", "power": "pow", "float_power": "pow"},
}
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
# Which of the quotient and the remainder each one gives.
_DIVISIONS: dict[Any, int | slice] = {np.floor_divide: 0, np.remainder: 1, np.divmod: slice(2)}


def _fmod(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        return np.copysign(abs(x) % abs(y), x)
    rest = x % y  # the least integer has no `abs`
    return np.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _gcd(x: Any, y: Any) -> Any:
    x, y = np.broadcast_arrays(abs(x), abs(y))
    while y.any():
        x, y = np.where(y, y, x), x % np.where(y, y, 1)
    return x


def _modf(x: Any) -> Any:
    return np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)


# For those that the standard does not have.
_FORMULAS: dict[Any, Function] = {
    np.cbrt: lambda x: np.copysign(abs(x) ** (1 / 3), x),
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: lambda x: x * (180 / math.pi),
    np.divmod: lambda x, y: (x // y, x % y),
    np.exp2: lambda x: 2**x,
    np.fmax: lambda x, y: np.where((x >= y) | (y != y), x, y),
    np.fmin: lambda x, y: np.where((x <= y) | (y != y), x, y),
    np.fmod: _fmod,
    np.gcd: _gcd,
    np.lcm: lambda x, y: abs(x) // np.maximum(np.gcd(x, y), 1) * abs(y),
    np.heaviside: lambda x, y: np.where(x == 0, y, np.maximum(np.sign(x), 0)),
    np.ldexp: lambda x, n: x * 2 ** (n // 2).astype(x.dtype) * 2 ** (n - n // 2).astype(x.dtype),
    np.logaddexp2: lambda x, y: np.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
    np.modf: _modf,
    np.spacing: lambda x: np.nextafter(x, np.where(x < 0, -np.inf, np.inf).astype(x.dtype)) - x,
    np.vecdot: lambda x, y: np.sum(np.conj(x) * y, -1),
    np.matvec: lambda a, x: (a @ x[..., None])[..., 0],
    np.vecmat: lambda x, a: (np.conj(x)[..., None, :] @ a)[..., 0, :],
}


def _before(x: Any, y: Any) -> Any:
    return (x.real < y.real) | ((x.real == y.real) & (x.imag < y.imag))


# NumPy orders complex numbers by their real parts, and then by their imaginary ones.
_COMPLEX_FORMULAS: dict[Any, Function] = {
    np.less: _before,
    np.greater: lambda x, y: y < x,
    np.less_equal: lambda x, y: (x < y) | (x == y),
    np.greater_equal: lambda x, y: y <= x,
    np.maximum: lambda x, y: np.where((x >= y) | (x != x), x, y),
    np.minimum: lambda x, y: np.where((x <= y) | (x != x), x, y),
}


@functools.cache
def _loop(ufunc: Any, given: tuple[Any, ...], dtype: Any, casting: str) -> tuple[Any, ...]:
    """The dtypes that NumPy would convert the inputs to, and those of the results."""
    fixed = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
    loop: tuple[Any, ...] = ufunc.resolve_dtypes(
        given + (None,) * ufunc.nout, casting=casting, **fixed
    )
    if ufunc.__name__.startswith("logical_"):
        return (np.dtype(bool),) * len(loop)
    return loop


def _comparable(x: Any, y: Any) -> tuple[Any, Any]:
    """Operands that compare as these do, and have a common dtype. NumPy compares any integers
    exactly, where promotion would round or overflow."""
    first, second = ("int" if type(z) is int else np.dtype(_given(z)).kind for z in (x, y))
    if second in ("i", "u") and (first == "int" or (first, second) == ("i", "u")):
        return _comparable(y, x)[::-1]
    if first in ("i", "u") and second == "int":
        limits = np.iinfo(_given(x))
        if limits.min <= y <= limits.max:
            return x, limits.dtype.type(y)
        return np.zeros_like(x, np.int8), np.int8(1 if y > 0 else -1)
    if second == "i" and first == "u" and _given(x).itemsize == 8:
        x, y = on_device(x), on_device(y)
        return np.where(y < 0, 1, x), np.where(y < 0, 0, y).astype(np.uint64)
    return x, y


def _given(x: Any) -> Any:
    if type(x) in (int, float, complex):
        return type(x)
    return x.dtype if isinstance(x, DeviceArray) else np.asarray(x).dtype


def _shifted(ufunc: Any, x: Any, count: Any) -> Any:
    """In NumPy a count that is negative or too large shifts every bit out. Elsewhere it is not
    defined."""
    last = 8 * x.itemsize - 1
    fits = (count >= 0) & (count <= last)
    result = api(f"bitwise_{ufunc.__name__}", x, np.where(fits, count, last))
    keeps_sign = ufunc is np.right_shift and x.dtype.kind == "i"
    return result if keeps_sign else np.where(fits, result, 0)


@np.errstate(all="ignore")  # The branches that are not chosen must not warn.
def _float_divmod(x: Any, y: Any) -> tuple[Any, Any]:
    """NumPy's results, from the exact `fmod`. CuPy starts from the rounded `x / y`, which makes
    `1.0 // 0.1` 10 and `5.0 % inf` NaN."""
    x, y = (on_device(z, np.promote_types(z.dtype, np.float32)) for z in (x, y))
    rest, ratio = np.fmod(x, y), x / y
    wraps = (rest != 0) & ((rest < 0) != (y < 0))
    nearly_whole = (x - rest) / y - wraps
    whole = np.floor(nearly_whole)
    whole = np.copysign(whole + (nearly_whole - whole > 0.5), ratio)
    return np.where(y == 0, ratio, whole), np.copysign(np.where(wraps, rest + y, rest), y)


def _compute(ufunc: Any, inputs: Any, loop: tuple[Any, ...], out: Any) -> Any:
    name = ufunc.__name__
    if ufunc in (np.left_shift, np.right_shift):
        return _shifted(ufunc, *map(on_device, inputs, loop))
    if library.like_numpy and ufunc in _DIVISIONS and loop[0].kind == "f":
        return _float_divmod(*map(on_device, inputs, loop))[_DIVISIONS[ufunc]]
    if library.like_numpy and library_function(name):
        # A scalar goes as an argument of the kernel, with no array made for it.
        pairs = zip(inputs, loop)
        inputs = [t.type(x) if np.isscalar(x) else on_device(x, t) for x, t in pairs]
        fits = out is not None and ufunc.signature is None and out.dtype == loop[-1]
        result = api(name, *inputs, **{"out": out} if fits else {})
        return out if fits else result
    inputs = list(map(on_device, inputs, loop))
    if loop[0].kind == "c" and ufunc in _COMPLEX_FORMULAS:
        return _COMPLEX_FORMULAS[ufunc](*inputs)
    if ufunc is np.reciprocal and loop[0].kind in "iu":
        return np.where(abs(inputs[0]) == 1, inputs[0], 0)
    if ufunc in _FORMULAS:
        return _FORMULAS[ufunc](*inputs)
    name = _STANDARD_NAMES.get(name, name)
    if loop[0].kind == "b" and not name.startswith(("logical_", "bitwise_")):
        inputs = [x.astype(np.int32) for x in inputs]  # the standard has no sums of booleans
    return api(name, *inputs)


def _call(
    ufunc: Any,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    subok: bool = True,
    **rest: Any,
) -> Any:
    if ufunc is np.vecdot and rest and rest.keys() <= {"axis", "keepdims"} and out is None:
        axis = rest.get("axis", -1)
        result = np.vecdot(*[np.moveaxis(x, axis, -1) for x in inputs], dtype=dtype)
        return np.expand_dims(result, axis) if rest.get("keepdims") else result
    if rest:
        raise library.lacks(f"{ufunc.__name__} with {', '.join(rest)}")
    outs = out if isinstance(out, tuple) else (None,) * ufunc.nout
    if ufunc in _COMPARISONS:
        inputs = _comparable(*inputs)
    loop = _loop(ufunc, tuple(map(_given, inputs)), dtype, casting)
    if where is not True:  # what is left out must not warn or raise
        inputs = tuple(np.where(where, on_device(x, t), t.type(1)) for x, t in zip(inputs, loop))
    is_plain = ufunc.nout == 1 and where is True and isinstance(outs[0], DeviceArray)
    results = _compute(ufunc, inputs, loop, outs[0] if is_plain else None)
    finished: list[Any] = []
    target: Any
    for result, target, made in zip(
        results if ufunc.nout > 1 else [results], outs, loop[ufunc.nin :]
    ):
        result = on_device(result, made)
        if isinstance(target, np.ndarray):  # which a user's kernel made
            np.copyto(target, result.to_host(), casting, to_host(where))
        elif target is not None and result is not target:
            np.copyto(target, result, casting, where)
        finished.append(result if target is None else target)
    return tuple(finished) if ufunc.nout > 1 else finished[0]


def _foreign(ufunc: Any, inputs: Any, kwargs: Any) -> Any:
    """Such as SciPy's, which CuPy's arrays find for themselves."""
    if not library.like_numpy:
        raise library.lacks(f"the ufunc {ufunc.__name__}")
    return call_library(f"the ufunc {ufunc.__name__}", ufunc, inputs, kwargs)


@implements(np.ufunc)
def _dispatch(ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if method == "__call__":
        if getattr(np, ufunc.__name__, None) is not ufunc:
            return _foreign(ufunc, inputs, kwargs)
        return _call(ufunc, *inputs, **kwargs)
    if method == "at":
        return indexing.at(ufunc, *inputs)
    if method == "outer":
        x, y = map(on_device, inputs)
        return _call(ufunc, x.reshape(x.shape + (1,) * y.ndim), y, **kwargs)
    if method == "reduceat":
        raise library.lacks(f"{ufunc.__name__}.reduceat")
    (out,) = kwargs.pop("out", (None,))
    kwargs.setdefault("axis", 0)
    fold = reductions.reduce if method == "reduce" else reductions.accumulate
    return into(out, fold(ufunc, on_device(inputs[0]), **kwargs))
