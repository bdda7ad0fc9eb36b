"""A softmax classifier whose gradient is written by hand and summed by `all_reduce`.

One function trains on tensors and on NumPy arrays alike, so the two sets of weights can differ
only by the order in which the rows were summed. `digits.py` runs it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import trange

import parallel_device as pdev

CLASSES = 10
STEPS = 400
LEARNING_RATE = 1.0

Array = NDArray[Any]


def with_bias(images: Array) -> Array:
    return np.column_stack([images, np.ones(len(images))])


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


def train_serial(images: Array, labels: Array) -> Array:
    x, y = with_bias(images), np.eye(CLASSES)[labels]
    w = np.zeros((x.shape[1], CLASSES))
    train(x, y, w, lambda sums: sums, len(labels), "serial NumPy")
    return w


def train_parallel(images: Array, labels: Array, components: int | list[str]) -> Array:
    with pdev.ParallelDevice(components) as device:
        count = len(device)
        x, y = device.shard((with_bias(images), np.eye(CLASSES)[labels]))  # each has its own rows
        w = pdev.Variable(np.zeros((x.shape[1], CLASSES)))  # one value, held by every device
        train(x, y, w, pdev.all_reduce, len(labels), f"{count} device{'s' * (count > 1)}")
    weights = np.asarray(w)
    device.close()
    return weights


def accuracy(w: Array, images: Array, labels: Array) -> float:
    return float(np.mean((with_bias(images) @ w).argmax(axis=1) == labels))
