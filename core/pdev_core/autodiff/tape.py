"""`GradientTape`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

import numpy as np

from pdev_core.autodiff.backward import WHOLE, Backward
from pdev_core.autodiff.fitting import fit
from pdev_core.autodiff.log import Log, Node
from pdev_core.dispatch import execute
from pdev_core.errors import GradientError
from pdev_core.moves import identity
from pdev_core.op import OPS
from pdev_core.placement import bring, read
from pdev_core.recording import active_logs, set_logs
from pdev_core.structure import flatten, unflatten
from pdev_core.tensor import Tensor, wrap
from pdev_core.values import Value, frozen, per_rank

Unconnected = Literal["none", "zero"]


def _tensors(tree: Any, what: str) -> tuple[list[Tensor], Any]:
    leaves, skeleton = flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise GradientError(
                f"{what} must be a tensor, not a {type(leaf).__name__}: a tape cannot see what "
                "NumPy does with its own arrays. Make it with pdev.asarray or pdev.Variable, or "
                "use pdev.grad, which takes arrays."
            )
    return leaves, skeleton


def _is_known_as(value: Value, kinds: str) -> bool:
    return value.spec.dtype is not None and value.spec.dtype.kind in kinds


def conjugated(value: Value) -> Value:
    """Between the rules' convention for complex gradients and the user's."""
    if value.spec.dtype is None or value.spec.dtype.kind == "c":
        value = execute(OPS["conjugate"], value.device, [value], {})
    return value


def _filled_like(name: str, value: Value) -> Value:
    op, operands, attrs = OPS[f"{name}_like"], [value], {}
    if value.spec.shapes is not None:
        attrs = {"shape": per_rank(value.spec.shapes), "dtype": value.spec.dtype, "order": "C"}
        op, operands = OPS[name], []
    filled: Value = execute(op, value.device, operands, attrs)
    return filled


def _zeros_for(value: Value) -> Value:
    zeros = _filled_like("zeros", value)
    if zeros.spec.replicated and not value.spec.replicated:
        zeros = execute(OPS["per_device"], value.device, [zeros], {})
    return zeros


def _seed(target: Value, given: Any) -> Value:
    if given is None:
        return _filled_like("ones", target)
    seed = bring(given if isinstance(given, Tensor) else np.asarray(given), target.device)
    pairs = zip(seed.spec.shapes or (), target.spec.shapes or ())
    if any(mine not in ((), theirs) for mine, theirs in pairs):
        raise GradientError(
            f"output_gradients must have the target's shapes, {target.spec.shapes}, or be a "
            f"scalar, but has {seed.spec.shapes}"
        )
    return conjugated(fit(seed, target))


def pullback(fn: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any) -> list[Any]:
    """For a rule: the inputs' gradients through `fn`, an equivalent of its op made of other ops."""
    inputs = [identity(x) for x in inputs]
    with GradientTape() as tape:
        tape.watch(inputs)
        results = fn(*inputs)
    backward = Backward(tape._log.nodes, [x._value.id for x in inputs])
    as_list = [x if isinstance(x, (tuple, list)) else [x] for x in (results, upstream)]
    for result, g in zip(*as_list, strict=True):
        if g is not None:
            backward.add(read(result), read(g), WHOLE)
    found = backward.run()
    return [wrap(found[x._value.id]) if x._value.id in found else None for x in inputs]


