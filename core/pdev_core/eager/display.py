"""Tensors as text and as HTML. The devices shorten their own arrays, so little is fetched."""

from __future__ import annotations

import math
import pickle
import textwrap
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base import markup
from pdev_core.base.arrays import Array, Shape
from pdev_core.base.errors import ClusterError, DeviceLostError
from pdev_core.base.markup import element
from pdev_core.base.shipping import ship
from pdev_core.base.sites import ipython_shell
from pdev_core.base.texts import size_text
from pdev_core.eager.transfer.download import FOR_THE_WHOLE
from pdev_core.model.op import Attrs
from pdev_core.model.values import HostValue, Traced, Value
from pdev_core.runtime import spans
from pdev_core.runtime.caller.controller import check_alive, controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.failures import Failure
from pdev_core.runtime.protocol import REQUEST, plain_code

_MOST_CARDS = 8
_CARD_OPTIONS = {"threshold": 64, "edgeitems": 3, "linewidth": 100}
_LEAST_SHOWN = 250  # elements that NumPy's own shortening may leave
_LONGEST_STRING = 80

_has_raised: list[int] = []  # IPython asks for a value's HTML even after its text has raised.


class _Part(NamedTuple):
    dtype: str
    shape: Shape
    nbytes: int
    text: str


def _short_string(x: Any) -> str:
    x = x.item() if isinstance(x, np.generic) else x
    is_long = isinstance(x, (str, bytes)) and len(x) > _LONGEST_STRING
    return f"{x[:_LONGEST_STRING]!r}..." if is_long else repr(x)


def _shortened(array: Array) -> str:
    """NumPy keeps the edges of every axis, which for many axes is still too much."""
    options = np.get_printoptions()
    most, edges = max(options["threshold"], _LEAST_SHOWN), 2 * options["edgeitems"]
    leading = 0
    while array.size > most and array.ndim > 2:
        if math.prod(min(length, edges) for length in array.shape) <= most:
            break
        array, leading = array[0], leading + 1
    formatter: Any = options["formatter"]
    if formatter is None and array.dtype.kind in "SUT":
        formatter = {"numpystr": _short_string}
    text = np.array2string(array, separator=", ", formatter=formatter)
    return f"at [{'0, ' * leading}...]:\n{text}" if leading else text


def _summary(array: Array, shipped_options: bytes) -> _Part:
    with np.printoptions(**pickle.loads(shipped_options)):
        return _Part(str(array.dtype), array.shape, array.nbytes, _shortened(array))


_SUMMARY = plain_code("repr", REQUEST, _summary, spans.TRANSFER)


def error_text(error: Exception) -> str:
    return "".join(traceback.format_exception_only(error)).rstrip()


def _summaries(value: Value, options: Attrs, is_a_wait: bool) -> str | list[_Part | Failure]:
    """Each device's part, or why there are none. A wait raises any failure not yet raised."""
    shipped = ship(options)  # a formatter may be a lambda
    if isinstance(value, HostValue):
        return [_summary(value.box[0], shipped)]
    try:
        group = pool.open(value.device._group)
        check_alive(group.workers)
        timeout = value.device._options.timeout
        parts = controller.ask(group, _SUMMARY, [value.id, (shipped,)], timeout)
    except (DeviceLostError, ClusterError) as error:
        return error_text(error)
    if is_a_wait:
        _has_raised[:] = [value.id] if ipython_shell() else []
        controller.check(group.workers)
        _has_raised.clear()
    return parts


def _print_options() -> dict[str, Any]:
    return {key: x for key, x in np.get_printoptions().items() if key != "override_repr"}


def _kind(value: Value) -> str:
    return "replicated" if value.spec.replicated else "per-device"


def _without_data(value: Value, title: str) -> str | None:
    spec = value.spec
    outline = f"{spec.dtype or 'of unknown dtype'} {spec.shapes or 'of unknown shapes'}"
    if type(value) is Traced:
        return f"traced {title} {_kind(value)} {outline}"
    if value.device._closed:
        return f"{title} {_kind(value)} {outline}, on the closed {value.device}"
    return None


