"""What a device says that it is calling, so that a mismatch is an error and never a hang."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

from pdev_core.base.arrays import DType, Shape
from pdev_core.base.errors import CollectiveError

# What may differ between devices: nothing, the length of one axis, the shape, or the dtype too.
Leeway = int | Literal["shape", "all"] | None


class Call(NamedTuple):
    signature: int  # positive, and equal on devices whose calls match
    text: str
    nbytes: int  # of its arrays


def _fixed_part(shape: Shape, dtype: DType, leeway: Leeway) -> Any:
    if leeway == "all":
        return None
    kind = dtype.kind if dtype.kind in "SU" else str(dtype)  # strings differ in length
    if leeway == "shape":
        return kind
    if leeway is not None:
        axis = normalize_axis_index(leeway, len(shape))
        shape = shape[:axis] + shape[axis + 1 :]
    return kind, shape


@functools.lru_cache(4096)
def describe(
    name: str,
    outlines: tuple[tuple[Shape, DType], ...],
    options: tuple[tuple[str, Any], ...],
    leeway: Leeway,
    paths: tuple[str, ...] = (),
) -> Call:
    """`paths` say where each array lay in the caller's structure."""
    fixed = name, [_fixed_part(*outline, leeway) for outline in outlines], options, paths
    digest = hashlib.blake2b(repr(fixed).encode(), digest_size=7).digest()
    labels = [f"{path}: " for path in paths] or [""] * len(outlines)
    arguments = [f"{label}{dtype} {shape}" for label, (shape, dtype) in zip(labels, outlines)]
    arguments += [f"{key}={value!r}" for key, value in options]
    nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in outlines)
    return Call(1 + int.from_bytes(digest), f"{name}({', '.join(arguments)})", nbytes)


def mismatch(names: Sequence[str], doings: Sequence[str]) -> CollectiveError:
    listing = "".join(f"\n  {name} {doing}" for name, doing in zip(names, doings))
    return CollectiveError(
        f"the devices did not make the same call:{listing}\nEvery device must call the same "
        "collectives in the same order, with the same options, dtypes and shapes. For shards of "
        "different lengths, use the global_* reductions or all_gather(t, axis=0)."
    )
