"""Making a group's replicated values equal again, after a restart or a failure on some devices.

Every worker takes those of one source. After a restart survivors take them too, since one may have
finished a collective that another was cut off in.
"""

from __future__ import annotations

import functools
import math
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from pdev_collectives.ops.movement import BROADCAST
from pdev_collectives.transport.link import current_link
from pdev_collectives.transport.wiring import connect
from pdev_core.base.arrays import Array
from pdev_core.base.errors import DeviceLostError
from pdev_core.base.shipping import ship
from pdev_core.model.groups import Group
from pdev_core.model.link import AMONG_ALL
from pdev_core.model.values import is_replicated
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.caller.pool import tell
from pdev_core.runtime.system import reserve
from pdev_core.runtime.worker import here

_PIECE = 1 << 14  # So few elements can be copied even when memory is short.


def _on_host(id: int) -> Any:
    value = here.current_member().values[id]
    return here.plugin.to_host(value) if here.plugin else value


def _gather(make_message: Callable[[], Any]) -> list[Any]:
    """Each device's message. If one cannot make its own, all raise."""
    link = current_link()

    def exchange() -> list[Any]:
        letters = [[np.frombuffer(pickle.dumps(make_message()), np.uint8)]] * link.size
        call = link.call("refill", [], None)
        return link.exchange(call, letters, lambda got: [pickle.loads(x[0].data) for x in got])

    return reserve.with_reserve(link.attend, exchange, AMONG_ALL)


def _is_plain(value: Any) -> bool:
    is_array = type(value) is here.current_member().array_type
    return is_array and value.dtype.kind not in "OV"


def _digest(array: Array) -> tuple[int, int]:
    crc, adler = 0, 1
    flat: Any = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _PIECE):
        piece = flat[start : start + _PIECE]
        data = ship(piece.tolist()) if array.dtype.hasobject else piece.tobytes()
        crc, adler = zlib.crc32(data, crc), zlib.adler32(data, adler)
    return crc, adler


def _inventory(is_source: bool, with_objects: bool) -> tuple[dict[int, Any], ...]:
    """The digests of the replicated arrays, and from the source its objects and failures."""
    values = here.current_member().values
    replicated = [id for id in values if is_replicated(id)]
    digests = {id: _digest(_on_host(id)) for id in replicated if _is_plain(values[id])}
    objects = {}
    for id in set(replicated) - digests.keys() if is_source and with_objects else ():
        with suppress(Exception):  # An object that cannot be pickled counts as lost.
            objects[id] = ship(values[id])
    failed = {id: x for id, x in values.failed.items() if is_replicated(id) and is_source}
    return digests, objects, failed


def _take_from(source: int, with_objects: bool = True) -> None:
    member = here.current_member()
    each = _gather(lambda: _inventory(member.rank == source, with_objects))
    (digests, objects, failed), own = each[source], each[member.rank][0]
    for id in failed.keys() - digests.keys():
        member.values.fail(id, failed[id])
    for id, digest in digests.items():
        if any(theirs.get(id) != digest for theirs, _, _ in each):
            _take_array(source, id, own.get(id) == digest)
    for id in objects.keys() - member.values.keys():
        member.values[id] = pickle.loads(objects[id])


def _take_array(source: int, id: int, is_equal: bool) -> None:
    member, link = here.current_member(), current_link()

    def broadcast() -> Any:
        own = _on_host(id) if member.rank == source else np.empty(0)
        return BROADCAST.kernel(link, own, root=source)[0]

    try:
        array = link.attend(broadcast, AMONG_ALL)
        if not is_equal:
            member.values[id] = member.as_array(array)
            member.values.failed.pop(id, None)
    except DeviceLostError:
        raise
    except Exception as error:
        if not is_equal:  # A value that has failed is better than one that differs.
            member.values.fail(id, member.failure_of(error))


def _reconcile() -> None:
    """Where some devices failed alone, all go on as if they had failed like the first of those."""
    member = here.current_member()
    own, member.spoiled = member.spoiled, {}
    try:
        each = _gather(lambda: set(own))
        if differing := set.union(*each) - set.intersection(*each):
            _take_from([min(differing) in some for some in each].index(True), False)
    except DeviceLostError:
        pass  # The restart will make them equal.
    except Exception as error:
        failure, first = member.failure_of(error), min(own, default=math.inf)
        for id in {*chain(*own.values()), *[id for id in member.values if id > first]}:
            if is_replicated(id) and id in member.values:
                member.values.fail(id, failure)


def _queue(kernel: Any, group: Group, *arguments: Any) -> None:
    connect(group)
    tell(group, kernel, *arguments)


refill = functools.partial(_queue, _take_from)
controller.reconcile = functools.partial(_queue, _reconcile)
