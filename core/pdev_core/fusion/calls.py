"""A run of ops on small arrays as one native call.

Such an op spends most of its time getting from Python to NumPy's inner loop. Here one function goes
through a table of those loops, BLAS's among them, so nothing is compiled for the run itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.fusion import machine, native
from pdev_core.fusion.arithmetic import Text
from pdev_core.fusion.nodes import FLAGS, UnfusibleError

LOADING_CALLS = 150_000  # So many ops waste as much time as loading the compiler takes.
_PLANNING_CALLS = 100  # For one run.
_WARNED = sum(flag for flag, (kind, _) in FLAGS.items() if kind != "under")
# Where an object has its type, and an array its data, strides and flags; and a tuple its items.
_HEAD = object.__basicsize__
_TYPE, _DATA, _STRIDES, _FLAGS, _ALIGNED = _HEAD - 8, _HEAD, _HEAD + 24, _HEAD + 48, 0x100
_ITEMS = tuple.__basicsize__

_calls_so_far = 0


class Call(NamedTuple):
    """`ufunc(*inputs, out)`, with the places of those among the run's arrays."""

    ufunc: np.ufunc
    places: Sequence[int]


def _item(text: Text, start: str, index: object, kind: str = "i64") -> str:
    return text.let(f"load {kind}, ptr {text.at(start, index, kind)}")


def _write_check(text: Text, check: str) -> None:
    """A *check* has an array, an offset in it, perhaps one in what that points to, a mask, and what
    must be there."""
    place, first, second, mask, wanted = (_item(text, check, i) for i in range(5))
    field = text.at(_item(text, "%arrays", place, "ptr"), first)
    deeper = text.at(_item(text, field, 0, "ptr"), second)
    where = text.select(text.let(f"icmp slt i64 {second}, 0"), field, deeper, kind="ptr", width=1)
    found = text.let(f"and i64 {_item(text, where, 0)}, {mask}")
    with text.when(text.let(f"icmp ne i64 {found}, {wanted}")):
        text.give_back("-1")


def _write_call(text: Text, entry: str) -> None:
    """An entry has a loop, its data, the number of rows, three arrays, their steps between rows,
    and the lengths and steps that the loop takes."""
    function, data = (_item(text, entry, i, "ptr") for i in (0, 1))
    with text.loop(_item(text, entry, 2)) as row:
        for i in range(3):
            array = _item(text, "%arrays", _item(text, entry, 3 + i), "ptr")
            offset = text.let(f"mul i64 {row}, {_item(text, entry, 6 + i)}")
            start = text.at(_item(text, text.at(array, _DATA), 0, "ptr"), offset)
            text.do(f"store ptr {start}, ptr {text.at('%arguments', i, 'ptr')}")
        lengths, steps = (text.at(entry, i, "i64") for i in (9, 13))
        text.do(f"call void {function}(ptr %arguments, ptr {lengths}, ptr {steps}, ptr {data})")


def _source() -> str:
    """The table has the flags' reader and the number of calls, and then an entry for each call.

    The function gives -1 if a check fails, and else the flags of all calls.
    """
    text = Text()
    text.lines += ["%arguments = alloca [3 x ptr]", "%all = alloca i32", "store i32 0, ptr %all"]
    with text.loop("%many") as check:
        _write_check(text, text.at("%checks", check, "[5 x i64]"))
    read_flags = f"call i32 {_item(text, '%table', 0, 'ptr')}()"
    text.let(read_flags)  # This clears them.
    with text.loop(_item(text, "%table", 1)) as call:
        _write_call(text, text.at(text.at("%table", 2, "i64"), call, "[24 x i64]"))
        raised = text.let(read_flags)
        text.do(f"store i32 {raised}, ptr {text.at('%flags', call, 'i32')}")
        text.merge_flags(raised, "%all")
    text.do(f"ret i64 {text.let('zext i32 ' + _item(text, '%all', 0, 'i32') + ' to i64')}")
    head = "define i64 @nest(ptr %table, ptr %arrays, ptr %checks, ptr %flags, i64 %many) {"
    return "\n".join([head, *text.lines, "}"])


@functools.cache
def _function() -> machine.Function:
    return machine.Function(_source())


