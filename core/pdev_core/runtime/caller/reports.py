"""Failures and warnings that workers have reported, kept until the caller next waits for them."""

from __future__ import annotations

import pickle
import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

from pdev_core.base.sites import site_text, warn_at
from pdev_core.model.groups import Worker
from pdev_core.runtime.caller.output import earlier_cell
from pdev_core.runtime.failures import Failure, first_failure
from pdev_core.runtime.protocol import Warned


class Reports:
    def __init__(self) -> None:
        self._failures: dict[Worker, Failure] = {}  # the first from each
        self._warnings: dict[Warned, list[str]] = {}
        self.pending = False

    def add_failure(self, worker: Worker, failure: Failure) -> None:
        self._failures.setdefault(worker, failure)
        self.pending = True

    def add_warning(self, worker: Worker, warning: Warned) -> None:
        if (cell := earlier_cell(worker.name)) is not None:
            cell.run(self._print_warning, warning, [worker.name])
        elif len(self._warnings) < 1000:
            self._warnings.setdefault(warning, []).append(worker.name)
        self.pending = True

    def take_failures(self, workers: Iterable[Worker]) -> list[Failure]:
        taken = [self._failures.pop(worker, None) for worker in workers]
        return [failure for failure in taken if failure is not None]

    def deliver(self, workers: Sequence[Worker], replies: Sequence[Any]) -> None:
        """Show the warnings, and raise the first failure of these workers or in their replies."""
        failures = self.take_failures(workers)
        failures += [reply for reply in replies if isinstance(reply, Failure)]
        self.pending = bool(self._failures)
        try:
            self._show_warnings()
        finally:
            if failures:
                raise first_failure(failures).exception()

    def _show_warnings(self) -> None:
        shown, self._warnings = self._warnings, {}
        for warning, names in list(shown.items()):
            self._warn(warning, names)

    def _warn(self, reported: Warned, names: list[str]) -> None:
        text = f"{reported.text} (on {', '.join(sorted(set(names)))})"
        try:
            warning = pickle.loads(reported.category)(text)
        except Exception:  # its class cannot be imported here, or takes other arguments
            warning = UserWarning(text)
        warn_at(warning, reported.site, reported.module, reported.command_filters)

    def _print_warning(self, warning: Warned, names: list[str]) -> None:
        """Outside the user's code, where nothing would catch a warning that is made an error."""
        try:
            self._warn(warning, names)
        except Warning as error:
            print(f"{site_text(warning.site)}: {type(error).__name__}: {error}", file=sys.stderr)

    def print_warnings(self) -> None:
        shown, self._warnings = self._warnings, {}
        for warning, names in list(shown.items()):
            self._print_warning(warning, names)

    def print_unraised(self) -> None:
        failures = {f.order[0]: f for f in reversed(self.take_failures(list(self._failures)))}
        for _, failure in sorted(failures.items()):
            print("parallel_device: this error on a device was never raised:", file=sys.stderr)
            traceback.print_exception(failure.exception())
        self._show_warnings()
