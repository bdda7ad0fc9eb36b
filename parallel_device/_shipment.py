"""A user's function and its arguments, on their way to the devices.

Tensors, generators and handles, wherever they are reached, stay out of the pickle: it refers to
them by their place among the command's operands.
"""

from __future__ import annotations

import inspect
import io
import mmap
import os
import pickle
import sys
from typing import Any

import cloudpickle
import numpy as np

from parallel_device import _delivery
from pdev_collectives.whole.moving import whole
from pdev_core.autodiff.log import Outline
from pdev_core.base.arrays import Array
from pdev_core.base.errors import DivergenceError, PlacementError, TraceError
from pdev_core.base.errstate import error_modes
from pdev_core.base.shipping import Pickler
from pdev_core.base.sites import warn
from pdev_core.eager.aliasing.writes import prepare_for_write
from pdev_core.eager.global_array import GlobalArray
from pdev_core.eager.placement import bring
from pdev_core.eager.recording import active_logs, active_trace, need_data
from pdev_core.eager.results import Handle
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.download import divergence, fetch
from pdev_core.eager.transfer.upload import upload
from pdev_core.eager.variable import Variable
from pdev_core.model.devices import Device
from pdev_core.model.values import Value
from pdev_core.numpy_api.random import Generator
from pdev_core.runtime.system import linux
from pdev_core.runtime.worker.imports import callers_imports

_LARGE_CAPTURE = 10 << 20
_INLINE_BYTES = 32 << 10


class Shipment:
    """`operands` are those of a command whose kernel hands them to `Delivery`."""

    def __init__(self, device: Device, fn: Any, arguments: Any, *, on_every_device: bool) -> None:
        if active_trace() is not None:
            raise TraceError(
                "device.run and device.map cannot be part of a traced function. Call them outside "
                "it, or make the function an op with pdev.register_op."
            )
        self._device, self._on_every_device = device, on_every_device
        self._has_function = fn is not None  # else it is one item of a map, for one device
        self.values: list[Value] = []
        self.read_variables: list[Outline] = []  # for tapes; a value would keep its array shared
        self._variables: dict[int, Variable] = {}  # those that arrive writable, by identity
        self._ids_before: dict[int, int] = {}  # The ids of their values before the call.
        self._copied_states: list[tuple[Generator, Variable]] = []
        self._warnings: set[str] = set()
        file = io.BytesIO()
        pickler = _Pickler(file, self)
        try:
            pickler.dump(fn)
            captured = file.tell()
            pickler.dump(arguments)
        except (TypeError, pickle.PicklingError, RuntimeError) as error:
            raise _unpicklable(fn, arguments, error) from error
        if captured > _LARGE_CAPTURE:
            self._warnings.add(
                f"the function captures {captured >> 20} MB, which is copied at each call. Send it "
                "once, with device.replicate or device.shard, and use that tensor or handle."
            )
        for message in sorted(self._warnings):
            warn(message)
        payload: Any = (file.getvalue(),)
        # A map's item is for one worker, and on a cluster an upload would involve them all.
        if file.tell() > _INLINE_BYTES and not (fn is None and device._group.remote):
            array = np.frombuffer(payload[0], np.uint8)
            self._payload = upload(device, [array], array.dtype, True)
            payload = self._payload.id
        self._head = [((callers_imports()[:], error_modes()),), payload]

    def operands(self) -> list[Any]:
        self._ids_before = {key: variable._value.id for key, variable in self._variables.items()}
        written = tuple(prepare_for_write(variable).id for variable in self._variables.values())
        return [*self._head, (written,), *[value.id for value in self.values]]

    def note_writes(self) -> None:
        """Tell the tapes that each variable may now depend on whatever the function got."""
        fix = "Call it outside the tape, or stop_gradient its arguments."
        for log in active_logs():
            for variable in self._variables.values():
                own = self._ids_before[id(variable)]
                inputs: list[Any] = [*self.values, *self.read_variables]
                if variable.trainable and not log.tracked.get(own):  # each value is its own source
                    inputs = [x for x in inputs if x.id != own]
                log.forbid("run, which may write to a variable,", inputs, [variable._value], fix)

    def take_back_generators(self) -> None:
        """After the call, a replicated generator goes on from where its copies all ended."""
        for generator, copies in self._copied_states:
            first, *others = fetch(copies._value)
            if not all(np.array_equal(first, other) for other in others):
                raise DivergenceError(
                    f"{generator} has one stream, and the devices drew different amounts from it. "
                    "Make the generator inside `with device:`, with replicated=False."
                )
            state = generator._state
            state.assign(wrap(upload(state.device, [first], first.dtype, True)))

    def _reduce_generator(self, generator: Generator) -> Any:
        if not self._on_every_device:
            raise DivergenceError(
                "map may run an item on any device, so draws from a generator would not repeat. "
                "Send a seed with each item, as from np.random.SeedSequence(seed).spawn(n)."
            )
        state = generator._state
        if state.replicated:
            if not state.device._group.parallel and self._device._group.size > 1:
                self._warnings.add(
                    f"this generator lives on {state.device}, so every device will draw the same "
                    "numbers. Make it inside `with device:`."
                )
            state = Variable(wrap(bring(state, self._device)), trainable=False, replicated=False)
            self._copied_states.append((generator, state))
        return _delivery.lent_generator, (state,)

    def _reduce_mapped(self, array: Array) -> Any:
        """A device maps the same file, so that its writes reach it."""
        low, high = np.lib.array_utils.byte_bounds(array)
        place = linux.file_mapped_at(low)
        if place is None:  # It is a private copy already.
            return NotImplemented
        if self._device._group.remote or not os.path.isfile(place[0]):
            self._warnings.add(
                "the devices get a copy of this memory map, so what they write to it will not "
                "reach the file. Open it inside the function, or map it read-only."
            )
            return NotImplemented
        layout = array.shape, array.dtype, array.ctypes.data - low, array.strides
        return _delivery.mapped_array, (*place, high - low, layout)

    def reduce(self, x: Any) -> Any:
        if type(x) in (np.ndarray, np.memmap) and x.size and x.flags.writeable and _is_mapped(x):
            return self._reduce_mapped(x)
        if isinstance(x, Generator):
            return self._reduce_generator(x)
        if isinstance(x, GlobalArray):
            return _delivery.same, (x.local if self._on_every_device else whole(x),)
        if isinstance(x, Variable) and not x.replicated and self._on_every_device:
            self.read_variables.append(Outline((v := bring(x, self._device)).id, v.spec, v.device))
            self._variables[id(x)] = x
            return _delivery.writable_array, (len(self._variables) - 1,)
        if isinstance(x, Tensor):
            self.values.append(bring(x, self._device))
            need_data(self.values[-1])
            if not (x.replicated or self._on_every_device):
                raise divergence("one for each device, and map may run an item on any of them")
            return _delivery.lent_array, (len(self.values) - 1,)
        if isinstance(x, Handle):
            x.device._check_open()
            if x.device != self._device:
                raise PlacementError(f"a handle of {x.device} cannot be used on {self._device}")
            self.values.append(x._value)
            return _delivery.kept_object, (len(self.values) - 1,)
        if self._has_function and _is_numpy_generator(x):
            self._warnings.add(
                "every device gets a copy of this NumPy generator, and will draw the same numbers. "
                "Use pdev.random.default_rng, or seed one inside with pdev.device_id()."
                if self._on_every_device
                else "every device gets a copy of this NumPy generator, so items will draw the "
                "same numbers. Give each item its own, as in device.map(fn, rng.spawn(n))."
            )
        return NotImplemented


