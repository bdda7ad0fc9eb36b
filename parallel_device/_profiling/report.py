"""A profile's tables, and their form as text."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from parallel_device._profiling.findings import findings
from parallel_device._profiling.recorded import Recorded, Total
from pdev_core.base.texts import counted, size_text, table_text, time_text
from pdev_core.model.names import HOST_NAME
from pdev_core.runtime import spans
from pdev_core.runtime.spans import Activity

_MOST_ROWS = 20
_COLUMNS = {
    "ops": spans.OP,
    "python": spans.PYTHON,
    "collectives": spans.COLLECTIVE,
    "transfers": spans.TRANSFER,
    "tracing": spans.TRACE,
    "setup": spans.SETUP,
    "waits": spans.WAIT,
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    right: Sequence[int]
    note: str = ""


def title(recorded: Recorded) -> str:
    return f"{time_text(recorded.seconds)} on {counted(len(recorded.devices), 'device')}"


def by_device(recorded: Recorded) -> Table:
    lanes = {HOST_NAME: recorded.host, **recorded.devices}
    used = {
        label: kind
        for label, kind in _COLUMNS.items()
        if any(lane.seconds(kind) for lane in lanes.values())
    }
    rows = []
    for name, lane in lanes.items():
        times = [lane.seconds(kind) for kind in used.values()]
        times.append(max(0.0, recorded.seconds - sum(times)))
        rows.append([name, *[time_text(seconds) if seconds else "-" for seconds in times]])
    return Table(["device", *used, "idle or other"], rows, range(1, len(used) + 2))


def by_line(recorded: Recorded) -> Table:
    """Devices work side by side, so a row has the time of the one that took longest."""
    parts: defaultdict[tuple[Activity, bool], dict[str, Total]] = defaultdict(dict)
    for name, lane in recorded.lanes.items():
        for activity, total in lane.totals.items():
            parts[activity, name == HOST_NAME][name] = total
    ranked = []
    for ((kind, name, site), _), totals in parts.items():
        device, slowest = max(totals.items(), key=lambda item: item[1].seconds)
        where, source = recorded.places[site]
        row = [time_text(slowest.seconds), f"{slowest.calls:,}", device, kind, name]
        row += [size_text(slowest.nbytes) if slowest.nbytes else "", where, source]
        ranked.append((slowest.seconds, row))
    ranked.sort(reverse=True)
    rest = ranked[_MOST_ROWS:]
    note = f"{len(rest):,} smaller rows are left out." if rest else ""
    header = ["time", "calls", "slowest", "kind", "name", "sent", "line", "source"]
    return Table(header, [row for _, row in ranked[:_MOST_ROWS]], (0, 1, 5), note)


def _table_text(table: Table) -> str:
    return f"{table_text([table.header, *table.rows], table.right)}\n{table.note}".rstrip()


def as_text(recorded: Recorded) -> str:
    items = [
        textwrap.fill(
            text,
            100,
            initial_indent="- ",
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        for text in findings(recorded)
    ]
    head = "\n".join([f"Profile of {title(recorded)}. What costs most:", *items])
    tables = [table for table in (by_device(recorded), by_line(recorded)) if table.rows]
    return "\n\n".join([head, *map(_table_text, tables)])
