"""`GradientTape`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence, ValuesView
from contextlib import contextmanager
from typing import Any, Literal, Self

import numpy as np

from pdev_core.autodiff.backward import Backward, Seeds, is_exact, narrowed
from pdev_core.autodiff.log import Log, Node
from pdev_core.autodiff.supplied import conjugated, seed_for, zeros_for
from pdev_core.base import trees
from pdev_core.base.errors import GradientError, TraceError
from pdev_core.base.sites import warn
from pdev_core.base.trees import StructureError, items_at_leaves, leaves_of, tree_map
from pdev_core.eager.aliasing.views import View, snapshot
from pdev_core.eager.devices import on_device
from pdev_core.eager.dispatch import execute
from pdev_core.eager.global_array import GlobalArray, joined
from pdev_core.eager.moves import only_on
from pdev_core.eager.placement import apply
from pdev_core.eager.recording import (
    abstract_trace,
    active_logs,
    active_trace,
    is_paused,
    read,
    recording,
    set_logs,
)
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.download import resolve
from pdev_core.model import primitives
from pdev_core.model.attributes import per_rank
from pdev_core.model.values import Value, frozen, ids

Unconnected = Literal["none", "zero"]


def _tensors(tree: Any, what: str) -> tuple[list[Tensor], Callable[[list[Any]], Any]]:
    """A structure's tensors, and the function that puts other values in their places."""
    if isinstance(tree, Tensor):
        return [tree], operator.itemgetter(0)
    if isinstance(tree, (ValuesView, Iterator)):
        tree = list(tree)
    if type(tree) in (list, tuple) and all(isinstance(x, Tensor) for x in tree):
        return list(tree), type(tree)
    leaves, skeleton = trees.tensors.flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise GradientError(
                f"{what} must be a tensor, not a {type(leaf).__name__}: a tape cannot see what "
                "NumPy does with its own arrays. Make it with pdev.asarray or pdev.Variable, or "
                "use pdev.grad, which takes arrays."
            )
    return leaves, functools.partial(trees.tensors.unflatten, skeleton)


def _check_inexact(value: Value, what: str, fix: str) -> None:
    value.device._check_open()
    if value.spec.dtype is not None and value.spec.dtype.kind not in "fc":
        raise GradientError(
            f"{what} has dtype {value.spec.dtype}, and only floating-point values have gradients. "
            + fix
        )


