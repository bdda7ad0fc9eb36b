"""Generators, the manager, and training that is stopped and goes on."""

import inspect
import os

import numpy as np
import pytest
from checkpoint_tools import assert_identical, assert_parts

import parallel_device as pdev
from helpers import program, run_python


def generator_on(device, seed=3, **options):
    with pdev.on_device(device):
        return pdev.random.default_rng(seed, **options)


def test_a_generator_goes_on_where_it_was(tmp_path, device):
    rng, judges = generator_on(device), np.random.default_rng(3).spawn(2)
    rng.random(3, "float32")  # which leaves half a word over
    pdev.save(tmp_path, {"rng": rng})
    expected = [judge.random(7, "float32")[3:] for judge in judges]
    fresh = generator_on(device, 99)
    assert pdev.restore(tmp_path, {"rng": fresh})["rng"] is fresh
    for each in (rng, fresh, pdev.load(tmp_path, device)["rng"]):
        assert_parts(device, each.random(4, "float32"), expected)


def test_a_replicated_generator_loads_anywhere(tmp_path, device, devices):
    rng = generator_on(device, replicated=True)
    rng.random()
    pdev.save(tmp_path, rng)
    for where in ("host", "cpu:1", devices(3)):
        with device:
            loaded = pdev.load(tmp_path, where)
        drawn = loaded.random(2)
        assert str(drawn.device) == str(where)
        assert_identical(drawn.numpy(), np.random.default_rng(3).random(3)[1:])
    with pytest.raises(pdev.CheckpointError, match=r"1 streams, and needs 2.*reshard=0"):
        pdev.restore(tmp_path, generator_on(device))
    with pytest.raises(pdev.CheckpointError, match=r"a generator was saved.*a Variable"):
        pdev.restore(tmp_path, pdev.Variable(np.zeros(10, "uint64")))


@pytest.mark.parametrize("count", [1, 4])
def test_a_generator_on_another_number_of_devices(tmp_path, device, devices, count):
    rng, other = generator_on(device), devices(count)
    rng.normal(size=5, split=0)
    pdev.save(tmp_path, {"rng": rng})
    with pytest.raises(pdev.CheckpointError, match=r"tree\['rng'\].*2 streams.*reshard=0"):
        pdev.load(tmp_path, other)
    own, whole = device.unpack(rng.random(3)), device.gather(rng.normal(size=9, split=0))
    restored = pdev.restore(tmp_path, {"rng": generator_on(other, 99)}, reshard=0)["rng"]
    drawn = np.array(other.unpack(restored.random(3)))
    assert_identical(drawn[:2], np.array(own[:count]))
    assert len(np.unique(drawn)) == drawn.size
    assert_identical(other.gather(restored.normal(size=9, split=0)), whole)
    assert_parts(other, pdev.load(tmp_path, other, 0)["rng"].random(3), drawn)


def train(directory, steps):
    with pdev.ParallelDevice(2) as device:
        data = np.random.default_rng(0).normal(size=(9, 4))
        x, y = device.shard((data, data.sum(1)))
        w, velocity = pdev.Variable(np.zeros(4)), pdev.Variable(np.zeros(4), trainable=False)
        state = {"w": w, "velocity": velocity, "rng": pdev.random.default_rng(1), "step": 0}
        manager = pdev.CheckpointManager(directory, keep=5)
        if manager.latest_step is not None:
            state = manager.restore(state)
        for _ in range(steps):
            with pdev.GradientTape() as tape:
                kept = state["rng"].random(pdev.local_shape(x)) < 0.8
                loss = pdev.global_mean(((x * kept / 0.8) @ w - y) ** 2)
            velocity.assign(0.9 * velocity + tape.gradient(loss, w))
            w -= 0.01 * velocity
            state["step"] += 1
            if state["step"] % 5 == 0:
                manager.save(state["step"], state)
        return w.numpy()


def test_five_restarts_give_the_bits_of_one_run(tmp_path):
    source = f"import sys\n{inspect.getsource(train)}print(train(sys.argv[1], 10).tobytes().hex())"
    ends = [run_python("-c", program(source), tmp_path / "restarted").stdout for _ in range(5)]
    expected = train(tmp_path / "straight", 50)
    assert len(set(ends)) == 5
    assert ends[-1].strip() == expected.tobytes().hex()
    assert pdev.CheckpointManager(tmp_path / "restarted").steps == [30, 35, 40, 45, 50]
    assert len(os.listdir(tmp_path / "restarted")) == 5


