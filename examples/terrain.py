"""Wear down a real landscape with one NumPy program, in one process and then on the devices.

The heights are those of the Jacksboro fault in Tennessee, from matplotlib's sample data.
"""

import argparse
import time
from typing import Any

import numpy as np
from matplotlib.cbook import get_sample_data

import parallel_device as pdev


def erode(height: Any, steps: int) -> dict[str, Any]:
    """Plain NumPy: soil creeps downhill, and we measure what is left."""
    before = height.copy()
    for _ in range(steps):
        around = height[2:, 1:-1] + height[:-2, 1:-1] + height[1:-1, 2:] + height[1:-1, :-2]
        height[1:-1, 1:-1] += 0.2 * (around - 4 * height[1:-1, 1:-1])
    return {
        "highest point, m": height.max(),
        "mean loss where soil left, m": (before - height)[height < before].mean(),
        "99th percentile of slope, m a cell": np.percentile(np.hypot(*np.gradient(height)), 99),
    }


def timed(height: Any, steps: int) -> dict[str, float]:
    start = time.perf_counter()
    found = {name: float(value) for name, value in erode(height, steps).items()}
    return {**found, "seconds": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, help="by default, one for each core")
    parser.add_argument("--refine", type=int, default=5, help="cells along each side of a sample")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    samples: Any = get_sample_data("jacksboro_fault_dem.npz")
    height = np.kron(samples["elevation"], np.ones((options.refine, options.refine)))
    print(f"{options.steps} steps on {height.shape[0]} x {height.shape[1]} heights\n", flush=True)
    serial = timed(height.copy(), options.steps)
    with pdev.ParallelDevice(options.devices) as device:
        spread = device.distribute(height)  # This is the only change.
        device.synchronize()
        parallel = timed(spread, options.steps)
    print(f"{'':36}{'NumPy':>14}{f'{len(device)} devices':>14}")
    for name in serial:
        print(f"{name:36}{serial[name]:14.6f}{parallel[name]:14.6f}")


if __name__ == "__main__":
    main()