class GradientTape:
    """Records the ops inside its `with` block that depend on trainable variables or on `watch`.

    A replicated tensor is one value and a per-device tensor is N values. A gradient is the
    derivative of the sum of all of the target's values, and has its source's kind.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._persistent, self._spent = persistent, False
        self._log, self._born = Log(), next(ids)
        self._end: float = 0  # values with higher ids were made after the last `with` block

    @classmethod
    def _watching_only(cls, tensors: Any) -> Self:
        """A tape that keeps nothing for other variables."""
        tape = cls()
        tape._log.watches_variables = False
        tape.watch(tensors)
        return tape

    def __enter__(self) -> Self:
        if self._log in active_logs():
            raise GradientError("this tape is already recording: nest a new one for a higher order")
        self._check_not_spent()
        self._record(True)
        self._end = math.inf
        return self

    def __exit__(self, *error: object) -> None:
        self._record(False)
        self._end = next(ids)

    def _record(self, on: bool) -> bool:
        """Start or stop recording this thread's ops. Returns whether it was recording."""
        logs = active_logs()
        others = tuple([log for log in logs if log is not self._log])
        set_logs((*others, self._log) if on else others)
        return len(others) < len(logs)

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Leave the ops inside this block off the tape."""
        trace = active_trace()
        if trace is not None and self._born < trace.first_id and self._end == math.inf:
            raise TraceError(
                f"{trace.name} is traced, and cannot pause a tape from outside it. Use "
                "pdev.stop_gradient."
            )
        was_recording, start = self._record(False), next(ids)
        token = is_paused.set(True)
        try:
            yield
        finally:
            is_paused.reset(token)
            self._log.pauses.append(range(start, next(ids)))
            self._record(was_recording and not self._spent)

    def watch(self, tensors: Any) -> None:
        """Record what depends on these tensors, as they are now."""
        for tensor in _tensors(tensors, "what a tape watches")[0]:
            self._log.watch(tensor, read(tensor))
            if isinstance(tensor, View):
                self._log.watched_views.append(tensor)
        set_logs(active_logs())  # a new recording, to which their views show themselves again

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected: Unconnected = "none",
    ) -> Any:
        """The gradient of each source, in their structure.

        `output_gradients` weights the target's values. A source that the target does not depend on
        gets None, or zeros with `unconnected="zero"`.
        """
        targets = self._read(_targets(target))
        weights = _weights_for(target, output_gradients)
        tensors, rebuild = _tensors(sources, "a source")
        versions = self._versions(targets, weights, tensors, unconnected)
        if trace := abstract_trace():
            found = trace.add_gradient(self._use_nodes(), targets, weights, versions)
            if unconnected == "zero":  # a source's shape and kind are not yet known
                found = [g or read(apply(primitives.zeros_like, x)) for g, x in zip(found, tensors)]
        else:
            seeds = list(zip(targets, map(seed_for, targets, weights)))
            found = _gradients(self._use_nodes(), seeds, versions)
        return rebuild(_as_results(found, tensors, unconnected))

    def _linear_map(self, target: Any, sources: Any) -> Callable[[Any], Any]:
        """From `output_gradients` to gradients. A trace can call it, wherever the tape was."""
        is_float = [x.dtype.kind in "fc" for x in leaves_of(target)]
        targets = self._read([*itertools.compress(_tensors(target, "the result")[0], is_float)])
        tensors, rebuild = _tensors(sources, "a source")
        versions = self._versions(targets, [1] * len(targets), tensors, "zero")
        nodes = self._use_nodes()

        def backward(output_gradients: Any) -> Any:
            weights = _weights_for(target, output_gradients)
            given = zip(weights, items_at_leaves(target, output_gradients))
            floats = zip(targets, itertools.compress(given, is_float))
            seeds = [(x, seed_for(x, weight)) for x, (weight, own) in floats if own is not None]
            return rebuild(_as_results(_gradients(nodes[:], seeds, versions), tensors, "zero"))

        return backward

    def jacobian(self, target: Tensor, sources: Any, unconnected: Unconnected = "none") -> Any:
        """The gradient of each element of the target: of shape `target.shape + source.shape`.

        For a per-device target, each device gets that of its own target by its own source.
        """
        if isinstance(target, GlobalArray):
            was_recording = self._record(True)
            target = snapshot(target._rules.gathered(target, ""))
            self._record(was_recording)
            self._end = max(self._end, next(ids))
        if not isinstance(target, Tensor):
            raise GradientError(f"a Jacobian's target is one tensor, not a {type(target).__name__}")
        (value,), (tensors, rebuild) = self._read([target]), _tensors(sources, "a source")
        versions = self._versions([value], [None], tensors, unconnected)
        if None in target.shape:
            raise GradientError(f"a Jacobian needs one target shape, not {target.shapes}")
        nodes, size = self._use_nodes(), math.prod(target.shape)
        # If the devices depend on each other, seeding them all at once would add up their rows.
        apart = not value.spec.replicated and any(map(is_exact, nodes))
        ranks = range(value.spec.group.size)
        rows = []
        for position in range(max(size, 1)):
            attrs = {"N": 1, "M": size, "k": position, "dtype": target.dtype}
            with on_device(value.device):
                row = wrap(execute(primitives.eye, value.device, [], attrs))
                one_hot = row.reshape(target.shape)
            seeds = [only_on(one_hot, [i], target.shapes) for i in ranks] if apart else [one_hot]
            blocks = []
            for seed in seeds:
                found = _gradients(nodes[:], [(value, seed._value)], versions)
                blocks.append(_as_results(found, tensors, unconnected))
            rows.append(list(map(_own_blocks, *blocks)) if apart else blocks[0])
        stacked = rebuild([_stacked(column, target.shape) for column in zip(*rows)])
        return tree_map(functools.partial(_after_axes, len(target.shape)), stacked)

    def _check_not_spent(self) -> None:
        if self._spent:
            raise GradientError(
                "this tape has already given a gradient. Ask for all sources in one call, or use "
                "GradientTape(persistent=True)."
            )

    def _read(self, targets: list[Tensor]) -> list[Value]:
        """The targets' values. A variable or a view may come onto the tape only as it is read."""
        self._check_not_spent()
        if all(type(target) is Tensor for target in targets):
            return list(map(read, targets))
        was_recording = self._record(True)
        try:
            return list(map(read, targets))
        finally:
            self._record(was_recording)

    def _versions(
        self, targets: list[Value], weights: list[Any], sources: list[Tensor], unconnected: str
    ) -> list[list[int]]:
        """Check a request, and find the ids of each source's values on the tape."""
        if unconnected not in ("none", "zero"):
            raise ValueError(f"unconnected must be 'none' or 'zero', not {unconnected!r}")
        now = recording.get()
        if now and now.trace and not now.renamed and self._born < now.trace.root.first_id:
            raise TraceError(
                f"{now.trace.root.name} asks a tape from outside for a gradient, which cannot be "
                "traced. Make the tape inside the function, or take the gradient outside it."
            )
        log, values = self._log, list(map(read, sources))
        if now and now.trace and now.trace.root.on_gradient:
            watched = [x for x, _ in log.watched.values()]
            now.trace.root.on_gradient([*sources, *watched])
        for value in values:
            if type(value) is Value:  # its dtype may depend on data
                resolve(value)
            _check_inexact(value, "a source", "Convert it with astype(float) before watching it.")
        for target, weight in zip(targets, weights):
            _check_inexact(target, "the target", "Compute it with floating-point ops alone.")
            if weight is None and not target.spec.replicated:
                _check_none_is_replicated(values)
            if target.id > self._end and target.id not in log.tracked:
                warn("the target was computed after the tape's `with` block: move that inside it")
        versions = []
        for source, value in zip(sources, values):
            if value.id in log.bypassed:
                raise GradientError(
                    "a source is a slice of a global array, and was used before the tape watched "
                    "it. Call tape.watch on the slice first, or ask for the whole array's gradient."
                )
            if id(source) in log.watched:
                versions.append(log.watched[id(source)][1][:])
            else:
                versions.append([value.id])
                if value.id not in log.tracked and not source._fixed_kind:
                    warn("a source is not on the tape: call tape.watch on it before it is used")
        if log.conversions:
            log.warn_of_conversions(targets, [id for some in versions for id in some])
        return versions

    def _use_nodes(self) -> list[Node]:
        if self._persistent:
            return self._log.nodes[:]
        self._record(False)
        log, self._log, self._spent = self._log, Log(), True
        return log.nodes


