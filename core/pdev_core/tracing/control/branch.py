"""A callable of a branch, a loop or a transform, traced on one device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from pdev_core.base.arrays import PYTHON_NUMBERS, is_array_like
from pdev_core.base.errors import TraceError
from pdev_core.base.trees import containers
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import local_of
from pdev_core.eager.placement import bring, choose_device
from pdev_core.eager.recording import read
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.devices import HOST, Device, Scope, scope
from pdev_core.model.op import COLLECTIVE, NOTE, TRANSFER
from pdev_core.model.program import all_nodes
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Value
from pdev_core.tracing.capture.trace import current_trace
from pdev_core.tracing.control.matching import describe

_PREDICATE = (
    "under a per-device predicate",
    "Make the predicate one value first, as with pdev.all_reduce(pred, 'any')",
)


class Branch:
    """`fn` gets a tensor for each of the `parameters`, which have the specs of those in `like`.

    `results` are the leaves of what it returned: values on `device`, and Python's numbers.
    `writes` has the outer tensors that it wrote, by their identities.
    """

    def __init__(
        self, name: str, device: Device, fn: Callable[..., Any], like: Sequence[Value] = ()
    ) -> None:
        self.trace = current_trace().inner(name)
        self.device = device
        self.parameters: list[Value] = [self.trace.new_value(x.device, x.spec) for x in like]
        token = scope.set(scope.get() if device is HOST else Scope(device, None, scope.get()))
        try:
            with self.trace.recording():
                leaves, self.skeleton = containers.flatten(fn(*map(wrap, self.parameters)))
                self.results = [
                    x if type(x) in PYTHON_NUMBERS else as_value(x, device) for x in leaves
                ]
        finally:
            scope.reset(token)
        self.writes = {key: x for key, x in self.trace.captures.items() if x.is_written}
        for capture in self.trace.captures.values():
            read(capture.tensor)  # so that tapes watch the variables among them

    def devices(self) -> list[Device]:
        used = [node.device for node in self.trace.nodes if node.op.role != NOTE]
        return [*used, *[x.device for x in self.results if isinstance(x, Value)]]

    def check(self, is_uniform: bool, cause: tuple[str, str] = _PREDICATE) -> None:
        """Raises if the devices could not run this by themselves. `cause` says why they might go
        different ways, and what to do about that."""
        name, nodes = self.trace.name, self.trace.nodes
        if any(node.op.role == TRANSFER for node in nodes) or set(self.devices()) - {self.device}:
            raise TraceError(
                f"{name} must keep to one device, {self.device}. Move values between devices "
                "outside it, and make the generators and variables that it changes on that device."
            )
        if is_uniform:
            return
        why, fix = cause
        for node in all_nodes(nodes):
            if node.op.role == COLLECTIVE:
                raise TraceError(
                    f"{name} calls {node.op.name} (at {node.site[0]}:{node.site[1]}) {why}, "
                    f"so some devices might wait for ever. {fix}, or move "
                    "the collective out."
                )
        if any(write.initial.spec.replicated for write in self.writes.values()):
            raise TraceError(
                f"{name} writes to a replicated tensor {why}, so its copies "
                f"would differ. {fix}, or write to a per-device tensor."
            )


def device_of(leaves: Iterable[Any]) -> Device:
    return choose_device([x for x in leaves if isinstance(x, Tensor)])


def device_used_by(branches: Iterable[Branch]) -> Device:
    """Where the operands say only `host`, what the branches capture may lie on workers."""
    return next((used for one in branches for used in one.devices() if used is not HOST), HOST)


B = TypeVar("B", bound=Branch)


def traced_where_used(leaves: Iterable[Any], trace_on: Callable[[Device], list[B]]) -> list[B]:
    branches = trace_on(device := device_of(leaves))
    if device is HOST and (device := device_used_by(branches)) is not HOST:
        return trace_on(device)
    return branches


def as_value(x: Any, device: Device) -> Value:
    if not (isinstance(x, (Tensor, Scalar)) or is_array_like(x)):
        raise TraceError(
            f"branches, loops and transforms carry tensors and numbers, not a {type(x).__name__}"
        )
    tensor = x if isinstance(x, Tensor) else asarray(x, device=device)
    value: Value = read(tensor) if device is HOST else bring(tensor, device)
    return value


def as_predicate(x: Any, device: Device, what: str) -> Value:
    value = as_value(local_of(x), device)
    if value.spec.shapes is not None and set(value.spec.shapes) != {()}:
        raise TraceError(
            f"{what} must be a scalar on each device, not {describe(value.spec)}. Use .any() or "
            ".all(), or np.where to choose element by element."
        )
    return value


def check_callable(**functions: Any) -> None:
    for name, fn in functions.items():
        if not callable(fn):
            raise TypeError(
                f"{name} must be a function, such as a lambda, not a {type(fn).__name__}. To "
                "choose between tensors that exist, use np.where."
            )
