"""The library's own errors, sorted by what the caller does next."""


class Error(Exception):
    """The base of every error that is the library's own."""

    __module__ = "parallel_device"


class PlacementError(Error):
    """A value is not on the device where it is needed, or that device is closed."""

    __module__ = "parallel_device"


class DivergenceError(Error):
    """One value was needed, and each device has its own."""

    __module__ = "parallel_device"


class CollectiveError(Error):
    """The devices did not all make the same call."""

    __module__ = "parallel_device"


class DeviceLostError(Error):
    """A worker has ended, or a value was lost with one."""

    __module__ = "parallel_device"


class GradientError(Error):
    """The gradient that was asked for does not exist, or would be misleading."""

    __module__ = "parallel_device"
