"""Warnings about the mistakes that leave a traced function slow or stale."""

from __future__ import annotations

import inspect
import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pdev_core.base.sites import warn
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.model.op import Attrs
from pdev_core.tracing.python_state.signature import scan, scan_named

_WARN_AFTER = 5  # traces, among the last twice as many calls
_UNSEEN_CAUSES = (
    "its scope, a captured tensor's kind, a float that Python code reads, or the part of a tensor "
    "that overlapping arguments show, changed"
)

Description = dict[str, tuple[Any, str]]  # by label: a part of the signature, and the same in words


def _in_words(x: Any) -> str:
    if isinstance(x, (*ON_DEVICES, np.ndarray)):
        return f"{x.dtype} {getattr(x, 'shapes', None) or x.shape}"
    return repr(x)[:60] if isinstance(x, (int, str, np.generic)) else f"another {type(x).__name__}"


def describe(
    fn: Callable[..., Any], args: Any, kwargs: Attrs, named: dict[str, Any]
) -> Description:
    try:
        arguments = inspect.signature(fn, follow_wrapped=False).bind(*args, **kwargs).arguments
    except ValueError:  # it has no signature
        arguments = {"*args": args, **kwargs}

    def described(scanner: Callable[..., None], x: Any) -> tuple[Any, str]:
        key: list[Any] = []
        scanner([x], key, [])
        return key, _in_words(x)

    found = {f"argument {name!r}": described(scan, x) for name, x in arguments.items()}
    return found | {repr(name): described(scan_named, x) for name, x in named.items()}


class Retracing:
    def __init__(self) -> None:
        self._recent: list[tuple[int, Description]] = []

    def note(self, name: str, calls: int, now: Description, places: list[str]) -> None:
        """The function was traced, in its call number `calls`, perhaps since `places` changed."""
        self._recent = [one for one in self._recent if one[0] > calls - 2 * _WARN_AFTER]
        self._recent.append((calls, now))
        if len(self._recent) < _WARN_AFTER:
            return
        before, self._recent = self._recent[-2][1], []
        causes = [
            f"{label} changed, now to {words}"
            for label, (key, words) in now.items()
            if label not in before or key != before[label][0]
        ]
        causes += [f"the name, item or attribute {place!r} changed" for place in places]
        warn(
            f"{name} was traced {_WARN_AFTER} times in its last {2 * _WARN_AFTER} calls or fewer, "
            f"most recently because {causes[0] if causes else _UNSEEN_CAUSES}. Keep shapes fixed, "
            "and pass what varies as a float or a tensor. Keep counters and logs out of the dicts "
            "and attributes that it mentions."
        )


@contextmanager
def watching_random(name: str, reachable: Iterable[Any]) -> Iterator[None]:
    """Watches NumPy's and Python's own states, these generators, and any new one with no seed."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    generators = [x for x in reachable if issubclass(type(x), kinds)]
    seeding: Any = np.random.bit_generator
    entropy, thread, fresh = seeding.randbits, threading.get_ident(), []

    def noting(bits: int) -> Any:
        fresh.append(threading.get_ident())
        return entropy(bits)

    def states() -> list[bytes]:
        own = np.random.get_state(False), random.getstate()
        return [pickle.dumps(x) for x in (*own, *generators) if type(x) is not random.SystemRandom]

    before = states()
    seeding.randbits = noting
    try:
        yield
    finally:
        seeding.randbits = entropy
    if thread in fresh or states() != before:
        warn(
            f"{name} drew from np.random or random while it was traced, so every call will use "
            "those same numbers. Draw from pdev.random.default_rng, or pass the numbers as an "
            "argument."
        )
