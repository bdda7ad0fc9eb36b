"""Classes, modules and memory maps on their way to the workers, and back."""

import enum
import importlib
import sys

import numpy as np
import pytest

import parallel_device as pdev


def test_an_instance_that_comes_back_leaves_its_class_alone(device):
    scale = 1

    class Mode(enum.Enum):
        FAST = 1

    class Model:
        epochs, mode = 1, Mode.FAST

        def total(self):
            return self.epochs * scale

    handle = device.run(Model)
    Model.epochs, scale = 50, 2
    model = device.unpack(handle)[0]
    assert type(model) is Model and model.mode is Mode.FAST
    assert Model.epochs == 50 and model.total() == 100
    assert device.map(lambda _: Model().total(), [0]) == [100]


@pytest.mark.parametrize("again", ["reload", "import"])
def test_workers_follow_a_new_path_and_a_reload(device, tmp_path, monkeypatch, again):
    name, x = f"edited_for_{again}", device.shard(np.ones(2))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    with monkeypatch.context() as patch:  # The count of modules has been higher before.
        for i in range(50):
            patch.setitem(sys.modules, f"gone_for_{again}_{i}", sys)
        device.run(int)
    for factor in (2, 30, 400):
        (tmp_path / f"{name}.py").write_text(f"def scale(a):\n    return a * {factor}\n")
        if again == "reload" and name in sys.modules:
            module = importlib.reload(sys.modules[name])
        else:
            sys.modules.pop(name, None)
            module = importlib.import_module(name)
        op = pdev.register_op("scale", module.scale)
        ways = [op, pdev.function(op), lambda x: device.run(module.scale, x)]  # noqa: B023
        for way in ways[factor % 3 :] + ways[: factor % 3]:
            assert device.gather(way(x)).tolist() == [factor] * 2
        assert device.map(module.scale, [1]) == [factor]


def test_writes_to_a_memory_map_reach_its_file(device, tmp_path):
    whole = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", float, (4, 600))

    def fill(part):
        part[pdev.device_id()] = pdev.device_id() + 1
        part.flush()

    device.run(fill, whole[3:1:-1, 5::2])
    device.map(lambda row: row.fill(7), [np.asarray(whole[0])])
    expected = np.zeros((4, 600))
    expected[3, 5::2], expected[2, 5::2], expected[0] = 1, 2, 7
    assert np.array_equal(np.load(tmp_path / "a.npy"), expected)
    (tmp_path / "a.npy").unlink()
    with pytest.warns(UserWarning, match="will not reach the file"):
        assert device.unpack(device.run(np.sum, whole)) == [expected.sum()] * 2


def test_a_reload_that_failed_stops_nothing(device, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mistyped.py").write_text("def one(_):\n    return 1\n")
    module = importlib.import_module("mistyped")
    assert device.map(module.one, [0, 0]) == [1, 1]
    (tmp_path / "mistyped.py").write_text("def one(")
    with pytest.raises(SyntaxError):
        importlib.reload(module)
    assert device.map(module.one, [0, 0]) == [1, 1]
