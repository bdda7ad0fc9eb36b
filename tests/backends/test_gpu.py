"""`gpu:N`. Each test runs on a stand-in for CuPy, and again on a GPU if there is one."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import parallel_device as pdev
from helpers import assert_same, check, check_op, distinct, parts_of, program, run_python

SIMULATED = Path(__file__).parent / "simulated"


def opened(names):
    try:
        return pdev.ParallelDevice(names)
    except (ModuleNotFoundError, pdev.PlacementError) as error:
        pytest.skip(f"needs {names}: {error}")


@pytest.fixture(scope="module", params=["simulated", "real"])
def cuda(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "simulated":
            patch.syspath_prepend(SIMULATED)
            patch.setenv("SIMULATED_NCCL", str(tmp_path_factory.mktemp("nccl")))
        first = (
            pdev.ParallelDevice(["gpu:0"]) if request.param == "simulated" else opened(["gpu:0"])
        )
        yield request.param
        first.close()


@pytest.fixture(scope="module", params=["gpu:0.1", "gpu:1", "cpu:0"])
def pair(request, cuda):
    """On one card, on two with NCCL, and beside a CPU."""
    device = opened(["gpu:0", request.param])
    yield device
    device.close()


def test_ops(pair):
    x, y = parts_of([(5, 4), (3, 4)], "float32"), distinct((4, 4), "float32")
    check_op(pair, lambda x, y: np.tanh(x @ y + 1).max(0, initial=0.5), x, y)
    check_op(pair, lambda x: np.sort(x, 0)[::-1][[0, 2, 0], 1:].T.astype("float16"), x)
    check_op(pair, lambda x: np.linalg.solve(x.T @ x + np.eye(4), x[0]), x)


def test_where_cupys_functions_differ_from_numpys(pair):
    x = parts_of([(5, 4), (3, 4)])
    check_op(pair, lambda x: np.linalg.solve(np.eye(4) * 9 + x[0], np.stack([x.T, -x.T])), x)
    check_op(pair, lambda x: np.interp(x.T, [-1, 0, 1], [5, 3, 4]), x)
    check_op(pair, lambda x: np.histogram2d(x[0], x[1], 2, None, True)[0], x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_float_quotients_and_remainders_are_numpys(pair, dtype):
    def divide(x, y):
        rest = x * 1
        rest %= y
        return x // y, x % y, *divmod(x, y), rest, x // 0.1, 1.0 % y

    sizes = np.array([0, 1e-4, 0.1, 0.3, 1, 5, 6e4, np.inf, np.nan, *abs(distinct((9,)))], dtype)
    y = np.r_[sizes, -sizes]
    x = np.tile(y[:, None], len(y))
    for function in (divide, pdev.function(divide)):
        for tensor, expected in zip(function(*pair.replicate((x, y))), divide(x, y), strict=True):
            actual, is_number = np.asarray(tensor), ~np.isnan(expected)
            assert_same(actual, expected, exact=True)
            assert_same(np.signbit(actual[is_number]), np.signbit(expected[is_number]))


@pytest.mark.parametrize("cuda", ["simulated"], indirect=True)
@pytest.mark.parametrize(("chosen", "used"), [(None, "=lo"), ("eth7", "eth7")])
def test_nccl_stays_on_loopback_unless_the_user_chose(cuda, chosen, used):
    source = """
        device = pdev.ParallelDevice(["gpu:0", "gpu:1"])
        assert int(pdev.all_reduce(device.device_ids)) == 1
        print(*device.unpack(device.run(lambda: __import__("cupy").cuda.nccl.interface)))
    """
    environment = {k: v for k, v in os.environ.items() if k != "NCCL_SOCKET_IFNAME"}
    environment |= {"PYTHONPATH": str(SIMULATED)} | (
        {"NCCL_SOCKET_IFNAME": chosen} if chosen else {}
    )
    assert run_python("-c", program(source), env=environment).stdout.split() == [used] * 2


def test_windows_keep_their_values_when_their_source_changes(pair):
    t = pair.replicate(np.arange(4.0)) * 1
    with pdev.GradientTape() as tape:
        tape.watch(scale := pair.replicate(1.0))
        total = (sliding_window_view(t, 2) * scale).sum()
    t += 10
    assert float(tape.gradient(total, scale)) == 9


def test_a_write_shows_in_views_and_in_no_other_tensor(pair):
    t = pair.replicate(np.arange(6.0).reshape(2, 3)) * 1
    row, before, same = t[1], t.T + 0, pdev.stop_gradient(t)
    t[[1, 1], [0, 0]] = np.array([8.0, 9.0])
    t[:, 1:] += 10
    check(pair, row, np.array([9.0, 14, 15]))
    check(pair, before, np.arange(6.0).reshape(2, 3).T)
    check(pair, same, np.arange(6.0).reshape(2, 3))


def test_an_index_out_of_range_raises_and_does_not_wrap(pair):
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        pair.unpack(pair.replicate(np.arange(3))[pair.pack([[7], [0]])])


def test_collectives(pair):
    a, b = parts_of([(4, 3), (4, 3)])
    a[0, 0] = np.nan
    t = pair.pack([a, b])
    for op in ("sum", "mean", "max", "any"):
        assert_same(pdev.all_reduce(t, op), getattr(np, op)([a, b], axis=0))
    check(pair, pdev.all_gather(t.T, axis=0), np.concatenate([a.T, b.T]))
    check(pair, pdev.shift(t), [b, a])
    assert_same(pdev.global_argmax(t[:, 1:], 0), np.concatenate([a, b])[:, 1:].argmax(0))
    check(pair, pdev.reduce_scatter(t), np.split(a + b, 2))
    check(pair, pdev.halo(t, mode="wrap"), [np.r_[b[-1:], a, b[:1]], np.r_[a[-1:], b, a[:1]]])


def test_a_failed_input_or_a_mismatch_leaves_collectives_working(pair):
    t = pair.pack([np.arange(3.0), np.arange(3.0) + 1])
    with pytest.raises(IndexError):
        pair.unpack(pdev.all_reduce(t[pair.pack([[0], [5]])]))
    with pytest.raises(pdev.CollectiveError, match="did not make the same call"):
        pair.unpack(pdev.all_reduce(t[t > 0]))
    assert_same(pdev.all_reduce(t), [1.0, 3, 5])


def test_a_traced_step_trains_as_numpy_does(pair):
    x, y, w = distinct((9, 4)), distinct((9, 2), seed=1), distinct((4, 2), seed=2)
    xs, ys = pair.shard((x, y))
    b = np.zeros(2)
    with pair:
        weights, bias = pdev.Variable(w), pdev.Variable(b)

    @pdev.function
    def step():
        with pdev.GradientTape() as tape:
            loss = pdev.global_mean((np.tanh(xs @ weights + bias) - ys) ** 2)
        for variable, gradient in zip([weights, bias], tape.gradient(loss, [weights, bias])):
            variable -= 0.1 * gradient

    for _ in range(3):
        step()
        h = np.tanh(x @ w + b)
        upstream = 2 * (h - y) * (1 - h * h) / y.size
        w, b = w - 0.1 * x.T @ upstream, b - 0.1 * upstream.sum(0)
    assert_same(weights, w)
    assert_same(bias, b)


def test_run_gets_cupys_arrays(cuda):
    def fn(x):
        return type(x).__module__.partition(".")[0] == "cupy", pdev.all_reduce(x * 2)

    device = pdev.ParallelDevice(["gpu:0"])
    is_cupy, doubled = device.run(fn, device.pack([np.arange(3.0)]))
    assert bool(is_cupy)
    check(device, doubled, [np.arange(3.0) * 2])
    device.close()


def test_an_array_of_several_stages_crosses_whole(cuda):
    array = np.arange(9_000_001, dtype=np.int32)
    device = pdev.ParallelDevice(["gpu:0"])
    assert np.array_equal(device.replicate(array)[::-1], array[::-1])
    device.close()


def test_an_index_beyond_the_gpus(cuda):
    with pytest.raises(pdev.PlacementError, match=r"no gpu:99: the last GPU .* gpu:0\.1"):
        pdev.ParallelDevice(["gpu:99"])


def test_collectives_in_run_take_the_hosts_arrays_too(pair):
    def fn(x):
        is_root = pdev.device_id() == 0
        assert pdev.broadcast("ab" if is_root else 0) == "ab"
        return pdev.broadcast(x if is_root else 0), pdev.all_reduce({"n": 1, "x": x})

    first, totals = pair.run(fn, pair.pack([[2, 2], [1, 1]]))
    check(pair, first, [np.full(2, 2)] * 2)
    check(pair, totals["x"], [np.full(2, 3)] * 2)
    assert pair.unpack(totals["n"]) == [2, 2]


def nccl_calls(device, *names):
    def read():
        nccl = sys.modules.get("cupy.cuda.nccl")
        return [nccl.calls[name] if nccl else 0 for name in names]

    return np.array(device.unpack(device.run(read)))


@pytest.mark.parametrize("cuda", ["simulated"], indirect=True)
def test_between_distinct_gpus_no_data_reaches_the_host(cuda, devices):
    def collectives(x):
        moved = pdev.halo(x), pdev.all_gather(x), pdev.all_to_all(x), pdev.prefix_reduce(x)
        return *moved, pdev.all_reduce(x), pdev.all_reduce(x, "max"), pdev.global_std(x)

    def fetched():
        return device.unpack(device.run(lambda: sys.modules["cupy.cuda"].bytes_fetched))

    device = devices(["gpu:0", "gpu:1"])
    x = np.tanh(device.shard(distinct((8, 100))))
    before = fetched()
    collectives(x), pdev.function(collectives)(x), device.run(collectives, x)
    assert max(np.subtract(fetched(), before)) < 100  # the first count, and no row


@pytest.mark.parametrize("cuda", ["simulated"], indirect=True)
@pytest.mark.parametrize("call", ["allReduce", "send"])
def test_after_nccl_fails_on_one_gpu_all_connect_anew(cuda, devices, call):
    device = devices(["gpu:0", "gpu:1"])
    ids = device.device_ids
    pdev.all_reduce(ids)
    before = nccl_calls(device, "init")
    device.run(lambda: sys.modules["cupy.cuda.nccl"].faults.extend([call] * pdev.device_id()))
    with pytest.raises(pdev.CollectiveError, match=r"NCCL failed .* connects anew"):
        int(pdev.all_reduce(pdev.shift(ids)))
    assert int(pdev.all_reduce(pdev.shift(ids))) == 1
    assert (nccl_calls(device, "init") - before).tolist() == [[1], [1]]


def test_restart_connects_anew(cuda):
    device = opened(["gpu:0.9", "gpu:1.9"])
    total = pdev.all_reduce(device.device_ids + 1)
    device.synchronize()
    os.kill(device.pids[1], signal.SIGKILL)
    with pytest.raises(pdev.DeviceLostError):
        int(pdev.all_reduce(device.device_ids))
    device.restart()
    assert int(pdev.all_reduce(pdev.per_device(total))) == 6
    device.close()


@pytest.mark.parametrize("cuda", ["simulated"], indirect=True)
def test_nccl_is_used_between_distinct_gpus_only(pair):
    before = nccl_calls(pair, "allReduce", "send")[0]
    pdev.all_reduce(pair.device_ids), pdev.shift(pair.device_ids)
    made = nccl_calls(pair, "allReduce", "send")[0] - before
    assert made.tolist() == [int("gpu:1" in pair.components)] * 2


@pytest.mark.parametrize("cuda", ["simulated"], indirect=True)
def test_a_full_gpu_is_named_and_goes_on_working(cuda):
    with pdev.ParallelDevice(["gpu:0"]) as device:
        with pytest.raises(MemoryError, match=r"gpu:0 is out of memory .* smaller batches"):
            float(pdev.zeros(1 << 26)[0])
        assert float(pdev.ones(3).sum()) == 3
    device.close()
    with pytest.raises(pdev.PlacementError, match=r"gpu:5 cannot start .*out of memory.* another"):
        pdev.ParallelDevice(["gpu:5"])


def test_live_bytes_count_the_gpus_memory(cuda, devices):
    device = devices(["gpu:0"])
    before = pdev.monitoring.read("live_bytes", device="gpu:0")
    half = pdev.stop_gradient((device.replicate(np.zeros(1000)) + 1)[:500])
    assert pdev.monitoring.read("live_bytes", device="gpu:0") - before == 2 * half.nbytes


@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy is installed")
def test_without_cupy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry != str(SIMULATED)])
    with pytest.raises(ModuleNotFoundError, match=r"gpu:0 needs cupy.*parallel-device\[gpu\]"):
        pdev.ParallelDevice(["gpu:0"])
