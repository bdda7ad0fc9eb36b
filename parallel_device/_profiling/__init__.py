"""`pdev.profile`: record where time goes, and say what costs most."""

from parallel_device._profiling.session import Profile, profile

__all__ = ["Profile", "profile"]

Profile.__module__ = "parallel_device"
