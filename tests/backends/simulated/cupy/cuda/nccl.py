"""NCCL's calls, carried by files in the folder that SIMULATED_NCCL names.

As on a GPU, a result is only there once the stream is done.
"""

import collections
import ctypes
import os
import uuid
from pathlib import Path

import numpy as np

from cupy import cuda

available = True
NCCL_SUM, NCCL_PROD, NCCL_MIN, NCCL_MAX = np.add, np.multiply, np.minimum, np.maximum
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = "bBiIlL"
NCCL_FLOAT32, NCCL_FLOAT64 = "fd"

calls = collections.Counter()
faults = []  # the calls that are to fail, once each
interface = os.environ.get("NCCL_SOCKET_IFNAME")  # It must be set before NCCL starts.


class NcclError(RuntimeError):
    pass


def get_unique_id():
    return uuid.uuid4().hex.encode()


def groupStart():
    assert not cuda.queued


def groupEnd():
    pass


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        self._size, self._key, self._rank = ndev, commId.decode(), rank
        self._counts, self._aborted = collections.Counter(), False
        self._enter("init")

    def _enter(self, name):
        calls[name] += 1
        if name in faults:
            faults.remove(name)
            raise NcclError("NCCL_ERROR_UNHANDLED_CUDA_ERROR")
        if self._aborted:
            raise NcclError("NCCL_ERROR_INVALID_ARGUMENT")

    def _file(self, role, source, target):
        self._counts[role, source, target] += 1
        name = f"{self._key}-{source}-{target}-{self._counts[role, source, target]}"
        return Path(os.environ["SIMULATED_NCCL"], name)

    def _put(self, address, nbytes, peer):
        file = self._file("put", self._rank, peer)
        file.with_suffix(".draft").write_bytes(ctypes.string_at(address, nbytes))
        file.with_suffix(".draft").rename(file)

    def _get(self, peers, address, nbytes, combine):
        files = [self._file("get", peer, self._rank) for peer in peers]

        def finish():
            if not all(file.exists() for file in files):
                return False
            data = combine([file.read_bytes() for file in files])
            assert len(data) == nbytes
            ctypes.memmove(address, data, nbytes)
            for file in files:
                file.unlink()
            return True

        cuda.queued.append(finish)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._enter("send")
        self._put(sendbuf, count * np.dtype(datatype).itemsize, peer)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._get([peer], recvbuf, count * np.dtype(datatype).itemsize, b"".join)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        def combine(parts):
            return op.reduce([np.frombuffer(x, datatype) for x in parts], dtype=datatype).tobytes()

        self._enter("allReduce")
        nbytes, peers = count * np.dtype(datatype).itemsize, range(self._size)
        for peer in peers:
            self._put(sendbuf, nbytes, peer)
        self._get(peers, recvbuf, nbytes, combine)

    def check_async_error(self):
        self._enter("check")

    def abort(self):
        calls["abort"] += 1
        self._aborted = True
        cuda.queued.clear()
