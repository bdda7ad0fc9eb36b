"""Tracebacks that show the user's code, and not the library's way from there to a device."""

from __future__ import annotations

import functools
import sys
from types import TracebackType
from typing import Any

from pdev_core.base.sites import OWN_PACKAGES, is_library, package_of


def _trimmed(first: TracebackType | None) -> TracebackType | None:
    """The same traceback, unless it passes through this library."""
    entries, entry = [], first
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    if OWN_PACKAGES.isdisjoint(package_of(entry.tb_frame) for entry in entries):
        return first
    trimmed = None
    for entry in reversed(entries):
        frame = entry.tb_frame
        # IPython skips the first itself. Its others lead from a cell's result to `repr`.
        if entry is first or not (is_library(frame) or package_of(frame) == "IPython"):
            trimmed = TracebackType(trimmed, frame, entry.tb_lasti, entry.tb_lineno)
    return trimmed


def hide_library_frames(shell: Any) -> None:
    show = shell.showtraceback

    @functools.wraps(show)
    def show_trimmed(exc_tuple: Any = None, *args: Any, **kwargs: Any) -> Any:
        kind, error, whole = exc_tuple or sys.exc_info()
        trimmed = _trimmed(whole)
        return show(exc_tuple if trimmed is whole else (kind, error, trimmed), *args, **kwargs)

    shell.showtraceback = show_trimmed