def _product(a: Array, b: Array, out: Array) -> list[int]:
    """The lengths and steps of NumPy's loop for matrices. A vector is a matrix of one row."""
    rows = [(0, *x.strides) if x.ndim == 1 else x.strides for x in (a, b, out)]
    if not all(x.flags.forc and min(x.shape) > 1 for x in (a, b, out)):
        raise UnfusibleError("NumPy may choose another routine of BLAS")
    return [
        1,
        0,
        0,
        0,
        1,
        len(a) if a.ndim > 1 else 1,
        *b.shape,
        0,
        0,
        0,
        *[n for x in rows for n in x],
    ]


def _elementwise(ufunc: np.ufunc, arrays: Sequence[Array]) -> list[int]:
    """The rows, each array's step between them, and the length and the steps along one."""
    *inputs, out = arrays
    views = [*[np.broadcast_to(x, out.shape) for x in inputs], out]
    rows, *others = np.nditer(views, ["zerosize_ok"]).itviews
    is_packed = rows.ndim == 1 and all(x.strides == (x.itemsize,) for x in (rows, *others))
    if rows.ndim > 2 or not (is_packed or native.has_instruction(ufunc, [x.dtype for x in inputs])):
        raise UnfusibleError("NumPy's loop may depend on the strides")
    if any(stride < 0 for x in views for stride in x.strides):
        raise UnfusibleError("the iterator has moved the start")
    strides = [(0, 0, *x.strides)[-2:] for x in (rows, *others, out)[:3]]
    count, length = (1, 1, *rows.shape)[-2:]
    return [count, *[x[0] for x in strides], length, 0, 0, 0, *[x[1] for x in strides], *[0] * 6]


class Calls:
    """Called with a tuple of arrays, it does the run, or else returns False and does nothing."""

    def __init__(self, calls: Sequence[Call], warn: Callable[[int, Warning], None]) -> None:
        self._calls, self._warn = calls, warn
        self._waited = 0.0
        self._native: Any = None

    @property
    def is_native(self) -> bool:
        return self._native is not None

    def __call__(self, arrays: tuple[Any, ...]) -> bool:
        if self._native is None and not self._prepare(arrays):
            return False
        function, table, checks, flags, count = self._native
        raised = function(table, id(arrays) + _ITEMS, checks, flags, count)
        if raised > 0:
            self._give_warnings()
        return raised >= 0  # type: ignore[no-any-return]

    def _prepare(self, arrays: Sequence[Any]) -> bool:
        global _calls_so_far
        _calls_so_far += len(self._calls) * (self._waited >= 0)
        self._waited += 1
        is_due = _calls_so_far >= LOADING_CALLS or machine.is_loaded()
        if self._waited < _PLANNING_CALLS or not is_due:
            return False
        try:
            self._tables = (
                self._table(arrays),
                _checks(arrays),
                np.zeros(len(self._calls), np.int32),
            )
            addresses = [x.ctypes.data for x in self._tables]
            self._native = _function().call, *addresses, len(self._tables[1])
        except (UnfusibleError, ImportError, OSError, RuntimeError, MemoryError):
            self._waited = -np.inf
        return self._native is not None

    def _table(self, arrays: Sequence[Any]) -> Array:
        if any(type(x) is not np.ndarray for x in arrays):
            raise UnfusibleError("they are another library's")
        table = [native.flag_reader(), len(self._calls)]
        for ufunc, places in self._calls:
            own = [arrays[place] for place in places]
            rows, *rest = _product(*own) if ufunc is np.matmul else _elementwise(ufunc, own)
            table += native.inner_loop(ufunc, tuple(x.dtype for x in own))
            table += [rows, *[*places, places[-1]][:3], *rest, 0, 0]
        return np.array(table, np.int64)

    def _give_warnings(self) -> None:
        for place, flags in enumerate(self._tables[2].tolist()):
            for text in [text for flag, (_, text) in FLAGS.items() if flags & flag & _WARNED]:
                name = self._calls[place].ufunc.__name__
                self._warn(place, RuntimeWarning(f"{text} encountered in {name}"))


def _checks(arrays: Sequence[Array]) -> Array:
    checks = []
    for place, x in enumerate(arrays):
        checks += [[place, _TYPE, -1, -1, id(np.ndarray)], [place, _FLAGS, -1, _ALIGNED, _ALIGNED]]
        checks += [[place, _STRIDES, 8 * axis, -1, n] for axis, n in enumerate(x.strides)]
    return np.array(checks, np.int64)
