"""A copy to the host only happens once something waits for it, so a missing wait shows."""

import ctypes
from types import SimpleNamespace

import cupyx

current = None
bytes_fetched = 0
queued = []  # NCCL's work: each says whether it could finish
_late = []


def _catch_up():
    while _late:
        ctypes.memmove(*_late.pop(0)[1:])


def _check_pinned(address, size):
    assert any(x.ctypes.data <= address <= x.ctypes.data + x.nbytes - size for x in cupyx.pinned)


class MemoryPointer:
    def __init__(self, ptr, owner):
        self.ptr, self._owner = ptr, owner

    def __add__(self, offset):
        return MemoryPointer(self.ptr + offset, self._owner)

    def copy_from_host_async(self, mem, size, stream=None):
        _check_pinned(mem, size)
        ctypes.memmove(self.ptr, mem, size)

    def copy_to_host_async(self, mem, size, stream=None):
        global bytes_fetched
        bytes_fetched += size
        _check_pinned(mem, size)
        _late.append((self._owner, mem, self.ptr, size))


class Device:
    def __init__(self, index):
        self._index = index

    def use(self):
        global current
        if self._index == 5:
            raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
        current = self._index


def Event(disable_timing):
    return SimpleNamespace(record=lambda stream: None, synchronize=_catch_up)


class _Stream:
    ptr = 0
    synchronize = staticmethod(_catch_up)

    @property
    def done(self):
        while queued and queued[0]():
            del queued[0]
        return not queued


get_current_stream = _Stream


runtime = SimpleNamespace(getDeviceCount=lambda: 6, CUDARuntimeError=RuntimeError)
