"""Tensors as text. The devices shorten their own arrays, so little is fetched."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np

from pdev_core.arrays import Array
from pdev_core.dispatch import ask
from pdev_core.runtime.member import REQUEST, plain_code
from pdev_core.values import HostValue, Traced, Value


def _summary(array: Array, options: Any) -> tuple[str, tuple[int, ...], str]:
    with np.printoptions(**dict(options)):
        return str(array.dtype), array.shape, np.array2string(array, separator=", ")


_SUMMARY = plain_code("repr", REQUEST, _summary)


def describe(value: Value, title: str) -> str:
    kind = "replicated" if value.spec.replicated else "per-device"
    if type(value) is Traced:
        shapes = value.spec.shapes or "of unknown shapes"
        return f"<traced {title} {kind} {value.spec.dtype} {shapes}>"
    if value.device._closed:
        return f"<{title} {kind}, on the closed {value.device}>"
    options = tuple((k, v) for k, v in np.get_printoptions().items() if isinstance(v, (int, str)))
    if isinstance(value, HostValue):
        summaries = [_summary(value.box[0], options)]
    else:
        summaries = ask(value.device, _SUMMARY, [value.id, (options,)])
    names = value.spec.group.names
    lines = [f"<{title} {kind} {summaries[0][0]}"]
    for name, (_, shape, text) in zip(
        [", ".join(names)] if value.spec.replicated else names, summaries
    ):
        text = "\n" + textwrap.indent(text, "    ") if "\n" in text else " " + text
        lines.append(f"  {name} {shape}:{text}")
    return "\n".join(lines) + ">"
