"""The README's picture: ordinary programs, with no decorator, beside each peer."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import programs

PEERS = {
    "serial": ("NumPy", "o"),
    "jax": ("JAX (jit)", "D"),
    "numba": ("numba", "s"),
    "dask": ("Dask", "^"),
}


def draw(ratios: dict[tuple[str, str], float], path: Path) -> None:
    """`ratios` has our time over a peer's, by the row and the peer."""
    rows = {name: f"eager-{name}" for name in [*programs.FUSIBLE, *programs.PRODUCTS]}
    rows |= {name: f"other-eager-{name}" for name in programs.OTHERS}
    rows = {name: row for name, row in rows.items() if (row, "ours") in ratios}
    figure = Figure((7.5, 1.4 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer, (label, marker) in PEERS.items():
        points = [(ratios.get((row, peer)), y) for y, row in enumerate(rows.values())]
        if points := [(1 / ratio, y) for ratio, y in points if ratio]:
            axes.scatter(*zip(*points), label=label, marker=marker, zorder=3)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(color="0.9")
    axes.set_xlabel("The peer's time over ours. Right of the line we win, and left of it we lose.")
    figure.legend(loc="outside upper center", ncols=len(PEERS), frameon=False)
    figure.savefig(path, dpi=110)
