"""A tree as JSON. Numbers and strings stand in it; arrays are numbers in a table of their own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from parallel_device._checkpoints.dtypes import dtype_from_json, dtype_to_json
from pdev_core.base.errors import CheckpointError
from pdev_core.base.trees import Path, is_array_list, path_text, values

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_MOST_POOL_WORDS = 1024  # NumPy has 4 by default, and mixes each with each


def describe(path: Path) -> str:
    return "tree" + path_text(path)


def children(node: Any) -> dict[Any, Any] | None:
    """A container's items by key, field name or position; None for a leaf."""
    if isinstance(node, dict):
        return node
    if isinstance(node, tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node))
    if isinstance(node, list):
        return None if is_array_list(node) else dict(enumerate(node))
    return None if node is None else values.children(node)


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    items = children(node)
    if items is not None:
        for key, child in items.items():
            yield from leaves(child, (*path, key))
    elif node is not None:
        yield path, node


def _refuse_as_key(key: Any) -> NoReturn:
    raise TypeError(f"a {type(key).__name__} cannot be a key. Use strings or integers")


def _plain_key(key: Any) -> Any:
    """A named tuple would come back as a dict, which is no key. A tuple is equal to it."""
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    return key if children(key) is None else _refuse_as_key(key)


def to_json(node: Any, store: Callable[[Any], int], path: Path = ()) -> Any:
    """`store` takes every leaf that is not a plain value, and gives its number."""
    try:
        return _to_json(node, store, path)
    except TypeError as error:
        raise CheckpointError(f"cannot save {describe(path)}: {str(error).rstrip('.')}.") from None


def _to_json(node: Any, store: Callable[[Any], int], path: Path) -> Any:
    if isinstance(node, np.generic):
        array = np.asarray(node)
        return {"scalar": [dtype_to_json(array.dtype), array.tobytes().hex()]}
    if node is None or isinstance(node, (int, str)):
        return node
    if isinstance(node, float):
        return node if math.isfinite(node) else {"float": repr(float(node))}
    if isinstance(node, complex):
        return {"complex": [to_json(node.real, store), to_json(node.imag, store)]}
    if isinstance(node, bytes):
        return {"bytes": node.hex()}
    if isinstance(node, np.random.Generator):
        state = _with_lists(node.bit_generator.state)
        if state["bit_generator"] not in _BIT_GENERATORS:
            raise TypeError(f"its bit generator is not one of {', '.join(_BIT_GENERATORS)}")
        seeds = node.bit_generator.seed_seq
        if not isinstance(seeds, np.random.SeedSequence):
            return {"numpy_generator": state}
        return {"numpy_generator": state, "seed_sequence": _with_lists(seeds.state)}
    if isinstance(node, (list, tuple)) and not hasattr(node, "_fields"):
        nodes = [to_json(item, store, (*path, i)) for i, item in enumerate(node)]
        return nodes if isinstance(node, list) else {"tuple": nodes}
    items = children(node)
    if items is None:
        return {"stored": store(node)}
    return {
        "dict": [
            [to_json(_plain_key(key), _refuse_as_key, path), to_json(item, store, (*path, key))]
            for key, item in items.items()
        ]
    }


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    if isinstance(state, (list, tuple, range)):
        return list(map(_with_lists, state))
    return state.tolist() if isinstance(state, (np.ndarray, np.generic)) else state


def from_json(node: Any, stored: Sequence[Any]) -> Any:
    match node:
        case None | int() | float() | str():
            return node
        case list():
            return [from_json(item, stored) for item in node]
        case {"tuple": list(items)}:
            return tuple(from_json(items, stored))
        case {"dict": list(pairs)}:
            return {from_json(key, ()): from_json(item, stored) for key, item in pairs}
        case {"stored": int(number)} if 0 <= number < len(stored):
            return stored[number]
        case {"float": "nan" | "inf" | "-inf" as name}:
            return float(name)
        case {"complex": [real, imaginary]}:
            return complex(from_json(real, ()), from_json(imaginary, ()))
        case {"bytes": str(digits)}:
            return bytes.fromhex(digits)
        case {"scalar": [dtype, str(digits)]}:
            return np.frombuffer(bytes.fromhex(digits), dtype_from_json(dtype)).reshape(())[()]
        case {"numpy_generator": {"bit_generator": name} as state} if name in _BIT_GENERATORS:
            return _numpy_generator(name, state, node.get("seed_sequence", {"entropy": 0}))
    raise ValueError(f"unknown node {node!r:.80}")


def _numpy_generator(name: str, state: dict[str, Any], seeds: Any) -> np.random.Generator:
    # NumPy uses these as indices without checking them.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a generator's position is outside its state")
    if seeds.get("pool_size", 0) > _MOST_POOL_WORDS:
        raise ValueError("a generator's seed sequence is too large")
    bits = getattr(np.random, name)(np.random.SeedSequence(**seeds))
    bits.state = state
    return np.random.Generator(bits)
