"""What a plan is built from. A *register* is an integer that names one array."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from pdev_core.base.arrays import DType, Shape
from pdev_core.base.errstate import ErrorModes
from pdev_core.base.sites import NO_SITE, Site
from pdev_core.model import forms
from pdev_core.model.forms import Axes, Form, Ranks
from pdev_core.model.op import Attrs, Shortcut

# What an instruction does with its function.
SAME = "same"  # nothing: its result is its argument
VIEW = "view"  # function(x) is a view of x
MAYBE_VIEW = "maybe view"  # or else a copy
INTO = "into"  # function(*args, out=result)
CALL = "call"  # function(*args) gives the results, which may be any of its arguments
COLLECTIVE = "collective"  # the same, with the transport first
CONTROL = "control"  # the same, with the transport and the plans of `recipes` first
MUTATE = "mutate"  # function(x, *args) changes x, which is the result
STORE = "store"  # the same for a ufunc, or a copy if None, into the view of x that `path` gives
CALLS = "calls"  # function(arrays) does the instructions of `body`, or else returns False
FUSED = "fused"  # runs `body`, whose registers count from the places of its arguments


@dataclass(eq=False)
class Instruction:
    kind: str
    function: Any
    args: list[Any]  # Each is a register, or a constant in a tuple. Change them with `set_args`.
    outs: list[int]
    attrs: Attrs  # These are its op's. A plan binds those that the function needs.
    form: Form = forms.OPAQUE
    ranks: tuple[Ranks, Ranks] | None = None  # Of the op's inputs and results, if they are known.
    several: bool = False  # whether the function returns a sequence
    name: str = ""
    site: Site = NO_SITE
    modes: ErrorModes | None = None
    shortcut: Callable[..., Shortcut | None] | None = None
    is_built_in: bool = False
    assumed: bool = False
    is_broadcast: bool = False
    in_place: bool = False  # whether its result already exists
    path: Sequence[Any] = ()
    size: int = 0  # In a body, how many elements it works on.
    may_fail: bool = False  # In a body, whether some data makes it raise.
    lent: Collection[int] = ()  # The held inputs that a fused instruction may overwrite.
    recipes: Sequence[Recipe] = ()
    body: list[Instruction] = field(default_factory=list)

    @functools.cached_property
    def reads(self) -> list[int]:
        return [x for x in self.args if type(x) is int]

    @property
    def axes(self) -> Axes | None:
        """These describe the op as it was called, whatever passes have done to `args` since."""
        return self.ranks and self.form.axes(*self.ranks, self.attrs)

    def set_args(self, args: list[Any]) -> None:
        self.args = args
        vars(self).pop("reads", None)

    def rename(self, registers: dict[int, int]) -> None:
        if not registers.keys().isdisjoint(self.reads):
            self.set_args([registers.get(x, x) if type(x) is int else x for x in self.args])


@dataclass(eq=False)
class Recipe:
    instructions: list[Instruction]
    outlines: dict[int, tuple[tuple[Shape, ...] | None, DType | None]]  # scalars have none
    inputs: list[int]
    constants: set[int]  # the inputs that are the same in every call
    floats: set[int]  # the inputs that are Python floats
    outputs: list[int]
    held: list[int]  # positions of inputs that it may change, and that the last outputs replace
    is_transaction: bool
    passes: frozenset[str]
