"""Pickling for what may hold functions and classes from a notebook."""

from typing import Any

import cloudpickle


def ship(value: Any) -> bytes:
    payload: bytes = cloudpickle.dumps(value)
    return payload
