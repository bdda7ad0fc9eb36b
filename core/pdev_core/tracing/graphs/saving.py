"""Saving a graph, as an .npz of arrays and one JSON text. Its format is in docs/internals."""

from __future__ import annotations

import json
import os
import uuid
from typing import Any

import numpy as np

from pdev_core.base import storage
from pdev_core.base.arrays import Array
from pdev_core.base.errors import CheckpointError
from pdev_core.base.trees import containers
from pdev_core.eager.global_array import GlobalArray
from pdev_core.eager.placement import MOVE
from pdev_core.eager.recording import recorded_by
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.transfer.download import fetch
from pdev_core.model.op import NOTE, TRANSFER, Op
from pdev_core.model.program import Name, Node, Program, free_names
from pdev_core.model.values import Traced, Value
from pdev_core.tracing.graphs.catalogue import TAGS, find_op
from pdev_core.tracing.graphs.contents import Contents

FORMAT, VERSION = "parallel-device graph", 2
# A graph with none of these ops, and no global array, is written as version 1.
_SINCE_VERSION_2 = """bounded_while_loop debug_print global_argsort global_quantile global_search
    global_sort linalg.are_apart put_rows recut remat root scan take_rows"""
PYTHON_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes)}
Path = str | os.PathLike[str]


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.version = 1
        self._numbers: dict[int, int] = {}

    def array(self, array: Array) -> str:
        if array.dtype.hasobject:
            raise CheckpointError(
                f"a saved graph cannot hold {array.dtype}: use fixed-width strings"
            )
        key = f"a{len(self.arrays)}"
        self.arrays[key] = array
        return key

    def tensor(self, value: Value) -> dict[str, Any]:
        return {"replicated": value.spec.replicated, "arrays": list(map(self.array, fetch(value)))}

    def op(self, op: Op) -> list[str]:
        name = op.name if find_op(op.name, op.role) is op else f"numpy.{op.name}"
        changes_devices = op.role == TRANSFER and op is not MOVE
        if op.role == NOTE or changes_devices or find_op(name, op.role) is not op:
            raise CheckpointError(
                f"a saved graph holds only built-in ops on one device, and {op.name} is not one. "
                "Write it in NumPy's functions, or do it outside the saved function."
            )
        self.version = 2 if name in _SINCE_VERSION_2.split() else self.version
        return [name, op.role]

    def program(self, program: Program) -> dict[str, Any]:
        def node(one: Node) -> dict[str, Any]:
            op = self.op(one.op)
            parts = {"inputs": one.inputs, "outputs": one.outputs, "attrs": one.attrs}
            parts = {key: self.data(part) for key, part in parts.items()}
            return {"op": op, **parts, "errstate": self.data(one.modes)}

        inputs, nodes = self.data(program.inputs), list(map(node, program.nodes))
        return {"inputs": inputs, "nodes": nodes, "outputs": self.data(program.outputs)}

    def data(self, x: Any) -> Any:
        """JSON's own values stand for themselves, and `{tag: content}` for any other."""
        if x is None or type(x) in (bool, int, str):
            return x
        if type(x) is list:
            return list(map(self.data, x))
        return dict([self._tagged(x)])

    def _tagged(self, x: Any) -> tuple[str, Any]:
        if isinstance(x, Name):
            return "name", self._numbers.setdefault(x.id, len(self._numbers))
        if isinstance(x, (np.ndarray, np.generic)):
            return "array" if isinstance(x, np.ndarray) else "scalar", self.array(np.asarray(x))
        if isinstance(x, type) and (x in PYTHON_TYPES.values() or issubclass(x, np.generic)):
            return ("type", x.__name__) if x in PYTHON_TYPES.values() else self._tagged(np.dtype(x))
        if isinstance(x, np.dtype):
            return "dtype", "T" if x.kind == "T" else x.str
        if isinstance(x, Op):
            return "op", self.op(x)
        if isinstance(x, Program):
            return "program", self.program(x)
        if isinstance(x, GlobalArray):
            self.version = 2
            return "global", self.data([x._local, x.split, x._memory])
        for tag, (kind, write, _) in TAGS.items():
            if isinstance(x, kind):
                return tag, self.data(write(x))
        if (items := containers.items(x)) is not None:
            return "dict", [self.data([key, item]) for key, item in items.items()]
        raise CheckpointError(
            f"a saved graph holds tensors, numbers and strings, and no {type(x).__name__}. "
            "Capture it, in place of passing or returning it."
        )


def _bound(writer: _Writer, x: Any) -> Any:
    if not isinstance(x, Tensor):
        return {"value": writer.data(x)}
    return {**writer.tensor(x._value), "trainable": getattr(x, "trainable", None)}


def save_graph(contents: Contents, path: Path) -> None:
    writer, program = _Writer(), contents.program
    constants = [x for x in free_names(program.nodes, program.outputs) if type(x) is not Traced]
    with recorded_by((), None):
        document = {
            "format": FORMAT,
            "name": contents.name,
            "devices": contents.size,
            "program": writer.program(program),
            "arguments": writer.data(contents.arguments),
            "expected": [
                x and writer.data([x.dtype, x.shapes, x.replicated]) for x in contents.expected
            ],
            "captured": [_bound(writer, x) for x in contents.bound],
            "constants": [
                {**writer.data(x), **writer.tensor(x)} for x in constants if isinstance(x, Value)
            ],
            "written": contents.written,
            "differentiated": contents.differentiated,
            "result": writer.data(contents.template),
            "version": writer.version,
        }
    text = np.frombuffer(json.dumps(document).encode(), np.uint8)
    try:
        _write(path, {"graph": text, **writer.arrays})
    except OSError as error:
        raise CheckpointError(f"cannot write the graph to {path}: {error}") from error


def _write(path: str | os.PathLike[str], arrays: dict[str, Array]) -> None:
    files, target = storage.locate(path)
    files = storage.uncached(files)
    if files.isdir(target):
        raise CheckpointError(f"{path} is a folder, and a saved graph is one file")
    draft = f"{target}.{uuid.uuid4().hex}.partial"  # so that a failure leaves the old file whole
    try:
        storage.make_folder(files, files._parent(target))
        with files.open(draft, "wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        storage.move(files, draft, target)
    finally:
        if files.exists(draft):
            files.rm_file(draft)
