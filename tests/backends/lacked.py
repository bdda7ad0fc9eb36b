"""A test may skip what a library lacks, but only if docs/reference/device-types.md lists that."""

import contextlib
import re

import pytest

LACKED = re.compile(
    r"(array_api_strict|cupy), on [\w:.]+, lacks ("
    r"the dtype (float16|float128|complex256|[<|][US]\d+|StringDType|datetime64|timedelta64)"
    r"|the ufunc |frexp|histogramdd|bitwise_count|byteswap|a view of |\w+\.reduceat"
    r")"
)


def causes(error):
    """Hypothesis may raise a group."""
    inner = getattr(error, "exceptions", None)
    return [error] if inner is None else [cause for one in inner for cause in causes(one)]


@contextlib.contextmanager
def skipping_what_is_lacked(device):
    try:
        yield
    except Exception as error:
        if all(LACKED.match(str(cause)) for cause in causes(error)):
            with contextlib.suppress(TypeError, NotImplementedError):  # or the next test gets them
                device.synchronize()
            pytest.skip(str(causes(error)[0]))
        raise
