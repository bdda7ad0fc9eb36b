"""LLVM's instructions for NumPy's operations, on vectors of any width.

A dtype is written as in NumPy, by its kind and size: `f4` or `b1`. Outside memory, a bool is a bit.
A complex number is an integer of its size, which is only moved: NumPy's loops do its arithmetic.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pdev_core.fusion.native import COMPARISONS

IDENTITIES = {"add": "zeroinitializer", "logical_or": "false", "logical_and": "true"}
_FLOATS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "sqrt": "sqrt"}
_INTEGERS = {"add": "add", "subtract": "sub", "multiply": "mul"}
_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_ROUNDED, _STRICT = 'metadata !"round.tonearest"', 'metadata !"fpexcept.strict"'


def in_memory(dtype: str) -> str:
    return {"f4": "float", "f8": "double"}.get(dtype) or f"i{8 * int(dtype[1:])}"


def _of(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def vector(dtype: str, width: int) -> str:
    return _of("i1" if dtype == "b1" else in_memory(dtype), width)


def _suffix(dtype: str, width: int) -> str:
    """A type as it is written in the name of an intrinsic."""
    return f"{f'v{width}' * (width > 1)}{'f' if dtype[0] == 'f' else 'i'}{8 * int(dtype[1:])}"


class Text:
    """The lines of a function that is being written."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declared: set[str] = set()
        self._numbers = itertools.count()

    def do(self, line: str) -> None:
        self.lines.append(line)

    def let(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def new_label(self) -> str:
        return f"b{next(self._numbers)}"

    def enter(self, label: str) -> None:
        self.lines += [f"br label %{label}", f"{label}:"]

    @contextmanager
    def loop(self, stop: str, step: object = 1, start: str = "0") -> Iterator[str]:
        before, head, latch, after = (self.new_label() for _ in range(4))
        self.enter(before)
        self.do(f"br i1 {self.let(f'icmp slt i64 {start}, {stop}')}, label %{head}, label %{after}")
        self.do(f"{head}:")
        counter = self.let(f"phi i64 [{start}, %{before}], [%{latch}.next, %{latch}]")
        yield counter
        self.enter(latch)
        self.do(f"%{latch}.next = add i64 {counter}, {step}")
        goes_on = self.let(f"icmp slt i64 %{latch}.next, {stop}")
        self.do(f"br i1 {goes_on}, label %{head}, label %{after}")
        self.do(f"{after}:")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        inside, after = self.new_label(), self.new_label()
        self.do(f"br i1 {condition}, label %{inside}, label %{after}")
        self.do(f"{inside}:")
        yield
        self.enter(after)

    def give_back(self, result: str) -> None:
        self.lines += [f"ret i64 {result}", f"{self.new_label()}:"]

    def at(self, pointer: str, index: object, element: str = "i8") -> str:
        return self.let(f"getelementptr {element}, ptr {pointer}, i64 {index}")

    def merge_flags(self, flags: str, target: str) -> None:
        merged = self.let(f"or i32 {flags}, {self.let(f'load i32, ptr {target}')}")
        self.do(f"store i32 {merged}, ptr {target}")

    def intrinsic(self, result: str, name: str, *arguments: str) -> str:
        """Each argument is a type and a value."""
        types = ", ".join(argument.rpartition(" ")[0] for argument in arguments)
        self.declared.add(f"declare {result} @llvm.{name}({types})")
        call = f"call {result} @llvm.{name}({', '.join(arguments)}) strictfp"
        return self.let(call) if result != "void" else self.do(call) or ""  # type: ignore[func-returns-value]

    def move(self, target: str, source: str, count: str, size: int) -> None:
        nbytes = self.let(f"mul i64 {count}, {size}")
        arguments = f"ptr {target}", f"ptr {source}", f"i64 {nbytes}", "i1 false"
        self.intrinsic("void", "memmove.p0.p0.i64", *arguments)

    def select(self, *operands: str, kind: str, width: int) -> str:
        condition, x, y = operands
        return self.let(f"select {_of('i1', width)} {condition}, {kind} {x}, {kind} {y}")

    def splat(self, x: str, dtype: str, width: int) -> str:
        if width == 1:
            return x
        kind = vector(dtype, width)
        first = self.let(f"insertelement {kind} poison, {vector(dtype, 1)} {x}, i32 0")
        return self.let(
            f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer"
        )

    def _lanes(self, address: str, stride: str, width: int) -> list[str]:
        return [self.at(address, self.let(f"mul i64 {stride}, {lane}")) for lane in range(width)]

    def load(self, address: str, dtype: str, width: int, stride: str | None = None) -> str:
        element = in_memory(dtype)
        kind, x = _of(element, width), "poison"
        if stride is None or width == 1:
            x = self.let(f"load {kind}, ptr {address}, align 1")
        else:
            for lane, at in enumerate(self._lanes(address, stride, width)):
                one = self.let(f"load {element}, ptr {at}, align 1")
                x = self.let(f"insertelement {kind} {x}, {element} {one}, i32 {lane}")
        return self.let(f"icmp ne {kind} {x}, zeroinitializer") if dtype == "b1" else x

    def store(
        self, x: str, address: str, dtype: str, width: int, stride: str | None = None
    ) -> None:
        element = in_memory(dtype)
        kind = _of(element, width)
        x = self.let(f"zext {vector(dtype, width)} {x} to {kind}") if dtype == "b1" else x
        if stride is None or width == 1:
            self.do(f"store {kind} {x}, ptr {address}, align 1")
        else:
            for lane, at in enumerate(self._lanes(address, stride, width)):
                one = self.let(f"extractelement {kind} {x}, i32 {lane}")
                self.do(f"store {element} {one}, ptr {at}, align 1")


def _constant(value: object, dtype: str, width: int) -> str:
    return str(value) if width == 1 else f"splat ({vector(dtype, 1)} {value})"


def _compare(text: Text, test: str, x: str, y: str, dtype: str, width: int) -> str:
    kind = vector(dtype, width)
    if dtype[0] != "f":
        sign = "" if test in ("eq", "ne") else "s" if dtype[0] == "i" else "u"
        return text.let(f"icmp {sign}{test} {kind} {x}, {y}")
    # This comparison is quiet, as NumPy's are: a NaN raises no flag.
    name = f"experimental.constrained.fcmp.{_suffix(dtype, width)}"
    how = f'metadata !"{"une" if test == "ne" else f"o{test}"}"'
    return text.intrinsic(_of("i1", width), name, f"{kind} {x}", f"{kind} {y}", how, _STRICT)


def apply(text: Text, name: str, operands: Sequence[str], dtype: str, width: int) -> str:
    """A ufunc for which `native.has_instruction` holds. `dtype` is that of its operands."""
    kind, x, y = vector(dtype, width), operands[0], operands[-1]
    if name in COMPARISONS or name == "isnan":
        return _compare(text, COMPARISONS.get(name, "ne"), x, y, dtype, width)
    if name in ("positive", "conjugate") or (name == "absolute" and dtype[0] in "bu"):
        return x
    if name in ("invert", "logical_not"):
        return text.let(f"xor {kind} {x}, {_constant(-1, dtype, width)}")
    if name.startswith(("bitwise_", "logical_")) or dtype == "b1":
        return text.let(f"{_BOOLS.get(name) or name.partition('_')[2]} {kind} {x}, {y}")
    if name in ("maximum", "minimum"):
        wins = _compare(text, "gt" if name == "maximum" else "lt", x, y, dtype, width)
        if dtype[0] == "f":
            is_nan = _compare(text, "ne", x, x, dtype, width)
            wins = text.let(f"or {_of('i1', width)} {wins}, {is_nan}")
        return text.select(wins, x, y, kind=kind, width=width)
    if name == "square":
        return apply(text, "multiply", [x, x], dtype, width)
    if name == "reciprocal":
        return apply(text, "divide", [text.splat("1.0", dtype, width), x], dtype, width)
    if name == "negative":
        return text.let(
            f"fneg {kind} {x}" if dtype[0] == "f" else f"sub {kind} zeroinitializer, {x}"
        )
    if name == "absolute":
        which, wraps = ("fabs", []) if dtype[0] == "f" else ("abs", ["i1 false"])
        return text.intrinsic(kind, f"{which}.{_suffix(dtype, width)}", f"{kind} {x}", *wraps)
    if dtype[0] != "f":
        return text.let(f"{_INTEGERS[name]} {kind} {x}, {y}")
    intrinsic = f"experimental.constrained.{_FLOATS[name]}.{_suffix(dtype, width)}"
    return text.intrinsic(
        kind, intrinsic, *[f"{kind} {one}" for one in operands], _ROUNDED, _STRICT
    )


def convert(text: Text, x: str, source: str, target: str, width: int) -> str:
    given, wanted = vector(source, width), vector(target, width)
    if target == "b1":
        return _compare(text, "ne", x, "zeroinitializer", source, width)
    if target[0] == "c":
        bits = vector(f"u{source[1:]}", width)
        return text.let(f"zext {bits} {text.let(f'bitcast {given} {x} to {bits}')} to {wanted}")
    if source == "b1":
        one = _constant(1.0 if target[0] == "f" else 1, target, width)
        return text.select(x, one, "zeroinitializer", kind=wanted, width=width)
    if "f" not in (source[0], target[0]):
        how = "trunc" if target[1] < source[1] else "sext" if source[0] == "i" else "zext"
        return x if given == wanted else text.let(f"{how} {given} {x} to {wanted}")
    how = {"ff": "fpext" if target == "f8" else "fptrunc", "fi": "fptosi", "if": "sitofp"}.get(
        source[0] + target[0], "uitofp"
    )
    name = f"experimental.constrained.{how}.{_suffix(target, width)}.{_suffix(source, width)}"
    rounding = [] if how in ("fpext", "fptosi") else [_ROUNDED]
    return text.intrinsic(wanted, name, f"{given} {x}", *rounding, _STRICT)
