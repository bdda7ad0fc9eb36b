"""Classify handwritten digits, with the rows split over devices.

First a softmax classifier with its gradient written by hand, beside the same program in serial
NumPy. Then a two-layer network, whose gradient comes from the tape, in a traced step.
"""

import argparse
from typing import Any

import by_hand
import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from tqdm import trange

import parallel_device as pdev

PIXELS, HIDDEN, CLASSES = 64, 128, 10
STEPS = 300
LEARNING_RATE, MOMENTUM = 0.5, 0.9

Rows = tuple[NDArray[np.float64], NDArray[np.int64]]


def load(rng: np.random.Generator) -> tuple[Rows, Rows]:
    """Return images and labels to train on, and a shuffled fifth that is held out."""
    images, labels = load_digits(return_X_y=True)
    held_out, kept = np.split(rng.permutation(len(labels)), [len(labels) // 5])
    return (images[kept] / 16, labels[kept]), (images[held_out] / 16, labels[held_out])


def network(parameters: list[pdev.Variable], x: Any) -> Any:
    w1, b1, w2, b2 = parameters
    return pdev.nn.relu(x @ w1 + b1) @ w2 + b2


def train_network(training: Rows, held_out: Rows, rng: np.random.Generator) -> float:
    """Train with the tape, on one device for each core, and return the held-out accuracy."""
    with pdev.ParallelDevice() as device:
        x, y = device.shard(training)  # each device holds its own rows
        parameters = [  # each is one value, held by every device
            pdev.Variable(rng.normal(size=(PIXELS, HIDDEN)) / PIXELS**0.5),
            pdev.Variable(np.zeros(HIDDEN)),
            pdev.Variable(rng.normal(size=(HIDDEN, CLASSES)) / HIDDEN**0.5),
            pdev.Variable(np.zeros(CLASSES)),
        ]
        velocities = [pdev.zeros_like(parameter) for parameter in parameters]

        @pdev.function  # traced once; each step is then one command
        def train_step() -> Any:
            with pdev.GradientTape() as tape:
                losses = pdev.nn.sparse_softmax_cross_entropy(network(parameters, x), y)
                loss = pdev.global_mean(losses)
            gradients = tape.gradient(loss, parameters)  # those of the one-process program
            for parameter, velocity, gradient in zip(parameters, velocities, gradients):
                velocity[...] = MOMENTUM * velocity + gradient
                parameter -= LEARNING_RATE * velocity
            return loss

        progress = trange(STEPS, desc="  two layers", unit="step")
        for step in progress:
            loss = train_step()
            if (step + 1) % 50 == 0:  # reading a value waits for the devices, so do it seldom
                progress.set_postfix(loss=f"{loss:.4f}")
        x, y = device.shard(held_out)
        return float(pdev.global_mean(network(parameters, x).argmax(axis=1) == y))


def compare_softmax(training: Rows, held_out: Rows, counts: list[int]) -> None:
    serial = by_hand.train_serial(*training)
    results = {count: by_hand.train_parallel(*training, count) for count in counts}
    print("\ndevices  held-out accuracy  largest difference from the serial weights")
    print(f" serial  {by_hand.accuracy(serial, *held_out):17.1%}")
    for count, w in results.items():
        print(f"{count:7}  {by_hand.accuracy(w, *held_out):17.1%}  {np.abs(w - serial).max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--devices",
        type=int,
        nargs="*",
        default=[1, 2, 3],
        help="counts for the softmax classifier",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the shuffle and the first weights")
    options = parser.parse_args()

    rng = np.random.default_rng(options.seed)
    training, held_out = load(rng)
    print(f"Training on {len(training[0])} digits, with {len(held_out[0])} held out.")
    print("\nA softmax classifier, with its gradient written by hand:", flush=True)
    compare_softmax(training, held_out, options.devices)
    print("\nA two-layer network, with its gradient from the tape:", flush=True)
    print(f"\nheld-out accuracy {train_network(training, held_out, rng):.1%}")


if __name__ == "__main__":
    main()
