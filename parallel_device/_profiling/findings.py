"""What costs most, in plain words. Each finding estimates the seconds that it cost."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from parallel_device._profiling.recorded import Recorded, Total
from pdev_core.base.texts import size_text, time_text
from pdev_core.runtime import spans
from pdev_core.runtime.caller.watching import READS
from pdev_core.runtime.spans import Activity

Finding = tuple[float, str]

_REPEATS = 5  # A line with this many calls is taken to be in a loop.
_SLOWER = 1.5
_NEGLIGIBLE, _NOTABLE, _DOMINANT = 0.01, 0.1, 0.3  # These are shares of the profile's time.
_LEAST_SECONDS = 0.005  # Below this, devices differ by chance.
_SMALL_OP_SECONDS, _MANY_OPS = 50e-6, 200
_MOST_OF_A_KIND = 3


def _is_work(what: Activity) -> bool:
    return what[0] not in (spans.WAIT, spans.SETUP) and bool(what[2][1])


def _least_notable(recorded: Recorded) -> float:
    return max(_LEAST_SECONDS, _NOTABLE * recorded.seconds)


def _gap(seconds: dict[str, float]) -> tuple[float, str, float]:
    """How far the slowest device is behind the others' usual time, its name, and that time."""
    name = max(seconds, key=seconds.__getitem__)
    usual = statistics.median(time for other, time in seconds.items() if other != name)
    return seconds[name] - usual, name, usual


def _slow_device(recorded: Recorded) -> Iterator[Finding]:
    """Compare the totals, and each line too, since devices that take turns have equal totals."""
    devices = recorded.devices
    work = {what for lane in devices.values() for what in lane.totals if _is_work(what)}
    if len(devices) < 2 or not work:
        return
    gaps = {
        what: _gap({name: lane.totals.get(what, Total()).seconds for name, lane in devices.items()})
        for what in work
    }
    overall = _gap({name: lane.busy for name, lane in devices.items()})
    for (lost, name, usual), extent in [(overall, "in all"), (max(gaps.values()), "at one line")]:
        if lost > max(_least_notable(recorded), (_SLOWER - 1) * usual):
            _, op, site = max(gaps, key=lambda what: (gaps[what][1] == name, gaps[what][0]))
            fix = "Give the devices equal shares, and a core each"
            if op == "map":  # which shares the items out by itself
                fix = "Put the longest items first, or split them"
            yield (
                lost,
                f"{name} is a slow device: it worked for {time_text(usual + lost)} {extent}, "
                f"against {time_text(usual)} for the others. The largest gap is in {op} at "
                f"{recorded.places[site].where}. {fix}.",
            )
            return


def _has_a_loop(recorded: Recorded) -> bool:
    """Without work that repeats, many transfers at one line are the leaves of one structure."""
    return any(
        kind != spans.TRANSFER and total.calls >= _REPEATS
        for lane in recorded.devices.values()
        for (kind, _, _), total in lane.totals.items()
    )


def _uploads(recorded: Recorded) -> Iterator[Finding]:
    for (kind, _, site), total in recorded.host.totals.items():
        if kind != spans.TRANSFER or total.calls < _REPEATS:
            continue
        where = recorded.places[site].where
        cost = f"{size_text(total.nbytes)} and {time_text(total.seconds)} in all"
        repeats = max(recorded.uploads[site].values(), default=0)
        if repeats >= _REPEATS:
            yield (
                total.seconds,
                f"A host array is uploaded on every step at {where}: what looks like the same "
                f"one went {repeats:,} times ({cost}). Send it once, before the loop, with "
                "device.replicate or device.shard.",
            )
        elif _has_a_loop(recorded):
            yield (
                total.seconds,
                f"Host arrays are uploaded {total.calls:,} times at {where} ({cost}). If the data "
                "fits, shard it once and take each batch on the devices.",
            )


def _idle(recorded: Recorded) -> float:
    """How long even the most occupied device had nothing to do."""
    occupied = [lane.occupied for lane in recorded.devices.values()]
    return max(0.0, recorded.seconds - max(occupied, default=0.0))


def _reads(recorded: Recorded) -> Iterator[Finding]:
    for (kind, name, site), total in recorded.host.totals.items():
        is_read = kind == spans.WAIT and name in READS
        if is_read and total.calls >= _REPEATS and _has_a_loop(recorded):
            what = "a shape that depends on data" if name == "shape" else "a value"
            # While the devices work, the wait costs nothing: only the gaps that it leaves do.
            yield (
                min(total.seconds, _idle(recorded)),
                f"A read stalls the loop at {recorded.places[site].where}: the caller waited for "
                f"{what} {total.calls:,} times, {time_text(total.seconds)} in all, and queued "
                "nothing meanwhile. Read less often, or keep the tensors and read them afterwards.",
            )


