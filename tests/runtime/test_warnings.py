"""A device's warning meets the filters that its op ran under."""

import warnings

import numpy as np
import pytest

import parallel_device as pdev


def test_a_filter_around_an_op_holds_after_its_block(device, staged):
    zero = device.shard(np.zeros(4))

    @staged
    def quiet(x):
        with warnings.catch_warnings(action="ignore"):
            return np.log(x)

    assert np.isneginf(device.gather(quiet(zero))).all()
    with warnings.catch_warnings(action="ignore"):
        result = staged(lambda x: 1 / x)(zero)
    assert np.isposinf(device.gather(result)).all()


def test_a_filter_that_raises_holds_after_its_block(device):
    with warnings.catch_warnings(action="ignore"):
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            result = np.log(device.shard(np.zeros(4)))
        with pytest.raises(RuntimeWarning, match="divide by zero"):
            device.gather(result)


def complain():
    warnings.warn("careful", stacklevel=1)


def test_a_filter_by_module(device):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=__name__)
        device.gather(np.log(device.shard(np.zeros(4))))
        device.run(complain)
        device.synchronize()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", module="another")
        pdev.barrier()
        device.run(complain)
        device.synchronize()
    assert "careful" in str(caught[0].message)
