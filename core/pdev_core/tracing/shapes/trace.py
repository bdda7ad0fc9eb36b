"""The trace of a call, which answers from trials and layouts what eager code asks the devices."""

from typing import Any

from pdev_core.base.arrays import DType, Shape
from pdev_core.eager.recording import recorded_by
from pdev_core.model.devices import Device
from pdev_core.model.op import COMPUTE, TRANSFER, WRITES, Attrs, Op, Operands
from pdev_core.model.program import Program, free_names
from pdev_core.model.scalars import Scalar, pinned
from pdev_core.model.values import Traced, Value
from pdev_core.tracing.capture.replay import replay
from pdev_core.tracing.capture.trace import Trace
from pdev_core.tracing.shapes import layouts, trials


class ShapeTrace(Trace):
    def resolve(self, value: Traced) -> tuple[DType, tuple[Shape, ...]]:
        return trials.resolve(self, value)

    def evaluate(self, value: Traced) -> Value:
        nodes = self.nodes_behind(value, lambda x: type(x) is Traced)
        if any(node.op.role not in (COMPUTE, TRANSFER, *WRITES) for node in nodes):
            raise self.no_data_error()
        floats = [x for x in free_names(nodes, ()) if type(x) is Scalar]
        if not floats:  # Only a float makes a tensor out of code that the user wrote for NumPy.
            raise self.no_data_error()
        given = pinned(floats)
        with recorded_by((), None):
            result: Value = replay(Program(floats, nodes, [value]), given)[0]
        return result

    def shares_memory(self, view: Value) -> bool:
        return layouts.shares_memory(self, view)

    def _add_open(self, op: Op, device: Device, values: Operands, attrs: Attrs) -> Any:
        return trials.add_call(self, device, values, **attrs)
