"""The caller's side of a load: each device assembles its own shares, and the caller reads for
those that cannot reach the folder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from parallel_device._checkpoints.assembly import Assembly, Copy, JointAssembly
from parallel_device._checkpoints.checksums import CheckedReader
from parallel_device._checkpoints.folder import PIECE_BYTES
from parallel_device._checkpoints.jobs import Jobs
from parallel_device._checkpoints.manifest import Stored
from parallel_device._checkpoints.shares import Share, divide, whole
from pdev_core.base.arrays import Array
from pdev_core.eager.dispatch import host_value
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.copy import assemble
from pdev_core.eager.transfer.upload import upload
from pdev_core.model.devices import HOST, Device


def _batches(copies: Iterator[Copy]) -> Iterator[list[Copy]]:
    batch: list[Copy] = []
    size = 0
    for copy in copies:
        batch.append(copy)
        size += copy.rows * copy.width
        if size >= PIECE_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _relay(reader: CheckedReader, assembly: Assembly, jobs: Jobs, rank: int) -> None:
    for batch in _batches(assembly.pieces()):
        data = rest = np.empty(sum(copy.rows * copy.width for copy in batch), np.uint8)
        for copy in batch:
            target, rest = np.split(rest, [copy.rows * copy.width])
            copy.fill(target.reshape(copy.rows, copy.width), reader, assembly.files[copy.file])
        arrays = [data if r == rank else data[:0] for r in range(jobs.device._group.size)]
        jobs.call("receive", batch, wrap(upload(jobs.device, arrays, data.dtype, False)))


def _read_on_host(reader: CheckedReader, shares: Sequence[Share]) -> list[Array]:
    assembly = Assembly(reader.folder, shares)
    assembly.reader = reader
    return list(assembly.finish())


def read_parts(reader: CheckedReader, leaves: Iterable[Stored]) -> list[Array]:
    """Every part of these leaves, on the host."""
    shares = [whole(leaf.dtype, part) for leaf in leaves for part in leaf.parts]
    return _read_on_host(reader, shares)


def read_on(device: Device, reader: CheckedReader, rows: Sequence[Sequence[Share]]) -> list[Tensor]:
    """A per-device tensor for each row, which has a share for each worker."""
    if device is HOST or not rows:
        arrays = _read_on_host(reader, [share for (share,) in rows])
        native = [a if a.dtype.isnative else a.astype(a.dtype.newbyteorder()) for a in arrays]
        return [wrap(host_value(array)) for array in native]
    return _run(device, reader, [Assembly(reader.folder, shares) for shares in zip(*rows)])


def read_once_on(device: Device, reader: CheckedReader, wholes: Sequence[Share]) -> list[Tensor]:
    """A replicated tensor for each whole part, whose dtype has a fixed width."""
    if not wholes:
        return []
    ranks = range(device._group.size)
    lengths = divide([share.cuts[0].part for share in wholes], len(ranks))
    assemblies = [JointAssembly(reader.folder, wholes, lengths, rank) for rank in ranks]
    return [as_one_value(tensor) for tensor in _run(device, reader, assemblies)]


def as_one_value(tensor: Tensor) -> Tensor:
    """For a per-device tensor whose parts are known to be equal."""
    return wrap(assemble(tensor.device, [tensor._value] * tensor.device._group.size, True))


def _run(device: Device, reader: CheckedReader, assemblies: Sequence[Assembly]) -> list[Tensor]:
    jobs = Jobs(device, assemblies)
    for rank, reached in enumerate(jobs.ask("reaches", reader.folder.packed())):
        if not reached:
            _relay(reader, assemblies[rank], jobs, rank)
    return list(jobs.call("finish"))