def _retracing(recorded: Recorded) -> Iterator[Finding]:
    for traces in recorded.traces.values():
        if traces.count > 1:
            totals = recorded.host.totals.items()
            seconds = sum(t.seconds for what, t in totals if what[:2] == (spans.TRACE, traces.name))
            cause = traces.cause or "it was defined anew, or its scope or what it captures changed"
            yield (
                seconds,
                f"Retracing: {traces.name} was traced {traces.count:,} times "
                f"({time_text(seconds)}) at {recorded.places[traces.site].where}, because {cause}. "
                "Define it once, keep shapes fixed, and pass what varies as a float or a tensor.",
            )


def _slow_caller(recorded: Recorded) -> Iterator[Finding]:
    """The devices wait for Python: for it to send many small ops, or for work of its own."""
    in_python = recorded.seconds - recorded.host.busy - recorded.host.seconds(spans.WAIT)
    idle = _idle(recorded)
    lost, least = min(in_python, idle), _DOMINANT * recorded.seconds
    if not recorded.devices or lost <= least:
        return
    lane = max(recorded.devices.values(), key=lambda lane: lane.busy)
    calls = sum(total.calls for (kind, _, _), total in lane.totals.items() if kind == spans.OP)
    each, on_sending = lane.seconds(spans.OP) / max(1, calls), calls * _SMALL_OP_SECONDS
    is_traced = any(name == "function" for _, name, _ in lane.totals)
    if calls >= _MANY_OPS and each < _SMALL_OP_SECONDS and on_sending > least and not is_traced:
        yield (
            min(lost, on_sending),
            f"The ops are small ({calls:,} of {each * 1e6:.0f} µs on average), so the devices sat "
            f"idle for {time_text(idle)}. @pdev.function sends a step as one command.",
        )
    elif lost > _LEAST_SECONDS:
        yield (
            lost,
            f"The devices sat idle for {time_text(lost)} while the caller ran Python, or ops on "
            "the host. Move that work to the devices, or queue theirs first so that the two "
            "overlap.",
        )


def _late_start(recorded: Recorded) -> Iterator[Finding]:
    """A new worker records nothing until it is up, and the caller waits for it meanwhile."""
    delays = [
        (min(start for _, start, _, _ in lane.spans) - lane.offset - recorded.start, name)
        for name, lane in recorded.devices.items()
        if lane.spans and name not in recorded.running_before
    ]
    delay, name = max(delays, default=(0.0, ""))
    lost = min(delay, recorded.host.seconds(spans.WAIT))
    if lost > _least_notable(recorded):
        yield (
            lost,
            f"{name} started inside the profile, and did its first work after {time_text(delay)}. "
            "Make the device before the profile to leave that out.",
        )


def _setup(recorded: Recorded) -> Iterator[Finding]:
    seconds = max([lane.seconds(spans.SETUP) for lane in recorded.devices.values()], default=0.0)
    if seconds > _least_notable(recorded):
        yield (
            seconds,
            f"Setup took {time_text(seconds)}: connecting the devices, and building plans. It is "
            "not repeated, so run a step before the profile to leave it out.",
        )


def _waits(recorded: Recorded) -> Iterator[Finding]:
    """Devices that are slow in turn, or that share a core, all wait, and none stands out."""
    lanes = recorded.devices.values()
    waits = {what for lane in lanes for what in lane.totals if what[0] == spans.WAIT and what[2][1]}
    for what in waits:
        seconds = statistics.mean(lane.totals.get(what, Total()).seconds for lane in lanes)
        if seconds > _least_notable(recorded):
            yield (
                seconds,
                f"The devices waited for each other in {what[1]} at "
                f"{recorded.places[what[2]].where}: {time_text(seconds)} each, or "
                f"{seconds / recorded.seconds:.0%} of the time. Even out the work before it, give "
                "each device a core, or combine less often.",
            )


def _largest(recorded: Recorded) -> Iterator[Finding]:
    work = [
        (total.seconds, what)
        for lane in recorded.devices.values()
        for what, total in lane.totals.items()
        if _is_work(what)
    ]
    if work:
        seconds, (_, name, site) = max(work)
        yield (
            seconds,
            f"The devices' largest cost is {name} at {recorded.places[site].where}: "
            f"{time_text(seconds)}, or {seconds / recorded.seconds:.0%} of the time.",
        )


def findings(recorded: Recorded) -> list[str]:
    """The text of each finding, with the costliest first."""
    slow = list(_slow_device(recorded))
    waits = [] if slow else list(_waits(recorded))  # A slow device explains the others' waits.
    looks = _uploads, _reads, _retracing, _slow_caller, _setup, _late_start
    found: list[Finding] = []
    for kind in (slow, waits, *[look(recorded) for look in looks]):
        found += sorted(kind, reverse=True)[:_MOST_OF_A_KIND]
    if not slow:  # That finding names the largest cost itself.
        least = _NEGLIGIBLE * recorded.seconds if found else 0.0
        least = max([least, *[seconds for seconds, _ in waits]])
        found += [finding for finding in _largest(recorded) if finding[0] >= least]
    texts = [text for _, text in sorted(found, reverse=True)]
    return texts or ["No worker did anything. Ops on the host are not recorded."]
