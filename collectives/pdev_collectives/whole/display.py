"""A global array as text and as HTML. Only the corners that are shown are fetched."""

from __future__ import annotations

import itertools
import textwrap
from typing import Any

import numpy as np

from pdev_core.base import markup
from pdev_core.base.markup import element
from pdev_core.base.texts import counted, size_text
from pdev_core.eager.display import abridged, error_text
from pdev_core.eager.global_array import GlobalArray, GlobalVariable
from pdev_core.eager.recording import recorded_by
from pdev_core.model.values import Traced
from pdev_core.ops.composing import along

_COLOURS = (markup.BLUE, markup.GREEN, markup.AMBER, markup.PURPLE, markup.PINK, markup.RED)
_MOST_NAMED = 8


def _values(x: Any, threshold: int) -> str:
    """What NumPy would print. Each long axis keeps its ends, and one row that stands for `...`."""
    edge, is_long = np.get_printoptions()["edgeitems"], x.size > threshold
    with recorded_by((), None):
        for axis in range(x.ndim) if is_long else ():
            if x.shape[axis] > 2 * edge + 1:
                ends = slice(edge + 1), slice(x.shape[axis] - edge, None)
                x = np.concatenate([x[along(axis, end)] for end in ends], axis)
        return np.array2string(x.numpy(), separator=", ", threshold=0 if is_long else threshold)


def _content(x: GlobalArray, threshold: int) -> str:
    if type(x._value) is Traced:
        return "(traced)"
    if x.device._closed:
        return f"(on the closed {x.device})"
    try:
        return _values(x, threshold)
    except Exception as error:
        return error_text(error)


def _title(x: GlobalArray) -> str:
    return "Variable" if isinstance(x, GlobalVariable) else "GlobalArray"


def as_text(x: GlobalArray) -> str:
    lengths = " | ".join(abridged([*map(str, x.lengths)]))
    head = f"{_title(x)} {x.dtype} {x.shape}, split along axis {x.split} as {lengths}"
    return f"<{head}\n{textwrap.indent(_content(x, np.get_printoptions()['threshold']), '  ')}>"


def _picture(x: GlobalArray) -> markup.Html:
    """A box for each device, as tall or as wide as its share."""
    names, bounds = x.device._group.names, x._layout.bounds
    boxes = []
    for name, (start, stop), colour in zip(
        names, itertools.pairwise(bounds), itertools.cycle(_COLOURS)
    ):
        where = f"{name} [{':, ' * x.split}{start}:{stop}]"
        label = where if len(names) <= _MOST_NAMED else ""
        style = f"flex:{stop - start} 1 0;padding:0 6px;background:{colour}44;white-space:nowrap"
        style += f";border:1px solid {colour}" if label else ";padding:0"
        boxes.append(element("div", f"{markup.CODE};{style}", label, title=where))
    direction = "column" if x.split == 0 and x.ndim > 1 else "row"
    height = 96 if x.ndim > 1 else 24
    style = f"display:inline-flex;flex-direction:{direction};min-width:180px;min-height:{height}px"
    return element("div", f"{style};margin:4px 12px 4px 0;vertical-align:top", *boxes)


def as_html(x: GlobalArray) -> str:
    if not x._layout.is_known:
        return markup.page(markup.preformatted(as_text(x)))
    where = f"{size_text(x.nbytes)}, split along axis {x.split} over "
    where += counted(len(x.lengths), "device")
    heading = markup.heading(_title(x), x.dtype, x.shape, markup.muted(where))
    values = markup.preformatted(_content(x, 64))
    return markup.page(heading, _picture(x), element("div", "display:inline-block", values))
