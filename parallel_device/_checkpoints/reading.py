"""The caller's side of a load: each device assembles its own shares, and the caller reads for
those that cannot reach the folder."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from parallel_device._checkpoints.assembly import Assembly, JointAssembly
from parallel_device._checkpoints.checksums import CheckedReader
from parallel_device._checkpoints.fitting import Wanted
from parallel_device._checkpoints.jobs import Jobs
from parallel_device._checkpoints.manifest import Stored
from parallel_device._checkpoints.shares import Share, divide, whole
from pdev_core.base.arrays import Array, check_dtype
from pdev_core.eager.dispatch import host_value
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.upload import upload
from pdev_core.model.devices import HOST, Device


def _read_on_host(reader: CheckedReader, shares: Sequence[Share]) -> list[Array]:
    assembly = Assembly(reader.folder, shares)
    assembly.reader = reader
    return list(assembly.finish())


def read_parts(reader: CheckedReader, leaves: Iterable[Stored]) -> list[Array]:
    """Every part of these leaves, on the host."""
    shares = [whole(leaf.dtype, part) for leaf in leaves for part in leaf.parts]
    return _read_on_host(reader, shares)


def read_all(device: Device, reader: CheckedReader, wanted: list[Wanted]) -> None:
    """Read these leaves, and set the `result` of each."""
    folder, ranks = reader.folder, range(device._group.size)
    apart = [leaf for leaf in wanted if not leaf.is_read_once]
    once = [leaf for leaf in wanted if leaf.is_read_once]
    tensors = []
    if device is HOST:
        for array in _read_on_host(reader, [leaf.shares[0] for leaf in apart]):
            tensors.append(wrap(host_value(array.astype(check_dtype(array.dtype), copy=False))))
    elif apart:
        by_rank = zip(*[leaf.shares for leaf in apart])
        tensors += _run(device, reader, [Assembly(folder, shares) for shares in by_rank])
    if wholes := [leaf.shares[0] for leaf in once]:
        lengths = divide([share.cuts[0].part for share in wholes], len(ranks))
        tensors += _run(device, reader, [JointAssembly(folder, wholes, lengths, r) for r in ranks])
    for leaf in reversed(apart + once):
        leaf.take(tensors.pop())  # so that the shares of a gathered one are freed at once


def _run(device: Device, reader: CheckedReader, assemblies: Sequence[Assembly]) -> list[Tensor]:
    jobs = Jobs(device, assemblies)
    for rank, reached in enumerate(jobs.ask("reaches", reader.folder.packed())):
        for data in () if reached else assemblies[rank].batches(reader):
            arrays = [data if r == rank else data[:0] for r in range(len(assemblies))]
            jobs.call("receive", wrap(upload(device, arrays, data.dtype, False)))
    return list(jobs.call("finish"))
