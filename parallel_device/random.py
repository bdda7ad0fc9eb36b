"""Random numbers on the devices."""

from pdev_core.numpy_api.random import Generator, default_rng

__all__ = ["Generator", "default_rng"]

Generator.__module__ = __name__
