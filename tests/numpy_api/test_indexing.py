"""Reading by index."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from helpers import arrays, check, check_op, dtypes, forms, groups, parts_of, place, ragged, shapes

MATRICES = parts_of([(4, 3), (3, 3)])


@given(groups, shapes(), dtypes, forms, st.data())
def test_basic_indices(device, shape, dtype, form, data):
    index = data.draw(npst.basic_indices(shape, allow_newaxis=True))
    parts = parts_of([shape] * len(device), dtype)
    check(device, place(device, parts, form)[index], [p[index] for p in parts], exact=True)


@given(groups, shapes(min_dims=1), st.data())
def test_one_index_into_ragged_shards(device, shape, data):
    index = data.draw(npst.basic_indices(shape, allow_newaxis=True))
    parts = parts_of(data.draw(ragged(len(device), shape)))
    check_op(device, operator.getitem, parts, index, may_fail=True)


@given(groups, shapes(min_dims=1, min_side=1), st.data())
def test_each_device_uses_its_own_integer_arrays(device, shape, data):
    indices = [data.draw(npst.integer_array_indices(shape)) for _ in device.pids]
    parts = parts_of([shape] * len(device))
    check_op(device, lambda x, *index: x[index], parts, *map(list, zip(*indices)))


@pytest.mark.parametrize(
    "index",
    [
        np.s_[[2, 0, 2]],
        np.s_[[]],
        np.s_[:, [True, False, True]],
        np.s_[np.array([[0], [2]]), np.array([1, -1])],
        np.s_[[0, 1], None, [2, 0]],
        np.s_[1:, np.int8(1)],
        np.s_[np.array(1)],
        np.s_[True],
        np.s_[1],
        np.s_[100:],
    ],
    ids=str,
)
def test_indices_from_the_host(device, index):
    check_op(device, lambda x: x[index], MATRICES)


@pytest.mark.parametrize(
    "select",
    [
        lambda x, i: x[x > 0],
        lambda x, i: x[x > 9],
        lambda x, i: x[x[:, 0] > 0, 1:],
        lambda x, i: x[x > 0][::-1] + 1,
        lambda x, i: x[i],
        lambda x, i: x[..., i],
        lambda x, i: x[x.argmax(0), np.arange(3)],
    ],
)
def test_tensors_as_indices(device, select):
    check_op(device, select, MATRICES, arrays(2, 0))


def test_tensors_as_a_slices_bounds(device):
    """Eagerly only: a trace needs the result's shape."""
    i = device.pack(arrays(2, 0))
    check(device, device.pack(MATRICES)[i : i + 2], [MATRICES[0][2:4], MATRICES[1][0:2]])


def test_a_per_device_index_into_a_replicated_tensor(device):
    check(device, device.replicate([10, 20, 30])[device.device_ids + 1], [20, 30])


def test_an_index_array_is_read_at_the_call(device):
    index = np.array([0, 2])
    result = device.pack(MATRICES)[index]
    index[:] = 1
    check(device, result, [p[[0, 2]] for p in MATRICES])


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (3, IndexError),  # wrong on the second device alone
        (np.s_[0, 0, 0], IndexError),
        (np.s_[..., ...], IndexError),
        (1.0, IndexError),
        ("name", IndexError),
        (np.s_[:, [True, False]], IndexError),
        (np.s_[::0], ValueError),
    ],
    ids=str,
)
def test_a_wrong_index_raises_at_its_own_line(device, index, error):
    t = device.pack(MATRICES)
    check(device, t[1], [p[1] for p in MATRICES])
    with pytest.raises(error):
        t[index]
    check(device, t, MATRICES)
