"""Generators. Each is one tensor of state, and a draw is an op followed by a write of that."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_core.base.arrays import split_lengths
from pdev_core.base.errors import DivergenceError
from pdev_core.base.trees import find
from pdev_core.eager.aliasing.views import write_lock
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.devices import default_device
from pdev_core.eager.global_array import joined
from pdev_core.eager.placement import apply, apply_where_it_lies, choose_device
from pdev_core.eager.shapes import local_shape, shapes_of, with_static_sizes
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.upload import upload
from pdev_core.eager.variable import Variable
from pdev_core.model import primitives
from pdev_core.model.attributes import PerDevice, per_rank
from pdev_core.model.op import Attrs
from pdev_core.numpy_api.outputs import deliver
from pdev_core.ops.composing import along, operand
from pdev_core.ops.indexing import ARRAY, TAKE
from pdev_core.ops.random import streams
from pdev_core.ops.random.draws import COUNT_SPLIT_DRAW, DRAWS, SPLIT_DRAWS, STEADY
from pdev_core.runtime.worker import here


def default_rng(seed: Any = None, replicated: bool = False) -> Generator:
    """A generator that lives where the scope says.

    Of N devices, device i draws what `np.random.default_rng(seed).spawn(N)[i]` would. With
    `replicated=True`, and on one plain device, it draws what `np.random.default_rng(seed)` would.
    """
    if isinstance(seed, Generator):
        return seed
    root: Any = np.random.default_rng(seed.tolist() if isinstance(seed, Tensor) else seed)
    if here.link is not None:  # inside `run`, where a generator is NumPy's own
        member = here.current_member()
        return root if replicated else root.spawn(len(member.names))[member.rank]  # type: ignore[no-any-return]
    device = default_device()
    replicated = bool(replicated) or not device._group.parallel
    generators = [root] if replicated else root.spawn(device._group.size)
    states = [streams.initial_state(generator, root) for generator in generators]
    return Generator._from_state(wrap(upload(device, states, states[0].dtype, replicated)))


def _as_size(size: Any) -> tuple[Any, ...] | None:
    """A `size` argument as an op's attribute."""
    if size is None:
        return None
    if isinstance(size, (np.ndarray, range)):
        size = np.asarray(size).tolist()
    static = with_static_sizes({"shape": size if isinstance(size, (tuple, list)) else (size,)})
    if static is None:
        raise TypeError("a size is an integer or a tuple of them; of tensors, only integer scalars")
    return tuple(n if type(n) is PerDevice else operator.index(n) for n in static["shape"])


def _take(x: Any, positions: Tensor, axis: int) -> Tensor:
    taken: Tensor = apply(TAKE, x, positions, pattern=along(axis, ARRAY))
    return taken


