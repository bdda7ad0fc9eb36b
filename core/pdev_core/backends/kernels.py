"""How each sort of kernel runs on a plug-in worker, by itself or in a plan."""

from __future__ import annotations

import functools
from typing import Any

from pdev_core.backends.array import DeviceArray, Function, on_device, to_host
from pdev_core.backends.library import library
from pdev_core.backends.translating import translated, translated_attrs
from pdev_core.base.trees import substitute
from pdev_core.ops.registering import _on_read_only


def as_value(x: Any) -> Any:
    return DeviceArray(x) if library.is_native(x) else on_device(x)


def on_host(kernel: Function) -> Function:
    return lambda *inputs: kernel(*map(to_host, inputs))


def _collective(kernel: Function, attrs: dict[str, Any], link: Any, *arrays: Any) -> Any:
    return link.carry().run(kernel, arrays, attrs)


def _registered(*inputs: Any, kernel: Function, attrs: dict[str, Any], call: Function) -> Any:
    """A user's kernel gets copies, since only NumPy's arrays can be made read-only."""
    given = substitute(
        inputs, DeviceArray, lambda x: x.copy().native if library.like_numpy else x.copy()
    )
    return as_value(call(*given, kernel=kernel, attrs=attrs)).copy()


def device_kernel(name: str, kernel: Function, attrs: dict[str, Any], collective: bool) -> Function:
    if collective:
        return functools.partial(_collective, kernel, attrs)
    if name.startswith("random."):  # the streams are NumPy's, on every type of device
        return on_host(functools.partial(kernel, **attrs))
    if kernel is _on_read_only:
        return functools.partial(_registered, call=kernel, **attrs)
    return functools.partial(translated(kernel), **translated_attrs(attrs))
