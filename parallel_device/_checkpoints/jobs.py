"""An object on each worker of a device, whose methods the caller calls."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from parallel_device._running import run
from pdev_core.base.errors import TraceError
from pdev_core.eager.recording import active_trace
from pdev_core.eager.results import fetch_objects, upload_objects
from pdev_core.model.devices import Device
from pdev_core.runtime.worker import here


def refuse_while_tracing(verb: str) -> None:
    if active_trace() is not None:
        raise TraceError(
            f"a checkpoint cannot be {verb} in a traced function, whose Python code runs only "
            "once. Do it outside the function."
        )


def _call(job: Any, method: str, *args: Any) -> Any:
    return getattr(job, method)(*(here.plugin.natives_to_host(args) if here.plugin else args))


def _answer(job: Any, method: str, *args: Any) -> SimpleNamespace:
    """The wrapper keeps `run` from making tensors of the result."""
    return SimpleNamespace(value=_call(job, method, *args))


class Jobs:
    def __init__(self, device: Device, jobs: Sequence[Any]) -> None:
        self.device = device
        self._handle = upload_objects(device, jobs, False)

    def call(self, method: str, *args: Any) -> Any:
        """The method's results, as tensors."""
        return run(self.device, _call, (self._handle, method, *args), {})

    def ask(self, method: str, *args: Any) -> list[Any]:
        """Each worker's result, on the host."""
        answers = run(self.device, _answer, (self._handle, method, *args), {})
        return [answer.value for answer in fetch_objects(answers)]
