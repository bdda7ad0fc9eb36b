"""Any NumPy function with no op of its own: it runs on each device's arrays, with no gradient."""

from __future__ import annotations

import functools
import inspect
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from pdev_core.base.arrays import as_array, read_only
from pdev_core.base.errors import DivergenceError
from pdev_core.base.errstate import error_modes
from pdev_core.base.shipping import ship
from pdev_core.base.trees import Slot, find, substitute, tree_map
from pdev_core.eager.aliasing.views import derive
from pdev_core.eager.aliasing.writes import write
from pdev_core.eager.conversion import asarray
from pdev_core.eager.dispatch import ask, execute, host_arrays, host_value
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray, holds_global
from pdev_core.eager.placement import apply, bring, choose_device
from pdev_core.eager.recording import recording
from pdev_core.eager.results import (
    Handle,
    as_result_array,
    fetch_objects,
    new_box,
    open_box,
    put_in_box,
)
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.devices import HOST, Device
from pdev_core.model.op import OPEN, WRITE, Attrs, Op
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Value
from pdev_core.ops.declaring import Function, name_of, positional_names
from pdev_core.runtime.protocol import REQUEST, Code, constants

# These give one array whose dtype follows from their inputs', so the caller need not wait for them.
# For any other function it waits, to learn the result's structure and settle on one dtype.
# Many have an op, and come here with a call that it does not cover, such as a tensor as an option.
_ONE_ARRAY = """
    allclose angle append argpartition argwhere array_equal array_equiv bincount block choose
    column_stack compress convolve corrcoef correlate count_nonzero cov cross cumulative_prod
    cumulative_sum delete diagflat diff digitize dstack ediff1d extract fix flatnonzero hstack i0
    inner insert interp isclose iscomplex isin isneginf isposinf isreal kron lexsort median
    nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanpercentile nanprod
    nanquantile nanstd nansum nanvar outer packbits pad partition percentile polyval ptp quantile
    repeat resize searchsorted select setdiff1d setxor1d sinc sort_complex take take_along_axis
    tensordot tile trace trapezoid union1d unique_values unpackbits unwrap vander vdot vstack
    linalg.cholesky linalg.cond linalg.cross linalg.det linalg.eigvalsh linalg.inv
    linalg.matrix_rank linalg.multi_dot linalg.norm linalg.outer linalg.pinv linalg.solve
    linalg.tensorinv linalg.tensorsolve linalg.vector_norm fft.fft fft.fft2 fft.fftn fft.fftshift
    fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.ifftshift fft.ihfft fft.irfft fft.irfft2 fft.irfftn
    fft.rfft fft.rfft2 fft.rfftn
"""
# These give one array too, which may be a view of their first argument.
_MAY_SHARE = """
    diag fliplr flipud linalg.matrix_power rollaxis rot90 trim_zeros
    lib.stride_tricks.sliding_window_view
"""
_WRITE_TO_FIRST = "copyto fill_diagonal place put put_along_axis putmask"
# These are about the host: files and text. They read the tensor, so a per-device one raises.
_ON_HOST = "array2string array_repr array_str save savetxt savez savez_compressed"
_MANY_ANSWERS = ("argpartition", "partition", "unique_values")  # of those that give one array

_TRAITS = {
    **dict.fromkeys(_ONE_ARRAY.split(), "one array"),
    **dict.fromkeys(_MAY_SHARE.split(), "may share"),
    **dict.fromkeys(_WRITE_TO_FIRST.split(), "writes"),
    **dict.fromkeys(_ON_HOST.split(), "on host"),
}


def _run(function: Function, *arrays: Any, args: Any, kwargs: Attrs) -> Any:
    args, kwargs = substitute((args, kwargs), Slot, lambda slot: arrays[slot.index])
    return function(*args, **kwargs)


def _run_on_read_only(function: Function, *arrays: Any, args: Any, kwargs: Attrs) -> Any:
    # Other tensors may share these arrays, so a function that writes to one must fail.
    return _run(
        function, *[read_only(x) if np.ndim(x) else x for x in arrays], args=args, kwargs=kwargs
    )


def _run_into_box(kernel: bytes, attrs: bytes, box: int, *arrays: Any) -> bytes | None:
    return put_in_box(box, pickle.loads(kernel)(*arrays, **pickle.loads(attrs)))


@functools.lru_cache(1024)
def _op(function: Function, name: str, trait: str | None) -> Op:
    kernel = functools.partial(_run if trait else _run_on_read_only, function)
    op = Op(name, kernel, pickle_attrs=ship, has_many_answers=name in _MANY_ANSWERS)
    if trait == "writes":
        op.role = WRITE
    elif trait == "may share":
        op.shares = "maybe"
    return op


