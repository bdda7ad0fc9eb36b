"""Sharded tensors where a newcomer would pass an array, and what they are then told."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from kernel_tools import shown
from matplotlib.figure import Figure

import parallel_device as pdev

USES = {
    "plot": lambda x: Figure().subplots().plot(x),
    "plot of two": lambda x: Figure().subplots().plot(x, x),
    "hist": lambda x: Figure().subplots().hist(x),
    "scatter": lambda x: Figure().subplots().scatter(x, x),
    "imshow": lambda x: Figure().subplots().imshow(x[:, None]),
    "series": pd.Series,
    "frame": lambda x: pd.DataFrame({"x": x}),
}


@pytest.mark.parametrize("length", [6, 7])
@pytest.mark.parametrize("name", USES)
def test_the_error_names_gather(device, name, length):
    with pytest.raises(pdev.DivergenceError, match=r"device\.gather"):
        USES[name](device.shard(np.arange(float(length))))


def test_a_mean_of_each_shard_says_how_to_get_the_whole(device):
    x = device.shard(np.arange(7.0))
    with pytest.raises(pdev.DivergenceError, match=r"global_mean\(x\) in place of x.mean\(\)"):
        float(x.mean())
    assert "global_mean(x)" in shown(x.mean()) and "global_mean(x)" in repr(x.mean())
    assert "global_mean" not in shown(x) and "a part on each of 2 devices" in shown(x)


@dataclasses.dataclass(frozen=True)
class Stored:
    """A dataclass that converts to an array, as `zarr.Array` is."""

    length: int

    def __array__(self, dtype=None, copy=None):
        return np.arange(self.length, dtype=dtype)


def test_what_converts_to_an_array_is_a_leaf(device, tmp_path):
    assert device.gather(device.shard({"z": Stored(4)}))["z"].tolist() == [0, 1, 2, 3]
    assert pdev.function(lambda a: pdev.asarray(a) + 1)(Stored(2)).tolist() == [1, 2]
    pdev.save(tmp_path, {"z": Stored(2)})
    assert pdev.load(tmp_path)["z"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("leaf", "named"), [(object(), "object"), (np.zeros(2, "i4,f4"), "f0"), ({1}, "set")]
)
def test_what_does_not_fit_is_named_with_its_path(device, leaf, named):
    with pytest.raises(TypeError, match=rf"{named}.*\['layers'\]\[1\]"):
        device.shard({"layers": (np.ones(2), leaf)})
