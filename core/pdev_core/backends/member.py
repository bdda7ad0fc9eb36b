"""A plug-in worker's part in a group."""

from __future__ import annotations

from typing import Any

from pdev_core.backends import plan
from pdev_core.backends.array import DeviceArray
from pdev_core.backends.kernels import as_value, device_kernel, on_host
from pdev_core.backends.library import library
from pdev_core.base.arrays import decode
from pdev_core.compiler.plans import running
from pdev_core.eager.transfer.upload import adopt
from pdev_core.model.op import COLLECTIVE
from pdev_core.runtime.failures import Failure
from pdev_core.runtime.protocol import KEEP, PLAN, REQUEST, Code
from pdev_core.runtime.worker.member import Member


class PluginMember(Member):
    array_type = DeviceArray
    as_array = staticmethod(as_value)

    def _bind(self, code: Code, kernel: Any, attrs: dict[str, Any]) -> Any:
        name, role = code.name, code.role
        if role == REQUEST and name in ("read", "repr"):
            return on_host(kernel)
        if kernel is running.build:
            return plan.build
        if role in (REQUEST, KEEP, PLAN) or kernel in (decode, adopt):
            return kernel
        return device_kernel(name, kernel, attrs, role == COLLECTIVE)

    def failure_of(self, error: BaseException) -> Failure:
        if isinstance(error, MemoryError) and library.device not in str(error):
            full = MemoryError(
                f"{library.device} is out of memory ({error}). Drop the tensors that you no longer "
                "need, use smaller batches or dtypes, or shard over more devices."
            )
            vars(full).update({k: v for k, v in vars(error).items() if k == "_origin"})
            error = full.with_traceback(error.__traceback__)
        return super().failure_of(error)
