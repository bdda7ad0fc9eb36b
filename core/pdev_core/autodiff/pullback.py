"""A rule's way to differentiate other ops, in place of a formula of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.autodiff.backward import Backward
from pdev_core.autodiff.log import Log
from pdev_core.eager.moves import identity, per_device
from pdev_core.eager.recording import active_logs, read, set_logs
from pdev_core.eager.tensor import Tensor, wrap


def _logged(fn: Callable[..., Any], sources: Sequence[Tensor]) -> tuple[Any, Log]:
    log, outer = Log(watches_variables=False), active_logs()
    for source in sources:
        log.watch(source, read(source))
    set_logs((*outer, log))
    try:
        return fn(*sources), log
    finally:
        set_logs(outer)


def pullback(fn: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any) -> list[Any]:
    """The inputs' gradients through `fn`, an equivalent of its op made of other ops.

    As a rule must, it gives each device its own part where any value is per-device.
    """
    sources = [identity(x) for x in inputs]
    results, log = _logged(fn, sources)
    results, upstream = [x if isinstance(x, (tuple, list)) else [x] for x in (results, upstream)]
    pairs = [(read(x), read(g)) for x, g in zip(results, upstream, strict=True) if g is not None]
    local = not all(x.spec.replicated for pair in pairs for x in pair)
    if local and any(x.replicated and x.device._group.parallel for x in sources):
        return pullback(fn, per_device(list(inputs)), upstream)
    backward = Backward(log.nodes, [x._value.id for x in sources])
    for pair in pairs:
        backward.seed(*pair)
    found = backward.run()
    return [wrap(found[x._value.id]) if x._value.id in found else None for x in sources]
