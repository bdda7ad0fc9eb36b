"""The Array API's Fourier transforms, on each device's array."""

from typing import Any

import numpy as np

from parallel_device._lifting import on_tensors
from pdev_core.eager.conversion import Where as _Where
from pdev_core.eager.tensor import Tensor
from pdev_core.ops import creation

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfftn", "rfft", "rfftfreq", "rfftn",
]  # fmt: skip

fft = on_tensors(np.fft.fft)
fftn = on_tensors(np.fft.fftn)
fftshift = on_tensors(np.fft.fftshift)
hfft = on_tensors(np.fft.hfft)
ifft = on_tensors(np.fft.ifft)
ifftn = on_tensors(np.fft.ifftn)
ifftshift = on_tensors(np.fft.ifftshift)
ihfft = on_tensors(np.fft.ihfft)
irfft = on_tensors(np.fft.irfft)
irfftn = on_tensors(np.fft.irfftn)
rfft = on_tensors(np.fft.rfft)
rfftn = on_tensors(np.fft.rfftn)


def fftfreq(n: Any, /, d: Any = 1.0, *, dtype: Any = None, device: _Where = None) -> Tensor:
    """The frequencies of `fft`'s results, for `n` samples that lie `d` apart."""
    return creation.frequencies(n, d, dtype, device, real=False)


def rfftfreq(n: Any, /, d: Any = 1.0, *, dtype: Any = None, device: _Where = None) -> Tensor:
    """The frequencies of `rfft`'s results, for `n` samples that lie `d` apart."""
    return creation.frequencies(n, d, dtype, device, real=True)
