"""Sharded weights, and the example that fine-tunes a model."""

import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import parallel_device as pdev
from helpers import ROOT, run_python


def loss_of(weights, x):
    for w in weights:
        x = np.tanh(x @ w)
    return (x * x).mean()


def layers(count, width):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((width, width), np.float32) / width**0.5 for _ in range(count)]


@pytest.mark.parametrize("lengths", [None, (100, 0, 420)])
def test_large_gathers_have_the_right_gradients(devices, staged, lengths):
    def loss(weights, x):
        whole = [pdev.all_gather(w.local, 0) for w in weights]
        return pdev.all_reduce(loss_of(whole, x)) + (whole[0] ** 3).sum()

    def serial(weights):
        return sum(loss_of(weights, part) for part in np.split(x, 3)) + (weights[0] ** 3).sum()

    def second_order(fn):
        return pdev.grad(lambda *given: pdev.global_norm(pdev.grad(fn)(*given)))

    device, weights, x = devices(3), [w.astype(float) for w in layers(2, 520)], np.eye(6, 520)
    given = device.distribute(weights, 0, lengths), device.shard(x)
    for transform in pdev.grad, second_order:
        for found, expected in zip(staged(transform(loss))(*given), transform(serial)(weights)):
            np.testing.assert_allclose(np.asarray(found), expected.numpy(), atol=1e-12)


@pytest.mark.parametrize("traced", [False, True])
def test_gathered_weights_and_their_whole_gradients_do_not_add_up(devices, traced):
    def loss(weights, x):
        for w in weights:
            x = np.tanh(x @ pdev.all_gather(w, 0))
        return pdev.global_mean(x)

    def peak():
        return pdev.monitoring.read("peak_bytes", device="cpu:70")

    device, count = devices([f"cpu:{70 + i}" for i in range(4)]), 50
    with device:
        weights = [pdev.per_device(pdev.ones((256, 1024), "f4")) / 1024 for _ in range(count)]
    x, before, whole = device.shard(np.ones((4, 1024), "f4")), peak(), count * 4 << 20
    gradient = pdev.function(pdev.grad(loss)) if traced else pdev.grad(loss)
    assert np.isfinite(pdev.global_norm(gradient(weights, x)))
    assert peak() - before < 0.75 * whole  # The shards' own gradients are a quarter.
    if traced:
        assert 0.5 * whole < gradient.trace(weights, x).peak_bytes[0] < 0.6 * whole


def test_columns_and_then_rows_need_one_all_reduce(device):
    (first, second), x = layers(2, 64), np.ones((8, 64), "f4")
    model = pdev.function(lambda weights, x: np.tanh(x @ weights[0]) @ weights[1])
    given = [device.distribute(first, 1), device.distribute(second, 0)], device.replicate(x)
    ops = re.findall(r"= (\w+)\(", str(model.trace(*given)))
    assert [op for op in ops if op not in ("astype", "slice")] == [
        "matmul",
        "tanh",
        "matmul",
        "all_reduce",
    ]
    np.testing.assert_allclose(np.asarray(model(*given)), np.tanh(x @ first) @ second, atol=1e-5)


def test_a_graph_knows_its_peak(device):
    x = device.distribute(np.ones(300_000), 0, (200_000, 100_000))
    fused, sorted_ = (
        pdev.function(fn).trace(x)
        for fn in (lambda x: np.exp(x) * 2 + 1, lambda x: np.sort(x.local * 2))
    )
    assert fused.peak_bytes == (3_200_000, 1_600_000) and sorted_.peak_bytes == (
        4_800_000,
        2_400_000,
    )
    with pytest.raises(pdev.TraceError, match="trace it with tensors"):
        _ = pdev.function(np.exp).trace(pdev.TensorSpec((3,))).peak_bytes


WORDS = ["zero", "one", "two", "three", "four", "five", "six"]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """The example's command line, for a tiny model with GPT-2's names."""
    folder, rng = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    own = {"ln_1": (8,), "attn.c_attn": (8, 24), "attn.c_proj": (8, 8)}
    own |= {"ln_2": (8,), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
    shapes = {"wte.weight": (7, 8), "wpe.weight": (16, 8), "h.0.attn.bias": (1, 1, 16, 16)}
    for name, shape in [("ln_f", (8,)), *((f"h.0.{name}", shape) for name, shape in own.items())]:
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {
        f"transformer.{name}": rng.standard_normal(shape, "f4") / 2
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    config = {"n_layer": 1, "n_head": 2, "n_positions": 16, "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "zero"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text").write_text(" ".join(WORDS * 20))
    options = f"--model {folder} --text {folder}/text --length 8 --batch 5 --steps 600 --prompt one"
    return [ROOT / "examples" / "finetune.py", *options.split()]


def losses(progress):
    return list(map(float, re.findall(r"loss=([\d.]+)", progress)))


def test_the_example_learns_stops_and_resumes(command, tmp_path):
    whole = run_python(*command, "--run", tmp_path / "whole", "--devices", 1)
    assert losses(whole.stderr)[-1] < 0.9 * losses(whole.stderr)[0]
    assert len(whole.stdout.split()) == 31 and {*whole.stdout.split()} <= {*WORDS}

    arguments = [*command, "--run", tmp_path / "parts", "--shard", "--devices"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *map(str, arguments), "2"], **pipes) as process:
        while "loss=" not in process.stderr.readline():
            assert process.poll() is None
        process.send_signal(signal.SIGTERM)
        out, _ = process.communicate(timeout=60)
    assert process.returncode == 0 and 0 < int(re.match(r"Saved step (\d+)", out)[1]) < 600
    rest = run_python(*arguments, 3)
    assert losses(rest.stderr)[-1] == pytest.approx(losses(whole.stderr)[-1], abs=2e-4)
    assert rest.stdout == whole.stdout


@pytest.mark.parametrize("place", ["replicate", "distribute"])
def test_a_traced_update_is_in_place_whatever_follows_it(device, place):
    start = [*layers(8, 512), np.ones(3, "f4")]
    weights = pdev.tree_map(
        pdev.Variable, [*getattr(device, place)(start[:8]), device.replicate(start[8])]
    )
    optimizer, calls = pdev.optim.Adam(weights, 0.5), pdev.Variable(device.replicate(0))

    @pdev.function
    def step(grads):
        optimizer.step(grads)
        return np.sort(calls.assign_add(1) * np.ones(2))

    grads = pdev.tree_map(np.ones_like, weights)
    held = 4 * (8 << 20) // (2 if place == "distribute" else 1)
    assert step.trace(grads).peak_bytes[0] < 1.1 * held
    step(grads)
    np.testing.assert_allclose(np.asarray(weights[7]), start[7] - 0.5, atol=1e-6)