class GradientTape:
    """Records the ops inside its `with` block that depend on trainable variables or on `watch`.

    A replicated tensor is one value and a per-device tensor is N values. A gradient is the
    derivative of the sum of all of the target's values, and has its source's kind.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._persistent, self._spent = persistent, False
        self._log = Log()

    def __enter__(self) -> Self:
        if self._log in active_logs():
            raise GradientError("this tape is already recording: nest a new one for a higher order")
        self._check_not_spent()
        set_logs((*active_logs(), self._log))
        return self

    def __exit__(self, *error: object) -> None:
        set_logs(tuple(log for log in active_logs() if log is not self._log))

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Leave the ops inside this block off the tape."""
        was_recording = self._log in active_logs()
        self.__exit__()
        try:
            yield
        finally:
            if was_recording:
                set_logs((*active_logs(), self._log))

    def watch(self, tensors: Any) -> None:
        """Record what depends on these tensors, as they are now."""
        for tensor in _tensors(tensors, "what a tape watches")[0]:
            watch = self._log.watch_variable if tensor._fixed_kind else self._log.watch
            watch(tensor, read(tensor))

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
        targets, _ = _tensors(target, "the target")
        given = [None] * len(targets)
        if output_gradients is not None:
            given = [output_gradients] if isinstance(target, Tensor) else _weights(output_gradients)
            if len(given) != len(targets):
                raise GradientError(f"{len(targets)} targets have {len(given)} output_gradients")
        tensors, skeleton = _tensors(sources, "a source")
        self._check([t for t, g in zip(targets, given) if g is None], tensors, unconnected)
        found = self._gradients(self._nodes_to_use(), targets, given, tensors, unconnected)
        self._finish()
        return unflatten(skeleton, found)

    def jacobian(self, target: Tensor, sources: Any, unconnected: Unconnected = "none") -> Any:
        """The gradient of each element of the target: of shape `target.shape + source.shape`."""
        (target,), _ = _tensors([target], "the target")
        tensors, skeleton = _tensors(sources, "a source")
        self._check([target], tensors, unconnected)
        if None in target.shape:
            raise GradientError(f"a Jacobian needs one target shape, not {target.shapes}")
        nodes, size = self._nodes_to_use(), math.prod(target.shape)
        rows = []
        for position in range(max(size, 1)):
            attrs = {"N": 1, "M": size, "k": position, "dtype": target.dtype}
            one_hot = wrap(execute(OPS["eye"], target.device, [], attrs)).reshape(target.shape)
            rows.append(self._gradients(nodes[:], [target], [one_hot], tensors, unconnected))
        self._finish()
        jacobians = [
            None
            if column[0] is None
            else np.stack(column)[:size].reshape(
                per_rank(target.shape + shape for shape in column[0].shapes)
            )
            for column in zip(*rows)
        ]
        return unflatten(skeleton, jacobians)

    def _check_not_spent(self) -> None:
        if self._spent:
            raise GradientError(
                "this tape has already given a gradient. Ask for all sources in one call, or use "
                "GradientTape(persistent=True)."
            )

    def _check(self, unweighted: list[Tensor], sources: list[Tensor], unconnected: str) -> None:
        self._check_not_spent()
        if unconnected not in ("none", "zero"):
            raise ValueError(f"unconnected must be 'none' or 'zero', not {unconnected!r}")
        for source in sources:
            if source._value.spec.dtype is not None and not _is_known_as(source._value, "fc"):
                raise GradientError(
                    f"a source has dtype {source.dtype}, and only floating-point values have "
                    "gradients. Convert it with astype(float) before watching it."
                )
        if any(x.replicated for x in sources) and not all(x.replicated for x in unweighted):
            raise GradientError(
                "the target is per-device and a source is replicated, so the gradient would be the "
                "sum over all devices. For the one-process program's loss, use pdev.global_mean "
                "(or global_sum) in place of mean. For each device's own gradient, make the "
                "variable with replicated=False. Or pass output_gradients, if you mean the sum."
            )

    def _nodes_to_use(self) -> list[Node]:
        if self._persistent:
            return self._log.nodes[:]
        self.__exit__()
        nodes, self._log.nodes, self._spent = self._log.nodes, [], True
        return nodes

    def _finish(self) -> None:
        if not self._persistent:
            self._log = Log()

    def _gradients(
        self,
        nodes: list[Node],
        targets: list[Tensor],
        given: list[Any],
        sources: list[Tensor],
        unconnected: str,
    ) -> list[Any]:
        tracked, watched = self._log.tracked, self._log.watched
        versions = [
            watched[id(x)][1][:] if id(x) in watched else list({read(x).id} & tracked.keys())
            for x in sources
        ]
        backward = Backward(nodes, [id for ids in versions for id in ids])
        for target, weight in zip(map(read, targets), given):
            if target.id in tracked:
                backward.add(target, _seed(target, weight), WHOLE)
        found = backward.run()
        results: list[Any] = []
        for source, ids in zip(sources, versions):
            terms = [wrap(frozen(conjugated(found[id]))) for id in ids if id in found]
            if terms:
                results.append(functools.reduce(operator.add, terms))
            else:
                results.append(wrap(_zeros_for(read(source))) if unconnected == "zero" else None)
        return results


def _weights(output_gradients: Any) -> list[Any]:
    if isinstance(output_gradients, (list, tuple)) and all(
        not isinstance(g, (list, tuple, dict)) for g in output_gradients
    ):
        return list(output_gradients)  # may hold None, or plain numbers
    return flatten(output_gradients)[0]