def test_the_manager_keeps_the_highest_steps_and_the_one_just_saved(tmp_path):
    manager = pdev.CheckpointManager(tmp_path / "new", keep=2)
    assert (manager.steps, manager.latest_step) == ([], None)
    for step in (0, 9, np.int64(10), pdev.asarray(100)):
        manager.save(step, {"step": int(step)})
    assert (manager.steps, manager.latest_step) == ([10, 100], 100)
    assert manager.restore({"step": 0}) == {"step": 100}
    assert manager.restore({"step": 0}, step=10) == {"step": 10}
    with pytest.warns(UserWarning, match="up to 100, so the next save will remove step 5"):
        manager.save(5, 0)
    assert manager.steps == [5, 10, 100]
    everything = pdev.CheckpointManager(tmp_path / "new", keep=None)
    everything.save(101, 0)
    assert everything.steps == [5, 10, 100, 101]


def test_the_manager_never_removes_through_a_link(tmp_path):
    pdev.save(tmp_path / "pretrained", np.arange(3))
    (tmp_path / "step-0").symlink_to("pretrained")
    manager = pdev.CheckpointManager(tmp_path, keep=1)
    manager.save(1, manager.restore(None))
    assert_identical(pdev.load(tmp_path / "pretrained"), np.arange(3))


def test_a_traced_step_goes_on_from_what_is_restored(tmp_path, device):
    w, rng = pdev.Variable(device.replicate(np.ones(5000))), generator_on(device)

    @pdev.function
    def step():
        w.assign_add(pdev.all_reduce(rng.random(5000)))

    step()
    pdev.save(tmp_path, [w, rng])
    ends = []
    for _ in range(2):
        step(), step()
        ends.append(w.numpy())
        pdev.restore(tmp_path, [w, rng])
    assert_identical(*ends)
    assert (w.numpy() < ends[0]).all()


def test_a_traced_function_cannot_save_or_load(tmp_path, device):
    w, manager = pdev.Variable(device.replicate(1.0)), pdev.CheckpointManager(tmp_path / "run")
    pdev.save(tmp_path / "old", w)
    w.assign(2.0)
    for verb, call in [
        ("saved", lambda: pdev.save(tmp_path / "old", w)),
        ("saved", lambda: manager.save(1, w)),
        ("saved", lambda: pdev.cond(w > 0, lambda: manager.save(1, w), lambda: None)),
        ("loaded", lambda: pdev.load(tmp_path / "old")),
        ("loaded", lambda: pdev.restore(tmp_path / "old", w)),
    ]:
        with pytest.raises(pdev.TraceError, match=f"cannot be {verb} in a traced.*outside"):
            pdev.function(call)()
    assert (float(w), float(pdev.load(tmp_path / "old"))) == (2, 1)
    assert os.listdir(tmp_path) == ["old"]


def test_the_manager_reshards(tmp_path, device, devices):
    manager, three = pdev.CheckpointManager(tmp_path), devices(3)
    manager.save(1, device.shard(np.arange(3)))
    variable = pdev.Variable(three.shard(np.zeros(3, int)))
    manager.restore(variable, reshard=0)
    assert_parts(three, variable, [[0], [1], [2]])


def test_mistakes_with_a_manager(tmp_path):
    manager = pdev.CheckpointManager(tmp_path, keep=1)
    with pytest.raises(pdev.CheckpointError, match=r"no checkpoints yet.*latest_step"):
        manager.restore({})
    manager.save(3, 0)
    with pytest.raises(pdev.CheckpointError, match="nothing is pickled"):
        manager.save(4, object())
    with pytest.raises(pdev.CheckpointError, match=r"no step 4. Choose from \[3\]"):
        manager.restore(0, step=4)
    with pytest.raises(pdev.CheckpointError, match=r"CheckpointManager's steps.*step-3"):
        pdev.load(tmp_path)
    for step, error in [(-1, ValueError), (1.0, TypeError), ({}, TypeError), (True, TypeError)]:
        with pytest.raises(error, match="step must be"):
            manager.save(step, 0)
    with pytest.raises(ValueError, match="keep must be at least 1"):
        pdev.CheckpointManager(tmp_path, keep=0)
    assert os.listdir(tmp_path) == ["step-3"]
