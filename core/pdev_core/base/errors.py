"""The library's own errors, sorted by what the caller does next."""


class Error(Exception):
    """The base of every error that is the library's own."""


class PlacementError(Error):
    """A value is not on the device where it is needed, or that device is closed."""


class DivergenceError(Error):
    """One value was needed, and each device has its own."""


class CollectiveError(Error):
    """The devices did not all make the same call."""


class DeviceLostError(Error):
    """A worker has ended, or a value was lost with one."""


class GradientError(Error):
    """The gradient that was asked for does not exist, or would be misleading."""


class TraceError(Error):
    """A function did something that cannot be traced."""


class CheckpointError(Error):
    """A checkpoint or saved graph cannot be written or read as asked."""


class ClusterError(Error):
    """A cluster cannot be started or reached."""


class GatherWarning(UserWarning):
    """A call had no rule for a large global array, and copied it whole to every device."""
