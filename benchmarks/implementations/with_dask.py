"""Dask array on threads, with its inputs already in memory."""

import tempfile
import types

import dask
import dask.array as da
import h5py
import numpy as np

from benchmarks import programs
from benchmarks.case import Case
from benchmarks.workloads import DEVICES

dask.config.set(scheduler="threads", num_workers=DEVICES)
_NAMES = types.SimpleNamespace(**vars(da))
_NAMES.linalg = types.SimpleNamespace(svd=lambda x, full_matrices: da.linalg.svd(x))


def _case(make, read) -> Case:
    def run(calls: int):
        for _ in range(calls):
            result = make()
        return result

    return Case(run, read)


def program(name: str, mode: str) -> Case:
    given = [
        da.from_array(x, (len(x) // (4 * DEVICES), *x.shape[1:])) for x in programs.inputs(name)
    ]
    inputs, step = dask.persist(*given), programs.PROGRAMS[name].run
    return _case(
        lambda: dask.persist(*programs.as_list(step(_NAMES, *inputs))),
        lambda result, _: dask.compute(*result),
    )


def _write(x, path: str) -> None:
    if path.endswith(".zarr"):
        x.to_zarr(path, overwrite=True)
    elif path.endswith(".h5"):
        with h5py.File(path, "w") as file:
            x.store(file.create_dataset("data", x.shape, x.dtype))
    else:
        x.store(np.lib.format.open_memmap(path, "w+", x.dtype, x.shape), lock=False)


def _read(path: str):
    if path.endswith(".zarr"):
        return da.from_zarr(path).persist()
    if path.endswith(".h5"):
        with h5py.File(path) as file:
            return da.from_array(file["data"], name=False).persist()
    return da.from_array(np.load(path, "r"), name=False).map_blocks(np.array).persist()


def _stored(suffix: str):
    folder = tempfile.TemporaryDirectory()
    x = da.from_array(programs.file_contents(), (1024, -1), name=False).persist()
    _write(x, f"{folder.name}/a{suffix}")
    return folder, x


def read_file(suffix: str) -> Case:
    folder, _ = _stored(suffix)
    return _case(lambda: _read(f"{folder.name}/a{suffix}"), lambda x, _: [x[::997].compute()])


def write_file(suffix: str) -> Case:
    folder, x = _stored(suffix)
    return _case(
        lambda: _write(x, f"{folder.name}/a{suffix}"),
        lambda *_: [_read(f"{folder.name}/a{suffix}")[::997].compute()],
    )
