"""`debug_print`: an op whose kernel prints."""

from __future__ import annotations

import itertools
from typing import Any

from pdev_core.base.trees import Slot, find, substitute
from pdev_core.eager.global_array import GlobalArray
from pdev_core.eager.placement import apply, choose_device
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms
from pdev_core.model.attributes import per_rank
from pdev_core.model.op import define
from pdev_core.model.scalars import Scalar


def _text(*inputs: Any, format: str, arguments: Any, **_: Any) -> str:
    return format.format(*substitute(arguments, Slot, lambda slot: inputs[slot.index]))


def _print(*inputs: Any, prints: bool, **attrs: Any) -> list[Any]:
    if prints:
        print(_text(*inputs, **attrs), flush=True)
    return []


def _rule(*inputs: Any, **attrs: Any) -> list[Any]:
    _text(*inputs, **attrs)  # A wrong format raises at the user's line.
    return []


PRINT = define("debug_print", _print, forms.OPAQUE, _rule, results=lambda _: 0, has_effect=True)


def debug_print(format: str, *args: Any) -> None:
    """Print `format.format(*args)` on the devices, also in each call of a traced function.

    Each device prints its own values. If all are replicated or global, only the first one prints.
    """
    if not isinstance(format, str):
        raise TypeError(
            f'debug_print takes a format first, such as "{{}}", not a {type(format).__name__}'
        )
    args = substitute(args, GlobalArray, lambda x: x._rules.gathered(x, "debug_print"))
    inputs, slots = find(args, (Tensor, Scalar)), map(Slot, itertools.count())
    arguments = substitute(args, (Tensor, Scalar), lambda _: next(slots))
    is_one = all(getattr(x, "replicated", True) for x in inputs)
    prints = per_rank(not (is_one and rank) for rank in range(choose_device(inputs)._group.size))
    apply(PRINT, *inputs, format=format, arguments=arguments, prints=prints)
