"""What this process has counted. A worker hands its counts to the caller, who keeps the totals."""

from __future__ import annotations

import threading
from collections import defaultdict

from pdev_core.model.names import HOST_NAME

Labels = tuple[tuple[str, str], ...]  # each one's name and value, in the order declared
Amounts = dict[tuple[str, Labels], float]

BUILT_IN = ("ops", "bytes_uploaded", "bytes_fetched", "bytes_exchanged")


class Counts:
    """The built-in counts are plain attributes, since they lie on paths that every op takes."""

    __slots__ = (*BUILT_IN, "_lock", "_named", "_totals")

    def __init__(self) -> None:
        self.ops = self.bytes_uploaded = self.bytes_fetched = self.bytes_exchanged = 0
        self._lock = threading.Lock()
        self._named: Amounts = defaultdict(int)
        self._totals: dict[str, Amounts] = defaultdict(lambda: defaultdict(int))

    def add(self, name: str, labels: Labels, amount: float) -> None:
        with self._lock:
            self._named[name, labels] += amount

    def take(self) -> Amounts:
        """What has been counted since the last call."""
        with self._lock:
            taken, self._named = dict(self._named), defaultdict(int)
            for name in BUILT_IN:
                if amount := getattr(self, name):
                    taken[name, ()] = amount
                    setattr(self, name, getattr(self, name) - amount)
        return taken

    def merge(self, device: str, amounts: Amounts) -> None:
        with self._lock:
            for key, amount in amounts.items():
                self._totals[device][key] += amount

    def totals(self) -> dict[str, Amounts]:
        """In the caller: its own counts, and those that each device has handed in."""
        self.merge(HOST_NAME, self.take())
        with self._lock:
            return {device: dict(amounts) for device, amounts in self._totals.items()}


counts = Counts()
