"""What is timed, beside whom, and how fast it must be."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks import applications, workloads


@dataclass(frozen=True)
class Row:
    name: str
    workload: str  # the function that each implementation defines
    answer: Callable[..., list[workloads.Array]]
    against: tuple[str, ...]  # the ratio is our time over the fastest of these
    beside: tuple[str, ...] = ()  # also timed, for orientation
    bound: float | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # for the workload and the answer
    calls: int | None = None  # in a round; by default as many as fill it

    @property
    def implementations(self) -> tuple[str, ...]:
        return ("ours", *self.against, *self.beside)


SIZES = {"4B": 4, "4KiB": 2**12, "1MiB": 2**20, "64MiB": 2**26}
SMALL_MLP: dict[str, Any] = {"widths": (64, 64, 10), "rows": 32}
LARGE_MLP: dict[str, Any] = {"widths": (784, 1024, 1024, 10), "rows": 256}

JAX, MPI, TF, TORCH = ("jax",), ("mpi4py",), ("tensorflow",), ("torch",)


def _all_reduce(
    workload: str,
    size: str,
    against: tuple[str, ...],
    beside: tuple[str, ...] = (),
    bound: float | None = None,
) -> Row:
    name = f"{workload.replace('_', '-')}-{size}"
    answer = workloads.all_reduce_answer
    return Row(name, workload, answer, against, beside, bound, {"size": SIZES[size]})


ROWS = [
    Row("cold-start", "cold_start", workloads.cold_start_answer, JAX, TF + TORCH, 0.5, calls=1),
    Row("tiny-op", "tiny_op", workloads.tiny_op_answer, JAX, TF, 0.25, calls=10_000),
    Row("op-and-fetch", "op_and_fetch", workloads.op_and_fetch_answer, JAX, TF, 0.7),
    _all_reduce("all_reduce", "4B", JAX, TF, 0.4),
    _all_reduce("all_reduce", "4KiB", JAX, TF),
    _all_reduce("all_reduce", "1MiB", JAX + MPI, TF + TORCH, 0.8),
    _all_reduce("all_reduce", "64MiB", JAX + MPI, TF + TORCH, 0.4),
    _all_reduce("computed_all_reduce", "1MiB", JAX + MPI),
    _all_reduce("computed_all_reduce", "64MiB", JAX + MPI),
    _all_reduce("run_all_reduce", "4B", MPI, TORCH, 3),
    _all_reduce("run_all_reduce", "4KiB", MPI, TORCH),
    _all_reduce("run_all_reduce", "1MiB", MPI),
    _all_reduce("run_all_reduce", "64MiB", MPI),
    Row("empty-run", "empty_run", workloads.empty_run_answer, ("joblib",), (), 0.25),
    Row("eager-small-mlp", "eager_mlp", workloads.mlp_answer, MPI, TF + TORCH, 10, SMALL_MLP),
    Row("eager-large-mlp", "eager_mlp", workloads.mlp_answer, MPI, TF + TORCH, None, LARGE_MLP),
    Row("traced-small-mlp", "traced_mlp", workloads.mlp_answer, JAX + MPI, (), 1.0, SMALL_MLP),
    Row("traced-large-mlp", "traced_mlp", workloads.mlp_answer, JAX + MPI, (), 0.9, LARGE_MLP),
    Row("stencil", "stencil", workloads.stencil_answer, JAX + MPI, (), 0.5),
    Row("tracing-1000-ops", "tracing", workloads.tracing_answer, JAX, (), 0.2, calls=1),
    *(
        Row(f"heavy-{op}", "heavy_op", workloads.heavy_op_answer, ("numpy",), (), 1.1, {"name": op})
        for op in workloads.HEAVY_OPS
    ),
    *(
        Row(name, "application", applications.answer, ("jax", "serial"), arguments={"name": name})
        for name in applications.PROGRAMS
    ),
    # These stay last: they move our implementation to a cluster for good.
    _all_reduce("cluster_run_all_reduce", "4B", MPI),
    _all_reduce("cluster_all_reduce", "1MiB", MPI),
    _all_reduce("cluster_all_reduce", "64MiB", MPI, bound=1.15),
    Row("cluster-traced-large-mlp", "cluster_mlp", workloads.mlp_answer, MPI, (), 1.05, LARGE_MLP),
]
