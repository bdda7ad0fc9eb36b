"""An op is one declaration: a name, a kernel, a form, a shape rule and a gradient."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal, NamedTuple, NoReturn

import numpy as np

from pdev_core.base.shipping import ship
from pdev_core.model import forms, rules
from pdev_core.model.forms import Form
from pdev_core.model.gradients import Gradient
from pdev_core.model.groups import Group
from pdev_core.model.link import AMONG_ALL
from pdev_core.model.names import is_plugin
from pdev_core.model.values import Spec

# An op's role says how its kernel is called. Saved graphs hold these names.
COMPUTE: Final = "compute"  # It takes arrays, and returns one or several.
COLLECTIVE: Final = "collective"  # The same, but it takes the group's link first.
WRITE: Final = "write"  # It changes its first input, which a failure leaves as it was.
REPLACE: Final = "replace"  # Its result replaces its first input, which it does not get.
# The kernels of these two run in the caller, and take the result's device and the input values.
TRANSFER: Final = "transfer"  # Its rule takes that device and their specs, and gives a spec.
OPEN: Final = "open"  # Its result is a tree of values, which is known only once it has run.
# Only programs have ops in these roles.
SCALAR: Final = "scalar"  # It is Python's arithmetic on float arguments, which the caller does.
NOTE: Final = "note"  # It tells tapes that its results have a custom gradient.
CONTROL: Final = "control"  # It runs the programs in its attributes.
MACRO: Final = "macro"  # It takes the device and tensors, and runs other ops.
WRITES = (WRITE, REPLACE)

LARGE = 1 << 15  # On so many elements of one device, ops are worth fusing.
LONGEST_STRETCH = 128  # So many are fused at most.
FUSED_DTYPES = "?bBhHiIlLqQfdFD"

Attrs = dict[str, Any]
Operands = Sequence[Any]  # These are values, and scalars that travel inside a command.
Sharing = Literal["never", "maybe", "always", "read-only"]


class Shortcut(NamedTuple):
    """A cheaper call that a plan makes in place of a kernel.

    It is `function(*constants, *inputs, out=result)`, or `function(x)` if that gives a view. The
    inputs may have any layout, and `out` is in C order.
    """

    function: Callable[..., Any]
    attrs: dict[str, Any] | None = None  # the function's keyword arguments
    constants: tuple[Any, ...] = ()
    is_view: bool = False


class Store(NamedTuple):
    """A write that can be done in place: `ufunc(view, *operands, out=view)`, or a copy."""

    ufunc: Any = None
    path: Sequence[tuple[Op, dict[str, Any]]] = ()  # the ops that lead from the target to the view


@dataclass(eq=False)
class Op:
    """`kernel(*arrays, **attributes)` runs on each device.

    `rule` takes the same arguments, with stand-ins that hold no data, and returns the result's
    `(shape, dtype)`, or a list of them if there are several, or raises what the kernel would. If
    there is no rule, or it returns None, these are unknown until someone asks the devices. A
    collective's rule takes specs, and returns `(shapes, dtype)` with one shape for each device.
    """

    name: str
    kernel: Callable[..., Any]
    form: Form = forms.OPAQUE
    rule: Callable[..., Any] | None = None
    gradient: Gradient | None = None
    role: str = COMPUTE
    # If this is false the rule also runs for inputs of unknown shape, and gets None for them.
    rule_reads_inputs: bool = True
    # How many results, as a function of the number of inputs; None for a single one.
    results: Callable[[int], int] | None = None
    replicated: bool | None = None  # the result's kind, if it does not follow from the inputs'
    shares: Sharing = "never"  # whether NumPy's result is a view of the first input
    scalar: bool = True  # whether NumPy gives a scalar, and not an array, for a 0-d result
    # It estimates the work of an op that costs more than its sizes suggest. It is called as `rule`.
    flops: Callable[..., float] | None = None
    prepare: Callable[[Group], None] | None = None  # It readies a group for this op.
    pickle_attrs: Callable[[Any], bytes] = pickle.dumps
    # Whether libraries may rightly differ by more than rounding, as in an eigenvector's sign.
    has_many_answers: bool = False

    # For a reduction or a scan, the ufunc that joins the results of two stretches of an axis.
    combiner: Any = None
    write_back: Callable[..., None] | None = None  # For a macro that gives a writable view.
    # Whether its kernel may run on lazy arrays, though its form does not suggest it.
    is_fusible: bool = False
    # For a collective that adds margins to its inputs: one that gives those alone, and an op that
    # attaches them. The second can be fused with what reads it, and then copies nothing.
    halves: tuple[Op, Op] | None = None
    # For an op that picks elements: `add_gradient(total, g, *other inputs, **attributes)` adds its
    # first input's gradient into a tensor, and touches only those elements.
    add_gradient: Callable[..., None] | None = None
    # For a collective with results larger than its inputs: it is run again, rather than keep one.
    is_repeated: bool = False
    # For a collective: which devices take part in a call with these attributes.
    reach: Callable[[Attrs], int] = lambda attrs: AMONG_ALL
    # The rest is for traced functions.
    is_bucket: bool = False  # Whether it treats each input by itself, so that calls can be joined.
    may_not_end: bool = False  # Whether the caller must stay, so that it can cancel it.
    is_check: bool = False  # whether it runs even if its result is unused
    has_effect: bool = False  # Whether each run shows, so that none may be merged or folded.
    # `trim(node, live ids)` gives a node without the results that nothing uses.
    trim: Callable[..., Any] | None = None
    # If its attributes hold programs, this traces the op again.
    expand: Callable[..., Any] | None = None
    # When its last input can serve as its result: "if alike" in shape and dtype.
    is_identity: Literal["never", "if alike", "always"] = "never"
    # Whether its result lies in C order. Left out, it is "as inputs", but for a view "unsure".
    c_order: Literal["always", "as inputs", "unsure"] | None = None
    # `shortcut(axes, result, *inputs, **attributes)`, with stand-ins, as a device builds its plan.
    shortcut: Callable[..., Shortcut | None] | None = None
    store: Callable[..., Store | None] | None = None  # A write has it. It takes the attributes.

    @functools.cached_property
    def shipped(self) -> bytes:
        return ship(self.kernel)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.name, self.shipped)


def _in_single(kernel: Callable[..., Any], /, *arrays: Any, **attrs: Any) -> Any:
    widened = [x.astype("f4") if type(x) is np.ndarray else x for x in arrays]
    return kernel(*widened, **attrs).astype("f2")


def quicker_kernel(op: Op, attrs: Attrs, result: Spec) -> Callable[..., Any] | None:
    """BLAS lacks float16. NumPy's own loop sums in float32 too, but is many times slower."""
    is_product = op.form.kind is forms.Kind.CONTRACTION and attrs.get("dtype") is None
    is_on_cpus = not any(map(is_plugin, result.group.leaves))
    is_slow = is_product and is_on_cpus and result.dtype == np.float16
    return functools.partial(_in_single, op.kernel) if is_slow else None


def _received(name: str, shipped: bytes) -> Op:
    return Op(name, pickle.loads(shipped))


OPS: dict[str, Op] = {}


def define(
    name: str,
    kernel: Callable[..., Any],
    form: Form,
    rule: Callable[..., Any] | None = None,
    **properties: Any,
) -> Op:
    """Declare an op, and enter it in the table. Most kinds of form come with a shape rule.

    A name may come again, since an import that ran out of memory is repeated.
    """
    if rule is None and form.kind in rules.USUAL:
        rule = rules.USUAL[form.kind](kernel)
    op = OPS[name] = Op(name, kernel, form, rule, **properties)
    return op


def as_recorded(inputs: int) -> NoReturn:
    """`results`, for an op that has as many as each of its nodes says."""
    raise NotImplementedError
