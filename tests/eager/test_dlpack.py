"""DLPack shares memory on the host, with the one tensor that was asked and its views."""

import gc

import numpy as np
import pytest

import parallel_device as pdev
from helpers import assert_same, check, distinct


def exported(array):
    tensor = pdev.asarray(array)
    return tensor, np.from_dlpack(tensor)


def imported(array):
    return pdev.from_dlpack(array), array


either_way = pytest.mark.parametrize("share", [exported, imported])


@either_way
@pytest.mark.parametrize(
    "write",
    [
        "t[0, 1] = 7",
        "t += 1",
        "t[1:] *= 2",
        "t.T[0] = 0",
        "t.reshape(-1)[4] = 9",
        "t[t > 0] = 0",
        "t[...] = t[::-1]",
        "np.tanh(t + 1, out=t)",
        "t.sort()",
        "np.add.at(t, [0, 0], 1)",
    ],
)
def test_a_write_on_either_side_shows_on_the_other(share, write):
    tensor, array = share(distinct((2, 3)))
    expected, row = distinct((2, 3)), tensor[1]
    for target in (tensor, array, tensor):
        exec(write, {"np": np, "t": target})
        exec(write, {"np": np, "t": expected})
        assert_same(array, expected)
        check("host", tensor, expected)
        check("host", row, expected[1])


@either_way
@pytest.mark.parametrize(
    "keep",
    [
        lambda t: t.copy(),
        lambda t: t.to_device("host"),
        lambda t: t.to_device("cpu:0"),
        lambda t: t.components[0],
        lambda t: t.numpy(),
        lambda t: pdev.from_dlpack(t, copy=True),
        lambda t: np.from_dlpack(t, copy=True),
        lambda t: np.add(t, 0, out=pdev.zeros(3)),
        lambda t: pdev.Variable(np.zeros(3)).assign(t),
        pdev.Variable,
        pdev.stop_gradient,
        pdev.per_device,
        pdev.broadcast,
        lambda t: np.apply_over_axes(lambda same, axis: same, t, 0),
    ],
)
def test_other_tensors_do_not_share(share, keep):
    tensor, array = share(np.ones(3))
    kept = keep(tensor)
    array[0] = 5
    tensor[1] = 6
    assert_same(kept, np.ones(3))
    kept[2] = 7
    assert array.tolist() == [5, 6, 1]


def test_what_came_before_an_export_is_left_alone():
    tensor = pdev.ones(3)
    twin, view = pdev.stop_gradient(tensor), tensor[1:]
    np.from_dlpack(tensor)[:] = 2
    assert (twin.tolist(), view.tolist()) == ([1, 1, 1], [2, 2])


def test_an_export_copies_nothing_and_stays_valid():
    array = np.arange(6.0)
    tensor = pdev.from_dlpack(array)
    assert np.shares_memory(np.from_dlpack(tensor), array)
    made = pdev.arange(6.0)
    first, strided = np.from_dlpack(made), np.from_dlpack(made[::-2])
    assert np.shares_memory(first, strided)
    del made
    gc.collect()
    assert strided.tolist() == [5, 3, 1]


def test_a_variable_stays_in_its_memory():
    variable = pdev.Variable(np.zeros(2))
    array = np.from_dlpack(variable)
    variable.assign([1, 2]).assign_add(1)
    assert array.tolist() == [2, 3]


@either_way
def test_a_tape_keeps_values_as_they_were_read(share):
    tensor, array = share(np.array([1.0, 2.0]))
    with pdev.GradientTape() as tape:
        tape.watch(tensor)
        cubes = np.sum(tensor[::-1] ** 2 * tensor[::-1])
    array[:] = 0
    check("host", tape.gradient(cubes, tensor), np.array([3.0, 12.0]))


@either_way
def test_gradients_pass_through_a_write_to_shared_memory(share):
    (tensor, array), w = share(np.array([1.0, 2.0])), pdev.Variable([2.0, 4.0])
    with pdev.GradientTape() as tape:
        tensor /= w
        total = tensor.sum()
    assert array.tolist() == [0.5, 0.5]
    array[:] = 0
    check("host", tape.gradient(total, w), np.array([-1 / 4, -2 / 16]))


def test_an_import_keeps_strides_and_read_only_memory():
    array = np.asfortranarray(distinct((3, 4), "int8"))[::-1, ::2]
    check("host", pdev.from_dlpack(array), array)
    array.flags.writeable = False
    tensor = pdev.from_dlpack(array)
    with pytest.raises(ValueError, match="read-only"):
        tensor[0] = 0
    pdev.from_dlpack(array, copy=True)[0] = 0
    check("host", tensor, distinct((3, 4), "int8")[::-1, ::2])


def test_workers_get_and_give_copies(device):
    array = np.arange(3.0)
    with device:
        tensor, staying = pdev.from_dlpack(array), pdev.from_dlpack(array, copy=False)
    array[0] = np.from_dlpack(tensor)[1] = 9
    check(device, tensor, np.arange(3.0))
    check("host", staying, array)
    check("cpu:1", pdev.from_dlpack(array, device="cpu:1"), array)
    with pytest.raises(BufferError, match="to_device"):
        np.from_dlpack(tensor, copy=False)
    with pytest.raises(ValueError, match="copy=False"):
        pdev.from_dlpack(array, device=device, copy=False)
    with pytest.raises(pdev.DivergenceError):
        np.from_dlpack(device.shard(array))


def test_what_dlpack_cannot_carry():
    with pytest.raises(BufferError, match="numpy"):
        np.from_dlpack(pdev.asarray(["text"]))
    with pytest.raises(TypeError, match="mask"):
        pdev.from_dlpack(np.ma.masked_array([1.0], [True]))


def test_a_refused_write_to_shared_memory_is_not_on_the_tape():
    t = pdev.from_dlpack(np.broadcast_to(np.ones(3), 3))
    with pdev.GradientTape() as tape:
        tape.watch(t)
        with pytest.raises(ValueError, match="read-only"):
            t *= 3
        total = t.sum()
    assert tape.gradient(total, t).tolist() == [1, 1, 1]
