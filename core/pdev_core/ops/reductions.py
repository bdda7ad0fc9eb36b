"""Reductions, and other functions along an axis."""

import numpy as np

from pdev_core.ops import rules
from pdev_core.ops.functions import numpy_op

numpy_op(np.sum, rules.reducing)
numpy_op(np.prod, rules.reducing)
numpy_op(np.mean, rules.reducing)
numpy_op(np.var, rules.reducing)
numpy_op(np.std, rules.reducing)
numpy_op(np.max, rules.reducing, aliases=[np.amax])
numpy_op(np.min, rules.reducing, aliases=[np.amin])
numpy_op(np.argmax, rules.reducing)
numpy_op(np.argmin, rules.reducing)
numpy_op(np.any, rules.reducing)
numpy_op(np.all, rules.reducing)

numpy_op(np.cumsum, rules.along_axis)
numpy_op(np.cumprod, rules.along_axis)
numpy_op(np.sort, rules.along_axis)
numpy_op(np.argsort, rules.along_axis)
