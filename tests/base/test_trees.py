"""Nodes that carry static data."""

import numpy as np
import pytest

import parallel_device as pdev
from helpers import assert_same
from pdev_core.base import trees


class Scaled:
    def __init__(self, values, power):
        self.values, self.power = values, power


trees.register(
    Scaled,
    trees.NodeType(
        keys=lambda _: ["values"],
        children=lambda x: [x.values],
        rebuild=lambda x, children: Scaled(*children, x.power),
        static=lambda x: x.power,
    ),
)


def test_static_data_is_kept_and_is_no_leaf(device):
    gathered = device.gather(device.shard({"a": Scaled(np.arange(3.0), 2)}))["a"]
    assert_same(gathered.values, np.arange(3.0))
    assert gathered.power == 2
    gradient = pdev.grad(lambda x: np.sum(x.values**x.power))(Scaled(np.arange(3.0), 3))
    assert_same(gradient.values, 3 * np.arange(3.0) ** 2)


def test_trees_match_only_if_their_static_data_does():
    assert pdev.tree_map(max, Scaled(1, 2), Scaled(5, 2)).values == 5
    with pytest.raises(ValueError, match="Scaled of 1 for 2 and a Scaled of 1 for 3"):
        pdev.tree_map(max, Scaled(1, 2), Scaled(5, 3))


def test_a_trace_serves_only_its_own_static_data(device):
    raised, x = pdev.function(lambda x: x.values**x.power), device.replicate(3)
    assert [int(raised(Scaled(x, power))) for power in (2, 3, 2)] == [9, 27, 9]


def test_a_dict_with_an_order_or_attributes_of_its_own_keeps_each_value_under_its_key():
    class Sorted(dict):
        values = None

        def __iter__(self):
            return iter(sorted(self.keys()))

    assert pdev.tree_map(lambda x: -x, Sorted(b=1, a=2)) == {"b": -1, "a": -2}
