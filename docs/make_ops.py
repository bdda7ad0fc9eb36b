"""Print docs/reference/ops.md, from the op table. `make docs` runs this."""

import importlib
import textwrap

import parallel_device as pdev
from pdev_core.op import OPS, Op
from pdev_core.ops.functions import handled_names

PAGE = """\
# Ops

<!-- `make docs` writes this page from the op table. Edit docs/make_ops.py instead. -->

The built-in ops. A NumPy function's op has that function's name, below `numpy`; the rest stand
behind operators, indexing, transfers, collectives, `pdev.nn` and other ops' gradients. A NumPy
function that is not on this page [still runs on each device](numpy.md#what-waits), with no shape
rule and no gradient.

- **Shape rule.** With one, the result's shape and dtype are known at once, and a wrong input raises
  at the op's own line. With none, or where the data decides the shape, asking for them waits for
  the devices.
- **Gradient.** A tape treats an op marked "zero" as constant. With "no", a float result between a
  source and the target raises `GradientError`; booleans and integers never need a gradient.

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
