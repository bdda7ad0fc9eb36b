"""`device.map`. Each device has one item at a time, so a slow one holds back no other."""

from __future__ import annotations

import importlib
import operator
import pickle
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from parallel_device._delivery import Delivery
from parallel_device._running import call_users_function
from parallel_device._shipment import Shipment
from pdev_core.base.sites import ipython_shell, user_site
from pdev_core.eager.dispatch import ask
from pdev_core.eager.results import for_caller, new_box
from pdev_core.model.devices import Device
from pdev_core.model.values import ids
from pdev_core.runtime import spans
from pdev_core.runtime.caller.connections import Replies
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.protocol import REQUEST, Command, plain_code
from pdev_core.runtime.system.interrupts import shield
from pdev_core.runtime.worker import here


def _load(box: int, *operands: Any) -> None:
    delivery = Delivery(*operands)
    with delivery.setting():
        here.current_member().values[box] = delivery.open()


def _call(loaded: Any, *operands: Any) -> bytes:
    fn, (args, _) = loaded
    here.is_alone = True
    try:
        result = call_users_function(Delivery(*operands), lambda _, item: fn(*item[0], *args))
    finally:
        here.is_alone = False
    return for_caller(result)


_LOAD = plain_code("map", REQUEST, _load, spans.PYTHON, is_call=False)
_CALL = plain_code("map", REQUEST, _call, spans.PYTHON)


class _UpdatedOutput:
    """A notebook's output that each write replaces, whatever is printed meanwhile."""

    encoding = "utf-8"

    def __init__(self) -> None:
        display = importlib.import_module("IPython.display").display
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        if text.strip():
            self._handle.update({"text/plain": text.strip()}, raw=True)


def _progress_bar(total: int) -> Any:
    from tqdm import tqdm  # slow to import

    in_notebook = hasattr(ipython_shell(), "kernel")
    file: Any = _UpdatedOutput() if in_notebook else None
    return tqdm(total=total or None, file=file, ncols=80 if in_notebook else None)


def map_items(
    device: Device, fn: Callable[..., Any], items: Iterable[Any], args: Any, progress: bool
) -> list[Any]:
    if not callable(fn):
        raise TypeError(f"map takes a function first, not a {type(fn).__name__}")
    try:
        pending = enumerate(items)
    except TypeError as error:
        raise TypeError(f"map's items must be a list, or another iterable: {error}") from None
    device._check_open()
    group, box, site = pool.open(device._group), new_box(device), user_site()
    workers, total = group.workers, operator.length_hint(items)
    shipment = Shipment(device, fn, (args, {}), on_every_device=False)
    ask(device, _LOAD, [(box.id,), *shipment.operands()])
    results: dict[int, Any] = {}
    running: dict[int, tuple[int, int, Replies]] = {}  # by rank: the item, its ticket, its reply

    def start_next(rank: int) -> None:
        for index, item in pending:
            own = Shipment(device, None, ((item,), {}), on_every_device=False)
            with shield:
                ticket = next(ids)
                running[rank] = index, ticket, controller.expect(ticket)
                operands = [box.id, *own.operands()]
                controller.enqueue(Command((group.number, rank), _CALL, ticket, operands, site))
            controller.flush()
            return

    def answered() -> list[int]:
        return [rank for rank, (_, _, reply) in running.items() if reply]

    def collect(rank: int) -> None:
        index, ticket, reply = running.pop(rank)
        controller.forget(ticket)
        try:
            controller.check(workers, [reply[workers[rank]]])
        except Exception as error:
            error.add_note(f"For item {index} of the map")
            raise
        start_next(rank)
        results[index] = pickle.loads(reply[workers[rank]])

    with ExitStack() as stack:
        bar = stack.enter_context(_progress_bar(total)) if progress else None
        try:
            for rank in range(group.size):
                start_next(rank)
            while running:
                idle = {worker: None for rank, worker in enumerate(workers) if rank not in running}
                controller.wait(workers, idle, lambda: bool(answered()), device._options.timeout)
                for rank in answered():
                    collect(rank)
                    if bar is not None:
                        bar.update()
        finally:
            with shield:
                for rank, (_, ticket, _) in running.items():
                    controller.cancel(ticket, [workers[rank]])
                controller.show_output(workers)
    return [results[index] for index in range(len(results))]
