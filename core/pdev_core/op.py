"""An op is one declaration: a name, a kernel, a shape rule and a gradient."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pdev_core.runtime.member import COMPUTE
from pdev_core.runtime.shipping import ship

if TYPE_CHECKING:
    from pdev_core.runtime.groups import Group

# The role of an op between devices. Its kernel runs in the caller, on the result's device and the
# input values, and its rule takes that device and their specs, and gives the result's spec.
TRANSFER = "transfer"

Sharing = Literal["never", "maybe", "always", "read-only"]


@dataclass(eq=False)
class Op:
    """`kernel(*arrays, **attributes)` runs on each device.

    `rule` takes the same arguments, with stand-ins that hold no data, and returns the result's
    `(shape, dtype)`, or a list of them if there are several, or raises what the kernel would. If
    there is no rule, or it returns None, these are unknown until someone asks the devices. A
    collective's rule takes specs, and returns `(shapes, dtype)` with one shape for each device.
    """

    name: str
    kernel: Callable[..., Any]
    rule: Callable[..., Any] | None = None
    gradient: Any = None  # see autodiff/rules.py
    role: str = COMPUTE
    # How many results, as a function of the number of inputs; None for a single one.
    results: Callable[[int], int] | None = None
    replicated: bool | None = None  # the result's kind, if it does not follow from the inputs'
    shares: Sharing = "never"  # whether NumPy's result is a view of the first input
    scalar: bool = True  # whether NumPy gives a scalar, and not an array, for a 0-d result
    is_check: bool = False  # whether a traced function runs it even if its result is unused
    flops: Callable[..., float] | None = None  # where they outgrow the sizes; called as `rule` is
    prepare: Callable[[Group], None] | None = None  # readies a group for this op
    expand: Callable[..., Any] | None = None  # traces it again, if its attributes hold programs
    pickle_attrs: Callable[[Any], bytes] = pickle.dumps

    @functools.cached_property
    def shipped(self) -> bytes:
        return ship(self.kernel)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.name, self.shipped)


def _received(name: str, shipped: bytes) -> Op:
    return Op(name, pickle.loads(shipped))


OPS: dict[str, Op] = {}


def define(name: str, kernel: Callable[..., Any], rule: Any = None, **properties: Any) -> Op:
    """Declare an op, and enter it in the table."""
    if name in OPS:
        raise ValueError(f"there is already an op named {name!r}")
    op = OPS[name] = Op(name, kernel, rule, **properties)
    return op
