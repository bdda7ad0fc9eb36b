"""Who is watching the ops of this thread or task: its tapes, and the function being traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, cast

from pdev_core.eager.tensor import Tensor
from pdev_core.model.devices import Device
from pdev_core.model.groups import Group
from pdev_core.model.op import Attrs, Op, Operands
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Traced, Value, noted_ids


class Tape(Protocol):
    """What ops and tensors tell a tape. `autodiff.log.Log` explains each member."""

    tracked: dict[int, bool]
    watched_views: list[Tensor]
    bypassed: set[int]

    def watch_variable(self, variable: Tensor, value: Value) -> None: ...
    def note_conversion(self, value: Value) -> None: ...
    def has_missed(self, value: Value, first_id: int) -> bool: ...
    def note(self, op: Op, operands: Operands, results: Sequence[Value], attrs: Attrs) -> None: ...
    def forbid(self, name: str, inputs: Operands, results: Sequence[Value], fix: str) -> None: ...


class Tracer(Protocol):
    """What they tell a trace, and ask of it. `tracing.capture.trace.Trace` explains each member."""

    name: str
    first_id: int
    is_abstract: bool
    on_gradient: Callable[[Sequence[Tensor]], None] | None

    @property
    def root(self) -> Tracer: ...
    def sees(self, other: object) -> bool: ...
    def stand_in(self, tensor: Tensor) -> Tensor: ...
    def twins(self, tensor: Tensor) -> list[Tensor]: ...
    def infer(self, op: Op, group: Group, operands: Operands, attrs: Attrs) -> object: ...
    def add_op(self, op: Op, device: Device, operands: Operands, attrs: Attrs) -> Any: ...
    def note_gradient(self, op: Op, inputs: Operands, results: Sequence[Value]) -> None: ...
    def forbid_captures(
        self, name: str, since: int, inputs: Operands, made: Operands, results: Operands, fix: str
    ) -> None: ...
    def shares_memory(self, view: Value) -> bool: ...
    def creating_variable(self) -> None: ...
    def no_data_error(self) -> Exception: ...


class AbstractTracer(Tracer, Protocol):
    """A trace from specs, which records whole what needs lengths or kinds that it does not know."""

    def add_function(self, function: Any, args: Any, kwargs: Attrs) -> Any: ...
    def add_reduction(self, op: Op, tensor: Tensor, plain: Any, options: Attrs) -> Tensor: ...
    def add_gradient(
        self, recorded: Any, targets: list[Value], weights: list[Any], versions: list[list[int]]
    ) -> list[Value | None]: ...


class Recording(NamedTuple):
    logs: tuple[Tape, ...]  # one for each tape
    trace: Tracer | None = None
    renamed: tuple[dict[int, Any], ...] = ()  # what the values of finished traces stand for

    def meaning(self, x: Any) -> Any:
        for names in self.renamed:
            x = names.get(getattr(x, "id", 0), x)
        return x

    def note(self, op: Op, operands: Operands, results: Sequence[Value], attrs: Attrs) -> None:
        for log in self.logs:
            log.note(op, operands, results, attrs)

    def note_custom(self, op: Op, inputs: Operands, results: Sequence[Value]) -> None:
        """Say that values which exist already have the gradient of `op`, which never runs."""
        self.note(op, inputs, results, {})
        if self.trace is not None:
            self.trace.note_gradient(op, inputs, results)


# None when nobody is, which is all that the path of an op has to check.
recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
is_paused: ContextVar[bool] = ContextVar("is_paused", default=False)  # Whether any tape is.


def active_logs() -> tuple[Tape, ...]:
    current = recording.get()
    return () if current is None else current.logs


def active_trace() -> Tracer | None:
    current = recording.get()
    return None if current is None else current.trace


def abstract_trace() -> AbstractTracer | None:
    trace = active_trace()
    return cast(AbstractTracer, trace) if trace is not None and trace.is_abstract else None


def set_logs(logs: tuple[Tape, ...]) -> None:
    noted_ids.cover_all_so_far()  # A tape that stops recording still knows its values by their ids.
    _, trace, renamed = recording.get() or ((), None, ())
    recording.set(Recording(logs, trace, renamed) if logs or trace or renamed else None)


@contextmanager
def recorded_by(logs: tuple[Tape, ...], trace: Tracer | None) -> Iterator[None]:
    token = recording.set(Recording(logs, trace) if logs or trace else None)
    try:
        yield
    finally:
        recording.reset(token)


def need_data(value: Any) -> None:
    """Raise if `value` only stands for one, or if a trace would take it for a constant."""
    if type(value) in (Traced, Scalar):
        raise value.trace.no_data_error()
    trace = active_trace()
    if trace is not None and isinstance(value, Value) and value.id < trace.root.first_id:
        raise trace.no_data_error()


def read(tensor: Tensor) -> Value:
    """A tensor's value, for an op. A traced function takes it afresh at each call."""
    active = recording.get()
    value = tensor._value
    if active is None:
        return value
    if active.renamed and (meant := active.meaning(value)) is not value:
        value = meant
    elif active.trace is not None and not tensor._finds_own_value:
        value = active.trace.stand_in(tensor)._value
    return value
