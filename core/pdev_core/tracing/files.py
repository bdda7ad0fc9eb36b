"""Saved graphs: an .npz of arrays and one JSON text. docs/graph-format.md specifies it."""

from __future__ import annotations

import io
import json
import os
import uuid
import zipfile
from collections.abc import Callable
from typing import Any

import fsspec
import numpy as np

from pdev_core.arrays import Array, check_dtype
from pdev_core.devices import HOST, Device, default_device
from pdev_core.dispatch import SCALARS
from pdev_core.errors import CheckpointError
from pdev_core.op import TRANSFER, Op
from pdev_core.placement import MOVE
from pdev_core.recording import recorded_by
from pdev_core.structure import Slot, find
from pdev_core.tensor import Tensor, wrap
from pdev_core.tracing.catalogue import find_op
from pdev_core.tracing.graph import Contents, Expected, callable_for
from pdev_core.tracing.program import NOTE, Name, Node, Program, free_names, subprograms
from pdev_core.tracing.signature import items_of
from pdev_core.tracing.templates import Given, ViewOf, map_result
from pdev_core.transfers import fetch, upload
from pdev_core.values import Dimension, PerDevice, Traced, Value, ids
from pdev_core.variable import Variable

FORMAT, VERSION = "parallel-device graph", 1
_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes)}
Path = str | os.PathLike[str]


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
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
        if (
            op.role == NOTE
            or find_op(op.name, op.role) is not op
            or (op.role == TRANSFER and op is not MOVE)
        ):
            raise CheckpointError(
                f"a saved graph holds only built-in ops on one device, and {op.name} is not one. "
                "Write it in NumPy's functions, or do it outside the saved function."
            )
        return [op.name, op.role]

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
        if isinstance(x, type) and (x in _TYPES.values() or issubclass(x, np.generic)):
            return ("type", x.__name__) if x in _TYPES.values() else self._tagged(np.dtype(x))
        if isinstance(x, np.dtype):
            return "dtype", "T" if x.kind == "T" else x.str
        if type(x) in (float, complex):
            return type(x).__name__, repr(x)
        match x:
            case bytes():
                return "bytes", x.hex()
            case slice():
                return "slice", self.data([x.start, x.stop, x.step])
            case PerDevice():
                return "per_device", self.data(list(x.values))
            case Dimension():
                return "dimension", self.data([x.value, x.axis])
            case Op():
                return "op", self.op(x)
            case Program():
                return "program", self.program(x)
            case Slot():
                return "slot", x.index
            case Given():
                return "given", x.place
            case ViewOf():
                return "view", self.data(list(x))
            case tuple():
                return "tuple", self.data(list(x))
        if x is ...:
            return "ellipsis", None
        if (items := items_of(x)) is not None:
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
            "version": VERSION,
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
            "result": writer.data(contents.template),
        }
    text = np.frombuffer(json.dumps(document).encode(), np.uint8)
    files, target = fsspec.url_to_fs(os.fspath(path))
    if files.isdir(target):
        raise CheckpointError(f"{path} is a folder, and a saved graph is one file")
    draft = f"{target}.{uuid.uuid4().hex}.partial"  # so that a failure leaves the old file whole
    try:
        files.makedirs(files._parent(target), exist_ok=True)
        with files.open(draft, "wb") as file:
            np.savez(file, allow_pickle=False, graph=text, **writer.arrays)
        files.mv(draft, target)
    except OSError as error:
        raise CheckpointError(f"cannot write the graph to {path}: {error}") from error
    finally:
        if files.exists(draft):
            files.rm(draft)


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(f"it has {what}")


def _check_names(names: Any, kind: Any = Traced) -> None:
    _require(type(names) is list and all(isinstance(x, kind) for x in names), "a wrong name")


def _check_node(node: Node) -> None:
    where = f"in a node of {node.op.name}"
    _check_names(node.outputs)
    _require(type(node.inputs) is list, f"no list of inputs {where}")
    _require(
        all(isinstance(x, Name) or type(x) in SCALARS for x in node.inputs),
        f"a wrong input {where}",
    )
    _require(type(node.attrs) is dict and {*map(type, node.attrs)} <= {str}, f"wrong attrs {where}")
    _require(all(type(x) is Program for x in subprograms(node)), f"a wrong program {where}")
    if node.modes is not None:
        with np.errstate(**dict(node.modes)):  # which checks them
            pass


