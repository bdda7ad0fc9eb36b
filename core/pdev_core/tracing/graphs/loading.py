"""Reading a saved graph. Nothing in the file is believed before it is checked."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.base import storage
from pdev_core.base.arrays import Array, check_dtype
from pdev_core.base.errors import CheckpointError
from pdev_core.base.errstate import errstate
from pdev_core.base.sites import NO_SITE
from pdev_core.base.trees import Slot, containers
from pdev_core.eager.devices import default_device
from pdev_core.eager.global_array import Memory, joined
from pdev_core.eager.recording import recorded_by
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.upload import upload
from pdev_core.eager.variable import Variable
from pdev_core.model.devices import HOST, Device
from pdev_core.model.op import Op
from pdev_core.model.program import Name, Node, Program, subprograms
from pdev_core.model.scalars import SCALARS
from pdev_core.model.values import Traced, ids
from pdev_core.tracing.capture.templates import Given, ViewOf, map_result
from pdev_core.tracing.graphs.catalogue import TAGS, find_op
from pdev_core.tracing.graphs.contents import Contents, Expected, callable_for
from pdev_core.tracing.graphs.saving import FORMAT, PYTHON_TYPES, VERSION, Path

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, EOFError, OSError)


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
        with errstate(node.modes):  # which checks them
            pass


def _check_contents(contents: Contents) -> None:
    _check_names(contents.program.inputs)
    inputs, outputs = len(contents.program.inputs), len(contents.program.outputs)
    _require(inputs == len(contents.expected) + len(contents.bound), "the wrong number of inputs")
    _require(all(place in range(inputs) for place in contents.written), "a write to no input")
    _require(set(contents.differentiated) <= set(range(inputs)), "a gradient for no input")
    slots = [x.index for x in containers.leaves(contents.arguments) if type(x) is Slot]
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
            nodes.append(Node(self.op(one["op"]), HOST, inputs, outputs, attrs, NO_SITE, modes))
            _check_node(nodes[-1])
        program = Program(self.data(entry["inputs"]), nodes, self.data(entry["outputs"]))
        _check_names(program.inputs, Name)  # a gradient's program takes its constants too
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
    "type": PYTHON_TYPES.__getitem__,
    "dtype": lambda text: check_dtype(np.dtype(text)),
    "global": lambda parts: joined(parts[0], int(parts[1]), parts[2] and Memory(*parts[2])),
    "dict": dict,
    **{tag: read for tag, (_, _, read) in TAGS.items()},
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
        differentiated=list(document.get("differentiated", ())),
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
        files, source = storage.locate(name)
        with storage.open_seekable(storage.uncached(files), source) as file, recorded_by((), None):
            return callable_for(_contents(zipfile.ZipFile(file), device, path), name)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise CheckpointError(f"cannot open the saved graph {path}: {error}") from error
    except (zipfile.BadZipFile, *_MALFORMED) as error:
        raise CheckpointError(f"{path} is damaged, or is no saved graph: {error!r}") from error
