"""`save`."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from parallel_device._checkpoints import commits, manifest, trees
from parallel_device._checkpoints.archives import Archive
from parallel_device._checkpoints.checksums import write_file
from parallel_device._checkpoints.dtypes import dtype_to_json
from parallel_device._checkpoints.finding import folder_of
from parallel_device._checkpoints.folder import Bytes, Folder, PathLike
from parallel_device._checkpoints.jobs import Jobs, refuse_while_tracing
from pdev_core.base.arrays import Array, is_array_like, is_masked
from pdev_core.base.errors import CheckpointError
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray
from pdev_core.eager.recording import need_data
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.download import fetch
from pdev_core.eager.variable import Variable
from pdev_core.model.devices import Device
from pdev_core.model.values import HostValue
from pdev_core.numpy_api.random import Generator


def _as_array(leaf: Any) -> Array:
    if not is_array_like(leaf):
        raise TypeError(
            f"it is a {type(leaf).__name__}, and nothing is pickled. Turn it into tensors, arrays, "
            "numbers or strings, in dicts, lists, tuples or dataclasses"
        )
    if is_masked(leaf):
        raise TypeError("it is a masked array. Save its data and its mask separately")
    array = np.asarray(leaf)
    if array.ndim == 2 and array.dtype.kind in "fc":  # as a data frame of mixed columns becomes
        for column, dtype in zip(array.T, getattr(leaf, "dtypes", ())):
            if getattr(dtype, "kind", None) in ("i", "u") and (abs(column) >= 2**53).any():
                raise TypeError(
                    f"as one array of {array.dtype}, its large integers would be rounded. Save "
                    "its columns separately"
                )
    return array


class _Save:
    def __init__(self, tree: Any) -> None:
        self.id = secrets.token_hex(8)
        self._numbers: dict[int, tuple[int, Any]] = {}  # holding a leaf keeps its id its own
        self._stored: list[dict[str, Any]] = []
        self._arrays: dict[int, Array] = {}
        self._host = Archive(manifest.data_name(self.id, 0))
        self._devices: dict[Device, tuple[list[Archive], dict[int, Tensor]]] = {}
        try:
            self._tree = trees.to_json(tree, self._store)
        except RecursionError:
            raise CheckpointError("cannot save a tree that holds itself, or is so deep.") from None

    def _store(self, leaf: Any) -> int:
        """A leaf's number. One that is in the tree twice, as tied weights are, is stored once."""
        if id(leaf) not in self._numbers:
            self._numbers[id(leaf)] = len(self._stored), leaf
            self._stored.append({**self._assign(len(self._stored), leaf), "parts": []})
        return self._numbers[id(leaf)][0]

    def _assign(self, number: int, leaf: Any) -> dict[str, Any]:
        """Give a leaf to those who will write it, and describe it."""
        entry: dict[str, Any] = {"type": "tensor"}
        if isinstance(leaf, Generator):
            entry, leaf = {"type": "generator"}, leaf._state
        elif isinstance(leaf, Variable):
            entry = {"type": "variable", "trainable": bool(leaf.trainable)}
        elif not isinstance(leaf, ON_DEVICES):
            entry, leaf = {"type": "array"}, _as_array(leaf)
        if isinstance(leaf, GlobalArray):
            entry, leaf = {**entry, "axis": leaf.split}, leaf.local
        if isinstance(leaf, Tensor):
            need_data(value := leaf._value)  # wrapped anew, since `run` may write to a variable
            leaf = value.box[0] if isinstance(value, HostValue) else wrap(value)
        per_device = isinstance(leaf, Tensor) and not leaf.replicated
        entry["kind"] = "per-device" if per_device else "replicated"
        entry["dtype"] = dtype_to_json(leaf.dtype)
        if isinstance(leaf, Tensor):
            self._assign_to_workers(number, leaf)
        else:
            self._arrays[number] = leaf
            self._host.add(number, leaf.nbytes)
        return entry

    def _assign_to_workers(self, number: int, tensor: Tensor) -> None:
        tensor.device._check_open()
        if tensor.device not in self._devices:
            first = 1 + sum(len(archives) for archives, _ in self._devices.values())
            numbers = range(first, first + tensor.device._group.size)
            archives = [Archive(manifest.data_name(self.id, n)) for n in numbers]
            self._devices[tensor.device] = archives, {}
        archives, tensors = self._devices[tensor.device]
        tensors[number] = tensor
        if tensor.replicated:
            archives = [min(archives, key=lambda archive: archive.about_bytes)]
        for archive, shape in zip(archives, tensor.shapes):
            archive.add(number, math.prod(shape) * tensor.itemsize)

    def write(self, folder: Folder) -> dict[str, Any]:
        """Write the data files. Returns the manifest's content."""
        draft = manifest.draft_name(self.id)
        folder.write(draft, [])  # A device sees the caller's folder if it sees this file in it.
        files = [self._host.write(folder, self._arrays, may_change=True)] if self._arrays else []
        parts = [self._host.parts]
        for device, (archives, tensors) in self._devices.items():
            jobs = Jobs(device, archives)
            written = jobs.ask("write_if_reached", folder.packed(), draft, tensors)
            for rank, (archive, file) in enumerate(zip(archives, written)):
                if file is not None and folder.size(file.name) == file.size:
                    files.append(file)
                elif archive.parts:
                    pieces = _relayed(jobs, rank, archive.name)
                    files.append(write_file(folder, archive.name, pieces, archive.about_bytes))
            parts += jobs.ask("written_parts")
        for in_one_file in parts:
            for number, part in in_one_file.items():
                self._stored[number]["parts"].append(part)
        listed = [file._asdict() for file in files]
        return {"id": self.id, "tree": self._tree, "stored": self._stored, "files": listed}


def _relayed(jobs: Jobs, rank: int, name: str) -> Iterator[Bytes]:
    while len(piece := fetch(jobs.call("next_piece", name)._value)[rank]):
        yield piece.data


def save_in(folder: Folder, tree: Any) -> None:
    refuse_while_tracing("saved")
    plan = _Save(tree)
    commits.replace(folder, plan.id, plan.write)


def save(path: PathLike, tree: Any) -> None:
    """Write a tree of tensors, arrays, generators, numbers and strings to the folder `path`.

    It returns when the checkpoint is whole. A crash leaves the old checkpoint or the new one, and
    other files in the folder are left alone.
    """
    save_in(folder_of(Folder.at(path)), tree)
