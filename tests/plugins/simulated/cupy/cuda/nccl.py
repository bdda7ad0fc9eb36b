"""NCCL's calls, carried by files in the folder that SIMULATED_NCCL names."""

import collections
import ctypes
import os
import time
import uuid
from pathlib import Path

import numpy as np

available = True
NCCL_SUM, NCCL_PROD, NCCL_MIN, NCCL_MAX = np.add, np.multiply, np.minimum, np.maximum
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = "bBiIlL"
NCCL_FLOAT32, NCCL_FLOAT64 = "fd"

calls = collections.Counter()
_group = []


def get_unique_id():
    return uuid.uuid4().hex.encode()


def groupStart():
    assert not _group


def groupEnd():
    while _group:
        _group.pop(0)()


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        self._size, self._key, self._rank = ndev, commId.decode(), rank
        self._counts = collections.Counter()

    def _file(self, role, source, target):
        self._counts[role, source, target] += 1
        name = f"{self._key}-{source}-{target}-{self._counts[role, source, target]}"
        return Path(os.environ["SIMULATED_NCCL"], name)

    def _put(self, address, nbytes, peer):
        file = self._file("put", self._rank, peer)
        file.with_suffix(".draft").write_bytes(ctypes.string_at(address, nbytes))
        file.with_suffix(".draft").rename(file)

    def _get(self, nbytes, peer):
        file = self._file("get", peer, self._rank)
        while not file.exists():
            time.sleep(0.001)
        data = file.read_bytes()
        file.unlink()
        assert len(data) == nbytes
        return data

    def send(self, sendbuf, count, datatype, peer, stream):
        calls["send"] += 1
        self._put(sendbuf, count * np.dtype(datatype).itemsize, peer)

    def recv(self, recvbuf, count, datatype, peer, stream):
        nbytes = count * np.dtype(datatype).itemsize
        _group.append(lambda: ctypes.memmove(recvbuf, self._get(nbytes, peer), nbytes))

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        calls["allReduce"] += 1
        nbytes, peers = count * np.dtype(datatype).itemsize, range(self._size)
        for peer in peers:
            self._put(sendbuf, nbytes, peer)
        parts = [np.frombuffer(self._get(nbytes, peer), datatype) for peer in peers]
        ctypes.memmove(recvbuf, op.reduce(parts, dtype=datatype).tobytes(), nbytes)

    def check_async_error(self):
        pass

    def abort(self):
        pass
