"""A profile in a notebook. However long it is, a lane is drawn in a fixed number of columns."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from parallel_device._profiling import report
from parallel_device._profiling.findings import findings
from parallel_device._profiling.recorded import Lane, Recorded
from pdev_core.base import markup
from pdev_core.base.markup import Html, element
from pdev_core.base.texts import time_text
from pdev_core.model.names import HOST_NAME
from pdev_core.runtime import spans
from pdev_core.runtime.spans import Activity

_COLUMNS = 200
_MOST_LANES = 16
_LEVELS = 4  # of a bar's height
_COLOURS = {
    spans.OP: markup.BLUE,
    spans.PYTHON: markup.PURPLE,
    spans.COLLECTIVE: markup.GREEN,
    spans.TRANSFER: markup.AMBER,
    spans.TRACE: markup.PINK,
    spans.SETUP: markup.RED,
    spans.WAIT: markup.GREY,
}


def _innermost(recorded: Recorded, lane: Lane) -> Iterator[tuple[Activity, float, float]]:
    """Stretches of time, each with the innermost span that was open."""
    stack: list[tuple[Activity, float]] = []
    now = 0.0
    for what, start, end, _ in recorded.timed_spans(lane):
        while stack and stack[-1][1] <= start:
            closed, until = stack.pop()
            yield closed, now, until
            now = max(now, until)
        if stack:
            yield stack[-1][0], now, start
        stack.append((what, end))
        now = start
    for closed, until in reversed(stack):
        yield closed, now, until
        now = max(now, until)


def _columns(recorded: Recorded, lane: Lane) -> list[tuple[Activity, int] | None]:
    """For each column, what took most of it, and how full it was."""
    shares: list[defaultdict[Activity, float]] = [defaultdict(float) for _ in range(_COLUMNS)]
    scale = _COLUMNS / recorded.seconds
    for what, start, end in _innermost(recorded, lane):
        left, right = max(0.0, start * scale), min(end * scale, _COLUMNS)
        for column in range(int(left), min(int(right) + 1, _COLUMNS)) if left < right else ():
            shares[column][what] += min(right, column + 1) - max(left, column)
    return [
        (max(share, key=share.__getitem__), min(_LEVELS, round(sum(share.values()) * _LEVELS) or 1))
        if share
        else None
        for share in shares
    ]


def _row(label: str, style: str, *children: Html) -> Html:
    name = element("div", f"{markup.CODE};width:{max(5, 0.65 * len(label) + 1):.1f}em", label)
    track = element("div", f"flex:1;display:flex;{style}", *children)
    return element("div", "display:flex;margin:2px 0", name, track)


def _lane(recorded: Recorded, name: str, lane: Lane) -> Html:
    bars = []
    for column, run in itertools.groupby(_columns(recorded, lane)):
        style, title = f"width:{100 * len(list(run)) / _COLUMNS:g}%", ""
        if column is not None:
            (kind, op, site), level = column
            style += f";border-bottom:{20 * level // _LEVELS}px solid {_COLOURS[kind]}"
            title = f"{op}, {recorded.places[site].where}"
        bars.append(element("div", style, title=title))
    return _row(name, f"height:20px;background:{markup.SHADE}", *bars)


def _timeline(recorded: Recorded) -> Html:
    devices = recorded.devices
    busiest = sorted(devices, key=lambda name: -devices[name].busy)[:_MOST_LANES]
    lanes = {HOST_NAME: recorded.host, **{n: devices[n] for n in devices if n in busiest}}
    width = max(map(len, lanes))
    rows = [_lane(recorded, name.ljust(width), lane) for name, lane in lanes.items()]
    ticks = ["0", *[time_text(recorded.seconds * part / 4) for part in range(1, 5)]]
    rows.append(_row(" " * width, "justify-content:space-between", *map(markup.muted, ticks)))
    legend = [
        element("span", f"border-left:12px solid {colour};padding:0 12px 0 4px", kind)
        for kind, colour in _COLOURS.items()
        if any(lane.seconds(kind) for lane in lanes.values())
    ]
    note = "A lower bar is partly idle."
    if len(devices) > len(busiest):
        note += f" These are the {len(busiest)} busiest devices."
    if recorded.is_cut_short:
        note += f" A lane ends after {spans.MOST_SPANS:,} spans; the tables count them all."
    return element("div", "margin:8px 0", *rows, element("div", "", *legend, markup.muted(note)))


def _table(table: report.Table) -> Html:
    drawn = markup.table(table.header, table.rows, table.right)
    return element("div", "overflow:auto", drawn, markup.muted(table.note))


def as_html(recorded: Recorded) -> str:
    items = [element("li", "", text) for text in findings(recorded)]
    return markup.page(
        markup.heading("Profile", report.title(recorded), markup.muted("what costs most:")),
        element("ul", "margin:0", *items),
        _timeline(recorded),
        _table(report.by_device(recorded)),
        _table(report.by_line(recorded)),
    )
