"""An exception on a device, in a form that always reaches the caller."""

from __future__ import annotations

import linecache
import pickle
import traceback
from contextlib import suppress
from typing import Any

from pdev_core.base.errors import Error
from pdev_core.base.shipping import ship
from pdev_core.base.sites import (
    OWN_PACKAGES,
    Site,
    cell_name,
    ipython_shell,
    is_library,
    package_of,
    site_text,
    with_gradient,
)


class DeviceTraceback(Exception):
    """The cause of an exception that a device raised: its traceback there."""


class FailedInput(Exception):
    """Stops an op on a worker because something that it needs has already failed."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be printed)"


def _without_constructor(kind: Any, args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def _chain(error: BaseException | None) -> list[tuple[list[tuple[str, int, str]], str]]:
    """Each chained exception's frames and last line, oldest first. Sources are looked up in the
    caller, which alone has the text of a notebook's cells."""
    chain: list[tuple[list[tuple[str, int, str]], str]] = []
    while error is not None and len(chain) < 10:
        frames = list(traceback.walk_tb(error.__traceback__))
        users = [i for i, (frame, _) in enumerate(frames) if not is_library(frame)]
        ours = [i for i, (frame, _) in enumerate(frames) if package_of(frame) in OWN_PACKAGES]
        first = min(users, default=min(max(ours, default=-1) + 1, len(frames) - 1))
        places = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames[first:]]
        chain.insert(0, (places, "".join(traceback.format_exception_only(error))))
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain


def _frame_text(place: tuple[str, int, str]) -> str:
    filename, line, name = place
    source = linecache.getline(filename, line).strip()
    where = cell_name(filename) or f'File "{filename}"'
    return f"  {where}, line {line}, in {name}\n" + f"    {source}\n" * bool(source)


class Failure:
    def __init__(
        self, error: BaseException, order: tuple[int, bool, int], device: str, op: str, site: Site
    ) -> None:
        self.order = order  # command, whether a peer's failure came first, rank: least is first
        self.device, self.op, self.site = device, op, site
        self.lost_pid: int | None = getattr(error, "_lost_pid", None)
        self._chain = _chain(error)
        self._in_user_code = any(
            not is_library(frame) for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        if not isinstance(error, Exception):  # SystemExit must not end the caller
            error = Error(f"{op} raised {error!r} on {device}. Return, or raise an Exception.")
        self._text = _text(error)
        self._type_name = type(error).__name__
        # From the most faithful form to the least. The caller takes the first that it can rebuild.
        forms: list[Any] = [error, (type(error), error.args, vars(error))]
        forms.append((type(error), (self._text,), {}))
        for base in type(error).__mro__[1:]:
            if issubclass(base, Exception):
                forms.append((base, (f"{self._type_name}: {self._text}",), {}))
        self._forms: list[bytes] = []
        for form in forms:
            with suppress(Exception):
                self._forms.append(ship(form))

    def _rebuild(self) -> Exception:
        for form in self._forms:
            with suppress(Exception):
                loaded = pickle.loads(form)
                error = _without_constructor(*loaded) if isinstance(loaded, tuple) else loaded
                # A constructor that builds its message from its arguments would build it twice.
                if isinstance(error, Exception) and self._is_faithful(error, loaded is error):
                    return error
        return Error(f"{self._type_name}: {self._text}")

    def _is_faithful(self, error: Exception, constructed: bool) -> bool:
        text = str(error)
        return not constructed or text == self._text or " at 0x" in text

    def exception(self) -> Exception:
        """A new exception to raise in the caller."""
        error = self._rebuild()
        op = with_gradient(self.op, self.site)
        error.add_note(f"Raised on {self.device} by {op}, at {site_text(self.site)}")
        if self._in_user_code:
            filename, line, name = self._chain[-1][0][0]
            error.add_note(f"In {name}, at {site_text((filename, line))}")
        *earlier, (last_places, _) = self._chain  # Its last line is the error's own message.
        if not self._in_user_code and self.site[1]:  # the op's line is all the user's code there is
            ours = [] if ipython_shell() else last_places
            last_places = [(*self.site[:2], f"<{self.op}>"), *ours]
        parts = [
            "Traceback (most recent call last):\n" + "".join(map(_frame_text, places)) + last_line
            for places, last_line in [*earlier, (last_places, "")]
        ]
        text = "\nThat led to:\n\n".join(parts).rstrip()
        error.__cause__ = DeviceTraceback(f"on {self.device}\n{text}")
        return error


def first_failure(failures: list[Failure]) -> Failure:
    return min(failures, key=lambda failure: failure.order)
