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


def _loop(name: str, stop: str, body: str) -> str:
    return f"""br label %{name}.before
{name}.before:
br label %{name}.head
{name}.head:
%{name} = phi i64 [0, %{name}.before], [%{name}.next, %{name}.latch]
%{name}.more = icmp slt i64 %{name}, {stop}
br i1 %{name}.more, label %{name}.body, label %{name}.after
{name}.body:
{body}
br label %{name}.latch
{name}.latch:
%{name}.next = add i64 %{name}, 1
br label %{name}.head
{name}.after:"""


def _load(name: str, start: str, index: object, kind: str = "i64", step: str = "i64") -> str:
    address = f"%{name}.at = getelementptr {step}, ptr {start}, i64 {index}"
    return f"{address}\n%{name} = load {kind}, ptr %{name}.at"


def _source() -> str:
    """The table has the flags' reader and the number of calls, and then 24 numbers for each call.

    A *check* has five: an array, an offset in it, perhaps one in what that points to, a mask, and
    what must be there. The function gives -1 if one fails, and else the flags of all calls.
    """
    check = "\n".join(
        [
            "%one = getelementptr [5 x i64], ptr %checks, i64 %check",
            *[
                _load(name, "%one", i)
                for i, name in enumerate(["place", "first", "second", "mask", "wanted"])
            ],
            _load("object", "%arrays", "%place", "ptr"),
            _load("inner", "%object", "%first", "ptr", "i8"),
            "%is_direct = icmp slt i64 %second, 0",
            "%deeper = getelementptr i8, ptr %inner, i64 %second",
            "%where = select i1 %is_direct, ptr %inner.at, ptr %deeper",
            "%found = load i64, ptr %where\n%masked = and i64 %found, %mask",
            "%holds = icmp eq i64 %masked, %wanted",
            "br i1 %holds, label %held, label %failed\nfailed:\nret i64 -1\nheld:",
        ]
    )
    row = [
        f"""{_load(f"place{i}", "%entry", 3 + i)}
{_load(f"pitch{i}", "%entry", 6 + i)}
{_load(f"array{i}", "%arrays", f"%place{i}", "ptr")}
{_load(f"data{i}", f"%array{i}", _DATA, "ptr", "i8")}
%offset{i} = mul i64 %row, %pitch{i}
%start{i} = getelementptr i8, ptr %data{i}, i64 %offset{i}
%argument{i} = getelementptr ptr, ptr %arguments, i64 {i}
store ptr %start{i}, ptr %argument{i}"""
        for i in range(3)
    ]
    row.append("call void %function(ptr %arguments, ptr %lengths, ptr %steps, ptr %data)")
    call = f"""%entry = getelementptr [24 x i64], ptr %entries, i64 %call
{_load("function", "%entry", 0, "ptr")}
{_load("data", "%entry", 1, "ptr")}
{_load("rows", "%entry", 2)}
%lengths = getelementptr i64, ptr %entry, i64 9
%steps = getelementptr i64, ptr %entry, i64 13
{_loop("row", "%rows", chr(10).join(row))}
%raised = call i32 %reader()
%own = getelementptr i32, ptr %flags, i64 %call
store i32 %raised, ptr %own
%earlier = load i32, ptr %all
%both = or i32 %earlier, %raised
store i32 %both, ptr %all"""
    return f"""define i64 @nest(ptr %table, ptr %arrays, ptr %checks, ptr %flags, i64 %many) {{
%arguments = alloca [3 x ptr]
%all = alloca i32
store i32 0, ptr %all
{_load("reader", "%table", 0, "ptr")}
{_load("count", "%table", 1)}
%entries = getelementptr i64, ptr %table, i64 2
{_loop("check", "%many", check)}
%cleared = call i32 %reader()
{_loop("call", "%count", call)}
%result = load i32, ptr %all
%wide = zext i32 %result to i64
ret i64 %wide
}}"""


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
