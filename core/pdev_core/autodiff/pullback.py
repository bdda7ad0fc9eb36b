"""A rule's way to differentiate other ops, in place of a formula of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pdev_core.autodiff.backward import Backward, Seeds
from pdev_core.autodiff.log import Log
from pdev_core.eager.moves import identity, per_device
from pdev_core.eager.recording import active_logs, read, set_logs
from pdev_core.eager.tensor import Tensor, wrap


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


def pullback(
    fn: Callable[..., Any],
    inputs: Sequence[Tensor],
    upstream: Any,
    exact: bool = False,
    unsummed: Iterable[int] = (),
) -> list[Any]:
    """The inputs' gradients through `fn`, an equivalent of its op made of other ops.

    As a rule must, it gives each device its own part where any value is per-device. For an `exact`
    rule, `fn` may have collectives, and a replicated input gets a whole gradient, or at the places
    `unsummed` perhaps its parts.
    """
    sources = [identity(x) for x in inputs]
    log, seeds = _logged(fn, sources, upstream)
    local = not (exact or all(x.spec.replicated for pair in seeds for x in pair))
    if local and any(x.replicated and x.device._group.parallel for x in sources):
        return pullback(fn, per_device(list(inputs)), upstream)
    ids = [x._value.id for x in sources]
    found = Backward(log.nodes, ids).run(seeds, [ids[place] for place in unsummed])
    return [wrap(found[id]) if id in found else None for id in ids]
