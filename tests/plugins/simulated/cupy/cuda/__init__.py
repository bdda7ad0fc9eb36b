"""A copy to the host only happens once something waits for it, so a missing wait shows."""

import ctypes
from types import SimpleNamespace

import cupyx

current = None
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
        _check_pinned(mem, size)
        _late.append((self._owner, mem, self.ptr, size))


class Device:
    def __init__(self, index):
        self._index = index

    def use(self):
        global current
        current = self._index


def Event(disable_timing):
    return SimpleNamespace(record=lambda stream: None, synchronize=_catch_up)


def get_current_stream():
    return SimpleNamespace(ptr=0, done=True, synchronize=_catch_up)


runtime = SimpleNamespace(getDeviceCount=lambda: 5, CUDARuntimeError=RuntimeError)