def ops_named(name: str) -> list[Op]:
    """The op of one of the functions listed above that run on the devices, if this names one."""
    if _TRAITS.get(name) in (None, "on host"):
        return []
    return [_op(operator.attrgetter(name)(np), name, _TRAITS[name])]


def call(function: Function, args: Sequence[Any], kwargs: Attrs) -> Any:
    name = name_of(function)
    if function.__name__.startswith("_"):  # behind np.char.join; it cannot be pickled by name
        function = inspect.unwrap(function)
    names = positional_names(function)
    args, kwargs = list(args), dict(kwargs)
    if not args and names and names[0] in kwargs:
        args = [kwargs.pop(names[0])]
    kwargs.pop("overwrite_input", None)  # only a permission
    return call_as(function, name, _TRAITS.get(name), args, kwargs)


def _is_callback(x: Any) -> bool:
    return not isinstance(x, (type, np.ufunc, np.poly1d))


def _device_to_call_back_from(args: Any, kwargs: Attrs) -> Device | None:
    """That of replicated tensors which come with a user's function. It may draw random numbers or
    keep state, so it must run once, in the caller, and not on each device."""
    functions = [x for x in find((args, kwargs), cast(type, Callable)) if _is_callback(x)]
    tensors = find((args, kwargs), Tensor) if functions and recording.get() is None else []
    is_one_call = tensors and all(x.replicated for x in tensors)
    return choose_device(tensors) if is_one_call else None


def call_as(function: Function, name: str, trait: str | None, args: Any, kwargs: Attrs) -> Any:
    """Run `function` on the devices, given what sort of function it is."""
    if trait == "on host" or (trait == "writes" and not isinstance(args[0], ON_DEVICES)):
        args, kwargs = substitute((args, kwargs), ON_DEVICES, np.asarray)
        return function(*args, **kwargs)
    if holds_global((args, kwargs)):
        on_whole = functools.partial(call_as, function, name, trait)
        return GlobalArray._rules.call(on_whole, name, args, kwargs)
    if (device := _device_to_call_back_from(args, kwargs)) is not None:
        args, kwargs = substitute((args, kwargs), Tensor, np.array)
        result = function(*args, **kwargs)
        return substitute(result, (np.ndarray, np.generic), lambda x: asarray(x, device=device))
    inputs: list[Any] = []

    def take_out(array: Any) -> Slot:
        inputs.append(array)
        return Slot(len(inputs) - 1)

    args, kwargs = substitute((list(args), kwargs), (Tensor, np.ndarray, Scalar), take_out)
    op = _op(function, name, trait)
    if trait == "writes":
        return write(op, *inputs, args=args, kwargs=kwargs)
    if trait == "may share" and len(inputs) == 1:
        return derive(op, *inputs, args=args, kwargs=kwargs)
    if trait is not None:
        return apply(op, *inputs, args=args, kwargs=kwargs)
    device, attrs = choose_device(inputs), {"op": op, "attrs": {"args": args, "kwargs": kwargs}}
    # Nothing says that the function has only one right answer.
    waiting = Op(name, _call_and_wait, role=OPEN, has_many_answers=True)
    results = execute(waiting, device, [bring(x, device) for x in inputs], attrs)
    return tree_map(lambda x: wrap(x) if isinstance(x, Value) else x, results)


def _host_leaf(leaf: Any) -> Any:
    array = as_result_array(leaf)
    if array is None:
        return _other_object([leaf])
    return host_value(array, type(leaf) is not np.ndarray)


def _other_object(each: Sequence[Any]) -> Any:
    """A result that is no tensor, such as a dtype or a text, from each device's."""
    if isinstance(each[0], np.ndarray):
        as_array(each[0])  # raises, and says why a tensor cannot hold it
    if any(ship(other) != ship(each[0]) for other in each[1:]):
        raise DivergenceError(
            f"the devices' results are not arrays, and differ: {each}. Call the function through "
            "device.run, which keeps one result on each device."
        )
    return each[0]


def _worker_leaf(leaf: Any) -> Any:
    return _other_object(fetch_objects(leaf)) if isinstance(leaf, Handle) else leaf._value


def _call_and_wait(device: Device, *values: Value, op: Op, attrs: Attrs) -> Any:
    if device is HOST:
        return tree_map(_host_leaf, op.kernel(*host_arrays(values), **attrs))
    box = new_box(device)
    code = Code(op.name, REQUEST, ship(_run_into_box), modes=error_modes()).encode()
    given = constants(op.shipped, ship(attrs), box.id)
    replies = ask(device, code, [*given, *[value.id for value in values]])
    result = open_box(box, replies, all(value.spec.replicated for value in values))
    return tree_map(_worker_leaf, result)
