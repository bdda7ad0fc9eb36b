"""`write`. A draft is written beside the file and then takes its place, so a failure loses nothing.

Each device writes whole rows, or whole chunks, that no other touches.
"""

from __future__ import annotations

import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from parallel_device._files.formats import Place
from parallel_device._running import run
from pdev_collectives.whole import moving
from pdev_collectives.whole.saving import row_pieces, write_npy_header, write_rows
from pdev_core.base import storage
from pdev_core.base.arrays import Array, as_array
from pdev_core.eager.global_array import GlobalArray, Layout
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.transfer.download import fetch
from pdev_core.runtime.worker import here

_CHUNK_BYTES = 8 << 20
_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
# These attributes say how the old values were encoded, which is not true of the new ones.
_ENCODING = ("scale_factor", "add_offset", "_FillValue", "missing_value")

Arrays = dict[str | None, Any]
Sink = Callable[[int, Array], None]  # It takes the number of the first row, and the rows.


def _write_part(place: Place, sink: Sink, bounds: list[int], part: Array) -> bool:
    """On a worker. Returns whether it sees the caller's draft."""
    if place.files.exists(place.path):
        sink(bounds[here.current_member().rank], part)
        return True
    return False


def _send(x: Any, draft: Place, sink: Sink, multiple: int = 1) -> None:
    """Give `sink` all rows, in stretches that start at multiples of a length."""
    if not isinstance(x, GlobalArray):
        return sink(0, np.asarray(x))
    if not x.size:
        return None
    evenly = x._layout if x.split == 0 else moving.balanced(x.shape, 0, x.device)
    bounds = [min(-(-bound // multiple) * multiple, len(x)) for bound in evenly.bounds]
    layout = Layout(x.shape, 0, moving.lengths_between(bounds))
    part = moving.part_of(x, layout, x.device)
    if not all(fetch(run(x.device, _write_part, (draft, sink, bounds, part), {})._value)):
        for start, rows in row_pieces(x, multiple):
            sink(start, rows)
    return None


def _send_raw(x: Any, draft: Place, offset: int) -> None:
    path, row_bytes = draft.path, math.prod(x.shape[1:]) * x.dtype.itemsize

    def sink(start: int, rows: Array) -> None:
        with open(path, "r+b") as file:
            file.seek(offset + start * row_bytes)
            write_rows(file, rows)

    _send(x, draft, sink)


def _write_npy(x: Any, draft: Place) -> None:
    if x.dtype.hasobject:
        raise TypeError(f"a .npy file cannot hold {x.dtype} without a pickle: use .zarr")
    with draft.files.open(draft.path, "wb") as file:
        write_npy_header(file, x)
        offset = file.tell()
        if not draft.is_local:
            write_rows(file, x)
    if draft.is_local:
        _send_raw(x, draft, offset)


def _kept(attrs: Any) -> list[str]:
    """The attributes that pass from an array to the one of its shape that replaces it."""
    return [name for name in attrs if name not in _ENCODING]


def _write_hdf5(arrays: Arrays, place: Place, draft: Place) -> None:
    """HDF5 allows one writer. So it only sets the space aside, and the devices fill that."""
    for x in arrays.values():
        if x.dtype.kind in "UTOmM":
            raise TypeError(f"cannot write {x.dtype} to {place.name}: convert it, or use .zarr")
    if not draft.is_local:
        with tempfile.TemporaryDirectory() as folder:
            local = Place.of(os.path.join(folder, "draft.h5"))
            _write_hdf5(arrays, place, local)
            draft.files.put_file(local.path, draft.path)
        return
    h5py, offsets = place.library(), []
    if None not in arrays and place.files.exists(place.path):
        place.files.get_file(place.path, draft.path)
    with h5py.File(draft.path, "a") as root:
        for key, x in arrays.items():
            if isinstance(old := root.get(name := key or "data"), h5py.Group):
                raise ValueError(
                    f"{name!r} in {place.name} is a group, which an array will not replace"
                )
            root.pop(name, None)
            if x.size and x.ndim:
                options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                new = root.create_dataset(name, x.shape, x.dtype, dcpl=options, fill_time="never")
                offsets.append((x, new.id.get_offset()))
            else:
                new = root.create_dataset(name, data=np.asarray(x))
            for one in _kept(old.attrs) if old is not None and old.shape == x.shape else ():
                new.attrs.create(one, old.attrs[one], dtype=old.attrs.get_id(one).dtype)
    for x, offset in offsets:
        _send_raw(x, draft, offset)


def _chunks(x: Any) -> tuple[int, ...]:
    """Whole trailing axes, as far as they fit in a chunk, and at least a chunk for each device."""
    room, chunks = max(_CHUNK_BYTES // x.dtype.itemsize, 1), []
    for length in reversed(x.shape):
        chunks.append(max(min(length, room), 1))
        room //= chunks[-1]
    if isinstance(x, GlobalArray):
        chunks[-1] = max(min(chunks[-1], math.ceil(len(x) / len(x.lengths))), 1)
    return tuple(reversed(chunks))


def _write_zarr(x: Any, place: Place, draft: Place, dims: Any) -> None:
    zarr, chunks = place.library(), _chunks(x)
    multiple = chunks[0] if chunks else 1
    version = 2 if place.files.exists(f"{place.path.rpartition('/')[0]}/.zgroup") else 3
    attrs = {}
    if any(place.files.exists(f"{place.path}/{mark}") for mark in _ZARR_MARKS):
        old = zarr.open_array(place.store(), mode="r")
        if old.shape == x.shape:
            attrs = {name: old.attrs[name] for name in _kept(old.attrs)}
            dims = dims or getattr(old.metadata, "dimension_names", None)
    options = {"dimension_names": dims} if version == 3 else {"fill_value": None}
    attrs |= {"_ARRAY_DIMENSIONS": dims} if version == 2 and dims else {}
    zarr.create_array(
        draft.store(),
        shape=x.shape,
        dtype=x.dtype,
        chunks=chunks,
        zarr_format=version,
        attributes=attrs,
        **options,
    )

    def sink(start: int, rows: Array) -> None:
        array = draft.library().open_array(draft.store(), mode="r+")
        for first, some in row_pieces(rows, multiple):
            array[slice(start + first, start + first + len(some)) if some.ndim else ()] = some

    _send(x, draft, sink, multiple)


def _zarr_member(place: Place, key: str | None) -> Place:
    """The folder of the array, in groups that exist. What is there must be safe to replace."""
    files, names = place.files, [name for name in (key or "").split("/") if name]
    if {".", ".."} & set(names):
        raise ValueError(f"{key!r} is no key of a zarr group")
    member = place._replace(path="/".join([place.path, *names]))
    if files.exists(member.path) and files.ls(member.path):
        if not any(files.exists(f"{member.path}/{mark}") for mark in _ZARR_MARKS):
            raise FileExistsError(f"{member.path} exists and is no zarr array, so it is left alone")
        if not hasattr(place.library().open(member.store(), mode="r"), "shape"):
            raise ValueError(f"{member.path} is a group. Give the array a key in it.")
    if names:
        group = place.library().open_group(place.store(), mode="a", use_consolidated=False)
        for name in names[:-1]:
            group = group.require_group(name)
    return member


@contextmanager
def _replacing(place: Place) -> Iterator[Place]:
    files, stem = place.files, f"{place.path}.{secrets.token_hex(8)}"
    move = os.replace if place.is_local else lambda old, new: storage.move(files, old, new)
    if place.is_local:
        os.makedirs(os.path.dirname(place.path), exist_ok=True)
    try:
        yield place._replace(path=f"{stem}.partial")
        if place.is_local and files.exists(place.path):
            shutil.copymode(place.path, f"{stem}.partial")
        if place.format == "zarr" and files.exists(place.path):  # A folder is not replaced at once.
            move(place.path, f"{stem}.old")
        move(f"{stem}.partial", place.path)
    finally:
        if files.exists(f"{stem}.old") and not files.exists(place.path):
            move(f"{stem}.old", place.path)
        for leftover in filter(files.exists, [f"{stem}.partial", f"{stem}.old"]):
            storage.remove(files, leftover)


def _by_key(x: Any, key: str | None) -> Arrays:
    if not isinstance(x, dict):
        return {key and "/".join(filter(None, key.split("/"))): x}
    arrays: Arrays = {}
    for name, item in x.items():
        found = _by_key(item, f"{key or ''}/{name}")
        if taken := arrays.keys() & found.keys():
            raise ValueError(f"two arrays have the key {taken.pop()!r}. Rename one of them.")
        arrays |= found
    return arrays


def _as_written(x: Any) -> Any:
    x = getattr(x, "data", x) if hasattr(x, "dims") else x  # This unwraps an xarray object.
    if isinstance(x, GlobalArray):
        return x
    return np.asarray(x) if isinstance(x, Tensor) else as_array(x)


def _write_into_zarr(given: Arrays, place: Place) -> None:
    head, suffix, inner = place.path.rpartition(".zarr/")
    root = place._replace(path=head + ".zarr") if suffix and ".zarr" not in inner else place
    members = [
        _zarr_member(root, f"{place.path.removeprefix(root.path)}/{key or ''}") for key in given
    ]
    with ExitStack() as stack:  # No array takes its place before all are written.
        for member, x in zip(members, given.values()):
            draft = stack.enter_context(_replacing(member))
            _write_zarr(_as_written(x), member, draft, getattr(x, "dims", None))
    if members and root not in members and _is_consolidated(root):
        root.library().consolidate_metadata(root.store())


def write(path: str | os.PathLike[str], x: Any, key: str | None = None) -> None:
    """Write an array to a .npy, zarr or HDF5 file. With a `key`, the file's other arrays stay.

    A dict of arrays is written key by key. If a write fails, what was there before stays.
    """
    place, given = Place.of(path), _by_key(x, key)
    if place.format not in ("npy", "hdf5", "zarr"):
        raise ValueError(f"cannot write {place.name}: use .npy, .zarr or .h5")
    if place.format == "npy" and list(given) != [None]:
        raise ValueError(f"{place.name} holds one array, and has no keys. Use .zarr or .h5.")
    place = place._replace(files=storage.uncached(place.files))
    if place.is_local:  # A link stays, and leads to the new file.
        place = place._replace(path=os.path.realpath(place.path))
    if place.format == "zarr":
        return _write_into_zarr(given, place)
    with _replacing(place) as draft:
        if place.format == "npy":
            return _write_npy(_as_written(x), draft)
        return _write_hdf5({key: _as_written(x) for key, x in given.items()}, place, draft)


def _is_consolidated(place: Place) -> bool:
    """Whether a group keeps a copy of its arrays' descriptions, which would now be stale."""
    group = place.library().open_group(place.store(), mode="r")
    return group.metadata.consolidated_metadata is not None
