"""Textbook simulations, whose steps are many slices, masks and boundary writes, at several sizes.

Each op costs the caller and the workers the same time on any grid, so these show how large a grid
must be before the devices win. Each takes a function that places a field, and the grid's side.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.implementations.with_ours import device
from benchmarks.report import Line, figure
from benchmarks.trial import compare

SIDES = (256, 512, 1024, 2048)
_STEPS = 20
Step = Callable[[], Any]  # It gives the field that it has changed.


def _noise(*shape: int) -> Any:
    return np.random.default_rng(0).random(shape)


def pressure(place: Any, n: int) -> Step:
    """A sweep of the Poisson solver in a driven cavity, with its four boundary conditions."""
    p, source = place(np.zeros((n, n))), place(_noise(n, n))

    def step() -> Any:
        old = p.copy()
        around = old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1]
        p[1:-1, 1:-1] = (around - 0.01 * source[1:-1, 1:-1]) / 4
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[:, 0] = p[:, 1]
        p[-1, :] = 0
        return p

    return step


def light(place: Any, n: int) -> Step:
    """Maxwell's equations on a staggered grid, with a mirror, and a probe read at each step."""
    e, across, down = place(_noise(n, n)), place(np.zeros((n, n - 1))), place(np.zeros((n - 1, n)))
    mirror, probe = place(_noise(n, n) < 0.01), []

    def step() -> Any:
        across[:] -= 0.5 * (e[:, 1:] - e[:, :-1])
        down[:] += 0.5 * (e[1:] - e[:-1])
        curl = (down[1:, 1:-1] - down[:-1, 1:-1]) - (across[1:-1, 1:] - across[1:-1, :-1])
        e[1:-1, 1:-1] += 0.5 * curl
        e[mirror] = 0
        probe.append(float(e[n // 2, n // 2]))
        return e

    return step


def lattice(place: Any, n: int) -> Step:
    """Lattice Boltzmann for diffusion, with five populations that bounce off obstacles."""
    moves, opposite = [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)], [0, 2, 1, 4, 3]
    f, solid = place(_noise(5, n, n), 1), place(_noise(n, n) < 0.01)

    def step() -> Any:
        relaxed = f - 0.8 * (f - f.sum(0) / 5)
        for i, back in enumerate(opposite):
            relaxed[i, solid] = f[back, solid]
        for i, move in enumerate(moves):
            f[i] = np.roll(relaxed[i], move, (0, 1))
        return f

    return step


def _seconds(step: Step) -> float:
    start = time.perf_counter()
    for _ in range(_STEPS):
        step()
    device.synchronize()
    return time.perf_counter() - start


def _over_numpy(simulation: Callable[[Any, int], Step], n: int, rounds: int = 5) -> float:
    ours, serial = simulation(device.distribute, n), simulation(lambda x, axis=0: x, n)
    ratios = [_seconds(ours) / _seconds(serial) for _ in range(2 + rounds)]
    compare(ours(), serial(), "the field")
    return statistics.median(ratios[2:])


def ratios(sides: tuple[int, ...] = SIDES) -> list[Line]:
    return [
        (simulation.__name__, *[figure(_over_numpy(simulation, n)) for n in sides])
        for simulation in (pressure, light, lattice)
    ]
