"""`device.run`. It is two commands: the user's function, and a wait for the peers' to end.

So the caller hears of a failure at once, while the failed device still answers its peers' calls.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, cast

from parallel_device._delivery import Delivery
from parallel_device._shipment import Shipment
from pdev_collectives.transport.link import current_link
from pdev_collectives.transport.wiring import connect
from pdev_core.base.sites import user_site
from pdev_core.eager.results import new_box, note_without_gradient, open_box, put_in_box
from pdev_core.model.devices import Device
from pdev_core.model.values import ids
from pdev_core.runtime import spans
from pdev_core.runtime.caller.connections import Replies
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.failures import Failure
from pdev_core.runtime.protocol import REQUEST, Command, constants, plain_code
from pdev_core.runtime.system.interrupts import shield
from pdev_core.runtime.worker import cancellation, here

_GRACE_SECONDS = 1.0  # after a failure, for the others to end or fail by themselves


def call_users_function(delivery: Delivery, use: Callable[[Any, Any], Any]) -> Any:
    """On a worker: `use(fn, arguments)`, which the caller can cancel."""
    ticket = cast(int, here.current_member().command.out)
    with delivery.setting():
        try:
            return cancellation.cancellable(ticket, use, delivery.open(), {})
        except cancellation.Cancelled:
            return None


def _run(box: int, *operands: Any) -> bytes | None:
    delivery, link = Delivery(*operands), current_link()
    link.saw_failure, here.link = False, link
    try:
        result = call_users_function(delivery, lambda fn, given: fn(*given[0], **given[1]))
    finally:
        here.link = None
        delivery.take_back_variables()
    return put_in_box(box, result)


def _finish(ticket: int) -> None:
    link = current_link()
    link.finish(here.current_member().failed_request(ticket))
    try:
        link.mail.clear()
    finally:
        link.finish(None)  # or a peer's next run could send while this one still clears


_RUN = plain_code("run", REQUEST, _run, spans.PYTHON)
_FINISH = plain_code("run", REQUEST, _finish, spans.PYTHON, is_call=False)


def _wait(device: Device, replies: Replies, endings: Replies) -> None:
    workers, deadline = device._group.workers, None

    def done() -> bool:
        nonlocal deadline
        if deadline is None and Failure in map(type, list(replies.values())):
            deadline = time.monotonic() + _GRACE_SECONDS
        is_late = deadline is not None and time.monotonic() > deadline
        return is_late or len(endings) == len(workers)

    controller.wait(workers, replies, done, device._options.timeout)


def run(device: Device, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not callable(fn):
        raise TypeError(f"run takes a function first, not a {type(fn).__name__}")
    device._check_open()
    group = pool.open(device._group)
    connect(group)
    shipment = Shipment(device, fn, (args, kwargs), on_every_device=True)
    workers, box, site = group.workers, new_box(device), user_site()
    ticket, last_ticket = next(ids), next(ids)
    replies, endings = controller.expect(ticket), controller.expect(last_ticket)
    try:
        controller.enqueue(
            Command(group.number, _RUN, ticket, [(box.id,), *shipment.operands()], site),
            Command(group.number, _FINISH, last_ticket, constants(ticket), site),
        )
        _wait(device, replies, endings)
    finally:
        with shield:
            controller.forget(last_ticket)
            controller.cancel(ticket, workers)
            controller.show_output(workers)
    controller.check(workers, [*replies.values(), *endings.values()])
    shipment.take_back_generators()
    result = open_box(box, [replies[worker] for worker in workers], False)
    shipment.note_writes()
    note_without_gradient("run", [*shipment.values, *shipment.read_variables], result)
    return result
