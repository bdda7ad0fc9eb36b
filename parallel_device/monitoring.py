"""Counters: the library's own, and yours, which also count from inside `device.run`."""

from __future__ import annotations

import numbers as _numbers
from collections.abc import Iterator as _Iterator
from typing import Any as _Any

import numpy as _np

from pdev_core.base.errors import Error as _Error
from pdev_core.eager.tensor import Tensor as _Tensor
from pdev_core.model.names import canonical as _canonical
from pdev_core.runtime import counts as _counts
from pdev_core.runtime.caller import watching as _watching
from pdev_core.runtime.worker import here as _here
from pdev_core.runtime.worker import observing as _observing

__all__ = ["Counter", "read", "snapshot"]

_BUILT_IN: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_counts.BUILT_IN, ()),
    "traces": ("function",),
    "live_bytes": (),
    "peak_bytes": (),
}
_label_names = dict(_BUILT_IN)


class Counter:
    """A named sum, kept apart for each combination of its labels' values.

    Making it again, as a cell that is run twice does, goes on with the same sum.
    """

    def __init__(self, name: str, *label_names: str) -> None:
        for text in (name, *label_names):
            if not isinstance(text, str) or not text:
                raise TypeError(
                    f"a counter's name and labels are strings, as in Counter('rows', 'split'), "
                    f"not {text!r}"
                )
        if name in _BUILT_IN:
            raise ValueError(f"{name!r} is a built-in counter. Choose another name.")
        if len(set(label_names)) < len(label_names):
            raise ValueError(f"counter {name!r} names a label twice: {label_names}")
        self._name, self._label_names = name, label_names
        _label_names[name] = label_names

    def add(self, n: float = 1, /, **labels: _Any) -> None:
        """Add `n`, with a value for each label. Values are compared as text."""
        if labels.keys() != set(self._label_names):
            raise ValueError(
                f"counter {self._name!r} takes the labels {list(self._label_names)}, and got "
                f"{list(labels)}"
            )
        amount: _Any = n
        if isinstance(amount, (_np.generic, _np.ndarray, _Tensor)) and not amount.ndim:
            amount = amount.item()
        if not isinstance(amount, _numbers.Real):
            raise TypeError(f"a counter adds a real number, not a {type(amount).__name__}")
        values = tuple([(label, str(labels[label])) for label in self._label_names])
        _counts.counts.add(self._name, values, amount)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Counter({', '.join(map(repr, (self._name, *self._label_names)))})"


def _collect() -> _Iterator[tuple[str, str, _counts.Labels, float]]:
    """Each device's amounts, once it has done all that is queued."""
    if _here.is_busy():
        raise _Error("counters are read in the caller, which sums them, and not inside run or map")
    workers, timeout = _watching.living_workers(), _watching.shortest_timeout()
    memory = _watching.ask_workers(workers, _observing.MEMORY, timeout)
    for worker, (live, _, peak) in memory.items():
        yield worker.name, "live_bytes", (), live
        yield worker.name, "peak_bytes", (), peak
    for device, amounts in _counts.counts.totals().items():
        for (name, labels), amount in amounts.items():
            _label_names.setdefault(name, tuple(dict(labels)))  # one that was made on a device
            yield device, name, labels, amount


def read(name: str, /, **labels: _Any) -> float:
    """A counter's sum over all devices, and over each label that is not given.

    `device="cpu:0"` picks one device's share. It waits for the work that is queued.
    """
    rows = list(_collect())
    if name not in _label_names:
        raise ValueError(f"there is no counter {name!r}. There are: {', '.join(_label_names)}.")
    known = dict.fromkeys([*_label_names[name], "device"])
    for label in labels.keys() - known.keys():
        raise ValueError(f"counter {name!r} has no label {label!r}. It has: {', '.join(known)}.")
    wanted = {label: str(value) for label, value in labels.items()}
    if "device" in wanted and "device" not in _label_names[name]:
        wanted["device"] = _canonical(wanted["device"])
    return sum(
        amount
        for device, counter, values, amount in rows
        if counter == name and wanted.items() <= {"device": device, **dict(values)}.items()
    )


def snapshot() -> dict[str, float]:
    """Every counter's sum by its name, and each labelled part by a key like `rows{split=test}`."""
    rows = list(_collect())
    sums: dict[str, float] = dict.fromkeys(_label_names, 0)
    for _, name, labels, amount in rows:
        sums[name] += amount
        if labels:
            key = f"{name}{{{', '.join(map('='.join, labels))}}}"
            sums[key] = sums.get(key, 0) + amount
    return sums
