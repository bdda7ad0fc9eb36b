"""A stand-in for CuPy on NumPy, with five GPUs and a sixth that is full.

It tests our side, and proves nothing of CuPy's.
As in CuPy, arrays never mix with NumPy's or become them, 0-d results are arrays, and a view's
`base` is the array that owns its memory.
"""

import functools
import types

import numpy as np

from cupy import cuda

MEMORY = 1 << 28  # the most that one array may take


class ndarray:
    def __init__(self, array, base=None):
        if base is None and array.nbytes > MEMORY:
            raise MemoryError(f"Out of memory allocating {array.nbytes:,} bytes")
        self._array, self.base = array, base

    def __getattr__(self, name):
        if name in ("shape", "dtype", "flags", "strides", "size", "nbytes", "ndim"):
            return getattr(self._array, name)
        if name in ("astype", "copy", "view", "reshape", "sum"):
            return functools.partial(_lifted(getattr(np.ndarray, name)), self)
        raise AttributeError(name)

    @property
    def data(self):
        return cuda.MemoryPointer(self._array.ctypes.data, self._array)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        own = _OWN.get(ufunc.__name__) if method == "__call__" else None
        return (own or _lifted(getattr(ufunc, method)))(*inputs, **kwargs)


def _lifted(function):
    @functools.wraps(function, updated=())
    def call(*args, **kwargs):
        given = []

        def inward(x):
            if isinstance(x, np.ndarray):
                raise TypeError(f"Unsupported type {type(x)}")
            if type(x) in (list, tuple):
                return type(x)(map(inward, x))
            if isinstance(x, ndarray):
                given.append(x)
                return x._array
            return x

        def outward(x):
            if isinstance(x, (list, tuple)):
                return tuple(map(outward, x))
            if not isinstance(x, (np.ndarray, np.generic)):
                return x
            owners = [y.base or y for y in given if np.may_share_memory(x, y._array)]
            return ndarray(np.asarray(x), *owners[:1])

        return outward(function(*inward(args), **{k: inward(x) for k, x in kwargs.items()}))

    if function is np.add:
        call.at = _lifted(np.add.at)
    return call


for _name in ("getitem", "setitem", "add", "sub", "rsub", "isub", "mul", "rmul", "matmul", "lt"):
    setattr(ndarray, f"__{_name}__", _lifted(getattr(np.ndarray, f"__{_name}__")))
ndarray.T = property(_lifted(np.transpose))


def asarray(array):
    return ndarray(np.array(array))


def asnumpy(array):
    return array._array.copy()


def get_default_memory_pool():
    return types.SimpleNamespace(free_all_blocks=lambda: None)


# Where CuPy's functions differ from NumPy's


def _as_strided(x, shape=None, strides=None):
    return ndarray(np.lib.stride_tricks.as_strided(x._array, shape, strides))  # with no base


def _solve(a, b):
    if b.ndim > 1 and a.shape[:-1] != b.shape[:-1]:
        raise ValueError("the batches of a and b must be alike")
    return _lifted(np.linalg.solve)(a, b)


def _histogram2d(x, y, bins=10, range=None, weights=None, density=None):
    return _lifted(np.histogram2d)(x, y, bins, range, density, weights)


@np.errstate(all="ignore")
def _floor_divide(x, y, out=None):
    is_float = np.result_type(x, y).kind == "f"
    return np.floor(x / y, out=out) if is_float else np.floor_divide(x, y, out=out)


@np.errstate(all="ignore")
def _remainder(x, y, out=None):
    return np.multiply(x - _floor_divide(x, y) * y, np.result_type(x, y).kind == "f" or y != 0, out)


_OWN = {
    "as_strided": _as_strided,
    "solve": _solve,
    "histogram2d": _histogram2d,
    "floor_divide": _lifted(_floor_divide),
    "remainder": _lifted(_remainder),
    "mod": _lifted(_remainder),
    "divmod": _lifted(lambda x, y: (_floor_divide(x, y), _remainder(x, y))),
}
ndarray.__floordiv__, ndarray.__mod__ = _OWN["floor_divide"], _OWN["remainder"]


class _Namespace:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if name in _OWN:
            return _OWN[name]
        found = getattr(self._module, name)
        return _Namespace(found) if isinstance(found, types.ModuleType) else _lifted(found)


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(_Namespace(np), name)
