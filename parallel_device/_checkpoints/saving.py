"""`save`."""

from __future__ import annotations

import functools
import math
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from parallel_device._checkpoints import commits, manifest, trees
from parallel_device._checkpoints.archives import npz_pieces
from parallel_device._checkpoints.checksums import DataFile, write_file
from parallel_device._checkpoints.dtypes import dtype_to_json
from parallel_device._checkpoints.finding import folder_of
from parallel_device._checkpoints.folder import Bytes, Folder, PathLike
from parallel_device._checkpoints.jobs import Jobs, refuse_while_tracing
from parallel_device._checkpoints.manifest import Member
from pdev_core.base.arrays import Array, Shape, is_array_like, is_masked
from pdev_core.base.errors import CheckpointError
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray
from pdev_core.eager.recording import need_data
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.download import fetch
from pdev_core.eager.variable import Variable
from pdev_core.model.devices import Device
from pdev_core.model.values import HostValue
from pdev_core.numpy_api.random import Generator


class _Writer:
    """Writes one data file. The caller drives a worker's writer through `Jobs`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.shapes: dict[int, Shape] = {}
        self.about_bytes = 0
        self._members: dict[int, list[Member]] = {}

    def add(self, number: int, shape: Shape, nbytes: int) -> None:
        self.shapes[number] = shape
        self.about_bytes += nbytes

    def take(self, arrays: dict[int, Array], may_change: bool = False) -> None:
        own = {number: arrays[number] for number in self.shapes}
        self._new_pieces = functools.partial(npz_pieces, own, self._members, may_change)
        self._pieces = self._new_pieces()  # The caller fetches these if it has to write the file.

    def write(self, folder: Folder) -> DataFile:
        return write_file(folder, self.name, self._new_pieces(), self.about_bytes)

    def write_if_reached(self, packed_folder: bytes, draft: str) -> DataFile | None:
        folder = Folder.reach(packed_folder, {draft: 0}) if self.shapes else None
        return self.write(folder) if folder else None

    def next_piece(self, name: str) -> Array:
        piece = next(self._pieces, b"") if name == self.name else b""
        return np.frombuffer(piece, np.uint8).copy()

    def members(self) -> dict[int, list[Member]]:
        return self._members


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
        self._files: list[dict[str, Any]] = []
        self._arrays: dict[int, Array] = {}
        self._host = _Writer(manifest.data_name(self.id, 0))
        self._devices: dict[Device, tuple[list[_Writer], dict[int, Tensor]]] = {}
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
            self._host.add(number, leaf.shape, leaf.nbytes)
        return entry

    def _assign_to_workers(self, number: int, tensor: Tensor) -> None:
        tensor.device._check_open()
        if tensor.device not in self._devices:
            first = 1 + sum(len(writers) for writers, _ in self._devices.values())
            numbers = range(first, first + tensor.device._group.size)
            writers = [_Writer(manifest.data_name(self.id, n)) for n in numbers]
            self._devices[tensor.device] = writers, {}
        writers, tensors = self._devices[tensor.device]
        tensors[number] = tensor
        if tensor.replicated:
            writers = [min(writers, key=lambda writer: writer.about_bytes)]
        for writer, shape in zip(writers, tensor.shapes):
            writer.add(number, shape, math.prod(shape) * tensor.itemsize)

    def write(self, folder: Folder) -> dict[str, Any]:
        """Write the data files. Returns the manifest's content."""
        # A device sees the caller's folder if it sees this file in it.
        folder.write(manifest.draft_name(self.id), [])
        if self._arrays:
            self._host.take(self._arrays, may_change=True)
            self._record(self._host, self._host.write(folder), self._host.members())
        for device, (writers, tensors) in self._devices.items():
            jobs = Jobs(device, writers)
            jobs.call("take", tensors)
            files = jobs.ask("write_if_reached", folder.packed(), manifest.draft_name(self.id))
            for rank, (writer, file) in enumerate(zip(writers, files)):
                if writer.shapes and (file is None or folder.size(file.name) != file.size):
                    pieces = _relayed(jobs, rank, writer.name)
                    files[rank] = write_file(folder, writer.name, pieces, writer.about_bytes)
            for writer, file, members in zip(writers, files, jobs.ask("members")):
                if writer.shapes:
                    self._record(writer, file, members)
        return {"id": self.id, "tree": self._tree, "stored": self._stored, "files": self._files}

    def _record(self, writer: _Writer, file: DataFile, members: dict[int, list[Member]]) -> None:
        self._files.append(file._asdict())
        for number, shape in writer.shapes.items():
            listed = [member._asdict() for member in members[number]]
            part = {"shape": shape, "file": file.name, "members": listed}
            self._stored[number]["parts"].append(part)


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
