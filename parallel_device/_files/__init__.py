"""Global arrays in the files that people have: .npy, zarr, HDF5 and safetensors."""

from parallel_device._files.reading import read
from parallel_device._files.writing import write

__all__ = ["read", "write"]
