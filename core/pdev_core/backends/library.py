"""The array library of this worker, and the way between its memory and the host's."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, DType
from pdev_core.base.errors import PlacementError

_MOVE_IT = "Move the tensor to the host or to cpu devices first, with t.to_device."


class Library:
    def open(self, device: str, kind: Any, module: str) -> None:
        self.device, self.kind, self.name = device, kind, module
        # Then it has NumPy's names, dtypes and views, and its arrays can be written in place.
        self.like_numpy: bool = getattr(kind, "like_numpy", False)
        try:
            self.xp = importlib.import_module(self.name)
        except Exception as error:  # such as an OSError, for a missing shared library
            raise ImportError(
                f"{device} cannot import {self.name}. Repair its installation: {error}"
            ) from error
        if self.name == "jax.numpy":  # which otherwise has none of NumPy's default dtypes
            importlib.import_module("jax").config.update("jax_enable_x64", True)
        if not (self.like_numpy or hasattr(self.xp, "__array_namespace_info__")):
            raise PlacementError(
                f"{device} cannot use {self.name}, which is not an Array API namespace of version "
                "2023.12 or later. Register the library's own, or array_api_compat's for it."
            )
        chosen = kind.select(index_of(device)) if hasattr(kind, "select") else None
        self.where = {} if chosen is None else {"device": chosen}
        sample = self.xp.zeros((), **self.where)
        self.array_type = type(sample)
        if not self.like_numpy:
            self.where = {"device": sample.device}
        self._dtypes = self._find_dtypes()
        self._numpy_dtypes = {theirs: ours for ours, theirs in self._dtypes.items()}
        self._check_hooks(sample)

    def _check_hooks(self, sample: Any) -> None:
        """A mistake in them would otherwise show at some later op, far from its cause."""
        sent = np.array([True, False])
        if self.like_numpy and not all(hasattr(sample, name) for name in ("flags", "base", "copy")):
            mistake = "`like_numpy` is true, but its arrays lack NumPy's `flags`, `base` or `copy`"
        elif not isinstance(native := self.from_host(sent), self.array_type):
            mistake = f"`from_host` must give the library's array, not {type(native).__name__}"
        elif not np.array_equal(back := self.to_host(native), sent):
            mistake = f"`to_host` must give what `from_host` took, {sent!r}, not {back!r}"
        else:
            return
        raise PlacementError(
            f"{self.device} cannot use {self.name} as it is registered: {mistake}."
        )

    def _find_dtypes(self) -> dict[DType, Any]:
        """For each of NumPy's dtypes, what an array of the library gives as its own."""
        if self.like_numpy:
            return {np.dtype(code): np.dtype(code) for code in "?bhilBHILefdFD"}
        names = {*self.xp.__array_namespace_info__().dtypes(**self.where)}
        # The standard leaves float16 out. PyTorch lists none of the others, but can hold them.
        unlisted = ["float16", "uint16", "uint32", "uint64"] if "int64" in names else []
        names.update(name for name in unlisted if hasattr(self.xp, name))
        return {
            np.dtype(name): self.xp.zeros((), dtype=getattr(self.xp, name), **self.where).dtype
            for name in sorted(names)
        }

    def lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{self.name}, on {self.device}, lacks {what}. {_MOVE_IT}")

    def dtype(self, dtype: DType) -> Any:
        if dtype not in self._dtypes:
            raise TypeError(
                f"{self.name}, on {self.device}, lacks the dtype {dtype}. Convert to one of "
                f"{', '.join(map(str, self._dtypes))}, or keep this tensor on cpu devices."
            )
        return self._dtypes[dtype]

    def has(self, dtype: DType) -> bool:
        return dtype in self._dtypes

    def is_native(self, x: Any) -> bool:
        """NumPy's own arrays count as the host's, even if the library is NumPy."""
        return isinstance(x, self.array_type) and not isinstance(x, np.ndarray)

    def numpy_dtype(self, native: Any) -> DType:
        return native.dtype if self.like_numpy else self._numpy_dtypes[native.dtype]

    def from_host(self, array: Array) -> Any:
        """A copy in the library."""
        self.dtype(array.dtype)
        own = np.array(array, order="C")
        if hasattr(self.kind, "from_host"):
            return self.kind.from_host(own)
        return self.xp.asarray(self.xp.from_dlpack(own), **self.where)

    def to_host(self, native: Any) -> Array:
        """A copy on the host."""
        if hasattr(self.kind, "to_host"):
            return np.array(self.kind.to_host(native))
        # Copied by the library, since PyTorch will not export a conjugate that it has put off.
        return np.require(np.from_dlpack(self.copy(native), device="cpu"), None, ["C", "W"])

    def copy(self, native: Any) -> Any:
        return native.copy() if self.like_numpy else self.xp.asarray(native, copy=True)

    def wire(self) -> Any:
        """What carries arrays between distinct devices of this type, if anything does."""
        return self.kind._wire() if hasattr(self.kind, "_wire") else None

    def synchronize(self) -> None:
        if hasattr(self.kind, "synchronize"):
            self.kind.synchronize()


def index_of(device: str) -> int:
    """`gpu:1.2` is a further worker on the device of index 1."""
    return int(device.partition(":")[2].partition(".")[0])


library = Library()