def _is_mapped(array: Any) -> bool:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)


def _is_numpy_generator(x: Any) -> bool:
    return "numpy.random" in sys.modules and isinstance(x, np.random.Generator)


class _Pickler(Pickler):
    def __init__(self, file: io.BytesIO, shipment: Shipment) -> None:
        super().__init__(file)
        self._shipment = shipment

    def reducer_override(self, x: Any) -> Any:
        reduced = self._shipment.reduce(x)
        return super().reducer_override(x) if reduced is NotImplemented else reduced


class _Prober(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, x: Any) -> Any:
        stays = isinstance(x, (Tensor, GlobalArray, Generator, Handle))
        return (bool, ()) if stays else super().reducer_override(x)


def _culprit(named: dict[str, Any], seen: set[int]) -> str | None:
    for name, value in named.items():
        try:
            _Prober(io.BytesIO()).dump(value)
        except Exception:
            if id(value) in seen:
                continue
            seen.add(id(value))
            inner = None
            if inspect.isfunction(value):
                found = inspect.getclosurevars(value)
                captured = {**found.globals, **found.nonlocals}.items()
                inner = _culprit({f"{key!r}, which it captures": x for key, x in captured}, seen)
            return inner or f"{name} (a {type(value).__name__})"
    return None


def _unpicklable(fn: Any, arguments: Any, error: Exception) -> TypeError:
    args, kwargs = arguments
    named = {"the function": fn, **{f"argument {i}": x for i, x in enumerate(args)}}
    named.update({f"argument {key!r}": x for key, x in kwargs.items()})
    return TypeError(
        f"cannot send the function to the devices because of {_culprit(named, set())}: {error}. "
        "Make that object inside the function; one that run returns stays there as a handle."
    )
