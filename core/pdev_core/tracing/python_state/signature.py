"""What makes two calls the same to a trace, and which parts of a call are its inputs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import as_array
from pdev_core.base.trees import containers, find, strays
from pdev_core.eager.aliasing.views import View, root_of
from pdev_core.eager.dispatch import host_value
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray, local_of
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Traced
from pdev_core.tracing.capture.trace import stored_value

FLOATS = frozenset([float, np.float16, np.float32, np.float64, np.longdouble])
_SIMPLE = frozenset([int, bool, str, bytes, type(None)])


class Identity:
    """An object in a signature, which it keeps alive so that no other can take its id."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: Any) -> bool:
        return type(other) is Identity and other.value is self.value


class _Equality:
    """An object that cannot be hashed, as it was."""

    def __init__(self, value: Any) -> None:
        self._original, self._snapshot = value, copy.copy(value)
        # `==` would take two variables with equal values for the same.
        self._tensors = list(map(Identity, find(getattr(value, "__dict__", None), ON_DEVICES)))

    def __hash__(self) -> int:
        return hash(type(self._snapshot))

    def __eq__(self, other: Any) -> bool:
        if type(other) is not _Equality or type(other._snapshot) is not type(self._snapshot):
            return False
        try:
            return self._tensors == other._tensors and bool(self._snapshot == other._snapshot)
        except Exception:  # it holds arrays or tensors, and different ones
            return False


def _is_array(x: Any) -> bool:
    return hasattr(type(x), "__array__") and not isinstance(x, (np.generic, Scalar))


def scan(x: Any, key: list[Any], inputs: list[Any]) -> None:
    """Add an argument's part of the signature to `key`, and its run-time inputs to `inputs`."""
    kind = type(x)
    if isinstance(x, Tensor):
        value = x._value
        if value.spec.shapes is None:
            x.shapes  # noqa: B018 (waits for them)
        role = x.trainable if x._fixed_kind else kind is View and "view"  # type: ignore[attr-defined]
        key += value.spec, value.device._serial, x._fixed_kind, role
        inputs.append(x)
    elif kind in FLOATS:
        key.append(kind)
        inputs.append(x)
    elif kind in _SIMPLE:
        key += kind, x
    elif (node := containers.node_type(x)) is not None:
        key += kind, node.static(x), tuple(node.keys(x))
        if isinstance(x, dict):  # Equal keys, such as 1 and 1.0, may give other results.
            key += map(type, x)
        if node.static is not type:  # So may equal settings.
            key += map(type, containers.leaves(node.settings(x)))
            for name, stray in strays(x).items():
                key += name, repr(stray) if is_plain(stray) else Identity(stray)
        for item in node.children(x):
            scan(item, key, inputs)
    elif _is_array(x):
        array = as_array(x)
        key += np.ndarray, array.shape, array.dtype
        inputs.append(x)
    elif isinstance(x, (complex, np.generic)):  # equal ones may differ in a sign, or in a unit
        key += kind, repr(x)
    else:
        key += kind, x if isinstance(x, Hashable) else _Equality(x)


def is_input(x: Any) -> bool:
    return isinstance(x, ON_DEVICES) or type(x) in FLOATS


def with_inputs(x: Any, inputs: Iterator[Any]) -> Any:
    """An argument with others in place of the inputs that `scan` found."""
    if is_input(x) and not isinstance(x, GlobalArray):
        return next(inputs)
    children = containers.children(x)
    if children is None:
        return next(inputs) if _is_array(x) else x
    changed = {name: with_inputs(child, inputs) for name, child in children.items()}
    is_same = all(changed[name] is children[name] for name in changed)
    return x if is_same else containers.rebuild(x, changed)


def on_host(array: Any) -> Tensor:
    """A host array as an input. It is read now."""
    array = as_array(array)
    return wrap(host_value(np.array(array, array.dtype.newbyteorder("="))))


def is_plain(x: Any) -> bool:
    return type(x) in _SIMPLE or isinstance(x, (float, complex, np.generic))


def is_plain_throughout(x: Any) -> bool:
    """Whether it is plain, or a tuple in which nothing can change."""
    return all(map(is_plain_throughout, x)) if type(x) is tuple else is_plain(x)


@functools.lru_cache(1024)
def _is_known_by_identity(kind: Any) -> bool:
    is_a_value = issubclass(kind, (*ON_DEVICES, float, complex, np.generic))
    return not is_a_value and kind not in (int, str, bytes, tuple)


def scan_named(named: Sequence[Any], key: list[Any], inputs: list[Any]) -> None:
    """The same for what global and closure names hold. A guard checks what lies deeper."""
    for x in named:
        kind: Any = type(x)
        if kind is Tensor or kind is float:  # The commonest inputs skip the tests below.
            scan(x, key, inputs)
        elif _is_known_by_identity(kind):
            key.append(id(x))
        elif kind is tuple:
            key.append(repr(x) if all(map(is_plain, x)) else id(x))
        elif is_input(x):
            scan(x, key, inputs)
        else:
            key += kind, repr(x)


def holds_traced(x: Any) -> bool:
    """Whether this is, or contains, something that exists only in a trace."""
    return any(
        isinstance(one, Scalar) or type(stored_value(root_of(one))) is Traced
        for one in map(local_of, find(x, (*ON_DEVICES, Scalar)))
        if isinstance(one, (Tensor, Scalar))  # A graph's template has slots for parts.
    )


def objects_in(arguments: Any) -> list[Any]:
    """The arguments that a signature knows only by equality."""
    return [x for x in containers.leaves(arguments) if not (is_plain(x) or _is_array(x))]
