"""Ordinary programs, each as a NumPy user would write it for one process.

A program takes its namespace, so that JAX and Dask can run the same source. Its inputs are cut
along axis 0, but for those that `whole` names. `by_hand` is the same on per-device tensors.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = Any


class Program(NamedTuple):
    inputs: Callable[[Any], list[Array]]  # It takes a generator.
    run: Callable[..., Any]
    by_hand: Callable[..., Any] | None = None  # It takes `pdev` in place of a namespace.
    whole: tuple[int, ...] = ()
    passes: int = 1  # How often even the best code reads the inputs, a step at a time.


def assign(u: Array, index: Any, value: Array) -> Array:
    """`u[index] = value`, which JAX spells in another way."""
    if hasattr(u, "at"):
        return u.at[index].set(value)
    u[index] = value
    return u


# Fusible


def jacobi(xp: Any, u: Array) -> Array:
    u = u.copy()
    for _ in range(10):
        mean = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        u = assign(u, np.s_[1:-1, 1:-1], mean)
    return u


def _keeping_ends(pdev: Any, u: Array, step: Callable[[Array], Array]) -> Array:
    """Ten steps that write every row, each followed by putting the two boundary rows back."""
    rows = pdev.global_index(u)[(slice(None), *[None] * (u.ndim - 1))]
    is_first, is_last = rows[:1] == 0, rows[-1:] == sum(shape[0] for shape in u.shapes) - 1
    first, last, u = u[:1], u[-1:], u.copy()
    for _ in range(10):
        u[(slice(None), *[slice(1, -1)] * (u.ndim - 1))] = step(pdev.halo(u))
        u[:1], u[-1:] = np.where(is_first, first, u[:1]), np.where(is_last, last, u[-1:])
    return u


def jacobi_by_hand(pdev: Any, u: Array) -> Array:
    def step(p: Array) -> Array:
        return 0.25 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2])

    return _keeping_ends(pdev, u, step)


def _heated(u: Array) -> Array:
    c = u[1:-1, 1:-1, 1:-1]
    around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
    return c + 0.1 * (around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * c)


def heat(xp: Any, u: Array) -> Array:
    u = u.copy()
    for _ in range(10):
        u = assign(u, np.s_[1:-1, 1:-1, 1:-1], _heated(u))
    return u


def _water(h: Array, u: Array, v: Array, across: Any, down: Any) -> tuple[Array, ...]:
    dt, g = 0.01, 9.81
    u, v = u - dt * g * across(h), v - dt * g * down(h)
    return h - dt * (across(h * u) + down(h * v)), u, v


def shallow_water(xp: Any, *fields: Array) -> Any:
    def slope(axis: int) -> Callable[[Array], Array]:
        return lambda f: (xp.roll(f, -1, axis) - xp.roll(f, 1, axis)) / 2

    for _ in range(3):
        fields = _water(*fields, slope(1), slope(0))
    return fields


def shallow_water_by_hand(pdev: Any, *fields: Array) -> Any:
    def down(f: Array) -> Array:
        padded = pdev.halo(f, mode="wrap")
        return (padded[2:] - padded[:-2]) / 2

    for _ in range(3):
        fields = _water(*fields, lambda f: (np.roll(f, -1, 1) - np.roll(f, 1, 1)) / 2, down)
    return fields


def black_scholes(xp: Any, price: Array, strike: Array, years: Array) -> Any:
    def normal(d: Array) -> Array:
        k = 1 / (1 + 0.2316419 * xp.abs(d))
        series = 0.31938153 + k * (
            -0.356563782 + k * (1.781477937 + k * (-1.821256 + k * 1.3302744))
        )
        tail = 0.3989422804 * xp.exp(-0.5 * d * d) * k * series
        return xp.where(d > 0, 1 - tail, tail)

    rate, volatility = 0.02, 0.3
    spread = volatility * xp.sqrt(years)
    d1 = (xp.log(price / strike) + (rate + 0.5 * volatility**2) * years) / spread
    discounted = strike * xp.exp(-rate * years)
    call = price * normal(d1) - discounted * normal(d1 - spread)
    return call, call - price + discounted


def rows(xp: Any, x: Array, scale: Array, offset: Array) -> Array:
    x = x - x.mean(-1, keepdims=True)
    x = x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale + offset
    x = 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))
    e = xp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _pulled(xp: Any, here: Array, there: Array, mass: Array) -> Array:
    apart = there[None, :, :] - here[:, None, :]
    squared = (apart * apart).sum(-1) + 0.01
    return (apart * (mass / (squared * xp.sqrt(squared)))[:, :, None]).sum(1)


def bodies(xp: Any, position: Array, mass: Array) -> Array:
    return _pulled(xp, position, position, mass)


def bodies_by_hand(pdev: Any, position: Array, mass: Array) -> Array:
    return _pulled(np, position, pdev.all_gather(position, 0), pdev.all_gather(mass, 0))


def _members(xp: Any, points: Array, centres: Array) -> Array:
    nearest = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(-1).argmin(1)
    return (nearest[:, None] == xp.arange(len(centres))).astype(points.dtype)


def kmeans(xp: Any, points: Array, centres: Array) -> Array:
    members = _members(xp, points, centres)
    return members.T @ points / members.sum(0)[:, None]


def kmeans_by_hand(pdev: Any, points: Array, centres: Array) -> Array:
    members = _members(np, points, centres)
    return pdev.all_reduce(members.T @ points) / pdev.global_sum(members, 0)[:, None]


def adamw(xp: Any, w: Array, g: Array, m: Array, v: Array) -> Any:
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return w - 1e-3 * (m / 0.1 / (xp.sqrt(v / 0.001) + 1e-8) + 0.01 * w), m, v


def _as_it_is(program: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *inputs: program(np, *inputs)


def _random(*shapes: Any, dtype: Any = float, plus: float = 0) -> Callable[[Any], list[Array]]:
    return lambda rng: [rng.random(shape, dtype) + plus for shape in shapes]


_SINGLE = functools.partial(_random, dtype=np.float32)

FUSIBLE = {
    "jacobi": Program(_SINGLE((2048, 2048)), jacobi, jacobi_by_hand, passes=10),
    "heat": Program(
        _random((160,) * 3), heat, lambda pdev, u: _keeping_ends(pdev, u, _heated), passes=10
    ),
    "water": Program(
        _random(*[(1500, 1500)] * 3, plus=1), shallow_water, shallow_water_by_hand, passes=3
    ),
    "options": Program(
        _random(*[4_000_000] * 3, plus=0.5), black_scholes, _as_it_is(black_scholes)
    ),
    "rows": Program(_SINGLE((16_384, 512), 512, 512), rows, _as_it_is(rows), (1, 2)),
    "bodies": Program(_random((3000, 3), 3000), bodies, bodies_by_hand),
    "kmeans": Program(_SINGLE((65_536, 32), (32, 32)), kmeans, kmeans_by_hand, (1,)),
    "adamw": Program(_SINGLE(*[30_000_000] * 4), adamw, _as_it_is(adamw)),
}


# Others of those kinds, as a check that the mechanisms were tuned and not the rows


def _laplacian(xp: Any, u: Array) -> Array:
    return xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u


def gray_scott(xp: Any, u: Array, v: Array) -> Any:
    for _ in range(5):
        reaction = u * v * v
        u, v = (
            u + 0.16 * _laplacian(xp, u) - reaction + 0.035 * (1 - u),
            v + 0.08 * _laplacian(xp, v) + reaction - 0.1 * v,
        )
    return u, v


def life(xp: Any, alive: Array) -> Array:
    for _ in range(5):
        column = alive + xp.roll(alive, 1, 0) + xp.roll(alive, -1, 0)
        around = column + xp.roll(column, 1, 1) + xp.roll(column, -1, 1) - alive
        alive = ((around == 3) | ((around == 2) & (alive == 1))).astype(np.uint8)
    return alive


def logistic_map(xp: Any, x: Array, rate: Array) -> Array:
    total = x * 0
    for _ in range(20):
        x = (2 + rate) * x * (1 - x)
        total = total + xp.where(x > 0.5, x, 0)
    return total / 20


def density(xp: Any, places: Array, samples: Array) -> Array:
    return xp.exp(-0.5 * ((places[:, None] - samples) / 0.05) ** 2).mean(1)


def wave(xp: Any, e: Array, h: Array) -> Any:
    e, h = e.copy(), h.copy()
    for _ in range(10):
        h = assign(h, np.s_[:-1], h[:-1] + 0.5 * (e[1:] - e[:-1]))
        e = assign(e, np.s_[1:], e[1:] + 0.5 * (h[1:] - h[:-1]))
    return e, h


def potential(xp: Any, position: Array) -> Array:
    return (1 / (xp.linalg.norm(position[:, None] - position, axis=-1) + 0.01)).sum(1)


def lorenz(xp: Any, state: Array) -> Array:
    """A Runge-Kutta step for each of many starting points."""

    def slope(points: Array) -> Array:
        x, y, z = points[:, 0], points[:, 1], points[:, 2]
        return xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis=1)

    a = slope(state)
    b = slope(state + 0.005 * a)
    c = slope(state + 0.005 * b)
    return state + 0.01 / 6 * (a + 2 * b + 2 * c + slope(state + 0.01 * c))


def schrodinger(xp: Any, start: Array, well: Array) -> Array:
    psi = start + 0j
    for _ in range(5):
        psi = psi + 0.01j * (_laplacian(xp, psi) - (well + abs(psi) ** 2) * psi)
    return abs(psi)


OTHERS = {
    "gray-scott": Program(_SINGLE(*[(2048, 2048)] * 2), gray_scott),
    "life": Program(lambda rng: [rng.integers(0, 2, (4096, 4096), np.uint8)], life),
    "logistic-map": Program(_random(*[2_000_000] * 2), logistic_map),
    "density": Program(_SINGLE(20_000, 2000), density, whole=(1,)),
    "wave": Program(_random(*[4_000_000] * 2), wave),
    "potential": Program(_random((3000, 3)), potential),
    "lorenz": Program(_random((2_000_000, 3)), lorenz),
    "schrodinger": Program(_random(*[(1500, 1500)] * 2), schrodinger),
}


# Products


def covariance(xp: Any, x: Array) -> Array:
    z = (x - x.mean(0)) / x.std(0)
    return z.T @ z / len(z)


def covariance_by_hand(pdev: Any, x: Array) -> Array:
    z = (x - pdev.global_mean(x, 0)) / pdev.global_std(x, 0)
    return pdev.all_reduce(z.T @ z) / sum(shape[0] for shape in z.shapes)


def logistic(xp: Any, x: Array, y: Array, w: Array) -> Array:
    return x.T @ (1 / (1 + xp.exp(-(x @ w))) - y)


def _solved(a: Array, b: Array, times: Any, dot: Any) -> Array:
    x, r, p, size = b * 0, b, b, dot(b, b)
    for _ in range(10):
        q = times(a, p) + 100 * p
        step = size / dot(p, q)
        x, r = x + step * p, r - step * q
        size, before = dot(r, r), size
        p = r + size / before * p
    return x


def _symmetric(rng: Any) -> list[Array]:
    a = rng.standard_normal((3000, 3000)) / 2
    return [a + a.T, rng.random(3000)]


PRODUCTS = {
    "covariance": Program(_random((500_000, 64)), covariance, covariance_by_hand, passes=3),
    "logistic": Program(
        _random((500_000, 64), 500_000, 64, plus=-0.5),
        logistic,
        lambda pdev, *inputs: pdev.all_reduce(logistic(np, *inputs)),
        (2,),
        passes=2,
    ),
    "cg": Program(
        _symmetric,
        lambda xp, a, b: _solved(a, b, lambda a, p: a @ p, lambda p, q: p @ q),
        lambda pdev, a, b: _solved(
            a, b, lambda a, p: a @ pdev.all_gather(p, 0), lambda p, q: pdev.all_reduce(p @ q)
        ),
        passes=10,
    ),
}


# Algorithms

_VALUES = _random(20_000_000)


def _keyed(rng: Any) -> list[Array]:
    return [rng.integers(0, 100_000, 20_000_000), rng.random(20_000_000)]


def mean_by_key(xp: Any, keys: Array, values: Array) -> Array:
    return xp.bincount(keys, values, 100_000) / xp.bincount(keys, minlength=100_000)


def svd(xp: Any, x: Array) -> Any:
    u, s, _ = xp.linalg.svd(x, full_matrices=False)
    return abs(u), s


ALGORITHMS = {
    "sort": Program(_VALUES, lambda xp, x: xp.sort(x)),
    "argsort": Program(_VALUES, lambda xp, x: xp.argsort(x)),
    "unique": Program(_keyed, lambda xp, keys, _: xp.unique(keys)),
    "quantile": Program(_VALUES, lambda xp, x: xp.quantile(x, [0.1, 0.5, 0.99])),
    "histogram": Program(_VALUES, lambda xp, x: xp.histogram(x, 50, (0, 1))[0]),
    "cumsum": Program(_VALUES, lambda xp, x: xp.cumsum(x, 0)),
    "mean-by-key": Program(_keyed, mean_by_key),
    "svd": Program(lambda rng: [rng.standard_normal((500_000, 64)) * np.arange(1, 65)], svd),
    "fft2": Program(_random((4096, 4096)), lambda xp, x: xp.fft.fft2(x)),
}
IN_NUMBA = ("jacobi", "heat", "options", "adamw")  # It does not compile the others.
EXACT_IN_DASK = ("unique", "histogram", "cumsum", "mean-by-key", "svd")
PROGRAMS = {**FUSIBLE, **OTHERS, **PRODUCTS, **ALGORITHMS}
FILE_SHAPE = (32_768, 4096)  # A gibibyte of float64.


def inputs(name: str) -> list[Array]:
    return PROGRAMS[name].inputs(np.random.default_rng(0))


def as_list(result: Any) -> list[Array]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def answer(device: int, calls: int, name: str, mode: str = "") -> list[Array]:
    return _answer(name)


@functools.lru_cache(1)
def _answer(name: str) -> list[Array]:
    return as_list(PROGRAMS[name].run(np, *inputs(name)))


def file_answer(device: int, calls: int, suffix: str) -> list[Array]:
    return [file_contents()[::997]]


def file_contents() -> Array:
    return np.random.default_rng(0).random(FILE_SHAPE)
