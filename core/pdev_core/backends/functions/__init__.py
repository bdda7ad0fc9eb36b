"""NumPy's functions on a `DeviceArray`, where NumPy's own are in C or need its own arrays.

NumPy's rules decide each dtype. The library is asked only for what the Array API standard has,
unless it is `like_numpy`. Importing these modules fills `array.TABLE` and `array.MAKERS`.

A function in the table has NumPy's parameters but for `out`, which the dispatcher handles. It may
return NotImplemented, to leave a call to NumPy's own Python.
"""

from pdev_core.backends.functions import (
    creation,  # noqa: F401
    elementwise,  # noqa: F401
    indexing,  # noqa: F401
    joining,  # noqa: F401
    linalg,  # noqa: F401
    ordering,  # noqa: F401
    products,  # noqa: F401
    quantiles,  # noqa: F401
    reductions,  # noqa: F401
    ufuncs,  # noqa: F401
    views,  # noqa: F401
)
