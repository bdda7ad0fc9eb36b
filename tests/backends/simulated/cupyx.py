"""See cupy/__init__.py."""

import numpy as np

pinned = []


def empty_pinned(shape, dtype):
    pinned.append(np.empty(shape, dtype))
    return pinned[-1]


def seterr(*, linalg):
    pass
