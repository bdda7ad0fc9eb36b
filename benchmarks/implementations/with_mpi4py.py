"""mpi4py: one rank for each device, with preallocated buffers and gradients written by hand."""

import numpy as np
from mpi4py import MPI

from benchmarks import workloads
from benchmarks.case import Case
from benchmarks.workloads import DEVICES, LEARNING_RATE, Array

world = MPI.COMM_WORLD
RANK = world.rank


def all_reduce(size: int) -> Case:
    x = workloads.summand(RANK, size)
    total = np.empty_like(x)

    def run(calls: int) -> Array:
        for _ in range(calls):
            world.Allreduce(x, total)
        return total

    return Case(run, lambda total, _: [total], world.Barrier)


computed_all_reduce = run_all_reduce = cluster_all_reduce = cluster_run_all_reduce = all_reduce


def eager_mlp(widths: tuple[int, ...], rows: int) -> Case:
    x, y = workloads.mlp_batch(RANK, widths, rows)
    # All parameters lie in one bucket and all updates in another: a step has one all-reduce.
    bucket, parameters = workloads.in_one_bucket(workloads.mlp_parameters(widths))
    update, updates = workloads.in_one_bucket(parameters)
    weights, biases = parameters[::2], parameters[1::2]
    scale = 2 * LEARNING_RATE / (y.size * DEVICES)

    def step() -> None:
        inputs = [x]
        for w, b in zip(weights[:-1], biases):
            inputs.append(np.tanh(inputs[-1] @ w + b))
        upstream = (inputs[-1] @ weights[-1] + biases[-1] - y) * scale
        for layer in reversed(range(len(weights))):
            h = inputs.pop()
            np.matmul(h.T, upstream, out=updates[2 * layer])
            upstream.sum(0, out=updates[2 * layer + 1])
            if layer:
                upstream = (upstream @ weights[layer].T) * (1 - h * h)
        world.Allreduce(MPI.IN_PLACE, update)
        np.subtract(bucket, update, out=bucket)

    def run(calls: int) -> None:
        for _ in range(calls):
            step()

    return Case(run, lambda *_: parameters, world.Barrier)


traced_mlp = cluster_mlp = eager_mlp


def stencil() -> Case:
    # Two grids with ghost rows, used in turn, so that nothing is allocated or copied.
    grids = [np.pad(workloads.grid(RANK), [(1, 1), (0, 0)]) for _ in range(2)]
    above, below = (rank if 0 <= rank < DEVICES else MPI.PROC_NULL for rank in (RANK - 1, RANK + 1))

    def run(calls: int) -> Array:
        for _ in range(calls):
            u, new = grids[0], grids[1][1:-1, 1:-1]
            world.Sendrecv(u[1], above, recvbuf=u[-1], source=below)
            world.Sendrecv(u[-2], below, recvbuf=u[0], source=above)
            np.add(u[:-2, 1:-1], u[2:, 1:-1], out=new)
            new += u[1:-1, :-2]
            new += u[1:-1, 2:]
            new *= 0.25
            grids.reverse()
        return grids[0][1:-1]

    return Case(run, lambda u, _: [u], world.Barrier)