def _check_contents(contents: Contents) -> None:
    inputs, outputs = len(contents.program.inputs), len(contents.program.outputs)
    _require(inputs == len(contents.expected) + len(contents.bound), "the wrong number of inputs")
    _require(all(place in range(inputs) for place in contents.written), "a write to no input")
    slots = [slot.index for slot in find(contents.arguments, Slot)]
    _require(sorted(slots) == list(range(len(contents.expected))), "the wrong arguments")

    def check(part: Any) -> None:
        if type(part) is ViewOf:
            map_result(check, [part.base, *part.operands])
        elif type(part) is Given:
            _require(part.place in range(inputs), "a result that is no input")
        elif type(part) is Slot:
            _require(part.index in range(outputs - len(contents.written)), "a missing result")

    map_result(check, contents.template)


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, device: Device) -> None:
        self._archive, self._device = archive, device
        self.names: dict[int, Any] = {}

    def array(self, key: str) -> Array:
        # Read whole first, so that the checksum is checked before the header is believed.
        array: Array = np.load(io.BytesIO(self._archive.read(f"{key}.npy")), allow_pickle=False)
        return array

    def tensor(self, entry: dict[str, Any]) -> Tensor:
        arrays, group = list(map(self.array, entry["arrays"])), self._device._group
        if len(arrays) != (1 if entry["replicated"] else group.size):
            raise ValueError("a tensor has the wrong number of parts")
        return wrap(upload(self._device, arrays, arrays[0].dtype, entry["replicated"]))

    def name(self, number: int) -> Any:
        if number not in self.names:
            self.names[number] = name = Traced()
            name.id = next(ids)
        return self.names[number]

    def op(self, reference: list[str]) -> Op:
        op = find_op(*reference)
        if op is None:
            raise ValueError(f"it names the op {reference[0]!r}, which this version does not have")
        return op

    def program(self, entry: dict[str, Any]) -> Program:
        nodes = []
        for one in entry["nodes"]:
            inputs, outputs, attrs = [self.data(one[key]) for key in ("inputs", "outputs", "attrs")]
            modes = self.data(one["errstate"])
            nodes.append(Node(self.op(one["op"]), HOST, inputs, outputs, attrs, ("", 0), modes))
            _check_node(nodes[-1])
        program = Program(self.data(entry["inputs"]), nodes, self.data(entry["outputs"]))
        _check_names(program.inputs)
        _check_names(program.outputs, Name)
        defined = {x.id for x in program.inputs}
        for inputs, outputs in [*[(n.inputs, n.outputs) for n in nodes], (program.outputs, [])]:
            if any(type(x) is Traced and x.id not in defined for x in inputs):
                raise ValueError("a value is used before it is made")
            defined.update(x.id for x in outputs)
        return program

    def data(self, x: Any) -> Any:
        if type(x) is not dict:
            return list(map(self.data, x)) if type(x) is list else x
        ((tag, content),) = x.items()
        whole: dict[str, Callable[[Any], Any]] = {
            "name": self.name,
            "array": self.array,
            "scalar": lambda key: self.array(key)[()],
            "op": self.op,
            "program": self.program,
        }
        return whole[tag](content) if tag in whole else _FROM_PARTS[tag](self.data(content))


_FROM_PARTS: dict[str, Callable[[Any], Any]] = {
    "type": _TYPES.__getitem__,
    "dtype": lambda text: check_dtype(np.dtype(text)),
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
    "slice": lambda parts: slice(*parts),
    "per_device": PerDevice,
    "dimension": lambda parts: Dimension(*parts),
    "slot": Slot,
    "given": Given,
    "view": lambda parts: ViewOf(*parts),
    "tuple": tuple,
    "ellipsis": lambda _: ...,
    "dict": dict,
}


def _contents(archive: zipfile.ZipFile, device: Device, path: Path) -> Contents:
    reader = _Reader(archive, device)
    document = json.loads(reader.array("graph").tobytes())
    if document["format"] != FORMAT:
        raise ValueError(f"its format is {document['format']!r}")
    if document["version"] > VERSION:
        raise CheckpointError(
            f"{path} has graph format {document['version']}, and this version reads up to "
            f"{VERSION}. Upgrade parallel-device."
        )
    if document["devices"] not in (None, device._group.size):
        raise CheckpointError(
            f"{path} was traced on {document['devices']} devices, and the scope has {device}. Load "
            f"it inside `with pdev.ParallelDevice({document['devices']}):`."
        )
    for entry in document["constants"]:
        reader.names[entry["name"]] = reader.tensor(entry)._value
    bound = []
    for entry in document["captured"]:
        x = reader.data(entry["value"]) if "value" in entry else reader.tensor(entry)
        bound.append(x if entry.get("trainable") is None else Variable(x, entry["trainable"]))
    contents = Contents(
        name=str(document["name"]),
        program=reader.program(document["program"]),
        arguments=reader.data(document["arguments"]),
        expected=[x and Expected(*reader.data(x)) for x in document["expected"]],
        bound=bound,
        written=list(document["written"]),
        template=reader.data(document["result"]),
        size=document["devices"],
        is_placed=False,
        device=device,
    )
    _check_contents(contents)
    return contents


def load_graph(path: Path) -> Callable[..., Any]:
    device, name = default_device(), os.fspath(path)
    try:
        with fsspec.open(name, "rb") as file, recorded_by((), None):
            return callable_for(_contents(zipfile.ZipFile(file), device, path), name)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise CheckpointError(f"cannot open the saved graph {path}: {error}") from error
    except (zipfile.BadZipFile, *_MALFORMED) as error:
        raise CheckpointError(f"{path} is damaged, or is no saved graph: {error!r}") from error


_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, EOFError, OSError)
