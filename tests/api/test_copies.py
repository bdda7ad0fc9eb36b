"""What is copied between the caller and the devices."""

import copy
import functools

import numpy as np
import pytest

import parallel_device as pdev


def test_a_deep_copy_of_a_handle_has_objects_of_its_own(device):
    original = device.pack([{1}, {2}])
    duplicate = copy.deepcopy({"seen": original})["seen"]
    device.run(set.add, duplicate, 7)
    assert device.unpack(original) == [{1}, {2}]
    assert device.unpack(duplicate) == [{1, 7}, {2, 7}]


def test_a_copied_function_keeps_its_file_for_tracebacks_and_warnings(device):
    def work():
        import warnings

        warnings.warn("nearly", stacklevel=1)
        return [1 / count for count in range(2)]

    with pytest.warns(match="nearly") as shown, pytest.raises(ZeroDivisionError) as caught:
        device.run(work)
    assert shown[0].filename == __file__
    assert f"In work, at {__file__}:" in caught.value.__notes__[1]
    assert "1 / count for count" in str(caught.value.__cause__)


@pytest.mark.parametrize("size", [3, 100_000])
def test_arrays_that_come_back_inside_objects_are_writable(device, size):
    tensor = device.replicate(np.arange(size))
    [mapped] = device.map(lambda start, array: array[start:], [0], tensor)
    [fetched], _ = device.unpack(device.run(lambda a: () if pdev.device_id() else (a,), tensor))
    for array in (mapped, fetched):
        array += 1
        np.testing.assert_array_equal(array, np.arange(size) + 1)
    np.testing.assert_array_equal(np.asarray(tensor), np.arange(size))


def test_map_warns_of_a_generator_that_items_share_and_not_of_their_own(device):
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match=r"same numbers.*rng\.spawn"):
        device.map(lambda _: rng.random(), range(4))
    expected = [own.random() for own in np.random.default_rng(0).spawn(4)]
    assert device.map(lambda own: own.random(), rng.spawn(4)) == expected


def test_shard_takes_a_range(device):
    assert [part.tolist() for part in device.unpack(device.shard(range(5)))] == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize("in_a_cell", [False, True])
def test_a_cached_function_is_copied_and_still_caches(device, in_a_cell):
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    if in_a_cell:
        fibonacci.__module__ = "__main__"
        fibonacci.__qualname__ = fibonacci.__wrapped__.__qualname__ = "fibonacci"
    assert device.map(fibonacci, [10, 80]) == [55, 23416728348467685]