class Generator:
    """The sampling methods of `numpy.random.Generator`, and `categorical`, for tensors.

    Parameters may be tensors, and a size may hold the integers of `pdev.local_shape`. With
    `split=axis`, a method gives the shards of one array of that size, which is the same for any
    number of devices.
    """

    __slots__ = ("__weakref__", "_state")

    _state: Variable

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a generator with pdev.random.default_rng(seed)")

    @classmethod
    def _from_state(cls, state: Tensor) -> Generator:
        """A generator that starts from a copy of `state`, placed as a variable of it would be."""
        if state.dtype != np.uint64 or set(state.shapes) != {(streams.WORDS,)}:
            raise ValueError(
                f"a generator's state is {streams.WORDS} words of uint64 on each device, not "
                f"{state.dtype} of shapes {state.shapes}"
            )
        generator = object.__new__(cls)
        generator._state = Variable(state, trainable=False)
        return generator

    def __repr__(self) -> str:
        kind = "replicated" if self._state.replicated else "per-device"
        return f"<Generator, {kind}, on {self._state.device}>"

    def _draw(
        self, name: str, /, *parameters: Any, out: Any = None, split: Any = None, **attrs: Any
    ) -> Tensor:
        if (axis := attrs.pop("distribute", None)) is not None:
            return self._draw_global(name, parameters, axis, {**attrs, "out": out, "split": split})  # type: ignore[no-any-return]
        if "size" in attrs:
            fills_out = attrs["size"] is None and out is not None and split is None
            attrs["size"] = _as_size(local_shape(out) if fills_out else attrs["size"])
        if "dtype" in attrs:
            attrs["dtype"] = np.dtype(attrs["dtype"])
        with write_lock:  # Or two threads could draw the same numbers.
            drawn: tuple[Tensor, Tensor] = (
                apply(DRAWS[name], self._state, *parameters, **attrs)
                if split is None
                else self._draw_shards(name, parameters, split, attrs)
            )
            state, sample = drawn
            if self._state.replicated and not state.replicated:
                state = self._agreed(name, state, sample)
            if out is not None:
                sample = deliver(out, sample, "safe" if name == "permuted" else "no")
            overwrite(self._state, state)
        return sample

    def _draw_global(self, name: str, parameters: Any, axis: Any, attrs: Attrs) -> Any:
        """The numbers of `split=0`, whatever the axis."""
        out, size = attrs.pop("out"), _as_size(attrs["size"])
        if attrs.pop("split") is not None or not size:
            raise ValueError("distribute is an axis of size, and is given in place of split")
        axis, device = normalize_axis_index(axis, len(size)), self._state.device
        if not (device._group.parallel or default_device()._group.parallel):
            raise ValueError("distribute needs a parallel device: draw inside `with device:`")
        drawn = joined(self._draw(name, *parameters, split=0, **attrs), 0)
        drawn = drawn.resplit(axis) if axis else drawn
        return drawn if out is None else deliver(out, drawn, "no")

    def _agreed(self, name: str, state: Tensor, sample: Tensor) -> Tensor:
        """The one state that a replicated generator has after a draw with per-device arguments."""
        if state.device != self._state.device or name not in STEADY or len(set(sample.shapes)) > 1:
            raise DivergenceError(
                f"{self} has one stream, and cannot draw {name} with arguments or sizes that "
                "differ between devices. Make it inside `with device:`, with replicated=False."
            )
        agreed: Tensor = apply(primitives.as_replicated, state)[0]
        return agreed

    def _draw_shards(
        self, name: str, parameters: Any, split: Any, attrs: Attrs
    ) -> tuple[Tensor, Tensor]:
        size, tensors = attrs["size"], find(parameters, Tensor)
        if not size or find(size, PerDevice) or isinstance(split, bool):
            raise ValueError(
                "split is an axis of size, which is the whole array's shape, as in "
                "size=(n, d), split=0"
            )
        if not all(tensor.replicated for tensor in tensors):
            raise DivergenceError(
                "with split, parameters describe the whole array, and cannot be per-device. Draw "
                "with the default ones, and then scale and shift each shard."
            )
        axis = normalize_axis_index(split, len(size))
        device = choose_device([self._state, *tensors])
        # Each device gets the range of rows that `shard` would give it.
        bounds = itertools.accumulate(split_lengths(size[axis], device._group.size), initial=0)
        rows = (PerDevice if device._group.parallel else per_rank)(itertools.pairwise(bounds))
        sample = apply(SPLIT_DRAWS[name], self._state, *parameters, axis=axis, rows=rows, **attrs)
        return apply_where_it_lies(COUNT_SPLIT_DRAW, self._state), sample

    # Those that can be split

    def random(
        self,
        size: Any = None,
        dtype: Any = np.float64,
        out: Any = None,
        *,
        split: Any = None,
        distribute: Any = None,
    ) -> Any:
        return self._draw(
            "random", size=size, dtype=dtype, out=out, split=split, distribute=distribute
        )

    def standard_normal(
        self,
        size: Any = None,
        dtype: Any = np.float64,
        out: Any = None,
        *,
        split: Any = None,
        distribute: Any = None,
    ) -> Any:
        return self._draw(
            "standard_normal", size=size, dtype=dtype, out=out, split=split, distribute=distribute
        )

    def normal(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: Any = None,
        *,
        split: Any = None,
        distribute: Any = None,
    ) -> Any:
        return self._draw("normal", loc, scale, size=size, split=split, distribute=distribute)

    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: Any = None,
        *,
        split: Any = None,
        distribute: Any = None,
    ) -> Any:
        return self._draw("uniform", low, high, size=size, split=split, distribute=distribute)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = np.int64,
        endpoint: bool = False,
        *,
        split: Any = None,
        distribute: Any = None,
    ) -> Any:
        return self._draw(
            "integers",
            low,
            high,
            size=size,
            dtype=dtype,
            endpoint=endpoint,
            split=split,
            distribute=distribute,
        )

    # Choosing and reordering

    def categorical(self, logits: Any, n: Any = None) -> Tensor:
        """`n` class numbers for each row of `logits`, drawn with the softmax of its last axis.

        The result is int64, of shape `logits.shape[:-1] + (n,)`; without `n`, it lacks that axis.
        """
        return self._draw("categorical", logits, size=n)

    def choice(
        self,
        a: Any,
        size: Any = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> Tensor:
        attrs: dict[str, Any] = {"size": size, "replace": replace, "shuffle": shuffle}
        population = operand(a)
        if not population.ndim:
            return self._draw("choice", a, p, **attrs)
        axis = normalize_axis_index(axis, population.ndim)
        shapes = shapes_of(population)
        if size is None and not all(shape[axis] for shape in shapes):
            raise ValueError(f"cannot choose from nothing: a has shapes {shapes}")
        positions = self._draw("choice", local_shape(population)[axis], p, **attrs)
        return _take(population, positions, axis)

    def permutation(self, x: Any, axis: int = 0) -> Tensor:
        x = operand(x)
        if not x.ndim and x.dtype.kind in "iu":
            return self._draw("permutation", size=x)
        axis = normalize_axis_index(axis, x.ndim)
        return _take(x, self._draw("permutation", size=local_shape(x)[axis]), axis)

    def permuted(self, x: Any, *, axis: int | None = None, out: Any = None) -> Tensor:
        return self._draw("permuted", x, axis=axis, out=out)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        if not isinstance(x, (Tensor, np.ndarray)) or not x.ndim:
            raise TypeError(
                "shuffle changes a tensor or an array with at least one axis. For anything else, "
                "use the result of permutation(x)."
            )
        if isinstance(x, np.ndarray) and not self._state.replicated:
            raise DivergenceError(
                f"{self} gives each device its own order, which one host array cannot hold. "
                "Shuffle a tensor, or make the generator with replicated=True."
            )
        overwrite(x, self.permutation(x, axis))

    def bytes(self, length: Any) -> Tensor:
        """Random bytes, as a tensor of uint8."""
        return self._draw("bytes", size=(length,))

    # The other distributions

    def multivariate_hypergeometric(
        self, colors: Any, nsample: Any, size: Any = None, method: str = "marginals"
    ) -> Tensor:
        return self._draw("multivariate_hypergeometric", colors, nsample, size=size, method=method)

    def multivariate_normal(
        self,
        mean: Any,
        cov: Any,
        size: Any = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
    ) -> Tensor:
        attrs: dict[str, Any] = {"check_valid": check_valid, "tol": tol, "method": method}
        return self._draw("multivariate_normal", mean, cov, size=size, **attrs)

    def standard_exponential(
        self, size: Any = None, dtype: Any = np.float64, method: str = "zig", out: Any = None
    ) -> Tensor:
        return self._draw("standard_exponential", size=size, dtype=dtype, method=method, out=out)

    def standard_gamma(
        self, shape: Any, size: Any = None, dtype: Any = np.float64, out: Any = None
    ) -> Tensor:
        return self._draw("standard_gamma", shape, size=size, dtype=dtype, out=out)

    def beta(self, a: Any, b: Any, size: Any = None) -> Tensor:
        return self._draw("beta", a, b, size=size)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Tensor:
        return self._draw("binomial", n, p, size=size)

    def chisquare(self, df: Any, size: Any = None) -> Tensor:
        return self._draw("chisquare", df, size=size)

    def dirichlet(self, alpha: Any, size: Any = None) -> Tensor:
        return self._draw("dirichlet", alpha, size=size)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Tensor:
        return self._draw("exponential", scale, size=size)

    def f(self, dfnum: Any, dfden: Any, size: Any = None) -> Tensor:
        return self._draw("f", dfnum, dfden, size=size)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Tensor:
        return self._draw("gamma", shape, scale, size=size)

    def geometric(self, p: Any, size: Any = None) -> Tensor:
        return self._draw("geometric", p, size=size)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tensor:
        return self._draw("gumbel", loc, scale, size=size)

    def hypergeometric(self, ngood: Any, nbad: Any, nsample: Any, size: Any = None) -> Tensor:
        return self._draw("hypergeometric", ngood, nbad, nsample, size=size)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tensor:
        return self._draw("laplace", loc, scale, size=size)

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tensor:
        return self._draw("logistic", loc, scale, size=size)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Tensor:
        return self._draw("lognormal", mean, sigma, size=size)

    def logseries(self, p: Any, size: Any = None) -> Tensor:
        return self._draw("logseries", p, size=size)

    def multinomial(self, n: Any, pvals: Any, size: Any = None) -> Tensor:
        return self._draw("multinomial", n, pvals, size=size)

    def negative_binomial(self, n: Any, p: Any, size: Any = None) -> Tensor:
        return self._draw("negative_binomial", n, p, size=size)

    def noncentral_chisquare(self, df: Any, nonc: Any, size: Any = None) -> Tensor:
        return self._draw("noncentral_chisquare", df, nonc, size=size)

    def noncentral_f(self, dfnum: Any, dfden: Any, nonc: Any, size: Any = None) -> Tensor:
        return self._draw("noncentral_f", dfnum, dfden, nonc, size=size)

    def pareto(self, a: Any, size: Any = None) -> Tensor:
        return self._draw("pareto", a, size=size)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Tensor:
        return self._draw("poisson", lam, size=size)

    def power(self, a: Any, size: Any = None) -> Tensor:
        return self._draw("power", a, size=size)

    def rayleigh(self, scale: Any = 1.0, size: Any = None) -> Tensor:
        return self._draw("rayleigh", scale, size=size)

    def standard_cauchy(self, size: Any = None) -> Tensor:
        return self._draw("standard_cauchy", size=size)

    def standard_t(self, df: Any, size: Any = None) -> Tensor:
        return self._draw("standard_t", df, size=size)

    def triangular(self, left: Any, mode: Any, right: Any, size: Any = None) -> Tensor:
        return self._draw("triangular", left, mode, right, size=size)

    def vonmises(self, mu: Any, kappa: Any, size: Any = None) -> Tensor:
        return self._draw("vonmises", mu, kappa, size=size)

    def wald(self, mean: Any, scale: Any, size: Any = None) -> Tensor:
        return self._draw("wald", mean, scale, size=size)

    def weibull(self, a: Any, size: Any = None) -> Tensor:
        return self._draw("weibull", a, size=size)

    def zipf(self, a: Any, size: Any = None) -> Tensor:
        return self._draw("zipf", a, size=size)
