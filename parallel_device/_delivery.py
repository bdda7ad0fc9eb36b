"""A `Shipment`, as a worker opens it."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from pdev_core.base.arrays import read_only
from pdev_core.base.errstate import errstate
from pdev_core.base.ownership import make_writable
from pdev_core.ops.random import streams
from pdev_core.runtime.worker import here
from pdev_core.runtime.worker.imports import Imports

_opening: Delivery  # Its pickle calls the functions below, which look here.


def lent_array(index: int) -> Any:
    return (here.plugin.lend if here.plugin else read_only)(_opening.inputs[index])


def same(x: Any) -> Any:
    return x


def kept_object(index: int) -> Any:
    return _opening.inputs[index]


def writable_array(index: int) -> Any:
    if here.plugin:
        return here.plugin.lend_to_write(here.current_member().values, _opening.written[index])
    return make_writable(here.current_member().values, _opening.written[index]).view()


def mapped_array(path: str, start: int, size: int, layout: tuple[Any, ...]) -> Any:
    shape, dtype, offset, strides = layout
    whole = np.memmap(path, np.uint8, "r+", start, size)
    array = np.ndarray(shape, dtype, whole, offset, strides).view(np.memmap)
    vars(array).update(vars(whole))  # So that it can be flushed.
    return array


def lent_generator(state: Any) -> Any:
    on_host = here.plugin.lend_on_host(state) if here.plugin else state
    _opening.generators.append((on_host, streams.lent(on_host)))
    return _opening.generators[-1][1]


class Delivery:
    def __init__(self, setting: Any, payload: Any, written: Sequence[int], *inputs: Any) -> None:
        self._setting = setting
        self._payload = here.plugin.to_host(payload) if here.plugin else payload
        self.written, self.inputs = written, inputs
        self.generators: list[tuple[Any, Any]] = []  # each with the state that it came from

    @contextmanager
    def setting(self) -> Iterator[None]:
        """The caller's imports, working directory and floating-point modes."""
        imports, modes = self._setting
        Imports(*imports).follow()
        try:
            with errstate(modes):
                yield
        finally:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()

    def open(self) -> tuple[Any, Any]:
        """The function, and its arguments."""
        try:
            return self._load()
        except ModuleNotFoundError:
            importlib.invalidate_caches()  # it may have been written since this worker last looked
            return self._load()

    def _load(self) -> tuple[Any, Any]:
        global _opening
        _opening, self.generators = self, []
        try:
            unpickler = pickle.Unpickler(io.BytesIO(self._payload))
            return unpickler.load(), unpickler.load()
        finally:
            del _opening

    def take_back_variables(self) -> None:
        """If the function kept a variable's array, the variable goes on with a copy."""
        while self.generators:
            streams.take_back(*self.generators.pop())
        take_back = here.plugin.take_back if here.plugin else make_writable
        for id in self.written:
            take_back(here.current_member().values, id)
