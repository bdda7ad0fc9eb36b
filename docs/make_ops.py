"""Print docs/reference/ops.md, from the op table. `make docs` runs this."""

import importlib
import textwrap

import parallel_device as pdev
from pdev_core.model.op import OPS, Op
from pdev_core.numpy_api.functions import handled_names

PAGE = """\
# Ops

<!-- `make docs` writes this page from the op table. Edit docs/make_ops.py instead. -->

This page lists the built-in ops. The op of a NumPy function has that function's name without the
leading `numpy.`. The other ops implement operators, indexing, transfers, collectives, `pdev.nn` and
the gradients of other ops. A NumPy function that is not on this page
[still runs on each device](numpy.md#what-waits), but has no shape rule and no gradient.

- **Shape rule.** If an op has one, the shape and dtype of its result are known at once, and a wrong
  input raises at the op's own line. If it has none, or if the data decides the shape, asking for
  them waits for the devices.
- **Gradient.** A tape treats the result of an op marked "zero" as a constant. An op marked "no"
  raises `GradientError` if its result is a float that lies between a source and the target.
  Booleans and integers never need a gradient.

A few functions switch to other ops when they are given tensors. So `linspace`, `full`,
`random.choice` and `random.permutation` are differentiable in their tensor arguments, although the
ops of those names are marked "no".

| op | shape rule | gradient |
| --- | --- | --- |
{rows}

## Functions with no op of their own

These are made of the ops above and have their gradients, or only ask about shapes and dtypes.

{composed}
"""


def gradient_of(op: Op) -> str:
    if op.gradient is None:
        return "no"
    return "yes" if any(op.gradient) else "zero"


def page() -> str:
    for name in ("nn", "random", "linalg", "fft"):  # which declare their ops as they load
        importlib.import_module(f"{pdev.__name__}.{name}")
    rows = [
        f"| `{name}` | {'yes' if op.rule else 'no'} | {gradient_of(op)} |"
        for name, op in sorted(OPS.items())
    ]
    composed = ", ".join(f"`{name}`" for name in sorted(handled_names() - OPS.keys()))
    return PAGE.format(rows="\n".join(rows), composed=textwrap.fill(composed, 100))


if __name__ == "__main__":
    print(page(), end="")
