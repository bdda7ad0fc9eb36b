"""What is fused depends on timing, and nothing that a program can see does."""

import gc
import sys
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
from fusion_tools import assert_bits, check, compile_at_once, keen, kernels_run, large  # noqa: F401
from test_bits import generated

import parallel_device as pdev
from pdev_core.fusion import machine
from pdev_core.runtime.worker import backlog

# ruff: noqa: F811

X = np.random.default_rng(0).random(large(8))


def line_above():
    return sys._getframe(1).f_lineno - 1


def cut_at_random(seed):
    """On a worker. Each command arrives alone, and the caller often seems to go quiet."""
    rng, add = np.random.default_rng([seed, int(pdev.device_id())]), backlog.Backlog.add

    def add_and_cut(self, member, commands):
        for command in commands:
            add(self, member, [command])
            if rng.random() < 0.12:
                self.run()

    backlog.Backlog.add = add_and_cut


def test_windows_cut_at_random_places_give_the_same_bits(devices):
    device = devices(["cpu:62", "cpu:63"])
    device.run(compile_at_once)
    device.run(cut_at_random, 1)
    compiled = 0
    for seed in range(1000, 1016):
        function, arrays, source = generated(seed)
        for _ in range(3):
            compiled += check(
                device, function, *arrays, mode="eager", same_warnings=False, note=source
            )
    assert compiled > 30


@pytest.mark.parametrize("mode", ["eager", "traced"])
def test_what_was_taken_before_a_write_keeps_the_old_values(keen, mode):
    def taken_first(x):
        y = x * 2
        before, rows = y.copy(), y[1:].copy()
        y[1:] = y[:-1] + 1
        y *= 3
        return before, rows, y

    assert check(keen, taken_first, X, mode=mode)


def test_a_lone_op_in_place_is_left_to_numpy(keen):
    def add(x, y):
        x += y
        return (x,)

    assert check(keen, add, X, X, mode="eager") == 0


def test_a_stencil_on_a_global_array_is_fused_with_its_halo(keen):
    def relax(u):
        for _ in range(4):
            u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        return u

    grid = np.random.default_rng(1).random((700, 300))
    u = keen.distribute(grid)
    with pdev.profile() as profile:
        assert_bits(np.asarray(relax(u)), relax(grid))
    assert "fused(" in str(profile)


def test_a_warning_has_its_own_line(keen, staged):
    def program(x):
        y = x * 2 - x - x
        z = 1 / y
        lines.append(line_above())
        return np.tanh(z) + 1

    lines, x, before = [], keen.pack([X, X]), kernels_run(keen)
    with warnings.catch_warnings(record=True, action="always") as caught:
        np.testing.assert_array_equal(keen.unpack(staged(program)(x))[0], 2)
    assert {(w.filename, w.lineno) for w in caught} == {(__file__, lines[0])}
    assert "divide by zero" in str(caught[0].message)
    assert kernels_run(keen) > before


def test_a_failure_loses_only_what_depends_on_it(keen):
    whole = (X * 9).astype(int)
    x = keen.pack([whole, whole])
    good = x * 2 + 1
    bad = good ** (x - 3)
    line = line_above()
    lost, also_good = bad + 1, good * x - 2
    with pytest.raises(ValueError, match="negative integer powers") as caught:
        keen.unpack(lost)
    assert f"test_stretches.py:{line}" in "\n".join(caught.value.__notes__)
    assert_bits(keen.unpack(also_good)[1], (whole * 2 + 1) * whole - 2)


def test_a_write_that_raises_leaves_its_target(keen):
    x = keen.pack([X, X]) * 1
    with pytest.raises(FloatingPointError), np.errstate(divide="raise"):
        x[1:] = x[:-1] / (x[1:] - x[1:])
        keen.synchronize()
    assert_bits(keen.unpack(x)[0], X)


def test_changing_shapes_and_constants_compile_little(devices):
    device = devices(["cpu:62"])
    device.run(compile_at_once)
    x = device.pack([np.tile(X, (2, 1))])
    for step in range(400):
        total = (x[step:] * (1 + step / 7) + step).sum(1)
        device.synchronize()
    assert_bits(device.unpack(total)[0], (np.tile(X, (2, 1))[399:] * (1 + 399 / 7) + 399).sum(1))
    assert kernels_run(device) >= 400
    assert device.unpack(device.run(lambda: len(machine.compiled)))[0] <= 3


def test_code_is_freed_with_its_function(devices):
    device = devices(["cpu:62"])
    device.run(compile_at_once)

    def count():
        return device.unpack(device.run(lambda: (gc.collect(), len(machine.compiled))[1]))[0]

    x, function = device.pack([X]), pdev.function(lambda x: np.tanh(x * 3) - x)
    function(x)
    assert count() == 1
    del function
    gc.collect()
    device.synchronize()
    assert count() == 0


def is_loaded(device):
    return device.unpack(device.run(machine.is_loaded))[0]


def test_a_short_script_does_not_load_the_compiler(devices):
    device = devices(["cpu:62"])
    x = device.pack([X])
    assert_bits(device.unpack(x * 2 + 1)[0], X * 2 + 1)
    assert_bits(device.unpack(pdev.function(lambda x: x * 3 + 1)(x))[0], X * 3 + 1)
    assert not is_loaded(device)


@pytest.mark.parametrize(("setting", "is_compiled"), [("0", False), ("1", True)])
def test_the_switch(devices, monkeypatch, setting, is_compiled):
    monkeypatch.setenv("PDEV_COMPILE", setting)
    device = devices([f"cpu:{64 + is_compiled}"])
    x, function = device.pack([X]), pdev.function(lambda x: x * x + x)
    for _ in range(3):
        assert_bits(device.unpack(function(x))[0], X * X + X)
    assert is_loaded(device) == is_compiled


