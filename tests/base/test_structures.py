"""Nested structures, and what counts as a leaf."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest

import parallel_device as pdev
from helpers import arrays, assert_same, check, parts_of


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclass(frozen=True)
class Layer:
    weights: Any
    bias: Any = None


def build(a, b, c):
    return {"z": (a, None), "a": [Pair(b, ()), Layer(c)]}


def leaves(tree):
    """Undo `build`, and assert that every container kept its type."""
    assert list(tree) == ["z", "a"]
    (a, nothing), (pair, layer) = tree["z"], tree["a"]
    assert [type(x) for x in (tree["z"], tree["a"], pair, layer)] == [tuple, list, Pair, Layer]
    assert (nothing, pair.right, layer.bias) == (None, (), None)
    return a, pair.left, layer.weights


FIRST = parts_of([(5,), (3, 2), (1, 4)])
SECOND = parts_of([(5,), (3, 2), (1, 4)], seed=1)


def test_pack_and_unpack(device):
    tree = device.pack([build(*FIRST), build(*SECOND)])
    for t, first, second in zip(leaves(tree), FIRST, SECOND):
        check(device, t, [first, second])
    for part, expected in zip(device.unpack(tree), [FIRST, SECOND], strict=True):
        for actual, value in zip(leaves(part), expected):
            assert_same(actual, value)


def test_shard_and_gather(device):
    tree = device.shard(build(*FIRST))
    for t, whole, value in zip(leaves(tree), leaves(device.gather(tree)), FIRST):
        check(device, t, np.array_split(value, 2))
        assert_same(whole, value)


def test_replicate(device):
    for t, value in zip(leaves(device.replicate(build(*FIRST))), FIRST):
        check(device, t, value)


def test_tree_map():
    result = pdev.tree_map(np.subtract, build(*FIRST), build(*SECOND))
    for actual, first, second in zip(leaves(result), FIRST, SECOND):
        assert_same(actual, first - second)
    shapes = pdev.tree_map(np.shape, {"array": [[1, 2], [3, 4]], "tuple": (1, 2)})
    assert shapes == {"array": (2, 2), "tuple": ((), ())}


def test_none_is_an_empty_structure(device):
    assert device.pack([None, None]) is None
    for call in (device.shard, device.gather, device.replicate, pdev.all_reduce):
        assert call(None) is None
    assert pdev.tree_map(pytest.fail, None) is None


@pytest.mark.parametrize("value", [[1, 2, 3], [[1, 2.5], [3, 4]], ["a", "bc"], [True]], ids=str)
def test_a_list_of_plain_values_is_one_array(device, value):
    check(device, device.replicate(value), np.array(value))
    check(device, device.shard({"x": value})["x"], np.array_split(value, 2))
    check(device, device.pack([value, value[::-1]]), arrays(value, value[::-1]))


def test_a_list_of_arrays_is_a_structure(device):
    result = device.replicate([np.arange(2), 2.5])
    assert type(result) is list
    check(device, result[0], np.arange(2))
    check(device, result[1], 2.5)


def test_dicts_match_by_key(device):
    tree = device.pack([{"a": 1, "b": 10}, {"b": 20, "a": 2}])
    check(device, tree["a"], [1, 2])
    check(device, tree["b"], [10, 20])


def test_tree_map_refuses_structures_that_differ():
    with pytest.raises(ValueError):
        pdev.tree_map(np.add, {"a": 1}, {"b": 1})


def test_any_other_object_becomes_a_handle(device):
    objects = [SimpleNamespace(depth=1), SimpleNamespace(depth=2)]
    assert device.unpack(device.pack(objects)) == objects
    assert device.unpack(device.replicate(objects[1])) == [objects[1]] * 2


@pytest.mark.parametrize(
    ("collective", "serial"),
    [
        (pdev.all_reduce, lambda a, b: a + b),
        (pdev.all_gather, lambda a, b: np.stack([a, b])),
        (pdev.reduce_scatter, lambda a, b: np.array_split(a + b, 2)),
        (lambda tree: pdev.broadcast(tree, root=1), lambda a, b: b),
        (pdev.shift, lambda a, b: [b, a]),
        (pdev.prefix_reduce, lambda a, b: [a, a + b]),
        (pdev.global_mean, lambda a, b: np.mean([a, b])),
        (pdev.global_argmax, lambda a, b: np.argmax([a, b])),
    ],
)
def test_collectives_keep_the_structure(device, collective, serial):
    result = collective(device.pack([build(*FIRST), build(*SECOND)]))
    for t, first, second in zip(leaves(result), FIRST, SECOND):
        check(device, t, serial(first, second))


def test_times_that_are_packed_with_no_unit_get_the_finest(device):
    packed = device.pack([np.timedelta64(1, "D"), np.timedelta64(1, "h")], dtype="m8")
    assert packed.dtype == "m8[h]"
    assert device.gather(packed.astype(int)).tolist() == [24, 1]
