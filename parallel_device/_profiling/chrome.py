"""A profile in the Trace Event Format: each device is a process, and times are microseconds."""

from __future__ import annotations

from typing import Any

from parallel_device._profiling.recorded import Recorded
from pdev_core.model.names import HOST_NAME


def trace_of(recorded: Recorded) -> dict[str, Any]:
    events: list[dict[str, Any]] = []
    for pid, (device, lane) in enumerate({HOST_NAME: recorded.host, **recorded.devices}.items(), 1):
        about = {"ph": "M", "pid": pid, "tid": pid, "ts": 0}
        events.append({**about, "name": "process_name", "args": {"name": device}})
        events.append({**about, "name": "process_sort_index", "args": {"sort_index": pid}})
        tids: dict[int, int] = {}
        for (kind, name, site), start, end, thread in recorded.timed_spans(lane):
            # Whole nanoseconds, or rounding could push a span past the one around it.
            first, last = (round(max(0.0, moment) * 1e9) for moment in (start, end))
            where, source = recorded.places[site]
            events.append(
                {
                    "ph": "X",
                    "name": name,
                    "cat": kind,
                    "pid": pid,
                    "tid": tids.setdefault(thread, pid + len(tids) * len(recorded.lanes)),
                    "ts": first / 1000,
                    "dur": (last - first) / 1000,
                    "args": {"line": where, "source": source},
                }
            )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
