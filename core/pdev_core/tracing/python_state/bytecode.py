"""The names that a piece of Python code uses, as its bytecode tells."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")  # The body of a class uses the second.
_VARIABLES = (*_GLOBALS, "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_STORES = ("STORE_GLOBAL", "STORE_DEREF")
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CALLS = ("PRECALL", "CALL")

_REFLECTION = ("vars", "__dict__", "asdict", "astuple", "attrgetter")
ANY_KEY = ...


class Uses(NamedTuple):
    globals: list[str]  # Those that it reads.
    imports: list[str]
    stored: set[str]  # The global and closure names that it rebinds.
    counters: set[str]  # Those of them that it reads only for `name += 1`.
    # Each name that it reads or spells as a string, with each constant that it indexes it by. Any
    # other use is `ANY_KEY`.
    keys: frozenset[tuple[str, Any]]
    attributes: frozenset[tuple[str, bool]]  # Those that it reads, and whether to call them.
    optional: frozenset[str]  # The attributes that it asks for with `getattr` or `hasattr`.
    reads_any_attribute: bool


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    for one in dis.get_instructions(code):
        if one.opname == "BINARY_OP" and one.argrepr == "[]":  # Python 3.14 spells it so.
            yield "BINARY_SUBSCR", None
        elif one.opname == "LOAD_ATTR" and "NULL|self" in one.argrepr:  # As from Python 3.12.
            yield "LOAD_METHOD", one.argval
        elif one.opname not in ("EXTENDED_ARG", "PUSH_NULL"):
            yield one.opname, one.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _after_operand(following: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """The instructions after those of a constant or of `x.y.z`."""
    return list(itertools.dropwhile(lambda x: x[0] == "LOAD_ATTR", following[1:]))


def _literal_argument(following: list[tuple[str, Any]], count: int) -> str | None:
    """The string that is a call's next argument, and its last of `count` but for a simple default.

    The start of `"layer" + suffix` or of `f"layer{i}"` is none.
    """
    match following:
        case [("LOAD_CONST", str(text)), (call, given), *_] if call in _CALLS:
            return text if given == count else None
        case [("LOAD_CONST", str(text)), (load, _), *_] if load not in _ATTRIBUTES:
            ends = [[(call, count + 1)] for call in _CALLS]
            return text if _after_operand(following[1:])[:1] in ends else None
    return None


def _key(following: list[tuple[str, Any]]) -> Any:
    match following:
        case [("LOAD_CONST", str(key)), ("BINARY_SUBSCR", _), *_]:
            return key
        case [("LOAD_ATTR" | "LOAD_METHOD", "get"), *arguments]:
            return _literal_argument(arguments, 1) or ANY_KEY
    return ANY_KEY


def _only_counts(name: str, following: list[tuple[str, Any]]) -> bool:
    match following:
        case [(literal, _), ("BINARY_OP", _), (store, stored), *_]:
            return literal in _LITERALS and store in _STORES and stored == name
    return False


@functools.lru_cache(1024)
def uses_of(code: types.CodeType) -> Uses:
    instructions = list(_instructions(code))
    keys: set[tuple[str, Any]] = set()
    read: set[str] = set()
    asked: set[str | None] = set()
    for place, (op, name) in enumerate(instructions):
        following = instructions[place + 1 : place + 12]
        if op in _VARIABLES and not _only_counts(name, following):
            read.add(name)
        if op == "LOAD_GLOBAL" and name in ("getattr", "hasattr"):
            asked.add(_literal_argument(_after_operand(following), 2))
        if op in _VARIABLES or op in _ATTRIBUTES:
            keys.add((name, _key(following)))
        elif op == "LOAD_CONST" and type(name) is str:
            is_index = following[0][0] == "BINARY_SUBSCR"
            keys.add((name, _key(following[1:]) if is_index else ANY_KEY))
        elif op == "LOAD_CONST" and type(name) is tuple:
            keys.update((x, ANY_KEY) for x in name if type(x) is str)

    def named_by(*ops: str) -> set[str]:
        return {name for op, name in instructions if op in ops}

    stored = named_by("STORE_GLOBAL") | (named_by("STORE_DEREF") & set(code.co_freevars))
    reflects = not named_by(*_VARIABLES, *_ATTRIBUTES).isdisjoint(_REFLECTION)
    attributes = {(name, op == "LOAD_METHOD") for op, name in instructions if op in _ATTRIBUTES}
    return Uses(
        sorted(named_by(*_GLOBALS)),
        sorted(named_by("IMPORT_NAME")),
        stored,
        stored - read,
        frozenset(keys),
        frozenset(attributes),
        frozenset(name for name in asked if name is not None),
        reflects or None in asked or bool(named_by("MATCH_CLASS")),
    )
