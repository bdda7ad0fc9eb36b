"""A parallel device as HTML."""

from __future__ import annotations

from contextlib import suppress

from pdev_core.base import markup
from pdev_core.base.texts import counted, size_text
from pdev_core.model.devices import Device
from pdev_core.model.groups import Worker
from pdev_core.runtime.caller import watching
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.system import linux
from pdev_core.runtime.system.interrupts import shield
from pdev_core.runtime.worker.observing import MEMORY

_PATIENCE = 0.3  # seconds. A device that is stuck is the one that most needs to be seen.
_MOST_ROWS = 32


def _state(worker: Worker, answered: bool) -> markup.Html:
    if worker.fate is not None:
        return markup.element("span", "", markup.badge("lost", markup.RED), f" {worker.fate}")
    if answered:
        return markup.badge("ready", markup.GREEN)
    if worker.state() == "T":
        return markup.badge("stopped", markup.RED)
    return markup.badge("busy" if worker.ready else "starting", markup.AMBER)


def _from_outside(worker: Worker) -> list[str]:
    """What Linux tells of the memory of a worker that does not answer."""
    if worker.hub is None and worker.fate is None:
        with suppress(OSError, ValueError):  # it has just ended
            return ["", *map(size_text, linux.resident_bytes(worker.pid))]
    return [""] * 3


def device_html(device: Device) -> str:
    group, options = device._group, device._options
    count = counted(group.size, "device")
    if device._closed:
        closed = markup.badge("closed", markup.GREY)
        return markup.page(markup.heading("ParallelDevice", count, closed), ", ".join(group.names))
    workers = pool.workers(group.leaves)
    memory = watching.ask_briefly(workers, MEMORY, _PATIENCE)
    with shield:
        controller.poll(0)
    by_need = sorted(workers, key=lambda worker: worker in memory)
    shown = set(by_need[:_MOST_ROWS])
    rows = [
        [
            worker.name,
            worker.pid,
            worker.threads,
            *(map(size_text, memory[worker]) if worker in memory else _from_outside(worker)),
            _state(worker, worker in memory),
        ]
        for worker in workers
        if worker in shown
    ]
    settings = f"executor {'sync' if options.sync else 'async'}, placement {options.placement}"
    if options.timeout is not None:
        settings += f", timeout {options.timeout:g} s"
    header = ["device", "process", "threads", "tensors", "resident", "peak", "state"]
    notes = []
    if len(workers) > len(shown):
        notes.append(f"{len(workers) - len(shown)} more are not shown.")
    if any(not isinstance(part, str) for part in group.layout):
        notes.append(f"Nested as {group.name}.")
    if not group.remote and any(worker.fate is not None for worker in workers):
        notes.append("Call device.restart() to replace what is lost.")
    return markup.page(
        markup.heading("ParallelDevice", count, markup.muted(settings)),
        markup.table(header, rows, range(1, 6)),
        markup.muted(" ".join(notes)),
    )
