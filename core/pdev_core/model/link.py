"""What the core needs of the transport between a group's workers, which collectives provide."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

T = TypeVar("T")

# A command's *reach* has a bit for each kind of collective in it.
AMONG_ALL = 1
AMONG_NEIGHBOURS = 2  # Only the devices before and after this one, in a ring, take part.


class Timed(NamedTuple):
    """A method that a profile times."""

    owner: object
    method: str
    name_of: Callable[..., str] | None  # It names a call from its arguments. A wait has none.


class Link(Protocol):
    """One worker's end. Its peers wait for it in each collective, whatever happens to it."""

    saw_failure: bool  # Whether a peer failed first, which tells a cause from its effects.
    is_last: bool  # Whether no collective of this command follows the one that is due.

    def begin(self) -> None:
        """Say that another collective is due."""

    def attend(self, work: Callable[[], T], reach: int, is_last: bool = True) -> T:
        """Do work that starts with a collective, and tell the waiting peers if it raises."""

    def timed(self) -> list[Timed]: ...
