"""Who is watching the ops of this thread or task: its tapes, and the function being traced."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pdev_core.autodiff.log import Log
    from pdev_core.model.op import Op
    from pdev_core.model.values import Value


class Recording(NamedTuple):
    logs: tuple[Log, ...]  # one for each tape
    trace: Any = None
    renamed: tuple[dict[int, Any], ...] = ()  # what the values of finished traces stand for

    def meaning(self, x: Any) -> Any:
        for names in self.renamed:
            x = names.get(getattr(x, "id", 0), x)
        return x

    def note(
        self, op: Op, operands: Sequence[Any], results: Sequence[Value], attrs: dict[str, Any]
    ) -> None:
        for log in self.logs:
            log.note(op, operands, results, attrs)

    def forbid(
        self, name: str, inputs: Sequence[Any], results: Sequence[Value], fix: str = ""
    ) -> None:
        for log in self.logs:
            log.forbid(name, inputs, results, fix)


# None when nobody is, which is all that the path of an op has to check.
recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def active_logs() -> tuple[Log, ...]:
    current = recording.get()
    return () if current is None else current.logs


def active_trace() -> Any:
    current = recording.get()
    return None if current is None else current.trace


def set_logs(logs: tuple[Log, ...]) -> None:
    _, trace, renamed = recording.get() or ((), None, ())
    recording.set(Recording(logs, trace, renamed) if logs or trace or renamed else None)


@contextmanager
def recorded_by(logs: tuple[Log, ...], trace: Any) -> Iterator[None]:
    token = recording.set(Recording(logs, trace) if logs or trace else None)
    try:
        yield
    finally:
        recording.reset(token)
