"""The demo, run as a user runs it."""

import re

import numpy as np
from scipy.special import softmax
from sklearn.datasets import load_digits

import parallel_device as pdev
from helpers import ROOT, assert_same, run_python


def test_the_demo_gives_numpys_figures(tmp_path):
    script = ROOT / "examples" / "terrain.py"
    done = run_python("-W", "error", script, "--refine=2", "--steps=20", cwd=tmp_path)
    figures = re.findall(r"m(?: a cell)? +([\d.]+) +([\d.]+)$", done.stdout, re.MULTILINE)
    assert len(figures) == 3 and all(serial == ours for serial, ours in figures)


def test_the_digits_example_learns_and_matches_serial_numpy(tmp_path):
    done = run_python("-W", "error", ROOT / "examples" / "digits.py", cwd=tmp_path)
    rows = re.findall(r"^ *(\d+) +([\d.]+)% +(\S+)$", done.stdout, re.MULTILINE)
    assert [count for count, _, _ in rows] == ["1", "2", "3"]
    for _, accuracy, difference in rows:
        assert float(accuracy) > 94
        assert float(difference) < 1e-10
    assert re.search(r"3 devices: 100%.*loss=", done.stderr)
    assert float(re.findall(r"^held-out accuracy ([\d.]+)%$", done.stdout, re.MULTILINE)[0]) > 96
    assert re.search(r"two layers: 100%.*loss=", done.stderr)


def test_softmax_regression_with_the_tape_has_the_serial_programs_weights():
    images, labels = load_digits(return_X_y=True)
    with pdev.ParallelDevice(2) as device:
        x, y = device.shard((images / 16, labels))
        w = pdev.Variable(np.zeros((64, 10)))
        for _ in range(100):
            with pdev.GradientTape() as tape:
                loss = pdev.global_mean(pdev.nn.sparse_softmax_cross_entropy(x @ w, y))
            w -= 0.5 * tape.gradient(loss, w)
    serial, inputs, targets = np.zeros((64, 10)), images / 16, np.eye(10)[labels]
    for _ in range(100):
        p = softmax(inputs @ serial, axis=1)
        serial -= 0.5 * inputs.T @ (p - targets) / len(labels)
    assert_same(w, serial)
    assert_same(loss, -np.log(p[targets == 1]).mean())
