"""Memory that the processes of one machine share.

Each process allocates *blocks* from its own *arenas*. An arena is an anonymous file, which others
map through /proc when they first meet an address in it, and which the kernel frees with its last
mapping. A block starts with one flag for each *holder*. The owner sets them, each holder clears
its own when its last array on the block dies, and the owner reuses a block with none left. So
there is no lock for a killed process to keep.
"""

from __future__ import annotations

import mmap
import os
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from pdev_core.base.arrays import Array, Shape
from pdev_core.model.names import MAX_DEVICES
from pdev_core.runtime.system import linux, machine
from pdev_core.runtime.system.interrupts import runtime_lock
from pdev_core.runtime.system.semaphores import fence

Address = tuple[int, int]  # an arena's key, and an offset in it

_FLAGS = MAX_DEVICES + 64  # keeps the data aligned to a cache line
_FIRST_ARENA = 256 << 20
_FD_BITS = 32
_SEARCH = 8  # used blocks to try before taking fresh pages, which cost more than most ops
TRIM_SECONDS = 1.0


class OwnerGoneError(Exception):
    def __init__(self, pid: int) -> None:
        super().__init__(f"process {pid} has ended")
        self.pid = pid


class _Arena:
    def __init__(self, key: int, fd: int, offset: int = 0, length: int = 0) -> None:
        self.key = key
        self.memory = mmap.mmap(fd, length, offset=offset)
        self.start = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.end = self.start + len(self.memory)


def _mapped(key: int, offset: int = 0, length: int = 0) -> _Arena:
    pid, fd = divmod(key, 1 << _FD_BITS)
    try:
        with open(linux.descriptor_path(pid, fd), "r+b", buffering=0) as file:
            return _Arena(key, file.fileno(), offset, length)
    except (FileNotFoundError, ProcessLookupError, PermissionError) as error:
        if isinstance(error, PermissionError) and linux.is_alive(pid):
            raise
        raise OwnerGoneError(pid) from None
    except OSError as error:
        raise MemoryError(f"cannot map the shared memory of process {pid}: {error}") from error


class _Span:
    """The owner's record of a block."""

    __slots__ = ("arena", "holders", "idle", "offset", "size")

    def __init__(self, arena: _Arena, offset: int, size: int) -> None:
        self.arena, self.offset, self.size = arena, offset, size
        self.holders: Sequence[int] = ()
        self.idle = False

    def is_held(self) -> bool:
        return self.arena.memory.find(b"\1", self.offset, self.offset + 1 + len(self.holders)) >= 0


class Block(np.ndarray[Any, Any]):
    """One process's hold on a block. Arrays made by `array` keep it."""

    address: Address
    holder_flag: int
    memory: mmap.mmap
    span: _Span
    forked: ClassVar[bool] = False

    def array(self, shape: Shape, dtype: Any, offset: int = 0) -> Array:
        return np.ndarray(shape, dtype, self, offset)

    def lend(self, pids: Sequence[int]) -> None:
        """Keep the block for these processes too. Each must `adopt` it, by its place in `pids`."""
        self.span.holders = pids
        self.memory[self.holder_flag + 1 : self.holder_flag + 1 + len(pids)] = b"\1" * len(pids)

    def revoke(self) -> None:
        """Undo `lend`, when the address never reached the others."""
        count = len(self.span.holders)
        self.memory[self.holder_flag + 1 : self.holder_flag + 1 + count] = bytes(count)

    def write(self, offset: int, data: Array) -> None:
        """Fill part of an own block without mapping its pages, which is faster for fresh ones."""
        key, start = self.address
        rest = memoryview(data.reshape(-1).view(np.uint8))  # type: ignore[arg-type]
        while rest:
            written = os.pwrite(key % (1 << _FD_BITS), rest, start + offset)
            rest, offset = rest[written:], offset + written

    def __del__(self, fence: Any = fence) -> None:
        if not self.forked:  # a forked child must not give up its parent's hold
            fence()  # Or the owner could reuse it before this process's last read is done.
            self.memory[self.holder_flag] = 0


