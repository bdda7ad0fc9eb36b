"""Train a softmax classifier on handwritten digits, with its rows split over devices.

The gradient is written by hand. One function trains on tensors and on NumPy arrays alike, so the
two sets of weights can differ only by the order in which the rows were summed.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from tqdm import trange

import parallel_device as pdev

CLASSES = 10
STEPS = 1000
LEARNING_RATE = 1.0

Floats = NDArray[np.float64]
Rows = tuple[Floats, Floats]


def load(seed: int) -> tuple[Rows, Rows]:
    """Return inputs and one-hot targets to train on, and a shuffled fifth that is held out."""
    images, labels = load_digits(return_X_y=True)
    inputs = np.column_stack([images / 16, np.ones(len(images))])  # the last column is the bias
    targets = np.eye(CLASSES)[labels]
    order = np.random.default_rng(seed).permutation(len(inputs))
    held_out, kept = np.split(order, [len(order) // 5])
    return (inputs[kept], targets[kept]), (inputs[held_out], targets[held_out])


def train(x: Any, y: Any, w: Any, total: Callable[[Any], Any], rows: int, label: str) -> None:
    """Update `w` in place by gradient descent. `total` sums over whatever holds the rows."""
    progress = trange(STEPS, desc=f"{label:>12}", unit="step")
    for step in progress:
        logits = x @ w
        logits = logits - logits.max(axis=1, keepdims=True)
        log_p = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        gradient, loss = total((x.T @ (np.exp(log_p) - y), -(y * log_p).sum()))
        w -= LEARNING_RATE / rows * gradient
        if (step + 1) % 100 == 0:  # reading a value waits for the devices, so do it seldom
            progress.set_postfix(loss=f"{loss / rows:.4f}")


def train_serial(inputs: Floats, targets: Floats) -> Floats:
    w = np.zeros((inputs.shape[1], CLASSES))
    train(inputs, targets, w, lambda sums: sums, len(inputs), "serial NumPy")
    return w


def train_parallel(inputs: Floats, targets: Floats, count: int) -> Floats:
    with pdev.ParallelDevice(count) as device:
        x, y = device.shard((inputs, targets))  # each device holds its own rows
        w = pdev.Variable(np.zeros((inputs.shape[1], CLASSES)))  # one value, held by every device
        train(x, y, w, pdev.all_reduce, len(inputs), f"{count} device{'s' * (count > 1)}")
    weights = np.asarray(w)
    device.close()
    return weights


def accuracy(w: Floats, inputs: Floats, targets: Floats) -> float:
    return float(np.mean((inputs @ w).argmax(axis=1) == targets.argmax(axis=1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2, 3], help="counts to try")
    parser.add_argument("--seed", type=int, default=0, help="seed of the shuffle")
    options = parser.parse_args()

    training, held_out = load(options.seed)
    print(f"Training on {len(training[0])} digits, with {len(held_out[0])} held out.", flush=True)
    serial = train_serial(*training)
    results = {count: train_parallel(*training, count) for count in options.devices}

    print("\ndevices  held-out accuracy  largest difference from the serial weights")
    print(f" serial  {accuracy(serial, *held_out):17.1%}")
    for count, w in results.items():
        print(f"{count:7}  {accuracy(w, *held_out):17.1%}  {np.abs(w - serial).max():.1e}")


if __name__ == "__main__":
    main()
