"""`Variable`: a tensor whose shape, dtype and kind are fixed."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from pdev_core.base.errors import DivergenceError
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.conversion import asarray
from pdev_core.eager.devices import default_device
from pdev_core.eager.global_array import GlobalArray, GlobalVariable, joined
from pdev_core.eager.methods import VariableMethods
from pdev_core.eager.moves import per_device
from pdev_core.eager.placement import as_operand
from pdev_core.eager.recording import active_trace, recording
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.transfer.download import known_spec
from pdev_core.model.devices import HOST
from pdev_core.model.values import Value


class _AnyVariable(type):
    """A global variable counts as one, though it cannot be a tensor."""

    def __instancecheck__(cls, x: object) -> bool:
        return issubclass(type(x), cls) or (cls is Variable and type(x) is GlobalVariable)


class Variable(Tensor, VariableMethods, metaclass=_AnyVariable):
    """A tensor with a fixed shape, dtype and kind, which tapes watch if it is trainable.

    It has the kind of `initial`, unless `replicated=False` makes one independent variable on each
    device. It lies on `initial`'s device, and for a host value where the scope says.
    """

    __slots__ = ("_current", "trainable")
    _fixed_kind = _finds_own_value = True

    def __init__(
        self, initial: Any, trainable: bool = True, replicated: bool | None = None
    ) -> None:
        if (trace := active_trace()) is not None:
            trace.creating_variable()
        initial = as_operand(initial)
        placed = isinstance(initial, Tensor) and initial.device is not HOST
        tensor = asarray(initial, device=initial.device if placed else default_device(), copy=True)
        if replicated and not tensor.replicated:
            raise DivergenceError(
                "a replicated variable cannot start from a per-device value. Pass "
                "pdev.as_replicated(t) or pdev.broadcast(t)."
            )
        if replicated is not None and not replicated:
            tensor = per_device(tensor)
        known_spec(tensor._value)
        self._value, self._views, self.trainable = tensor._value, None, trainable

    def __new__(cls, initial: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x := initial, GlobalArray):
            return super().__new__(cls)
        if args[1:] or "replicated" in kwargs:
            raise ValueError(
                "a variable of a global array is cut as that is, so leave out `replicated`. For a "
                "replicated one, pass device.replicate(x)."
            )
        return joined(Variable(x.local, *args, **kwargs), x.split)

    # This gives the class its signature. A subclass may have other parameters.
    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]

    @property
    def _value(self) -> Value:
        active, value = recording.get(), self._current
        if active is not None:
            if active.trace is not None:
                holder = active.trace.stand_in(self)
                value = value if holder is self else holder._value
            for log in active.logs if self.trainable else ():
                log.watch_variable(self, value)
        return value

    @_value.setter
    def _value(self, value: Value) -> None:
        self._current = value

    def __hash__(self) -> int:
        return id(self)

    def assign(self, value: Any) -> Self:
        """Take a new value of the same shape, or a scalar for every element."""
        value = as_operand(value)
        given = value.shapes if isinstance(value, Tensor) else (np.shape(value),)
        own = self.shapes
        if len(given) != len(own):
            given = given[:1] * len(own)
        if any(shape not in ((), mine) for shape, mine in zip(given, own)):
            raise ValueError(
                f"a variable with shapes {own} cannot take a value with shapes {given}"
            )
        overwrite(self, value)
        return self

    def __copy__(self) -> Variable:
        return Variable(self, self.trainable)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.numpy(), self.trainable)
