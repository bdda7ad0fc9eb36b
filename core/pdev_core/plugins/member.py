"""A plug-in worker's part in a group."""

from __future__ import annotations

from typing import Any

from pdev_core.arrays import decode
from pdev_core.plans import running
from pdev_core.plugins import plan
from pdev_core.plugins.array import DeviceArray
from pdev_core.plugins.kernels import as_value, device_kernel, on_host
from pdev_core.plugins.library import library
from pdev_core.runtime.failures import Failure
from pdev_core.runtime.member import COLLECTIVE, KEEP, PLAN, REQUEST, Member
from pdev_core.uploads import adopt


class PluginMember(Member):
    array_type = DeviceArray
    as_array = staticmethod(as_value)

    def _bind(self, name: str, role: str, kernel: Any, attrs: dict[str, Any]) -> Any:
        if role == REQUEST and name in ("read", "repr"):
            return on_host(kernel)
        if kernel is running.build:
            return plan.build
        if role in (REQUEST, KEEP, PLAN) or kernel in (decode, adopt):
            return kernel
        return device_kernel(name, kernel, attrs, role == COLLECTIVE)

    def failure_of(self, error: BaseException, command: tuple[Any, ...]) -> Failure:
        if isinstance(error, MemoryError) and library.device not in str(error):
            full = MemoryError(
                f"{library.device} is out of memory ({error}). Drop the tensors that you no longer "
                "need, use smaller batches or dtypes, or shard over more devices."
            )
            vars(full).update({k: v for k, v in vars(error).items() if k == "_origin"})
            error = full.with_traceback(error.__traceback__)
        return super().failure_of(error, command)
