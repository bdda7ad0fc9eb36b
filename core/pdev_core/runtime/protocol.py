"""What the caller and its workers say to each other.

The caller sends batches of commands. A worker sends back a reply to each request, and reports
failures and warnings as they happen.
"""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, NamedTuple

from pdev_core.base.caches import remember
from pdev_core.base.errstate import ErrorModes
from pdev_core.base.sites import NO_SITE, Site
from pdev_core.runtime import spans

SPIN_SECONDS = 500e-6  # Both sides wait this long before they sleep, since waking a core is slow.

# A command has the role of its op, or one of these.
KEEP: Final = "keep"  # The worker stores what the kernel returns, array or not.
REQUEST: Final = "request"  # The worker sends what the kernel returns to the caller.
PLAN: Final = "plan"  # The kernel takes the worker's member, the ticket and a `PlanCall`.

Route = int | tuple[int, int]  # A group's number, or that and the rank of one of its workers.
Operand = int | tuple[Any]  # A value's id, or a constant in a tuple of its own.
Out = int | tuple[int, ...]  # The ids of the results, or the ticket of a request or a plan.
Message = tuple[
    Literal["ready", "reply", "failure", "spoiled", "warning", "waiting", "observed"],
    *tuple[Any, ...],
]

NO_GROUP = -1  # The route of a question about the worker itself.
FREE = b""  # The code of the command that frees the value `out`.


class Code(NamedTuple):
    """What a command runs. It travels whole, so a new worker needs no table of ops."""

    name: str
    role: str
    kernel: bytes  # A pickled function, or its module and name.
    attrs: bytes | None = None
    modes: ErrorModes | None = None
    activity: str = spans.OP  # What a profile files it under.
    is_call: bool = True  # Whether a profile counts it, or it only serves another command.
    size: int | None = None  # For an op that may fuse, about how many elements it works on.
    huge_operands: int | None = None  # If its result is huge, how many of those are about as large.
    reach: int = 0  # For a collective, which devices take part.

    def encode(self) -> bytes:
        return pickle.dumps(tuple(self))

    @property
    def has_plain_operands(self) -> bool:
        """Whether its command's operands show all the values that it reads."""
        return self.role not in (KEEP, REQUEST, PLAN) or self.size is not None

    def load_kernel(self) -> Any:
        kernel = pickle.loads(self.kernel)
        if type(kernel) is tuple:
            return getattr(importlib.import_module(kernel[0]), kernel[1])
        return kernel


class _Codes(dict[bytes, Code]):
    def __missing__(self, encoded: bytes) -> Code:
        code = Code("free", "", b"") if encoded == FREE else Code(*pickle.loads(encoded))
        return remember(self, encoded, code, len(encoded))


decoded = _Codes().__getitem__


def plain_code(
    name: str, role: str, kernel: Callable[..., Any], activity: str = spans.OP, **fields: Any
) -> bytes:
    """The code of a command that is no op. It goes by name, so a module can make it as it loads."""
    by_name = pickle.dumps((kernel.__module__, kernel.__name__))
    return Code(name, role, by_name, activity=activity, **fields).encode()


class Command(NamedTuple):
    route: Route
    code: bytes
    out: Out
    operands: Sequence[Any] = ()  # Each is an `Operand`, but a plan has the fields of a `PlanCall`.
    site: Site = NO_SITE


# A command as it is queued and sent. A named tuple takes six times as long to pickle.
Packed = tuple[Route, bytes, Out, Sequence[Any], Site]


class Warned(NamedTuple):
    """A warning that a worker reports."""

    text: str
    category: bytes
    site: Site
    module: str | None  # It is None where the caller has seen the site's file for itself.
    command_filters: int  # The site of a plan's op has only those from inside the traced function.


class PlanCall(NamedTuple):
    plan: int
    reach: int  # Which devices take part in the plan's collectives, or 0 if it has none.
    is_cancellable: bool
    held: Sequence[int]  # The values that it updates.
    inputs: Sequence[int]
    scalars: Sequence[Any]
    results: Sequence[int]


# This ping only paces the caller, so it does not cut a stretch of ops that is still growing.
MARK = plain_code("mark", REQUEST, bool)


def constants(*items: Any) -> list[Operand]:
    return [(item,) for item in items]
