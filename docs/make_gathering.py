"""Print docs/reference/gathering.md, from the ops' forms and rules. `make docs` runs this."""

import importlib
import inspect
import textwrap
from collections import defaultdict

from numpy.testing.overrides import get_overridable_numpy_array_functions

import parallel_device as pdev
from pdev_collectives.whole.table import RULES, WRITE_RULES
from pdev_core.model.forms import ELEMENTWISE, Kind
from pdev_core.model.op import COLLECTIVE, OPS
from pdev_core.numpy_api.functions import handled_names
from pdev_core.ops.fallback import _ON_HOST

PAGE = """\
# Functions that gather

<!-- `make docs` writes this page from the op table. Edit docs/make_gathering.py instead. -->

A function *gathers* a [global array](global-arrays.md#what-a-call-costs) if each device needs all
of it. The answer is the same, but no time is saved and each device holds the whole array. From
1 MiB it gives a `pdev.GatherWarning`. Ufuncs and `pdev.nn` work in parts.

## Always

{always}

## Depending on the split axis

These work in parts unless they need the split axis whole, as `inv` needs a matrix's two. Then the
array is cut along another axis for the call, as a stack of matrices can be, or else gathered.

{along}

## In parts

{parts}

A few calls of these gather all the same:

- `histogram` with bins that are named by a string, `unique` with an `axis` or of complex numbers,
  and `quantile`, `cov` or `polyfit` with weights;
- `ufunc.reduceat`, writes to `flat`, `pad` with a statistic such as `"mean"`, `intersect1d` with
  `return_indices`, and quantiles, running extremes, `nanmin` and `nanmax` of dates;
- `svd` with `full_matrices=True`, and factorisations of a matrix that is nearly square;
- a Fourier transform of a vector.

## On the host

`save` brings the array to the host a few rows at a time. These bring all of it, with no warning:

{host}

## Made of others

These call other functions, and gather only where those do.

{composed}
"""


def list_of(name: str, handled: set[str]) -> str:
    op = OPS.get(name)
    if name in _ON_HOST.split():
        return "pieces" if name in handled else "host"
    if {name, f"numpy.{name}"} & {*RULES, *WRITE_RULES, "copyto"}:
        return "parts"
    if op is None or op.role == COLLECTIVE:
        return "composed" if name in handled else "always"
    if op.form is ELEMENTWISE or op.form.kind not in (Kind.OPAQUE, Kind.ALONG_AXIS):
        return "parts"
    return "along" if op.form.kind is Kind.ALONG_AXIS else "always"


def page() -> str:
    for name in ("numpy.fft", "numpy.linalg", f"{pdev.__name__}.linalg", f"{pdev.__name__}.fft"):
        importlib.import_module(name)
    lists, handled = defaultdict(set), set(handled_names())
    for function in get_overridable_numpy_array_functions():
        module = function.__module__.removeprefix("numpy")
        if module in ("", ".linalg", ".fft") and hasattr(function, "_implementation"):
            if "like" in inspect.signature(function).parameters:  # It takes no array.
                continue
            name = f"{module}.{function.__name__}".lstrip(".")
            lists[list_of(name, handled)].add(f"`{name}`")
    return PAGE.format(
        **{key: textwrap.fill(", ".join(sorted(names)), 100) for key, names in lists.items()}
    )


if __name__ == "__main__":
    print(page(), end="")
