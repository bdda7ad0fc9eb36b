"""An argument of the wrong type is named in the error."""

import datetime

import numpy as np
import pytest

import parallel_device as pdev

ONES = np.ones((4, 2))
MISTAKES = [
    ("components", lambda d: pdev.ParallelDevice(2.0)),
    ("components", lambda d: pdev.ParallelDevice(np.array(2.0))),
    ("components", lambda d: pdev.ParallelDevice([0, 1])),
    ("components", lambda d: pdev.ParallelDevice(b"cpu:0")),
    ("components", lambda d: pdev.ParallelDevice(d.shard(ONES))),
    ("timeout", lambda d: pdev.ParallelDevice(2, timeout="5")),
    ("timeout", lambda d: pdev.ParallelDevice(2, timeout=datetime.timedelta(seconds=5))),
    ("timeout", lambda d: pdev.ParallelDevice(2, timeout=ONES)),
    ("timeout", lambda d: pdev.on_device("cpu:0", timeout="5").__enter__()),
    ("threads", lambda d: pdev.ParallelDevice(2, threads=2.0)),
    ("threads", lambda d: pdev.on_device("cpu:0", threads="2").__enter__()),
    ("axis", lambda d: d.shard(ONES, axis=None)),
    ("axis", lambda d: d.gather(d.shard(ONES), axis=1.0)),
    ("dtype", lambda d: d.pack([1, 2], [3, 4])),
    ("map's items", lambda d: d.map(abs, 3)),
    ("n", lambda d: pdev.launch(2.0)),
    ("wait", lambda d: pdev.connect("absent.json", wait="5")),
    ("width", lambda d: pdev.halo(d.shard(ONES), 1.0)),
    ("offset", lambda d: pdev.shift(d.shard(ONES), 1.0)),
    ("root", lambda d: pdev.broadcast(d.shard(ONES), "cpu:0")),
    ("axis", lambda d: pdev.all_gather(d.shard(ONES), 0.0)),
    ("concat_axis", lambda d: pdev.all_to_all(d.shard(ONES), 0, None)),
    ("pairs", lambda d: pdev.permute_devices(d.shard(ONES), [0, 1])),
    ("shape", lambda d: pdev.TensorSpec(3)),
]


@pytest.mark.parametrize(("name", "mistake"), MISTAKES)
def test_the_argument_is_named(device, name, mistake):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        mistake(device)


def test_a_wait_of_nan_is_not_for_ever():
    with pytest.raises(ValueError, match="wait must be"):
        pdev.connect("absent.json", wait=np.nan)


def test_numpys_numbers_are_numbers():
    device = pdev.ParallelDevice(np.array(2), threads=np.int8(1), timeout=np.float32(60))
    assert device.gather(device.shard(ONES, np.array(1)), np.int64(1)).shape == (4, 2)
    assert device.gather(device.device_ids, None).tolist() == [0, 1]
    pdev.ParallelDevice(2)  # the options given last apply
