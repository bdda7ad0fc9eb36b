"""A generator's state as an array of words, and the NumPy generators that it stands for.

Checkpoints store these words, so their layout is fixed:

    0-3   PCG64's state and increment, each as a high and a low word
    4-5   whether half a word is left over from a 32-bit draw, and that half
    6     how many children `spawn` has made inside `run`
    7-8   the split stream's key, which all devices share
    9     how many split draws there have been

`np.random` is slow to import, and is loaded by its first use.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array

WORDS = 10
_CHILDREN, _KEY, SPLIT_DRAWS = 6, slice(7, 9), 9
_WORD = 1 << 64

BLOCK = 1 << 14  # elements of a split draw that come from one stretch of the stream
_JUMP = 0x9E3779B97F4A7C15F39CC0605CEDC835  # between blocks: 2**128 over the golden ratio

_scratch = threading.local()


def _words(generator: np.random.Generator) -> list[int]:
    full: Any = generator.bit_generator.state
    if full["bit_generator"] != "PCG64":
        raise TypeError(
            f"pdev generators use PCG64, and cannot start from {full['bit_generator']}. Pass an "
            "integer seed or a SeedSequence."
        )
    state, increment = full["state"]["state"], full["state"]["inc"]
    return [*divmod(state, _WORD), *divmod(increment, _WORD), full["has_uint32"], full["uinteger"]]


def _moved_to(generator: np.random.Generator, state: Array) -> np.random.Generator:
    words = state.tolist()
    generator.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": words[0] * _WORD + words[1], "inc": words[2] * _WORD + words[3]},
        "has_uint32": words[4],
        "uinteger": words[5],
    }
    return generator


def initial_state(generator: np.random.Generator, root: np.random.Generator) -> Array:
    """The state that draws what `generator` would, with the split stream that `root` names."""
    return np.array([*_words(generator), 0, *_words(root)[:2], 0], np.uint64)


def borrowed(state: Array) -> np.random.Generator:
    """This thread's generator, moved to `state`. Making a new one costs more than a small draw."""
    if not hasattr(_scratch, "generator"):
        _scratch.generator = np.random.default_rng(0)
    return _moved_to(_scratch.generator, state)


def advanced(state: Array, generator: np.random.Generator) -> Array:
    """`state`, at the place that `generator` has reached."""
    return np.array(_words(generator) + state.tolist()[_CHILDREN:], np.uint64)


def lent(state: Array) -> np.random.Generator:
    """A generator for a user's function. Its children differ between streams and between calls."""
    seeds = np.random.SeedSequence(state[2:4].tolist(), n_children_spawned=int(state[_CHILDREN]))
    return _moved_to(np.random.default_rng(seeds), state)


def take_back(state: Array, generator: np.random.Generator) -> None:
    """Write into `state` what was done with the generator that `lent` made of it."""
    seeds: Any = generator.bit_generator.seed_seq
    state[:] = advanced(state, generator)
    state[_CHILDREN] = seeds.n_children_spawned


def split_blocks(state: Array, start: int, stop: int) -> Iterator[tuple[int, np.random.Generator]]:
    """The first position and the generator of each block that holds some of `start:stop`.

    A block's numbers depend on the key, the draw and the block, and not on who asks for them.
    """
    seeds = np.random.SeedSequence(state[_KEY].tolist(), spawn_key=[int(state[SPLIT_DRAWS])])
    bits = np.random.PCG64DXSM(seeds)
    generator, origin = np.random.Generator(bits), bits.state
    for first in range(start - start % BLOCK, stop, BLOCK):
        bits.state = origin
        bits.advance(first // BLOCK * _JUMP % _WORD**2)
        yield first, generator


def for_devices(states: Sequence[Array], count: int) -> list[Array]:
    """States for another number of devices: each keeps its stream, and those added get new ones."""
    seeds = np.random.SeedSequence(np.concatenate(states).tolist()).spawn(count)[len(states) :]
    shared = states[0][_KEY.start :].tolist()
    added = [[*_words(np.random.default_rng(seed)), 0, *shared] for seed in seeds]
    return [*states[:count], *[np.array(words, np.uint64) for words in added]]