class Heap:
    def __init__(self) -> None:
        self._arenas: dict[int, _Arena] = {}
        self._newest: _Arena | None = None
        self._top = 0
        self._used: defaultdict[int, deque[_Span]] = defaultdict(deque)
        self._emptied: defaultdict[int, list[_Span]] = defaultdict(list)
        self._next_trim = 0.0

    def allocate(self, nbytes: int) -> Block:
        # Eight sizes to each doubling. What a block does not touch costs no memory.
        grain = max(mmap.PAGESIZE, 1 << max(0, (nbytes + _FLAGS).bit_length() - 4))
        size = -(-(nbytes + _FLAGS) // grain) * grain
        with runtime_lock:
            used = self._used[size]
            # The two newest first, which may still be in cache; then the oldest, in turn.
            for turn in range(min(_SEARCH, len(used))):
                if turn == 1:
                    used[0], used[1] = used[1], used[0]
                elif turn:
                    used.rotate()
                if not used[0].is_held():
                    span = used[0]
                    break
            else:
                span = self._emptied[size].pop() if self._emptied[size] else self._carve(size)
                used.appendleft(span)
            span.holders, span.idle = (), False
            span.arena.memory[span.offset] = 1
        block = self._hold(span.arena, span.offset + _FLAGS, nbytes, 0)
        block.span = span
        return block

    def adopt(self, address: Address, nbytes: int, place: int) -> Block:
        """Take up a block that was lent to this process."""
        key, offset = address
        try:
            return self._hold(self._arena(key), offset, nbytes, 1 + place)
        except MemoryError:  # There may still be room for the block alone.
            part = _mapped(key, offset - _FLAGS, _FLAGS + nbytes)
        block = self._hold(part, _FLAGS, nbytes, 1 + place)
        block.address = address
        return block

    def view(self, address: Address, shape: Shape | int, dtype: Any) -> Array:
        """Memory that someone else holds for as long as the view is used."""
        return np.ndarray(shape, dtype, self._arena(address[0]).memory, address[1])

    def locate(self, array: Array, peers: Sequence[int] = ()) -> Address | None:
        """Where others can read `array`, if it already lies in shared memory in C order.

        They map an arena through its owner, so that must be this process, its parent, or one of
        the `peers` that the readers need anyway. Any other may have ended.
        """
        address = self._address_of(array)
        if address is None:
            return None
        owner = address[0] >> _FD_BITS
        return address if owner in peers or owner in (os.getpid(), os.getppid()) else None

    def _address_of(self, array: Array) -> Address | None:
        base = array.base
        if base is not None and array.flags.c_contiguous:
            if type(base) is Block and base.nbytes == array.nbytes:
                return base.address
            pointer = array.ctypes.data
            for arena in tuple(self._arenas.values()):
                if arena.start <= pointer < arena.end:
                    return arena.key, pointer - arena.start
        return None

    def trim(self) -> None:
        """Give back the pages of blocks that have lain unused since the last call."""
        if time.monotonic() < self._next_trim:
            return
        self._next_trim = time.monotonic() + TRIM_SECONDS
        with runtime_lock:
            spans = [span for used in self._used.values() for span in used]
            pids = {key >> _FD_BITS for key in tuple(self._arenas)}
            pids.update(*[span.holders for span in spans])
            ended = {pid for pid in pids if not linux.is_alive(pid)}
            for key in [key for key in tuple(self._arenas) if key >> _FD_BITS in ended]:
                del self._arenas[key]
            self._used.clear()
            for span in spans:
                for flag, pid in enumerate(span.holders, span.offset + 1):
                    if pid in ended:
                        span.arena.memory[flag] = 0
                if span.idle:
                    span.arena.memory.madvise(mmap.MADV_REMOVE, span.offset, span.size)
                    span.holders = ()
                    self._emptied[span.size].append(span)
                else:
                    span.idle = not span.is_held()
                    self._used[span.size].append(span)

    def _hold(self, arena: _Arena, offset: int, nbytes: int, holder: int) -> Block:
        block = Block(nbytes, np.uint8, arena.memory, offset)
        block.memory, block.holder_flag = arena.memory, offset - _FLAGS + holder
        block.address = arena.key, offset
        return block

    def _carve(self, size: int) -> _Span:
        machine.check_allocation(size, "a shared buffer")
        if self._newest is None or self._top + size > len(self._newest.memory):
            # Arenas double, since each one costs a descriptor in every process that maps it.
            length = max(size, 2 * len(self._newest.memory) if self._newest else _FIRST_ARENA)
            fd = linux.anonymous_file()
            try:
                os.ftruncate(fd, length)
                arena = _Arena(os.getpid() << _FD_BITS | fd, fd)
            except OSError as error:
                os.close(fd)
                raise MemoryError(f"cannot map {length:,} shared bytes: {error}") from error
            self._newest, self._top, self._arenas[arena.key] = arena, 0, arena
        self._top += size
        return _Span(self._newest, self._top - size, size)

    def _arena(self, key: int) -> _Arena:
        return self._arenas.get(key) or self._arenas.setdefault(key, _mapped(key))


heap = Heap()
linux.after_fork(lambda: setattr(Block, "forked", True))
