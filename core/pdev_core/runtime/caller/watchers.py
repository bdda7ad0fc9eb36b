"""Who is watching the caller, and the calls by which the library tells them what it does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from pdev_core.base.arrays import Array, DType
from pdev_core.base.sites import user_site
from pdev_core.runtime import spans
from pdev_core.runtime.counts import counts
from pdev_core.runtime.spans import Record, Recorder


class Watcher(Protocol):
    def take_record(self, device: str, record: Record) -> None: ...

    def note_upload(self, arrays: Any) -> None: ...

    def note_trace(self, fn: Any, name: str, signature: dict[str, Any]) -> None: ...


profiles: list[Watcher] = []  # the open ones
recorder: Recorder | None = None  # the caller's, while a profile is open or commands are printed
on_join: Callable[[Any], None] | None = None  # for each group that opens in that time

_UNWATCHED = nullcontext()


def uploading(arrays: Sequence[Array], dtype: DType) -> AbstractContextManager[None]:
    nbytes = sum([array.size for array in arrays]) * dtype.itemsize
    counts.bytes_uploaded += nbytes
    if recorder is None:
        return _UNWATCHED
    for profile in profiles:
        profile.note_upload(arrays)
    return recorder.span(spans.TRANSFER, "upload", user_site(), nbytes)


def tracing(name: str) -> AbstractContextManager[None]:
    counts.add("traces", (("function", name),), 1)
    return _UNWATCHED if recorder is None else recorder.span(spans.TRACE, name, user_site())


def note_trace(fn: Any, name: str, signature: dict[str, Any]) -> None:
    for profile in profiles:
        profile.note_trace(fn, name, signature)
