"""The Array API standard's names, which `parallel_device` hands out on first use.

Nearly all are NumPy's own functions, which dispatch on tensors, and so have the same ops and
gradients. Those written out here are where NumPy departs from the standard. Some names hide
Python's built-ins in this module.
"""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from parallel_device._inspection import Info
from parallel_device._lifting import as_tensor, joining, on_tensors, several
from pdev_core.eager.aliasing import dlpack
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.eager.tensor import ARRAY_API_VERSIONS, Tensor

_IMPORTED = {*globals()}  # Every public name that is defined below goes into `__all__`.

__array_api_version__ = ARRAY_API_VERSIONS[-1]
__array_namespace_info__ = Info

e, inf, nan, newaxis, pi = np.e, np.inf, np.nan, np.newaxis, np.pi

# Data types

bool = np.bool
int8 = np.int8
int16 = np.int16
int32 = np.int32
int64 = np.int64
uint8 = np.uint8
uint16 = np.uint16
uint32 = np.uint32
uint64 = np.uint64
float32 = np.float32
float64 = np.float64
complex64 = np.complex64
complex128 = np.complex128

astype = on_tensors(np.astype)
can_cast = np.can_cast
isdtype = np.isdtype
result_type = np.result_type


class _FloatLimits(NamedTuple):
    bits: int
    dtype: np.dtype[Any]
    eps: float
    max: float
    min: float
    smallest_normal: float


def finfo(type: Any, /) -> _FloatLimits:
    """The limits of a floating-point dtype, or of a tensor's, as Python's numbers."""
    info = np.finfo(type.dtype if isinstance(type, ON_DEVICES) else type)
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return _FloatLimits(info.bits, info.dtype, *limits)


def iinfo(type: Any, /) -> Any:
    """The limits of an integer dtype, or of a tensor's."""
    return np.iinfo(type.dtype if isinstance(type, ON_DEVICES) else type)


# Creation. The rest of it is loaded with the package.

from_dlpack = dlpack.from_dlpack
tril = on_tensors(np.tril)
triu = on_tensors(np.triu)


def meshgrid(*arrays: Any, indexing: Any = "xy") -> tuple[Tensor, ...]:
    """Coordinate tensors from coordinate vectors."""
    return tuple(np.meshgrid(*map(as_tensor, arrays), indexing=indexing))


# Elementwise

abs = on_tensors(np.abs)
acos = on_tensors(np.acos)
acosh = on_tensors(np.acosh)
add = on_tensors(np.add)
asin = on_tensors(np.asin)
asinh = on_tensors(np.asinh)
atan = on_tensors(np.atan)
atan2 = on_tensors(np.atan2)
atanh = on_tensors(np.atanh)
bitwise_and = on_tensors(np.bitwise_and)
bitwise_invert = on_tensors(np.bitwise_invert)
bitwise_left_shift = on_tensors(np.bitwise_left_shift)
bitwise_or = on_tensors(np.bitwise_or)
bitwise_right_shift = on_tensors(np.bitwise_right_shift)
bitwise_xor = on_tensors(np.bitwise_xor)
ceil = on_tensors(np.ceil)
conj = on_tensors(np.conj)
copysign = on_tensors(np.copysign)
cos = on_tensors(np.cos)
cosh = on_tensors(np.cosh)
divide = on_tensors(np.divide)
equal = on_tensors(np.equal)
exp = on_tensors(np.exp)
expm1 = on_tensors(np.expm1)
floor = on_tensors(np.floor)
floor_divide = on_tensors(np.floor_divide)
greater = on_tensors(np.greater)
greater_equal = on_tensors(np.greater_equal)
hypot = on_tensors(np.hypot)
imag = on_tensors(np.imag)
isfinite = on_tensors(np.isfinite)
isinf = on_tensors(np.isinf)
isnan = on_tensors(np.isnan)
less = on_tensors(np.less)
less_equal = on_tensors(np.less_equal)
log = on_tensors(np.log)
log1p = on_tensors(np.log1p)
log2 = on_tensors(np.log2)
log10 = on_tensors(np.log10)
logaddexp = on_tensors(np.logaddexp)
logical_and = on_tensors(np.logical_and)
logical_not = on_tensors(np.logical_not)
logical_or = on_tensors(np.logical_or)
logical_xor = on_tensors(np.logical_xor)
maximum = on_tensors(np.maximum)
minimum = on_tensors(np.minimum)
multiply = on_tensors(np.multiply)
negative = on_tensors(np.negative)
nextafter = on_tensors(np.nextafter)
not_equal = on_tensors(np.not_equal)
positive = on_tensors(np.positive)
pow = on_tensors(np.pow)
real = on_tensors(np.real)
reciprocal = on_tensors(np.reciprocal)
remainder = on_tensors(np.remainder)
round = on_tensors(np.round)
sign = on_tensors(np.sign)
signbit = on_tensors(np.signbit)
sin = on_tensors(np.sin)
sinh = on_tensors(np.sinh)
sqrt = on_tensors(np.sqrt)
square = on_tensors(np.square)
subtract = on_tensors(np.subtract)
tan = on_tensors(np.tan)
tanh = on_tensors(np.tanh)
trunc = on_tensors(np.trunc)


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """`x` held within the bounds, in its own dtype. `np.clip` promotes it with them."""
    x = as_tensor(x)
    clipped: Tensor = x.clip(min, max)
    return clipped.astype(x.dtype, copy=False)


