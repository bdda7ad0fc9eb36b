"""torch.distributed over gloo: one rank for each device."""

import os
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import workloads
from benchmarks.case import Case, cold_start_case
from benchmarks.workloads import DEVICES, LEARNING_RATE

RANK = int(os.environ["BENCH_RANK"])
STORE = f"file://{os.environ['BENCH_SCRATCH']}/store"

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
dist.init_process_group("gloo", init_method=STORE, rank=RANK, world_size=DEVICES)

# Each rank starts one of these, which spares torch the cost of its launcher.
COLD_START = f"""
import sys

import torch
import torch.distributed as dist

store = "{STORE}-" + sys.argv[1]  # an earlier round's may still hold its addresses
dist.init_process_group("gloo", init_method=store, rank={RANK}, world_size={DEVICES})
x = torch.tensor({RANK} + 1.0)
dist.all_reduce(x)
print(x.item())
dist.destroy_process_group()
"""


def cold_start() -> Case:
    return cold_start_case(COLD_START)


def all_reduce(size: int) -> Case:
    x = torch.from_numpy(workloads.summand(RANK, size))
    total = torch.empty_like(x)

    def run(calls: int) -> torch.Tensor:
        for _ in range(calls):
            # gloo reduces only in place, and the others all keep their input.
            dist.all_reduce(total.copy_(x))
        return total

    return Case(run, lambda total, _: [total.numpy()], dist.barrier)


run_all_reduce = all_reduce


def eager_mlp(widths: tuple[int, ...], rows: int) -> Case:
    x, y = map(torch.from_numpy, workloads.mlp_batch(RANK, widths, rows))
    parameters = [torch.from_numpy(p).requires_grad_() for p in workloads.mlp_parameters(widths)]
    sizes = [parameter.numel() for parameter in parameters]
    bucket = torch.empty(sum(sizes))
    totals = [part.view_as(parameter) for part, parameter in zip(bucket.split(sizes), parameters)]

    def run(calls: int) -> None:
        for _ in range(calls):
            loss = torch.nn.functional.mse_loss(workloads.mlp_forward(parameters, x, torch.tanh), y)
            gradients = torch.autograd.grad(loss, parameters)
            with torch.no_grad():
                dist.all_reduce(torch.cat([g.ravel() for g in gradients], out=bucket))
                for parameter, total in zip(parameters, totals):
                    parameter.sub_(total, alpha=LEARNING_RATE / DEVICES)

    def read(result: None, device: int) -> list[Any]:
        return [parameter.detach().numpy() for parameter in parameters]

    return Case(run, read, dist.barrier)


# torch.compile needs a C++ compiler at run time, and leaves the matrix products as they are.
traced_mlp = eager_mlp
