"""Inputs that share memory with each other, or with a captured tensor.

A trace gives each input a stand-in that is related to no other, and so serves any tensors. That is
wrong where a write or a gradient must pass between two that overlap. Such inputs are *aliased*. The
function is then traced again with the tensors themselves, for calls that pass the same memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pdev_core.eager.aliasing.views import View, path_to, root_of
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.variable import Variable
from pdev_core.tracing.python_state.signature import Identity


def aliased_places(
    inputs: Sequence[Any],
    captured: Sequence[Tensor],
    written: Collection[int],
    differentiated: Collection[int],
) -> set[int]:
    """The last two have places among the inputs, and then the captured tensors."""
    everything = [*inputs, *captured]
    roots = {id(x): root_of(x) for x in everything if isinstance(x, Tensor)}
    members = Counter(map(id, roots.values()))
    shared_roots = set()
    for place in (*written, *differentiated):
        root = roots[id(everything[place])]
        # A tape watches a variable as it reads any view of it, which a stand-in would hide.
        is_watched = place in differentiated and isinstance(root, Variable) and root.trainable
        if members[id(root)] > 1 or (is_watched and type(everything[place]) is View):
            shared_roots.add(id(root))
    reached = set(map(id, captured))
    return {
        place
        for place, x in enumerate(inputs)
        if id(x) in reached or (id(x) in roots and id(roots[id(x)]) in shared_roots)
    }


def _memory_of(tensor: Tensor) -> list[Any]:
    root, path = path_to(tensor)
    steps = [(op, op.pickle_attrs(attrs), *map(Identity, rest)) for op, rest, attrs in path]
    return [Identity(root), *steps]


def shows_same_memory(place: int, tensor: Tensor) -> Callable[[Sequence[Any]], bool]:
    """A condition on a call's inputs. A slice that is cut anew for each call passes it."""
    memory = _memory_of(tensor)
    return lambda inputs: inputs[place] is tensor or _memory_of(inputs[place]) == memory
