"""The ops that the core emits by itself, in a backward pass, a transfer or a plan.

They are declared in the layers above, with their gradients. Each declaration sets its name here.
"""

from pdev_core.model.op import Op

add: Op
basic_index: Op
conjugate: Op
copy: Op
eye: Op
fit: Op  # It sums or broadcasts a gradient to a shape, and casts it.
fit_like: Op  # The same, to the shape and dtype of a second input.
ones: Op
ones_like: Op
transpose: Op
write_through_view: Op
zeros: Op
zeros_like: Op

# The collectives.
all_reduce: Op
as_replicated: Op
barrier: Op
broadcast: Op
reduce_scatter: Op
