"""Random numbers on the devices."""

from pdev_core.ops.random.generator import Generator, default_rng

__all__ = ["Generator", "default_rng"]

Generator.__module__ = __name__
