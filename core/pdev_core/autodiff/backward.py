"""The backward pass.

The gradient of a replicated value is kept in two terms: a *whole*, which is one value, and *parts*,
one on each device, which are still to be summed. That of a per-device value has only parts. Rules
are linear, so each term goes through them by itself, and the sums wait until a rule needs one or
the pass ends. Parts that happen to be equal may be held in a replicated tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pdev_core.autodiff.fitting import fit
from pdev_core.autodiff.log import Node, Outline
from pdev_core.autodiff.rules import Joint
from pdev_core.devices import Device, Scope, scope
from pdev_core.dispatch import execute
from pdev_core.errors import GradientError
from pdev_core.op import OPS
from pdev_core.placement import bring
from pdev_core.tensor import Tensor, wrap
from pdev_core.transfers import resolve
from pdev_core.values import Traced, Value

WHOLE, PARTS = 0, 1


class _Dropped:
    def no_data_error(self) -> Exception:
        return RuntimeError("a gradient rule used a value whose name starts with an underscore")


def _as_argument(x: Any) -> Any:
    if type(x) is Outline:
        hollow = Traced()
        hollow.id, hollow.spec, hollow.device = x
        hollow.trace, x = _Dropped(), hollow
    return wrap(x) if isinstance(x, Value) else x


def _id_of(x: Any) -> int | None:
    return x.id if isinstance(x, (Value, Outline)) else None


def as_per_device(value: Value) -> Value:
    if value.spec.replicated and value.spec.group.parallel:
        value = execute(OPS["per_device"], value.device, [value], {})
    return value


class Backward:
    def __init__(self, nodes: list[Node], sources: Iterable[int]) -> None:
        """Takes `nodes` apart as it goes, so that each kept value is freed when it has served."""
        self._nodes, self._sources = nodes, set(sources)
        self._varies = set(self._sources)
        self._made: set[int] = set()
        for node in nodes:
            if not self._varies.isdisjoint(map(_id_of, node.inputs)):
                self._made.update([result.id for result in node.results])
                self._varies.update([result.id for result in node.results])
        self._terms: dict[int, list[Any]] = {}
        self._likes: dict[int, Any] = {}

    def add(self, like: Any, g: Value, term: int) -> None:
        if not like.spec.group.parallel:
            term = WHOLE
        elif not (like.spec.replicated and g.spec.replicated):
            term = PARTS
        terms = self._terms.setdefault(like.id, [None, None])
        g = fit(g, like)
        if terms[term] is not None:
            g = execute(OPS["add"], like.device, [terms[term], g], {})
        terms[term], self._likes[like.id] = g, Outline(like.id, like.spec, like.device)

    def run(self) -> dict[int, Value]:
        """The gradient of each source that the targets depend on."""
        last: list[Node] = []  # those whose sums can join the final bucket
        outer = scope.get()
        try:
            while self._nodes:
                node = self._nodes.pop()
                if self._terms.keys().isdisjoint([result.id for result in node.results]):
                    continue
                is_exact = type(node.op.gradient) is Joint and node.op.gradient.exact
                if is_exact and self._made.isdisjoint(map(_id_of, node.inputs)):
                    last.append(node)
                else:
                    self._visit(node, outer)
            self._settle([*[x.id for node in last for x in node.results], *self._sources])
            while last:
                self._visit(last.pop(), outer)
        finally:
            scope.set(outer)
        self._settle(self._sources)
        found = {id: self._terms[id] for id in self._sources if id in self._terms}
        return {id: whole or as_per_device(parts) for id, (whole, parts) in found.items()}

    def _settle(self, ids: Iterable[int]) -> None:
        """Sum the parts of these values that are replicated, in one bucket for each device."""
        buckets: defaultdict[Device, list[int]] = defaultdict(list)
        for id in sorted(set(ids)):
            if id in self._terms and self._terms[id][PARTS] and self._likes[id].spec.replicated:
                buckets[self._likes[id].device].append(id)
        for device, bucket in buckets.items():
            parts = [self._terms[id].pop() for id in bucket]
            for id, total in zip(bucket, execute(OPS["all_reduce"], device, parts, {"op": "sum"})):
                whole = self._terms[id][WHOLE]
                if whole is not None:
                    total = execute(OPS["add"], device, [whole, total], {})
                self._terms[id] = [total, None]

    def _visit(self, node: Node, outer: Scope | None) -> None:
        wanted = [_id_of(x) in self._varies for x in node.inputs]
        gradient, ids = node.op.gradient, [result.id for result in node.results]
        if not any(wanted):
            return
        is_exact = type(gradient) is Joint and gradient.exact
        if is_exact:
            self._settle(ids)
        terms = [self._take(result, gradient is None) for result in node.results]
        if gradient is None:
            if any(map(any, terms)):
                raise _no_gradient(node)
            return
        scope.set(Scope(node.results[0].device, None, outer))
        if is_exact:
            gs = [whole or (parts and as_per_device(parts)) for whole, parts in terms]
            replicated = all(result.spec.replicated for result in node.results)
            self._apply(node, gs, wanted, WHOLE if replicated else PARTS)
        else:
            for term, column in enumerate(zip(*terms)):
                if any(column):
                    self._apply(node, column, wanted, term)

    def _take(self, result: Any, check_dtype: bool) -> Sequence[Any]:
        if result.id not in self._terms:
            return None, None
        if check_dtype and type(result) is Value and resolve(result)[0].kind not in "fc":
            return None, None
        if result.id in self._sources:
            return tuple(self._terms[result.id])
        del self._likes[result.id]
        return self._terms.pop(result.id)

    def _apply(self, node: Node, gs: Sequence[Any], wanted: list[bool], term: int) -> None:
        gradient, attrs = node.op.gradient, node.attrs
        inputs, results = list(map(_as_argument, node.inputs)), map(_as_argument, node.results)
        if type(gradient) is Joint:
            upstream = [g and wrap(g) for g in gs]
            found = gradient.rule(upstream, list(results), inputs, wanted, **attrs)
        else:
            (result,) = results
            found = [
                rule(wrap(gs[0]), result, *inputs, **attrs) if rule and want else None
                for rule, want in zip(gradient, wanted)
            ]
        for x, want, g in zip(node.inputs, wanted, found):
            if want and g is not None and (x.spec.dtype is None or x.spec.dtype.kind in "fc"):
                self.add(x, bring(g if isinstance(g, Tensor) else np.asarray(g), x.device), term)


def _no_gradient(node: Node) -> GradientError:
    advice = node.attrs.get("advice") or (
        "Wrap its inputs in pdev.stop_gradient to treat it as a constant, or give it a gradient "
        "with pdev.custom_gradient or pdev.register_op."
    )
    return GradientError(
        f"{node.op.name} has no gradient, and lies between a source and the target. {advice}"
    )
