"""The backward pass.

The gradient of a replicated value is kept in two terms: a *whole*, which is one value, and *parts*,
one on each device, which are still to be summed. That of a per-device value has only parts. Rules
are linear, so each term goes through them by itself, and the sums wait until a rule needs one or
the pass ends. Parts that happen to be equal may be held in a replicated tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from pdev_core.autodiff.log import Node, Outline, Repeat, derived_from
from pdev_core.base.arrays import as_array
from pdev_core.base.errors import GradientError
from pdev_core.base.sites import blamed, site_text
from pdev_core.eager.dispatch import execute
from pdev_core.eager.moves import PER_DEVICE, identity, only_on
from pdev_core.eager.placement import move
from pdev_core.eager.recording import active_logs, read
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.download import resolve
from pdev_core.eager.transfer.upload import upload
from pdev_core.model import primitives
from pdev_core.model.attributes import per_rank
from pdev_core.model.devices import Device, Scope, scope
from pdev_core.model.gradients import Joint, Rule
from pdev_core.model.values import Spec, Traced, Value, is_bulky

Term = dict[int, Value]  # by the id of the value whose gradient it is
Seeds = list[tuple[Value, Value]]  # Each target, with its own gradient.


class _Dropped:
    """Stands for the trace of a value whose data the tape did not keep."""

    is_abstract = False

    def no_data_error(self) -> Exception:
        return RuntimeError("a gradient rule used a value whose name starts with an underscore")

    def resolve(self, value: Traced) -> NoReturn:
        raise self.no_data_error()

    evaluate = resolve


class _Hollow(Tensor):
    """A tensor for a value whose data the tape did not keep. A trace must not capture it."""

    __slots__ = ()
    _finds_own_value = True


_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_DROPPED = _Dropped()
_DO_NOTHING: Any = bool  # as a finaliser, since an empty slot is slow to finalise


def _as_argument(x: Any) -> Any:
    if type(x) is Repeat:
        return wrap(execute(x.op, x.device, [x.source], x.attrs)[0])
    if type(x) is Outline:
        hollow = Traced()
        hollow.id, hollow.spec, hollow.device = x
        hollow.trace, hollow.__del__ = _DROPPED, _DO_NOTHING
        tensor = object.__new__(_Hollow)
        tensor._value, tensor._views = hollow, None
        return tensor
    return wrap(x) if isinstance(x, Value) else x


def outline_attrs(spec: Spec) -> dict[str, Any]:
    """Known shapes and dtype as attributes. A dtype is ten times slower to pickle than its code."""
    assert spec.shapes is not None and spec.dtype is not None
    return {"shape": per_rank(spec.shapes), "dtype": spec.dtype.str}


def fit(g: Value, like: Value | Outline) -> Value:
    """`g` summed or broadcast to the shapes of a value, and cast to its dtype.

    That of a float16 value is kept in float32, since a float16 sum stops growing at 2,048 terms.
    """
    spec = like.spec
    if spec.shapes is None:
        return cast(Value, execute(primitives.fit_like, like.device, [g, like], {"wide": True}))
    dtype = _SINGLE if spec.dtype == _HALF else spec.dtype
    if g.spec.shapes != spec.shapes or g.spec.dtype != dtype:
        assert dtype is not None
        g = execute(primitives.fit, like.device, [g], {**outline_attrs(spec), "dtype": dtype.str})
    return g


def narrowed(g: Value, like: Value) -> Value:
    """A gradient as users get it, in its value's own dtype."""
    if like.spec.shapes is None:
        return cast(Value, execute(primitives.fit_like, g.device, [g, like], {}))
    if like.spec.dtype == _HALF != g.spec.dtype:
        g = execute(primitives.fit, g.device, [g], outline_attrs(like.spec))
    return g


def as_per_device(value: Value) -> Value:
    if value.spec.replicated and value.spec.group.parallel:
        value = execute(PER_DEVICE, value.device, [value], {})
    return value


def _summed(parts: Sequence[Value]) -> Sequence[Value]:
    totals: Sequence[Value] = execute(primitives.all_reduce, parts[0].device, parts, {"op": "sum"})
    return totals