def _weights_for(target: Any, output_gradients: Any) -> list[Any]:
    try:
        weights = items_at_leaves(target, output_gradients)
    except StructureError as error:
        raise GradientError(f"output_gradients must match the target, but {error}") from None
    return list(map(_weight_for, leaves_of(target), weights))


def _weight_for(target: Any, weight: Any) -> Any:
    """A global target is one array, so the sum over its parts is what is meant."""
    if not isinstance(target, GlobalArray):
        return weight._rules.gathered(weight, "") if isinstance(weight, GlobalArray) else weight
    if np.shape(weight) not in ((), target.shape):
        raise GradientError(
            f"output_gradients must have the target's shape, {target.shape}, or be a scalar, but "
            f"has {np.shape(weight)}"
        )
    return 1 if weight is None else target._part_of(weight) if np.ndim(weight) else weight


def _after_axes(count: int, x: Any) -> Any:
    return joined(x.local, x.split + count) if isinstance(x, GlobalArray) else x


def _targets(tree: Any) -> list[Tensor]:
    targets = _tensors(tree, "the target")[0]
    if not targets or isinstance(tree, (ValuesView, Iterator)):
        raise GradientError(f"the target must be a tensor or a structure of them, not {tree!r}")
    return targets


def _check_none_is_replicated(sources: list[Value]) -> None:
    if any(source.spec.replicated for source in sources):
        raise GradientError(
            "the target is per-device and a source is replicated, so the gradient would be the "
            "sum over all devices. For the one-process program's loss, use pdev.global_mean "
            "(or global_sum) in place of mean. For each device's own gradient, make the "
            "variable with replicated=False. Or pass output_gradients, if you mean the sum."
        )


def _gradients(nodes: list[Node], seeds: Seeds, versions: list[list[int]]) -> list[Value | None]:
    """For each source, the sum of its versions' gradients."""
    found = Backward(nodes, [id for some in versions for id in some]).run(seeds)
    totals = []
    for some in versions:
        total = None
        for g in filter(None, map(found.get, some)):
            total = g if total is None else execute(primitives.add, g.device, [total, g], {})
        totals.append(total and conjugated(total))
    return totals


def _as_results(found: list[Value | None], sources: list[Tensor], unconnected: str) -> list[Any]:
    if unconnected == "zero":
        found = [g or zeros_for(read(source)) for g, source in zip(found, sources)]
    return [g and wrap(frozen(narrowed(g, x._value))) for g, x in zip(found, sources)]


def _own_blocks(*each: Tensor | None) -> Any:
    """From the gradients of each device's target alone, the part that lies on that device."""
    parts = [only_on(g, [rank], g.shapes) for rank, g in enumerate(each) if g is not None]
    return sum(parts[1:], parts[0]) if parts else None


def _stacked(rows: Sequence[Any], shape: tuple[int, ...]) -> Any:
    if rows[0] is None:
        return None
    with on_device(rows[0].device):
        stacked = np.stack(rows)[: math.prod(shape)]
        return stacked.reshape(per_rank(shape + own for own in rows[0].shapes))
