"""How an op declares its gradient.

`gradient` is a tuple with one rule for each input, or None for an input that the result does not
vary with. A rule is `rule(g, result, *inputs, **attributes)`, is written in ordinary ops, is linear
in the upstream gradient `g`, and returns that input's gradient, or None for zero.

- A tape keeps only the values that its rules name. A parameter that starts with an underscore gets
  a tensor that has a shape, dtype and device, but no data. Inputs may also be Python scalars.
- The engine sums over broadcast axes, casts to the input's dtype, and sums over devices.
- Shapes may differ between devices. `static_shape(x)` gives them as an op's attribute.
- Complex rules take no conjugates: that of `exp` is `g * result`. The engine conjugates what users
  give and get, so that they see the direction of steepest ascent.
- New tensors are made on the op's device. Host arrays would be copied at each call: avoid them.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

Rule = Callable[..., Any]


def unchanged(g: Any, *_: Any, **attrs: Any) -> Any:
    """The gradient rule of an input that is only copied, broadcast or cast."""
    return g


class Joint(NamedTuple):
    """One rule for an op with several results, or any number of inputs.

    It is `rule(gs, results, inputs, wanted, **attributes)`, all lists, and returns a list with one
    gradient for each input. `gs` has None for unused results; `wanted` says which inputs matter.

    Sums over devices are put off for as long as rules are linear and local, so that they end in one
    bucket. A rule that is not, or that crosses devices, sets `exact`, and gets the summed gradient.
    For a replicated input it returns a per-device tensor of parts, or a replicated whole.
    """

    rule: Rule
    exact: bool = False
    # For a rule that reads data only with some attributes, this says whether these are such.
    needs_data: Callable[[dict[str, Any]], bool] | None = None
    # Whether an exact rule can sum for itself. It then gets a whole, or per-device parts, at once.
    sums_parts: bool = False


Gradient = tuple[Rule | None, ...] | Joint


@functools.lru_cache(4096)
def _named(code: types.CodeType, count: int) -> tuple[bool, ...]:
    names = list(code.co_varnames[1 : code.co_argcount])
    if code.co_flags & inspect.CO_VARARGS:
        names += [code.co_varnames[code.co_argcount + code.co_kwonlyargcount]] * count
    return tuple(not name.startswith("_") for name in (names + ["_"] * count)[:count])


def reads(rule: Rule, count: int) -> tuple[bool, ...]:
    """Whether a rule needs the data of each of its first `count` parameters after `g`."""
    if not isinstance(rule, types.FunctionType):
        raise TypeError(
            f"a gradient rule must be a def or a lambda, whose names a tape reads: {rule}"
        )
    return _named(rule.__code__, count)


@functools.lru_cache(4096)
def needs(rules: tuple[Rule | None, ...], *wanted: bool) -> tuple[bool, ...] | None:
    """Whether the rules of the wanted inputs need the result's data, and then each input's.

    None if no gradient passes to any of them.
    """
    named = [reads(rule, 1 + len(wanted)) for rule, want in zip(rules, wanted) if rule and want]
    return tuple(map(any, zip(*named))) if named else None
