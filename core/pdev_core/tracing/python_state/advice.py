"""Warnings about the mistakes that leave a traced function slow or stale."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pdev_core.base.sites import warn
from pdev_core.eager.tensor import Tensor
from pdev_core.model.op import Attrs
from pdev_core.tracing.python_state.holders import Holdings, held_by
from pdev_core.tracing.python_state.signature import scan, scan_named

_WARN_AFTER = 5  # traces, among the last twice as many calls
_UNSEEN_CAUSES = (
    "its scope, a captured tensor's kind, a float that Python code reads, a name that a function "
    "inside it reads, or the part of a tensor that overlapping arguments show, changed"
)

Description = dict[str, tuple[Any, str]]  # by label: a part of the signature, and the same in words


def _in_words(x: Any) -> str:
    if isinstance(x, (Tensor, np.ndarray)):
        return f"{x.dtype} {getattr(x, 'shapes', None) or x.shape}"
    return repr(x)[:60] if isinstance(x, (int, str, np.generic)) else f"another {type(x).__name__}"


def _scan_one(x: Any, key: list[Any], inputs: list[Any]) -> None:
    scan_named([x], key, inputs)


def describe(
    fn: Callable[..., Any], args: Any, kwargs: Attrs, named: dict[str, Any]
) -> Description:
    try:
        arguments = inspect.signature(fn, follow_wrapped=False).bind(*args, **kwargs).arguments
    except ValueError:  # it has no signature
        arguments = {"*args": args, **kwargs}
    parts = [(f"argument {name!r}", x, scan) for name, x in arguments.items()]
    parts += [(repr(name), x, _scan_one) for name, x in named.items()]
    described = {}
    for label, x, scanner in parts:
        key: list[Any] = []
        scanner(x, key, [])
        described[label] = key, _in_words(x)
    return described


class Retracing:
    def __init__(self) -> None:
        self._recent: list[tuple[int, Description]] = []

    def note(self, name: str, calls: int, now: Description) -> None:
        """The function was traced, in its call number `calls`."""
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
        warn(
            f"{name} was traced {_WARN_AFTER} times in its last {2 * _WARN_AFTER} calls or fewer, "
            f"most recently because {causes[0] if causes else _UNSEEN_CAUSES}. Keep shapes fixed, "
            "and pass what varies as a float or a tensor."
        )


def warn_if_replaced(name: str, holdings: Holdings) -> bool:
    if (key := holdings.replaced_key()) is not None:
        warn(
            f"the item or attribute {key!r} was rebound after {name} was traced, which goes on "
            "with the one that was there. Write into that one with `t[...] = `, pass it as an "
            "argument, or make it a pdev.Variable, which `assign` and `restore` fill in place."
        )
    return key is not None


@contextmanager
def watching_numpy_random(name: str, reachable: Sequence[Any]) -> Iterator[None]:
    """Watches NumPy's own state, and the generators in and near these objects."""
    held = [item for _, _, item in held_by(reachable)]
    kinds = (np.random.Generator, np.random.RandomState)
    generators = [x for x in (*reachable, *held) if issubclass(type(x), kinds)]

    def states() -> list[bytes]:
        return [pickle.dumps(x) for x in (np.random.get_state(False), *generators)]

    before = states()
    yield
    if states() != before:
        warn(
            f"{name} drew from np.random while it was traced, so every call will use those same "
            "numbers. Draw from pdev.random.default_rng, or pass the numbers as an argument."
        )
