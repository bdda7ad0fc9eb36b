"""What workers print, shown in the caller under each device's name."""

import codecs
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any, ClassVar

from pdev_core.base.errors import Error

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


# Devices that are still at the work of a notebook's cell that has ended: that cell's context, and
# a test of whether the device has caught up.
owed: dict[str, tuple[Context, Callable[[], bool]]] = {}


def earlier_cell(device: str) -> Context | None:
    """Where what a device says now belongs, if not in the running cell."""
    if device in owed and owed[device][1]():
        del owed[device]
    return owed[device][0].copy() if device in owed else None


class Output:
    """A worker's standard output or error."""

    _open_line: ClassVar[dict[str, "Output | None"]] = {}  # who left each stream in mid-line

    def __init__(self, stream: str, device: str) -> None:
        self.tail = ""
        self._stream, self._device = stream, device
        self._label = f"[{device}] "
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show(self, data: bytes) -> None:
        text = self._decoder.decode(data)
        was_in_line = self.tail[-1:] not in "\r\n"
        self.tail = (self.tail + text)[-4000:]
        if was_in_line and self._open_line.get(self._stream) is not self:
            text = text.removeprefix("\n")  # another device's output has ended that line
        pieces = []
        for line in _LINE.findall(text):
            writer = self._open_line.get(self._stream)
            if writer is not self:
                pieces.append(("" if writer is None else "\n") + self._label)
            pieces.append(line)
            self._open_line[self._stream] = None if line[-1] in "\r\n" else self
        self._print(pieces)

    def with_crash_report(self, error: Error) -> Error:
        _, crashed, report = self.tail.rpartition("Fatal Python error")
        if crashed:
            error.add_note(crashed + report.partition("\nExtension modules")[0].rstrip())
        return error

    def end_line(self) -> None:
        if self._open_line.get(self._stream) is self:
            self._open_line[self._stream] = None
            self._print(["\n"])

    def _print(self, pieces: list[str]) -> None:
        if (cell := earlier_cell(self._device)) is not None:
            cell.run(self._write, pieces)
        else:
            self._write(pieces)

    def _write(self, pieces: list[str]) -> None:
        with suppress(OSError, ValueError):  # a closed stream must not stop the replies beside it
            print(*pieces, sep="", end="", file=getattr(sys, self._stream), flush=True)


class PipedOutput(Output):
    def __init__(self, pipe: Any, stream: str, device: str) -> None:
        super().__init__(stream, device)
        self.pipe = pipe
        self.fd: int = pipe.fileno()
        os.set_blocking(self.fd, False)

    def forward(self) -> bool:
        """Show what has arrived. Returns False once the pipe has closed."""
        try:
            data = os.read(self.fd, 1 << 20)
        except BlockingIOError:
            return True
        self.show(data)
        return bool(data)