def test_the_listing_shows_what_is_fused_and_what_ends_it(keen):
    def program(x):
        return np.sort(np.tanh(x) * 2) * 3 + 1

    lines = str(pdev.function(program).trace(keen.pack([X, X]))).splitlines()
    notes = {line.split(" = ")[1].split("(")[0]: line.split("# ")[1] for line in lines[1:-1]}
    assert notes == {
        "tanh": "fused 1",
        "sort": "ends fused 1",
        "multiply": "fused 2",
        "add": "fused 2",
    }


# Broadcasts that are far larger than their inputs


def pull(here, there, pause=lambda: None):
    apart = there[None] - here[:, None]
    pause()
    squared = (apart * apart).sum(-1) + 0.01
    pause()
    return (apart / (squared * np.sqrt(squared))[..., None]).sum(1)


def peak_bytes(device):
    status = Path(f"/proc/{device.pids[0]}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) << 10


@pytest.mark.parametrize("mode", ["at once", "cell by cell", "traced"])
def test_all_pairs_are_never_stored(devices, mode):
    device = devices(["cpu:62", "cpu:63"])
    bodies = np.random.default_rng(0).random((12_000, 3))  # The pairs would take 3.4 GB.

    def pause():
        if mode == "cell by cell":
            device.synchronize()
            time.sleep(0.01)

    def forces(x):
        return pull(x, x, pause)

    result = (pdev.function(forces) if mode == "traced" else forces)(device.distribute(bodies))
    assert_bits(np.asarray(result)[::500], pull(bodies[::500], bodies))
    assert peak_bytes(device) < 300 << 20


def last_of_a_sweep(x):
    for rate in range(40):
        y = np.tanh(x * rate)
    return [y]


def last_change(x):
    for _ in range(30):
        new = 0.9 * x + 0.1
        change, x = np.abs(new - x), new
    return [x, change]


def total_of_a_sweep(x):
    total = np.zeros_like(x)
    for rate in range(25):
        y = np.exp(-((x - rate) ** 2) / 2) * np.cos(x * rate + 1)  # Too costly to compute twice.
        total += np.roll(y, 1, 1) * y
    return [total]


def sweep_after_all_pairs(x):
    return [((x[:, :1] - np.arange(30_000.0)) ** 2).sum(1), *total_of_a_sweep(x)]


@pytest.mark.parametrize("mode", ["eager", "traced"])
@pytest.mark.parametrize(
    "loop", [last_of_a_sweep, last_change, total_of_a_sweep, sweep_after_all_pairs]
)
def test_a_fused_loop_holds_only_a_few_of_its_steps(keen, loop, mode):
    x = np.random.default_rng(0).random((1000, 1000))
    keen.run(tracemalloc.start)
    try:
        assert check(keen, loop, x, mode=mode)
        peak = keen.unpack(keen.run(lambda: tracemalloc.get_traced_memory()[1]))[0]
    finally:
        keen.run(tracemalloc.stop)
    assert x.nbytes < peak < 10 * x.nbytes


def test_results_that_nothing_reads_still_warn_and_spoil_no_other(keen):
    def program(x):
        kept = x + 1
        for level in (1, 0.5, -1):
            y = np.log(x - level)
            z = kept / (level - 0.5)
        return [kept, y, z]

    assert check(keen, program, X, mode="eager")


def test_a_deferred_broadcast_is_an_ordinary_array(keen):
    a, b = np.random.default_rng(0).random((2, 2100))
    x, y = keen.pack([a, a]), keen.pack([b, b])
    resident = psutil.Process(keen.pids[0]).memory_info
    keen.synchronize()
    before = resident().rss
    tables = [x[:, None] * y + i for i in range(6)]
    keen.synchronize()
    assert resident().rss - before < a.size * b.nbytes
    x[:] = 0
    del y
    expected = a[:, None] * b
    tables[1][3] = 7
    assert_bits(keen.unpack(tables[0])[1], expected + 0)
    assert_bits(keen.unpack(tables[1][2:4])[1], np.stack([expected[2] + 1, np.full(2100, 7.0)]))
    assert_bits(keen.unpack(np.sort(tables[2])[5])[0], np.sort(expected[5] + 2))
    assert_bits(keen.unpack(keen.run(np.trace, tables[3]))[0], np.trace(expected + 3))
    assert_bits(keen.unpack(pdev.function(np.diag)(tables[4]))[0], np.diag(expected + 4))
    for _ in range(5):
        assert_bits(keen.unpack(tables[5].sum(1))[0], (expected + 5).sum(1))


def test_deferred_arrays_that_share_their_inputs(keen):
    a = np.random.default_rng(0).random(3000)
    x = keen.distribute(a)
    for _ in range(2):
        apart = x[:, None] - a
        squared = apart * apart
        for _ in range(3):
            np.asarray(squared.sum(1))
        assert_bits(
            np.asarray((apart * squared).sum(1))[:9], ((d := a[:9, None] - a) * (d * d)).sum(1)
        )


def test_an_op_that_may_fail_is_not_deferred(keen):
    powers = keen.distribute(np.arange(3000))[:, None] ** (np.arange(3000) - 1)
    with pytest.raises(ValueError, match="negative integer powers"):
        keen.synchronize()
    del powers


def test_a_part_that_is_one_column_wide(devices):
    device, grid = (
        devices(["cpu:62", "cpu:63", "cpu:64"]),
        np.random.default_rng(0).random((330, 330)),
    )
    device.run(compile_at_once)
    rolled = pdev.function(lambda x: np.roll(x * 2, 7, 0).sum(0))
    found = np.asarray(rolled(device.distribute(grid, 1, (1, 328, 1))))
    np.testing.assert_allclose(found, 2 * grid.sum(0))
