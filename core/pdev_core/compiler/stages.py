"""Running a program: one command for each stretch on one device, and transfers between them."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from pdev_core.base.arrays import check_dtype
from pdev_core.base.ownership import is_only_holder
from pdev_core.base.sites import user_site
from pdev_core.compiler import passes
from pdev_core.compiler.lowering import lower, reach_of
from pdev_core.compiler.plans import running
from pdev_core.compiler.plans.plan import Plan
from pdev_core.eager.aliasing.views import drop_views, without_write_lock
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.dispatch import fork, host_arrays, host_value, new_value, submit
from pdev_core.eager.tensor import wrap
from pdev_core.eager.transfer.upload import queue_parts
from pdev_core.model import primitives
from pdev_core.model.devices import HOST, Device
from pdev_core.model.link import AMONG_ALL, AMONG_NEIGHBOURS, Link
from pdev_core.model.op import COLLECTIVE, SCALAR, TRANSFER
from pdev_core.model.program import (
    GUARD,
    Names,
    Node,
    Program,
    all_nodes,
    free_names,
    look_up,
    names_in,
    subprograms,
)
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Traced, Value, ids, noted_ids, spec_of
from pdev_core.runtime import spans
from pdev_core.runtime.caller.controller import PING, controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.protocol import KEEP, PLAN, Command, PlanCall, plain_code
from pdev_core.runtime.system.interrupts import shield
from pdev_core.runtime.worker.imports import ship_with_imports

_BUILD = plain_code("function", KEEP, running.build, spans.SETUP)
_RUN = plain_code("function", PLAN, running.run)


class _Update(NamedTuple):
    """A tensor that a plan writes. Its value keeps its id, if nothing else holds that."""

    place: int  # Among the arguments.
    old: Value
    final: Value


class _Transfer:
    def __init__(self, node: Node) -> None:
        self._node = node

    def run(self, names: Names, arguments: Sequence[Any]) -> None:
        node = self._node
        names[node.outputs[0].id] = node.op.kernel(node.device, *look_up(names, node.inputs))


class _OnHost:
    def __init__(self, program: Program) -> None:
        self._program, self._lock = program, threading.Lock()  # a plan's buffers serve one call
        self._plan = Plan(lower(program, (), True), 0, np.empty)

    def run(self, names: Names, arguments: Sequence[Any]) -> None:
        program = self._program
        inputs = host_arrays(look_up(names, program.inputs))
        with self._lock:
            results = self._plan.run_here(cast(Link, HOST._group.wiring), inputs)
        for name, array in zip(program.outputs, results):
            check_dtype(array.dtype)
            names[name.id] = host_value(array, name.spec.scalar)


def _may_diverge(program: Program, finals: Sequence[Value]) -> bool:
    """Whether one device could fail alone, after its peers have changed a replicated tensor."""
    if not any(final.spec.replicated and final.spec.group.size > 1 for final in finals):
        return False
    for node in reversed(program.nodes):
        if subprograms(node) or not all(x.spec.replicated for x in node.outputs):
            return True
        if node.op.role == COLLECTIVE:
            return False
    return not all(x.spec.replicated for x in program.inputs if isinstance(x, Value))


def _needs_last_round(nodes: Sequence[Node]) -> bool:
    """Whether a device that fails could not tell if all its peers have a collective ahead."""
    if reach_of([node for node in nodes if subprograms(node)]):
        return True
    last = [node for node in nodes if node.op.role == COLLECTIVE][-1:]
    return reach_of(last) == AMONG_NEIGHBOURS and bool(reach_of(nodes) & AMONG_ALL)


class _OnWorkers:
    def __init__(self, device: Device, program: Program, updates: list[_Update]) -> None:
        self._device, self._group = device, device._group
        self._updates = [(place, final.spec) for place, _, final in updates]
        self._outputs = [(x.id, x.spec) for x in program.outputs]
        olds, finals = [old for _, old, _ in updates], [final for _, _, final in updates]
        others = [x for x in program.inputs if not any(x is old for old in olds)]
        self._values = [x.id for x in others if type(x) is not Scalar]
        self._scalars = [x.id for x in others if type(x) is Scalar]
        others.sort(key=lambda x: type(x) is Scalar)
        nodes = program.nodes
        if _needs_last_round(nodes) or _may_diverge(program, finals):
            # With this, a device that fails always has a round in which to tell its peers.
            nodes = [*nodes, Node(primitives.barrier, device, [], [], {}, user_site())]
        whole = Program([*olds, *others], nodes, [*program.outputs, *finals])
        self._recipe = ship_with_imports(lower(whole, range(len(olds)), True))
        self._reach = reach_of(nodes)
        self._loops = any(node.op.may_not_end for node in all_nodes(nodes))
        self._seconds = 20e-6 + sum(max(0, node.seconds - 18e-6) for node in all_nodes(nodes))
        self._token = ("plan", next(ids))

    def _send(self) -> None:
        group = pool.open(self._group)
        if self._reach:
            assert primitives.barrier.prepare is not None
            primitives.barrier.prepare(group)
        self._plan = new_value(self._device, spec_of(group, False))
        queue_parts(self._device, self._plan, [(_BUILD, [self._recipe])])
        group.steps[self._token] = None  # which a death or a restart clears

    def run(self, names: Names, arguments: Sequence[Any]) -> None:
        device = self._device
        if self._token not in self._group.steps:
            self._send()
        held = []
        for place, spec in self._updates:
            tensor = arguments[place]
            if tensor._views:
                drop_views(tensor)
            slot = "_current" if tensor._fixed_kind else "_value"
            is_shared, value = not is_only_holder(tensor, slot), getattr(tensor, slot)
            if is_shared or value.mirrors or value.spec is not spec or value.id < noted_ids.below:
                value = tensor._value = fork(value, spec)
            held.append(value.id)
        inputs = [names[id].id for id in self._values]
        scalars = self._scalars and [names[id] for id in self._scalars]
        ticket, results = next(ids), []
        for id, spec in self._outputs:
            made = names[id] = new_value(device, spec)
            results.append(made.id)
        call = PlanCall(self._plan.id, self._reach, self._loops, held, inputs, scalars, results)
        if self._loops:
            self._run_and_wait(ticket, call)
        else:
            submit(device, _RUN, ticket, call[:], self._seconds, 3)

    def _run_and_wait(self, ticket: int, call: PlanCall) -> None:
        """A loop may never end, so the caller stays to cancel it."""
        number, workers, site = self._group.number, self._group.workers, user_site()
        replies = controller.expect(ticket)
        try:
            controller.enqueue(
                Command(number, _RUN, ticket, call[:], site),
                Command(number, PING, ticket, (), site),
            )
            timeout = self._device._options.timeout
            with without_write_lock():
                controller.wait(workers, replies, lambda: len(replies) == len(workers), timeout)
        finally:
            with shield:
                controller.cancel(ticket, workers)
        controller.check(workers)


def _stretches(nodes: Sequence[Node]) -> list[list[Node]]:
    """Each transfer alone, and the other nodes in as few runs on one device as can be."""
    levels: dict[int, int] = {}
    stretches: dict[tuple[int, Any], list[Node]] = {}
    for node in nodes:
        level = max([levels.get(x.id, 0) for x in names_in(node.inputs)], default=0)
        if node.op.role == TRANSFER:
            stretches[level + 1, node] = [node]
            level += 2
        else:
            stretches.setdefault((level, node.device), []).append(node)
        levels.update({x.id: level for x in node.outputs})
    return [stretches[key] for key in sorted(stretches, key=lambda key: key[0])]


def _in_stages(nodes: Sequence[Node]) -> list[list[Node]]:
    """`_stretches`, with each transfer of an input ahead of everything, and not in its midst."""
    early: list[Node] = []
    rest: list[Node] = []
    late: set[int] = set()
    for node in nodes:
        on_workers = node.device is not HOST and node.op.role != TRANSFER
        if on_workers or not late.isdisjoint(x.id for x in names_in(node.inputs)):
            late.update(x.id for x in node.outputs)
            rest.append(node)
        else:
            early.append(node)
    return _stretches(early) + _stretches(rest)


class Executable:
    """A program whose inputs at the places `written` get its last outputs as their new values."""

    def __init__(self, program: Program, written: Sequence[int], in_place: Sequence[int]) -> None:
        program = passes.optimise(program)
        count = len(program.outputs) - len(written)
        self._outputs = program.outputs[:count]
        self._arithmetic = [node for node in program.nodes if node.op.role == SCALAR]
        self._scalars = [(i, x.id) for i, x in enumerate(program.inputs) if type(x) is Scalar]
        stretches = _in_stages([node for node in program.nodes if node.op.role != SCALAR])
        homes = {x.id: i for i, nodes in enumerate(stretches) for n in nodes for x in n.outputs}
        updates: list[list[_Update]] = [[] for _ in stretches]
        self._overwrites = []
        for place, final in zip(written, program.outputs[count:]):
            home = homes.get(final.id)
            is_plan = home is not None and stretches[home][0].op.role != TRANSFER
            if home is not None and is_plan and place in in_place and final.device is not HOST:
                updates[home].append(_Update(place, program.inputs[place], final))
            else:
                self._overwrites.append((place, final))
        needed = {x.id for x in names_in([*self._outputs, *[x for _, x in self._overwrites]])}
        self._stages: list[_Transfer | _OnHost | _OnWorkers] = []
        for nodes, some in zip(reversed(stretches), reversed(updates)):
            made = [x for node in nodes for x in node.outputs if x.id in needed]
            part = Program(free_names(nodes, ()), nodes, made)
            needed.update({x.id for x in part.inputs} - {old.id for _, old, _ in some})
            if nodes[0].op.role == TRANSFER:
                self._stages.insert(0, _Transfer(nodes[0]))
            elif nodes[0].device is HOST:
                self._stages.insert(0, _OnHost(part))
            else:
                self._stages.insert(0, _OnWorkers(nodes[0].device, part, some))
        inputs = enumerate(program.inputs)
        self._tensors = [(i, x.id) for i, x in inputs if type(x) is Traced and x.id in needed]
        free = free_names(program.nodes, program.outputs)
        self._constants = {x.id: x for x in free if type(x) not in (Traced, Scalar)}

    def admit(self, arguments: Sequence[Any]) -> Names | None:
        """The start of a run, or None if the scalars among the arguments fail a guard."""
        names = self._constants.copy()
        for place, id in self._scalars:
            names[id] = arguments[place]
        for node in self._arithmetic:
            try:
                result = node.op.kernel(*look_up(names, node.inputs))
            except Exception:  # A new trace raises it where the user's code can catch it.
                return None
            if node.op is GUARD:
                if not result:
                    return None
            elif type(result) is type(node.outputs[0].value):  # A power may turn complex.
                names[node.outputs[0].id] = result
            else:
                return None
        return names

    def run(self, names: Names, arguments: Sequence[Any]) -> list[Any]:
        for place, id in self._tensors:
            names[id] = arguments[place]._value
        for stage in self._stages:
            stage.run(names, arguments)
        for place, final in self._overwrites:
            overwrite(arguments[place], wrap(names[final.id]))
        return [names[x.id] for x in self._outputs]
