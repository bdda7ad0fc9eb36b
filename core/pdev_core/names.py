"""Device names, in our spelling and TensorFlow's."""

import re

HOST_NAME = "host"
MAX_DEVICES = 1024

_WORKER = re.compile(
    r"/?(?:job:localhost/)?(?:replica:0/)?(?:task:0/)?(?:device:)?cpu:([0-9]{1,9})"
)


def canonical(name: str) -> str:
    """`host` or `cpu:N`."""
    if not isinstance(name, str):
        raise TypeError(f"expected a device or a name such as 'cpu:0', not {name!r}")
    lowered = name.strip().lower()
    if lowered == HOST_NAME:
        return HOST_NAME
    match = _WORKER.fullmatch(lowered)
    if match is None or int(match[1]) >= MAX_DEVICES:
        raise ValueError(
            f"unknown device {name!r}: use 'host', or 'cpu:0' to 'cpu:{MAX_DEVICES - 1}'"
        )
    return f"cpu:{int(match[1])}"
