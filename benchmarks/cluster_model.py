"""A cost model of a cluster: `python -m benchmarks.cluster_model`.

It measures the model's terms on two ranks, sets the model beside runs on this machine, and applies
it to 8, 64 and 512 ranks on two networks whose latency and bandwidth are assumed.
"""

import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil

import parallel_device as pdev

SIZES = {"4 B": 4, "16 KiB": 2**14, "1 MiB": 2**20, "64 MiB": 2**26}
NETWORKS = {"2 us, 100 Gbit/s": (2e-6, 12.5e9), "25 us, 10 Gbit/s": (25e-6, 1.25e9)}
CHUNK = 2**21


@dataclass(frozen=True)
class Terms:
    latency: float  # of one message
    bandwidth: float  # of one rank, in bytes per second, while it sends and receives
    step: float  # the software's time for one collective step
    adding: float  # seconds per byte

    def all_reduce(self, ranks: int, size: int) -> float:
        depth, slot = math.log2(ranks), max(128, min(1024, 2**14 // ranks))
        a_round = self.step + depth * (self.latency + slot * ranks / 2 / self.bandwidth)
        if size <= slot - 32:
            return a_round
        if size * ranks <= 2**18:
            return 2 * a_round + size * (ranks - 1) * (1 / self.bandwidth + self.adding)
        spans = math.ceil(size / min(CHUNK * ranks, 2**26))
        messages = 2 * spans * (self.step + (ranks - 1) * self.latency)
        return 2 * a_round + messages + size * (1 - 1 / ranks) * (2 / self.bandwidth + self.adding)


def seconds_per_call(action: Callable[[], Any], calls: int) -> float:
    rounds = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            action()
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds)


def measure_terms() -> Terms:
    """On two ranks, with plain mpi4py and NumPy. The step is the rest of a 4-byte all-reduce."""
    comm, peer = pdev.mpi_comm(), 1 - pdev.device_id()
    own, other, total = np.ones((3, 16, CHUNK // 4), np.float32)

    def swap(row: Any) -> None:
        comm.Sendrecv(own[row], peer, recvbuf=other[row], source=peer)

    latency = seconds_per_call(lambda: swap((0, slice(1))), 500)
    moving = seconds_per_call(lambda: [swap(row) for row in range(16)], 1)
    adding = seconds_per_call(lambda: np.add(own, other, out=total), 1)
    step = seconds_per_call(lambda: pdev.all_reduce(own[0, :1]), 500) - latency
    return Terms(latency, own.nbytes / moving, step, adding / own.nbytes)


def time_all_reduce(size: int) -> float:
    x = np.ones(size // 4, np.float32)
    return seconds_per_call(lambda: pdev.all_reduce(x), max(1, min(200, 2**23 // size)))


def check_all_reduce(label: str) -> Terms:
    with pdev.launch(2) as cluster:
        device = pdev.ParallelDevice(cluster.devices)
        terms = Terms(**pdev.tree_map(float, vars(device.unpack(device.run(measure_terms))[0])))
        print(
            f"\n{label}: latency {terms.latency * 1e6:.1f} us, {terms.bandwidth / 1e9:.1f} GB/s, "
            f"step {terms.step * 1e6:.1f} us, adding {1e-9 / terms.adding:.1f} GB/s"
        )
        for name, size in SIZES.items():
            measured, model = (
                device.unpack(device.run(time_all_reduce, size))[0],
                terms.all_reduce(2, size),
            )
            print(
                f"  all-reduce {name:>7}: {measured * 1e6:9,.0f} us; model {model * 1e6:9,.0f} us"
            )
    return terms


def time_control(names: list[str]) -> tuple[float, float]:
    """Processor time: the caller's for an op, and the hub's for a wait."""
    device = pdev.ParallelDevice(names)
    x, (hub,) = device.device_ids + 1, psutil.Process(device.pids[0]).children()
    device.synchronize()
    start = time.process_time()
    for _ in range(10_000):
        x = x + 1
    per_op = (time.process_time() - start) / 10_000
    device.synchronize()
    start = sum(hub.cpu_times()[:2])
    for _ in range(1000):
        device.synchronize()
    return per_op, (sum(hub.cpu_times()[:2]) - start) / 1000


def main() -> None:
    terms = check_all_reduce("MPI over shared memory")
    with pdev.launch(16) as cluster:
        control = {count: time_control(cluster.devices[:count]) for count in (2, 4, 8, 16)}
    per_rank = (control[16][1] - control[2][1]) / 14
    fixed = control[2][1] - 2 * per_rank
    print(f"\nA wait in the hub, fitted at 2 and 16: {fixed * 1e6:.0f} + {per_rank * 1e6:.1f} N us")
    for count, (per_op, per_wait) in control.items():
        print(
            f"  {count:2} ranks: op {per_op * 1e6:.1f} us; wait {per_wait * 1e6:.0f} us; "
            f"model {(fixed + count * per_rank) * 1e6:.0f} us"
        )
    os.environ.update(MPIR_CVAR_NOLOCAL="1", MPIR_CVAR_CH4_NETMOD="ofi", FI_PROVIDER="tcp")
    check_all_reduce("MPI over TCP")

    print(f"\n{'Predicted, in ms':40}{8:>9}{64:>9}{512:>9}")
    rows = {"wait": [fixed + count * per_rank for count in (8, 64, 512)]}
    for network, (latency, bandwidth) in NETWORKS.items():
        there = replace(terms, latency=latency, bandwidth=bandwidth)
        for name, size in SIZES.items():
            rows[f"all-reduce {name}, {network}"] = [
                there.all_reduce(n, size) for n in (8, 64, 512)
            ]
    for name, times in rows.items():
        print(f"{name:40}" + "".join(f"{seconds * 1e3:9.2f}" for seconds in times))


if __name__ == "__main__":
    main()