# Products

matmul = on_tensors(np.matmul)
matrix_transpose = on_tensors(np.matrix_transpose)
tensordot = on_tensors(np.tensordot)
vecdot = on_tensors(np.vecdot)

# Shapes and indexing

broadcast_arrays = several(np.broadcast_arrays)
broadcast_shapes = np.broadcast_shapes
broadcast_to = on_tensors(np.broadcast_to)
concat = joining(np.concat)
expand_dims = on_tensors(np.expand_dims)
flip = on_tensors(np.flip)
moveaxis = on_tensors(np.moveaxis)
permute_dims = on_tensors(np.permute_dims)
repeat = on_tensors(np.repeat)
reshape = on_tensors(np.reshape)
roll = on_tensors(np.roll)
squeeze = on_tensors(np.squeeze)
stack = joining(np.stack)
take = on_tensors(np.take)
take_along_axis = on_tensors(np.take_along_axis)
tile = on_tensors(np.tile)
unstack = several(np.unstack)

# Reductions

all = on_tensors(np.all)
any = on_tensors(np.any)
count_nonzero = on_tensors(np.count_nonzero)
cumulative_prod = on_tensors(np.cumulative_prod)
cumulative_sum = on_tensors(np.cumulative_sum)
diff = on_tensors(np.diff)
max = on_tensors(np.max)
mean = on_tensors(np.mean)
min = on_tensors(np.min)
prod = on_tensors(np.prod)
std = on_tensors(np.std)
sum = on_tensors(np.sum)
var = on_tensors(np.var)

# Searching, sets and sorting

argmax = on_tensors(np.argmax)
argmin = on_tensors(np.argmin)
isin = on_tensors(np.isin)
searchsorted = on_tensors(np.searchsorted)
where = on_tensors(np.where)
nonzero = several(np.nonzero)
unique_all = several(np.unique_all)
unique_counts = several(np.unique_counts)
unique_inverse = several(np.unique_inverse)


def unique_values(x: Any, /) -> Tensor:
    """The distinct elements. They are sorted, which libraries count on and NumPy's are not."""
    return _sort(np.unique_values(as_tensor(x)))


_sort, _argsort = on_tensors(np.sort), on_tensors(np.argsort)


def sort(
    x: Any, /, *, axis: int = -1, descending: builtins.bool = False, stable: builtins.bool = True
) -> Tensor:
    """A sorted copy of `x`."""
    if not descending:
        return _sort(x, axis=axis, stable=stable)
    # Reversing before and after keeps equal elements in their order.
    return flip(_sort(flip(x, axis), axis=axis, stable=stable), axis)


def argsort(
    x: Any, /, *, axis: int = -1, descending: builtins.bool = False, stable: builtins.bool = True
) -> Tensor:
    """The indices that sort `x`."""
    if not descending:
        return _argsort(x, axis=axis, stable=stable)
    from_the_end = flip(_argsort(flip(x, axis), axis=axis, stable=stable), axis)
    return subtract(max(from_the_end, axis, keepdims=True, initial=0), from_the_end)


if not TYPE_CHECKING:  # A type checker cannot run this, and finds the public names by itself.
    __all__ = sorted(name for name in {*globals()} - _IMPORTED if not name.startswith("_"))
    __all__ += ["__array_api_version__", "__array_namespace_info__"]
