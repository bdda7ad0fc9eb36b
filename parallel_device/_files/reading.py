"""`read`. Each device reads its own part, and the caller passes on pieces to those that cannot."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from parallel_device._defaults import parallel_device
from parallel_device._files.formats import Place, Unreadable, arrays_in, is_encoded, opened
from parallel_device._files.raw import RawArray
from parallel_device._running import run
from pdev_collectives.whole.making import checked_layout, slabs, streamed
from pdev_core.base import storage
from pdev_core.base.arrays import DType, check_dtype, is_incomplete
from pdev_core.base.texts import listed
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import Layout, joined
from pdev_core.eager.transfer.download import fetch
from pdev_core.model.devices import Device
from pdev_core.runtime.worker import here


@contextmanager
def _naming(place: Place) -> Iterator[None]:
    """Each format's library has errors of its own for a damaged file, and few name it."""
    try:
        yield
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        others = ", such as netCDF-3, which xarray opens" * place.path.endswith(".nc")
        raise OSError(
            f"{place.name} is damaged, or is open for writing, or is no {place.format} file"
            f"{others} ({reason})"
        ) from error


def _read_parts(place: Place, wanted: dict[str, tuple[Layout, DType]]) -> tuple[bool, Any]:
    """On a worker. Returns whether it sees the file that the caller does, and its parts."""
    rank, parts = here.current_member().rank, {}
    unseen = False, {key: np.empty(0, dtype) for key, (_, dtype) in wanted.items()}
    if not place.files.exists(place.path):
        return unseen
    with _naming(place), opened(place) as root:
        for key, (layout, dtype) in wanted.items():
            source, part = root.get(key), np.empty(layout.shapes[rank], dtype)
            if getattr(source, "shape", None) != layout.shape:  # It has another file of that name.
                return unseen
            start, stop = layout.bounds[rank : rank + 2]
            own = (*[slice(None)] * layout.axis, slice(start, stop))
            if isinstance(source, RawArray):
                source.read_into(own, part)
            elif hasattr(source, "read_direct") and source.dtype == dtype and part.size:
                source.read_direct(part, own)
            else:
                for index, within in slabs(source, layout.axis, start, stop):
                    part[within] = source[index]
            parts[key] = part
    return True, parts


def _chosen(place: Place, root: Any, key: str | None) -> tuple[dict[str, Any], bool]:
    """The arrays to read, and whether that is one and not a dict."""
    with _naming(place):
        if key is None:
            arrays = dict(arrays_in(root))
            return arrays, len(arrays) == 1
        key = key if isinstance(root, dict) else key.strip("/")
        if hasattr(found := root.get(key), "shape"):
            return {key: found}, True
        if hasattr(found, "keys"):
            return dict(arrays_in(found, f"{key}/")), False
        names = [name for name, _ in arrays_in(root) if name]
    contents = listed(names, 50) or "one array, with no key"
    raise KeyError(f"{place.name} has no {key!r}. It has {contents}.")


def _dtype_for(place: Place, key: str, source: Any, dtype: Any) -> DType:
    what = f"{key!r} in {place.name}" if key else place.name
    if isinstance(source, Unreadable):
        raise TypeError(
            f"{what} is {source.dtype_name}, which NumPy lacks. Read the others by key."
        )
    if is_encoded(source):
        raise ValueError(
            f"{what} is packed or has missing values, by netCDF's conventions. Open the file with "
            "xarray, which decodes them, and pass the result to device.distribute."
        )
    if dtype is None and getattr(source, "is_bfloat16", False):
        raise TypeError(f'{what} is bfloat16, which NumPy lacks. Read it with dtype="float32".')
    try:
        check_dtype(source.dtype)
    except TypeError as error:
        raise TypeError(f"cannot read {what}: {error}") from None
    wanted = check_dtype(np.dtype(source.dtype if dtype is None else dtype))
    return np.empty(0, source.dtype).astype(wanted).dtype if is_incomplete(wanted) else wanted


def read(
    path: str | os.PathLike[str],
    key: str | None = None,
    *,
    axis: int = 0,
    dtype: Any = None,
    device: Device | None = None,
) -> Any:
    """A global array from a .npy, zarr, HDF5, netCDF-4 or safetensors file, cut along `axis`.

    With no `key`, a file of several arrays gives a dict. `device` is by default the scope's.
    """
    place, device = Place.of(path), parallel_device(device)
    if not place.files.exists(place.path):
        raise FileNotFoundError(f"there is no {place.name}")
    group = (key or "").strip("/")
    member = f"{place.path}/{group}" if group and place.format == "zarr" else place.path
    place = place._replace(files=storage.with_fresh_cache(place.files, member))
    with ExitStack() as stack:
        with _naming(place):
            root = stack.enter_context(opened(place))
        sources, is_one = _chosen(place, root, key)
        results, wanted = dict.fromkeys(sources), {}
        for name, source in sources.items():
            own, rank = _dtype_for(place, name, source, dtype), len(source.shape)
            if rank:
                along = axis if is_one or -rank <= axis < rank else 0
                wanted[name] = checked_layout(source.shape, along, None, device), own
            else:
                results[name] = asarray(source[()], own, device=device)
        reached, parts = run(device, _read_parts, (place, wanted), {})
        is_reached = all(fetch(reached._value))
        for name, (layout, own) in wanted.items():
            if is_reached:
                results[name] = joined(parts[name], layout.axis)
            else:
                with _naming(place):
                    results[name] = streamed(sources[name], layout, device, own)
    if is_one:
        return results.popitem()[1]
    prefix = f"{group}/" if group else ""
    return {name.removeprefix(prefix): x for name, x in results.items()}
