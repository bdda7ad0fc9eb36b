"""NumPy's functions on a `DeviceArray`, where NumPy's own are in C or need its own arrays.

NumPy's rules decide each dtype. The library is asked only for what the Array API standard has,
unless it is `like_numpy`. Importing these modules fills `array.TABLE` and `array.MAKERS`.
"""

from pdev_core.plugins.functions import (  # noqa: F401
    creation,
    elementwise,
    fourier,
    indexing,
    joining,
    linalg,
    ordering,
    products,
    quantiles,
    reductions,
    ufuncs,
    views,
)