def _dtype(value: Value, parts: str | list[_Part | Failure]) -> str:
    known = [part.dtype for part in parts if isinstance(part, _Part)]
    return str(value.spec.dtype or (known[0] if known else "of unknown dtype"))


def abridged(texts: Sequence[str]) -> Sequence[str]:
    """One text for each device, or only the ends if there are many."""
    return texts if len(texts) <= _MOST_CARDS else [*texts[:2], "...", texts[-1]]


def _labelled(value: Value, parts: list[_Part | Failure]) -> list[tuple[str, _Part | Failure]]:
    names = value.spec.group.names
    if value.spec.replicated and len(set(map(type, parts))) == 1:
        return [(", ".join(abridged(names)), parts[0])]
    return list(zip(names, parts))


def _is_partial(value: Value, parts: list[_Part | Failure]) -> bool:
    """Whether this looks like a reduction of each shard, which is easy to take for the whole's."""
    are_numbers = all(isinstance(part, _Part) and not part.shape for part in parts)
    return are_numbers and value.spec.scalar and not value.spec.replicated


def describe(value: Value, title: str) -> str:
    if text := _without_data(value, title):
        return f"<{text}>"
    parts = _summaries(value, _print_options(), True)
    lines = [f"<{title} {_kind(value)} {_dtype(value, parts)}"]
    if isinstance(parts, str):
        return f"{lines[0]}, which cannot be read. {parts}>"
    for name, part in _labelled(value, parts):
        if isinstance(part, Failure):
            label, text = "failed", error_text(part.exception())
        else:
            label, text = str(part.shape), part.text
        text = "\n" + textwrap.indent(text, "    ") if "\n" in text else " " + text
        lines.append(f"  {name} {label}:{text}")
    if _is_partial(value, parts):
        lines.append(
            "  For all shards together, write pdev.global_mean(x) for x.mean(), and so on,"
        )
        lines.append("  or make x with device.distribute")
    return "\n".join(lines) + ">"


def _message(text: str) -> markup.Html:
    return element("div", f"{markup.CODE};padding:4px 8px;white-space:pre-wrap", text)


def _card(name: str, part: _Part | Failure) -> markup.Html:
    title = element("b", "", name)
    if isinstance(part, Failure):
        failed = markup.badge("failed", markup.RED)
        return markup.card([title, " ", failed], _message(error_text(part.exception())))
    size = markup.muted(size_text(part.nbytes))
    return markup.card([title, f" {part.shape} ", size], markup.preformatted(part.text))


def as_html(value: Value, title: str) -> str | None:
    if value.id in _has_raised:
        return None
    if text := _without_data(value, title):
        return markup.page(_message(text))
    options = _print_options()
    options.update({key: min(options[key], most) for key, most in _CARD_OPTIONS.items()})
    parts, group = _summaries(value, options, False), value.spec.group
    kind = markup.badge(_kind(value), markup.GREEN if value.spec.replicated else markup.BLUE)
    details: list[object] = [kind, _dtype(value, parts)]
    if isinstance(parts, str):
        lost = markup.badge("cannot be read", markup.RED)
        return markup.page(markup.heading(title, *details, lost), _message(parts))
    if group.size > 1:
        each = "the same" if value.spec.replicated else "a part"
        details.append(markup.muted(f"{each} on each of {group.size} devices"))
    labelled = _labelled(value, parts)
    failed = [name for name, part in labelled if isinstance(part, Failure)]
    wanted = [*failed, labelled[-1][0], *[name for name, _ in labelled]]
    shown = list(dict.fromkeys(wanted))[:_MOST_CARDS]
    cards = [_card(name, part) for name, part in labelled if name in shown]
    if hidden := len(labelled) - len(cards):
        cards.append(element("div", markup.MUTED, f"and {hidden} more: see t.components"))
    hint = [element("div", markup.MUTED, FOR_THE_WHOLE)] if _is_partial(value, parts) else []
    return markup.page(markup.heading(title, *details), *cards, *hint)
