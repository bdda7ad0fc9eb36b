"""After a restart, give every worker of a group the replicated values of one survivor.

Survivors take them too: one may have finished a collective that another was cut off in.
"""

from __future__ import annotations

import pickle
from contextlib import suppress
from typing import Any

import numpy as np

from pdev_collectives.ops.movement import BROADCAST
from pdev_collectives.transport.link import current_link
from pdev_collectives.transport.wiring import connect
from pdev_core.base.arrays import Array, same_values
from pdev_core.base.shipping import ship
from pdev_core.model.groups import Group
from pdev_core.model.values import is_replicated
from pdev_core.runtime.caller.pool import tell
from pdev_core.runtime.worker import here


def _is_plain(value: Any) -> bool:
    is_array = type(value) is here.current_member().array_type
    return is_array and value.dtype.kind not in "OV"


def _take_from(source: int) -> None:
    member = here.current_member()
    link, values = current_link(), member.values

    def on_host(id: int) -> Any:
        return here.plugin.to_host(values[id]) if here.plugin else values[id]

    def shared(array: Any) -> Array:
        result: Array = link.attend(lambda: BROADCAST.kernel(link, array, root=source))[0]
        return result

    arrays, objects, failed = [], {}, {}
    if member.rank == source:
        arrays = [id for id in values if is_replicated(id) and _is_plain(values[id])]
        for id in [id for id in values if is_replicated(id) and not _is_plain(values[id])]:
            with suppress(Exception):  # an object that cannot be pickled counts as lost
                objects[id] = ship(values[id])
        failed = {id: failure for id, failure in values.failed.items() if is_replicated(id)}
    listing = np.frombuffer(pickle.dumps((arrays, objects, failed)), np.uint8)
    arrays, objects, failed = pickle.loads(shared(listing).data)
    for id in arrays:
        array = shared(on_host(id) if member.rank == source else listing)
        if id not in values or not same_values(on_host(id), array):
            values[id] = member.as_array(array)
        values.failed.pop(id, None)
    for id in objects.keys() - values.keys():
        values[id] = pickle.loads(objects[id])
    for id in failed:
        values.pop(id, None)
    values.failed.update(failed)


def refill(group: Group, source: int) -> None:
    connect(group)
    tell(group, _take_from, source)
