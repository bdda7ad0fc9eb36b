"""What is timed, beside whom, and how fast it must be."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks import applications, programs, training, transforms, workloads


class Goal(NamedTuple):
    """What a row aims at beyond its bound: our time over the fastest of some others."""

    over: tuple[str, ...]
    bound: float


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
    goal: Goal | None = None

    @property
    def implementations(self) -> tuple[str, ...]:
        return ("ours", *self.against, *self.beside, *(self.goal.over if self.goal else ()))


SIZES = {"4B": 4, "4KiB": 2**12, "1MiB": 2**20, "64MiB": 2**26}
SMALL_MLP: dict[str, Any] = {"widths": (64, 64, 10), "rows": 32}
LARGE_MLP: dict[str, Any] = {"widths": (784, 1024, 1024, 10), "rows": 256}

HAND, SERIAL, DASK = ("hand",), ("serial",), ("dask",)
JAX, MPI, TF, TORCH = ("jax",), ("mpi4py",), ("tensorflow",), ("torch",)


def _all_reduce(workload: str, size: str, against: tuple[str, ...], **rest: Any) -> Row:
    name, arguments = f"{workload.replace('_', '-')}-{size}", {"size": SIZES[size]}
    return Row(name, workload, workloads.all_reduce_answer, against, arguments=arguments, **rest)


def _mlp(name: str, workload: str, against: tuple[str, ...], **rest: Any) -> Row:
    arguments = SMALL_MLP if "small" in name else LARGE_MLP
    return Row(name, workload, workloads.mlp_answer, against, arguments=arguments, **rest)


def _row(name: str, against: tuple[str, ...], **rest: Any) -> Row:
    workload = name.replace("-", "_")
    return Row(name, workload, getattr(workloads, f"{workload}_answer"), against, **rest)


def _program(
    name: str, mode: str, against: tuple[str, ...], bound: float, goal: Goal | None
) -> Row:
    arguments = {"name": name, "mode": mode}
    peers = ("serial", *DASK * (name in programs.FUSIBLE), *["numba"] * (name in programs.IN_NUMBA))
    beside = ("limit",) if mode == "traced" else peers
    return Row(
        f"{mode}-{name}", "program", programs.answer, against, beside, bound, arguments, goal=goal
    )


def _ordinary_programs() -> Iterator[Row]:
    yield Row("tiny-global-op", "tiny_global_op", workloads.twos, HAND, bound=2, calls=10_000)
    for mode, by_hand, jax in [("traced", 1.1, 1.25), ("eager", 1.3, 1.6)]:
        for name in programs.FUSIBLE:
            yield _program(name, mode, HAND, by_hand, Goal(JAX, jax))
        for name in programs.PRODUCTS:
            yield _program(name, mode, HAND, by_hand, Goal(JAX + SERIAL, 0.9))
    for name, (mode, bound) in itertools.product(
        programs.OTHERS, [("traced", 1.25), ("eager", 1.6)]
    ):
        arguments = {"name": name, "mode": mode}
        yield Row(f"other-{mode}-{name}", "program", programs.answer, JAX, SERIAL, bound, arguments)
    for name in programs.ALGORITHMS:
        goal = Goal(DASK, 1) if name in programs.EXACT_IN_DASK else None
        yield _program(name, "algorithm", SERIAL, 0.85, goal)
    for verb, suffix in itertools.product(["read", "write"], [".npy", ".zarr", ".h5"]):
        name, answer = f"{verb}-{suffix[1:]}", programs.file_answer
        yield Row(name, f"{verb}_file", answer, DASK, (), 1, {"suffix": suffix}, calls=1)


ROWS = [
    _row("cold-start", JAX, bound=0.5, beside=TF + TORCH, calls=1),
    _row("tiny-op", JAX, bound=0.25, beside=TF, calls=10_000, goal=Goal(("jax",), 0.1)),
    _row("op-and-fetch", JAX, bound=0.7, beside=TF),
    _all_reduce("all_reduce", "4B", JAX, bound=0.4, beside=TF),
    _all_reduce("all_reduce", "4KiB", JAX, beside=TF),
    _all_reduce("all_reduce", "1MiB", JAX + MPI, bound=0.8, beside=TF + TORCH),
    _all_reduce(
        "all_reduce", "64MiB", JAX + MPI, bound=0.4, beside=TF + TORCH, goal=Goal(("limit",), 1.2)
    ),
    _all_reduce("computed_all_reduce", "1MiB", JAX + MPI),
    _all_reduce("computed_all_reduce", "64MiB", JAX + MPI),
    _all_reduce("run_all_reduce", "4B", MPI, bound=3, beside=TORCH),
    _all_reduce("run_all_reduce", "4KiB", MPI, beside=TORCH),
    _all_reduce("run_all_reduce", "1MiB", MPI),
    _all_reduce("run_all_reduce", "64MiB", MPI),
    _row("empty-run", ("joblib",), bound=0.25),
    _mlp("eager-small-mlp", "eager_mlp", MPI, bound=5, beside=TF + TORCH),
    _mlp("eager-large-mlp", "eager_mlp", MPI, beside=TF + TORCH),
    _mlp(
        "traced-small-mlp",
        "traced_mlp",
        JAX + MPI,
        bound=0.7,
        beside=TF,
        goal=Goal(("limit",), 1.5),
    ),
    _mlp(
        "traced-large-mlp",
        "traced_mlp",
        JAX + MPI,
        bound=0.95,
        beside=TF + TORCH,
        goal=Goal(("limit",), 1.1),
    ),
    _row("stencil", JAX + MPI, bound=0.5),
    Row("tracing-1000-ops", "tracing", workloads.tracing_answer, JAX, bound=0.2, calls=1),
    *(
        Row(f"heavy-{op}", "heavy_op", workloads.heavy_op_answer, ("numpy",), (), 1.1, {"name": op})
        for op in workloads.HEAVY_OPS
    ),
    *(
        Row(name, "application", applications.answer, ("jax", "serial"), arguments={"name": name})
        for name in applications.PROGRAMS
    ),
    *_ordinary_programs(),
    *(
        Row(name, "transformed", transforms.answer, against, (), bound, {"name": name})
        for name, against, bound in [
            ("scan-stencil", JAX, 1),
            ("scan-rnn", JAX, 1),
            ("vmap-mlp", JAX, 1.2),
            ("einsum-attention", HAND, 1.2),
        ]
    ),
    *(
        Row(f"train-{name}", "train", training.answer, against, (), bound, {"name": name}, calls)
        for name, against, bound, calls in [
            ("gpt2", ("pytorch", "jax"), 1, 1),
            ("resnet", ("pytorch",), 1.2, 3),
        ]
    ),
    # These stay last: they move our implementation to a cluster for good.
    _all_reduce("cluster_run_all_reduce", "4B", MPI, bound=3),
    _all_reduce("cluster_all_reduce", "1MiB", MPI),
    _all_reduce("cluster_all_reduce", "64MiB", MPI, bound=1.15),
    _mlp("cluster-traced-large-mlp", "cluster_mlp", MPI, bound=1.05),
]
ROWS_BY_NAME = {row.name: row for row in ROWS}
