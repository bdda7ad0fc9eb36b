"""Opening a file of each format, as a group of arrays that can be read a slice at a time."""

from __future__ import annotations

import base64
import importlib
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from fsspec.implementations.local import LocalFileSystem

from parallel_device._files.raw import RawArray
from pdev_core.base import storage

_FORMATS = {
    ".npy": "npy",
    ".zarr": "zarr",
    ".safetensors": "safetensors",
    **dict.fromkeys([".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4"], "hdf5"),
}
_LIBRARIES = {"zarr": "zarr", "hdf5": "h5py"}
_SAFETENSORS_DTYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    "C64": "<c8",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)},
}


class Place(NamedTuple):
    """A file, as the user named it and as fsspec has it."""

    name: str
    files: Any
    path: str
    format: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Place:
        name = os.fspath(path)
        files, inner = storage.locate(name)
        inner = files._strip_protocol(inner).rstrip("/")
        suffixes = [os.path.splitext(part)[1].lower() for part in inner.split("/")]
        suffix = ".zarr" if ".zarr" in suffixes and suffixes[-1] not in _FORMATS else suffixes[-1]
        if suffix not in _FORMATS:
            raise ValueError(f"the name {name!r} must end in one of {', '.join(_FORMATS)}")
        if suffix == ".zarr" and files.async_impl:  # Through a cache, zarr mixes two event loops.
            files = storage.uncached(files)
        return cls(name, files, inner, _FORMATS[suffix])

    @property
    def is_local(self) -> bool:
        return isinstance(self.files, LocalFileSystem)

    def library(self) -> ModuleType:
        module = _LIBRARIES[self.format]
        try:
            return importlib.import_module(module)
        except ImportError as error:
            raise ImportError(
                f"{self.name} needs {module}, which is the extra `{module}` of parallel-device: "
                f"pip install {module}"
            ) from error

    def store(self) -> Any:
        """The file as zarr takes it."""
        if self.is_local:
            return Path(self.path)  # zarr would take a str with "::" for a URL.
        return self.library().storage.FsspecStore.from_mapper(self.files.get_mapper(self.path))


def _npy(file: Any) -> dict[str, Any]:
    version, npy = np.lib.format.read_magic(file), np.lib.format
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    return {"": RawArray(file, file.tell(), shape, dtype, is_fortran)}


class Unreadable(NamedTuple):
    """An array of a dtype that NumPy lacks. The file's other arrays can still be read."""

    shape: tuple[int, ...]
    dtype_name: str


def _safetensors(file: Any, size: int) -> dict[str, Any]:
    """Its library reads only local files, and gives NumPy no bfloat16. The header is plain JSON."""
    length = int.from_bytes(file.read(8), "little")
    if length > min(size, 100 << 20):
        raise ValueError("its header is longer than it can be")
    arrays: dict[str, Any] = {}
    for key, entry in json.loads(file.read(length)).items():
        if key != "__metadata__":
            (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
            if entry["dtype"] not in _SAFETENSORS_DTYPES:
                arrays[key] = Unreadable(shape, entry["dtype"])
                continue
            dtype = np.dtype(_SAFETENSORS_DTYPES[entry["dtype"]])
            if min(start, *shape, 0) < 0 or stop - start != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the shape of {key!r} does not match its size")
            is_bfloat16 = entry["dtype"] == "BF16"
            arrays[key] = RawArray(file, 8 + length + start, shape, dtype, False, is_bfloat16)
    return arrays


def arrays_in(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every array below a group, by its path. This walks the whole of a zarr or HDF5 file."""
    for key in group if isinstance(group, dict) else sorted(group.keys()):
        if hasattr(member := group.get(key), "shape"):
            yield prefix + key, member
        elif hasattr(member, "keys"):
            yield from arrays_in(member, f"{prefix}{key}/")


@contextmanager
def opened(place: Place) -> Iterator[Any]:
    if place.format == "zarr":
        root = place.library().open(place.store(), mode="r")
        yield {"": root} if hasattr(root, "shape") else root
        return
    library = place.library() if place.format == "hdf5" else None
    with storage.open_seekable(place.files, place.path) as file:
        if library is not None:
            with library.File(place.path if place.is_local else file, "r") as root:
                yield root
        else:
            size = place.files.size(place.path)
            arrays = _npy(file) if place.format == "npy" else _safetensors(file, size)
            raw = [x for x in arrays.values() if isinstance(x, RawArray)]
            if any(x.end > size for x in raw if not x.stored.hasobject):
                raise EOFError("it is cut short")
            yield arrays


def is_encoded(array: Any) -> bool:
    """Whether netCDF's conventions say that the stored numbers are not the values."""
    attrs = dict(getattr(array, "attrs", {}))
    fills = [attrs[name] for name in ("_FillValue", "missing_value") if name in attrs]
    if "_ARRAY_DIMENSIONS" in attrs and array.fill_value is not None:  # As xarray writes zarr 2.
        fills.append(array.fill_value)
    if array.dtype.kind == "f":  # Zarr 3 has a float's bytes as text.
        fills = [np.frombuffer(base64.b64decode(x)) if isinstance(x, str) else x for x in fills]
    is_masked = array.dtype.kind in "iuf" and not all(np.isnan(x).all() for x in fills)
    return is_masked or "scale_factor" in attrs or "add_offset" in attrs