def gradient_on(g: Any, like: Any) -> Value:
    """A tensor or array that was given as the gradient of `like`, on that value's device."""
    if not isinstance(g, Tensor):
        array = as_array(g)
        return upload(like.device, [array], array.dtype, True)
    value = read(g)
    if value.device is like.device or value.device == like.device:
        return value
    if like.spec.replicated and not value.spec.replicated:
        dtype, (shape, *_) = resolve(like)
        attrs = {"shape": shape, "dtype": _SINGLE if dtype == _HALF else dtype}
        (value,) = _summed([execute(primitives.fit, value.device, [value], attrs)])
    return move(value, like.device)


def is_exact(node: Node) -> bool:
    return type(node.op.gradient) is Joint and node.op.gradient.exact


def _needs_sum(node: Node) -> bool:
    """Small gradients wait for one bucket. A large one should not be kept for that."""
    gradient, (result, *_) = node.op.gradient, node.results
    return (
        type(gradient) is Joint
        and gradient.exact
        and not (gradient.sums_parts and is_bulky(result.spec))
    )


class Backward:
    def __init__(self, nodes: list[Node], sources: Iterable[int]) -> None:
        """Takes `nodes` apart as it goes, so that each kept value is freed when it has served."""
        self._nodes, self._sources = nodes, set(sources)
        self._made = derived_from(nodes, self._sources)
        self._varies = self._made | self._sources
        self._wholes: Term = {}
        self._parts: Term = {}
        self._owed: set[int] = set()  # These are the replicated values that have had parts.

    def run(self, seeds: Seeds, unsummed: Collection[int] = ()) -> dict[int, Value]:
        """The gradient of each source that the targets depend on. It uses up `seeds` too.

        That of an `unsummed` one is left in parts if it has any, for the caller to sum later.
        """
        while seeds:
            self._add(*seeds.pop(0), self._wholes)
        nodes, outer, outer_blame = self._nodes, scope.get(), blamed.get()
        summed = self._sources.difference(unsummed)
        last: list[Node] = []  # These wait, since their sums can join the final bucket.
        try:
            while nodes:
                node = nodes.pop()
                if self._varies.isdisjoint(node.tracked):
                    continue
                if _needs_sum(node) and self._made.isdisjoint(node.tracked):
                    last.append(node)
                else:
                    self._visit(node, outer)
            blamed.set(outer_blame)
            self._settle([*[x.id for node in last for x in node.results], *summed])
            for node in last:
                self._visit(node, outer)
        finally:
            scope.set(outer)
            blamed.set(outer_blame)
        self._settle(summed)
        for id in self._wholes.keys() & self._parts.keys() & {*unsummed}:
            whole = wrap(self._wholes.pop(id))
            terms = [self._parts[id], only_on(whole, [0], whole.shapes)._value]
            self._parts[id] = execute(primitives.add, whole._value.device, terms, {})
        return {id: g for id in sorted(self._sources) if (g := self._take_sum(id))}

    def _term_for(self, spec: Spec, g: Value, term: Term) -> Term:
        if not spec.group.parallel:
            return self._wholes
        return term if spec.replicated and g.spec.replicated else self._parts

    def _add(self, like: Any, g: Value, term: Term) -> None:
        spec = like.spec
        if spec.dtype is not None and spec.dtype.kind not in "fc":  # learnt since it was recorded
            return
        term = self._term_for(spec, g, term)
        if spec.replicated and term is self._parts:
            self._owed.add(like.id)
        if g.spec is not spec or spec.shapes is None or spec.dtype is _HALF:
            g = fit(g, like)
        if like.id in term:
            g = execute(primitives.add, like.device, [term[like.id], g], {})
        term[like.id] = g

    def _settle(self, ids: Iterable[int]) -> None:
        """Sum the parts of these values that are replicated, in one bucket for each device."""
        buckets: dict[Device, list[int]] = {}
        for id in sorted(self._owed.intersection(ids)):
            if id in self._parts:
                buckets.setdefault(self._parts[id].device, []).append(id)
        for device, bucket in buckets.items():
            for id, total in zip(bucket, _summed([self._parts.pop(id) for id in bucket])):
                if id in self._wholes:
                    total = execute(primitives.add, device, [self._wholes[id], total], {})
                self._wholes[id] = total

    def _take(self, term: Term, id: int) -> Value | None:
        return term.get(id) if id in self._sources else term.pop(id, None)

    def _take_sum(self, id: int) -> Value | None:
        """The gradient of a value that is settled, in that value's kind."""
        if id in self._parts:
            self._parts[id] = as_per_device(self._parts[id])
        return self._take(self._wholes, id) or self._take(self._parts, id)

    def _visit(self, node: Node, outer: Scope | None) -> None:
        results = node.results
        if node.op.gradient is None:
            for x in results:
                reached = x.id in self._wholes or x.id in self._parts
                if reached and (type(x) is not Value or resolve(x)[0].kind in "fcO"):
                    raise _no_gradient(node)
            return
        current, device = scope.get(), results[0].device
        if current is None or current.device is not device:  # rules make new tensors there
            scope.set(outer if outer and outer.device == device else Scope(device, None, outer))
        if _needs_sum(node):
            self._settle([x.id for x in results])
            if any(gs := [self._take_sum(x.id) for x in results]):
                self._apply(node, gs, self._wholes)
            return
        for term in self._wholes, self._parts:
            if term and any(gs := [self._take(term, x.id) for x in results]):
                if term is self._parts and is_exact(node):
                    gs = [g and as_per_device(g) for g in gs]
                self._apply(node, gs, term)

    def _apply(self, node: Node, gs: Sequence[Any], term: Term) -> None:
        file, line, name, _ = node.site
        blamed.set((file, line, name or node.op.name) if line else None)
        try:
            self._apply_rules(node, gs, term)
        except Exception as error:
            if line and not getattr(error, "__notes__", [""])[-1].startswith("In the gradient"):
                error.add_note(f"In the gradient of {node.op.name}, at {site_text(node.site)}")
            raise

    def _apply_rules(self, node: Node, gs: Sequence[Any], term: Term) -> None:
        op, kept, results, attrs, tracked, _ = node
        inputs, varies = list(map(_as_argument, kept)), self._varies
        if type(op.gradient) is Joint:
            upstream, wanted = [g and wrap(g) for g in gs], [id in varies for id in tracked]
            results = list(map(_as_argument, results))
            found = op.gradient.rule(upstream, results, inputs, wanted, **attrs)
            for x, want, g in zip(kept, wanted, found):
                if want and g is not None:
                    self._add(x, gradient_on(g, x), term)
            return
        if op.add_gradient is not None and self._add_in_place(node, gs[0], inputs, term):
            return
        result, rules = _as_argument(results[0]), cast("Sequence[Rule | None]", op.gradient)
        for x, id, rule in zip(kept, tracked, rules):
            if id in varies and rule is not None:
                g = rule(wrap(gs[0]), result, *inputs, **attrs)
                if g is not None:
                    self._add(x, gradient_on(g, x), term)

    def _add_in_place(self, node: Node, g: Value, inputs: Sequence[Any], term: Term) -> bool:
        """A loop over an array's rows would be quadratic if each row's gradient were an array."""
        x, *indices = inputs
        term, id = self._term_for(x._value.spec, g, term), x._value.id
        is_small = 4 * g.spec.size < x._value.spec.size and g.spec.shapes is not None
        if not is_small or id not in term or active_logs():
            return False
        if term is self._wholes and not all(getattr(i, "replicated", True) for i in indices):
            return False
        total = identity(wrap(term.pop(id)))  # A trace must not take it for an outer tensor.
        assert node.op.add_gradient is not None
        node.op.add_gradient(total, wrap(g), *indices, **node.attrs)
        term[id] = read(total)
        return True


def _no_gradient(node: Node) -> GradientError:
    advice = node.attrs.get("advice") or (
        "Wrap its inputs in pdev.stop_gradient to treat it as a constant, or give it a gradient "
        "with pdev.custom_gradient or pdev.register_op."
    )
    return GradientError(
        f"{node.op.name} has no gradient, and lies between a source and the target. {advice}"
    )
