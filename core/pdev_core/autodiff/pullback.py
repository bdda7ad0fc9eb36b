"""A rule's way to differentiate other ops, in place of a formula of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pdev_core.autodiff.backward import Backward
from pdev_core.autodiff.log import Log
from pdev_core.eager.moves import identity, per_device
from pdev_core.eager.recording import active_logs, read, set_logs
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.values import Value

Seeds = list[tuple[Value, Value]]  # Each result, with its gradient.


def _logged(fn: Callable[..., Any], sources: Sequence[Tensor], upstream: Any) -> tuple[Log, Seeds]:
    log, outer = Log(watches_variables=False), active_logs()
    for source in sources:
        log.watch(source, read(source))
    set_logs((*outer, log))
    try:
        results = fn(*sources)
    finally:
        set_logs(outer)
    ys, gs = [x if isinstance(x, (tuple, list)) else [x] for x in (results, upstream)]
    return log, [(read(y), read(g)) for y, g in zip(ys, gs, strict=True) if g is not None]


def _differentiated(
    sources: Sequence[Tensor], log: Log, pairs: Seeds, unsummed: Iterable[int] = ()
) -> list[Any]:
    ids = [x._value.id for x in sources]
    backward = Backward(log.nodes, ids)
    for pair in pairs:
        backward.seed(*pair)
    found = backward.run([ids[place] for place in unsummed])
    return [wrap(found[id]) if id in found else None for id in ids]


def pullback(fn: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any) -> list[Any]:
    """The inputs' gradients through `fn`, an equivalent of its op made of other ops.

    As a rule must, it gives each device its own part where any value is per-device.
    """
    sources = [identity(x) for x in inputs]
    log, pairs = _logged(fn, sources, upstream)
    local = not all(x.spec.replicated for pair in pairs for x in pair)
    if local and any(x.replicated and x.device._group.parallel for x in sources):
        return pullback(fn, per_device(list(inputs)), upstream)
    return _differentiated(sources, log, pairs)


def exact_pullback(
    fn: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any, unsummed: Iterable[int]
) -> list[Any]:
    """The same for an exact rule, whose `fn` may have collectives. A replicated input gets a whole
    gradient, or at the places `unsummed` perhaps its parts."""
    sources = [identity(x) for x in inputs]
    return _differentiated(sources, *_logged(fn, sources, upstream), unsummed)
