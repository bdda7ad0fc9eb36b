"""What a profile has recorded."""

from __future__ import annotations

import linecache
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pdev_core.base.arrays import Array
from pdev_core.base.sites import Site, site_text, user_site
from pdev_core.model.names import HOST_NAME
from pdev_core.runtime import spans
from pdev_core.runtime.spans import Activity, Record, Span

_SAMPLE = 256  # elements by which an array is recognised
_MOST_REMEMBERED = 4096


@dataclass
class Total:
    calls: int = 0
    seconds: float = 0.0
    nbytes: int = 0


@dataclass
class Lane:
    """One process's part. The times of its spans are by its own clock, which is `offset` ahead."""

    totals: defaultdict[Activity, Total] = field(default_factory=lambda: defaultdict(Total))
    spans: list[Span] = field(default_factory=list)
    offset: float = 0.0

    def seconds(self, *kinds: str) -> float:
        return sum(total.seconds for (kind, _, _), total in self.totals.items() if kind in kinds)

    @property
    def occupied(self) -> float:
        return sum(total.seconds for total in self.totals.values())

    @property
    def busy(self) -> float:
        return self.occupied - self.seconds(spans.WAIT, spans.SETUP)


@dataclass
class Traces:
    """How often one function was traced, and why."""

    name: str
    site: Site
    signature: dict[str, Any]
    count: int = 1
    cause: str = ""


class Place(NamedTuple):
    where: str
    source: str


def _fingerprint(array: Array) -> tuple[Any, ...]:
    sample = array.flat[:: max(1, array.size // _SAMPLE) | 1]
    data = repr(sample.tolist()).encode() if array.dtype.hasobject else sample.tobytes()
    return array.shape, array.dtype, zlib.crc32(data)


class Recorded:
    def __init__(self, running_before: Iterable[str] = ()) -> None:
        self.running_before = set(running_before)  # the workers' names
        self.start = self.end = 0.0
        self.lanes: dict[str, Lane] = defaultdict(Lane, {HOST_NAME: Lane()})
        self.uploads: defaultdict[Site, Counter[Any]] = defaultdict(Counter)  # by fingerprints
        self.traces: dict[Any, Traces] = {}
        self.places: dict[Site, Place] = {}

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def host(self) -> Lane:
        return self.lanes[HOST_NAME]

    @property
    def devices(self) -> dict[str, Lane]:
        names = sorted(self.lanes.keys() - {HOST_NAME}, key=lambda name: (len(name), name))
        return {name: self.lanes[name] for name in names}

    @property
    def is_cut_short(self) -> bool:
        return any(len(lane.spans) == spans.MOST_SPANS for lane in self.lanes.values())

    def timed_spans(self, lane: Lane) -> list[Span]:
        """The spans in seconds since the profile's start, each before those inside it."""
        zero = self.start + lane.offset
        moved = [(what, start - zero, end - zero, t) for what, start, end, t in lane.spans]
        return sorted(moved, key=lambda span: (span[1], -span[2]))

    def take_record(self, device: str, record: Record) -> None:
        lane = self.lanes[device]
        for activity, (calls, seconds, nbytes) in record.totals.items():
            total = lane.totals[activity]
            total.calls += int(calls)
            total.seconds += seconds
            total.nbytes += int(nbytes)
        lane.spans += record.spans[: spans.MOST_SPANS - len(lane.spans)]

    def note_upload(self, arrays: Sequence[Array]) -> None:
        seen, key = self.uploads[user_site()], tuple(map(_fingerprint, arrays))
        if key in seen or len(seen) < _MOST_REMEMBERED:
            seen[key] += 1

    def note_trace(self, fn: Any, name: str, now: dict[str, Any]) -> None:
        # By its code, since a function that is defined again in a loop is traced again too.
        key = getattr(fn, "__code__", name)
        before = self.traces.get(key)
        traces = self.traces[key] = Traces(name, user_site(), now)
        if before is not None:
            old = before.signature
            changed = [part for part in now if now[part][0] != old.get(part, [None])[0]]
            traces.count = before.count + 1
            if changed:
                traces.cause = f"{changed[0]} changed, last to {now[changed[0]][1]}"

    def finish(self) -> None:
        """Look up the user's lines while the files are as they were, and let go of arguments."""
        sites = {site for lane in self.lanes.values() for _, _, site in lane.totals}
        for site in sites | {traces.site for traces in self.traces.values()}:
            where = site_text(site, True) if site[1] else ""
            self.places[site] = Place(where, linecache.getline(*site[:2]).strip())
        for traces in self.traces.values():
            traces.signature = {}
