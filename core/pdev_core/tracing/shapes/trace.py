"""The trace of a call, which answers from trials and layouts what eager code asks the devices."""

from typing import Any

from pdev_core.base.arrays import DType, Shape
from pdev_core.model.devices import Device
from pdev_core.model.op import Attrs, Op, Operands
from pdev_core.model.values import Traced, Value
from pdev_core.tracing.capture.trace import Trace
from pdev_core.tracing.shapes import layouts, trials


class ShapeTrace(Trace):
    def resolve(self, value: Traced) -> tuple[DType, tuple[Shape, ...]]:
        return trials.resolve(self, value)

    def shares_memory(self, view: Value) -> bool:
        return layouts.shares_memory(self, view)

    def _add_open(self, op: Op, device: Device, values: Operands, attrs: Attrs) -> Any:
        return trials.add_call(self, device, values, **attrs)
