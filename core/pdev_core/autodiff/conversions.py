"""Warning of a gradient that a conversion may have cut, as in `work[:] = u * u`."""

from collections.abc import Iterable, Sequence

import numpy as np

from pdev_core.autodiff.log import Log
from pdev_core.base.sites import warn_at
from pdev_core.base.trees import find
from pdev_core.model.values import Value

_MESSAGE = (
    "a tensor that a gradient passes through is converted to a NumPy array or a number here, and "
    "the target may be computed from that copy, which the tape cannot follow. Make work arrays "
    "with pdev.zeros or np.zeros_like(t), and use NumPy's functions in place of math's. If you "
    "mean a constant, use t.numpy(), t.item() or pdev.stop_gradient(t)."
)


def warn_of_cuts(log: Log, targets: Sequence[Value], sources: Iterable[int]) -> None:
    """What was converted can only come back as a float or a new tensor that no recorded op made."""
    varying = set(sources)
    for node in log.nodes:
        if not varying.isdisjoint(node.tracked):
            varying.update(x.id for x in node.results)
    needed = {x.id for x in targets}
    returns = [x.id for x in targets if x.id not in varying]  # When constants came in.
    for node in reversed(log.nodes):
        if not needed.isdisjoint(x.id for x in node.results):
            needed.update(node.tracked)
            for x in [*node.inputs, *find(node.attrs, (float, np.inexact, np.ndarray))]:
                if isinstance(x, (float, complex, np.inexact, np.ndarray)):
                    returns.append(node.results[0].id)
                elif hasattr(x, "spec") and x.id not in varying:
                    returns.append(x.id)
    latest, cuttable = max(returns, default=0), varying - {x.id for x in targets}
    cuts = [x for x in log.conversions if x.id in cuttable and x.before < latest]
    cuts = [x for x in cuts if not (x.is_spelled_out and x.id in needed)]
    for site in dict.fromkeys(cut.site for cut in cuts):
        warn_at(UserWarning(_MESSAGE), site)
