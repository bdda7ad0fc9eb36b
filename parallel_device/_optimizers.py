"""Optimisers, with PyTorch's formulas. They update a tree of variables in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parallel_device._norm import wide_norm
from pdev_core.autodiff.custom import stop_gradient
from pdev_core.base import trees
from pdev_core.base.sites import warn
from pdev_core.eager.conversion import asarray
from pdev_core.eager.devices import on_device
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray, local_of
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.variable import Variable
from pdev_core.model.scalars import Scalar

Rate = float | Callable[[Any], Any]


def _check(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, (int, float, np.number, Scalar, Tensor)):
        raise TypeError(f"{name} must be a number, not a {type(value).__name__}")
    if not 0 <= value < below:
        bound = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be 0 or more, and {bound}, not {value}")


def _working(x: Any) -> np.dtype[Any]:
    """Squares of float16 gradients, and Adam's epsilon, would round to 0."""
    return np.promote_types(x.dtype, np.float32)


def _zeros_like(x: Any) -> Variable:
    with on_device(x.device):
        zeros = np.zeros_like(local_of(x), _working(x))  # From the parts, so that it is cut alike.
        whole = x._with_local(zeros) if isinstance(x, GlobalArray) else zeros
        return Variable(whole, trainable=False)


def _like(number: Any, x: Any) -> Any:
    """A number that the devices computed must not widen `x`, as one of Python's would not."""
    return number.astype(np.finfo(_working(x)).dtype) if isinstance(number, Tensor) else number


def _gradients_for(params: Any, grads: Any, path: trees.Path = ()) -> Iterator[Any]:
    where, ours = f"the gradient of params{trees.path_text(path)}", trees.values.children(params)
    if grads is None and trees.leaves_of(params):
        raise ValueError(
            f"{where} is None, so the loss did not depend on it. If you mean that, leave it out of "
            "params, or ask the tape for unconnected='zero'."
        )
    theirs = (trees.values if ours is None else trees.containers).children(grads)
    if (ours is None) != (theirs is None) or (ours or {}).keys() != (theirs or {}).keys():
        wanted, found = (
            "one array" if x is None else f"the items {list(x)}" for x in (ours, theirs)
        )
        raise ValueError(f"{where} must have {wanted}, and has {found}")
    if len({x._fields for x in (params, grads) if hasattr(x, "_fields")}) > 1:
        raise ValueError(f"{where} must have the fields {params._fields}, and has {grads._fields}")
    if ours is not None and theirs is not None:
        for key, child in ours.items():
            yield from _gradients_for(child, theirs[key], (*path, key))
    else:
        yield _checked(where, params, grads if isinstance(grads, ON_DEVICES) else np.asarray(grads))


def _checked(where: str, param: Any, g: Any) -> Any:
    is_many = [isinstance(x, Tensor) and not x.replicated for x in (param, g)]
    if is_many[1] > is_many[0]:
        raise ValueError(
            f"{where} is per-device, and that is one array. Take a global_mean as the loss."
        )
    shapes = [x.shapes if all(is_many) else x.shape for x in (param, g)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"{where} must have shape {shapes[0]}, and has {shapes[1]}")
    if not np.can_cast(g.dtype, param.dtype, "same_kind"):
        raise TypeError(f"{where} must be {param.dtype}, and is {g.dtype}")
    if isinstance(param, GlobalArray):
        return param._with_local(param._part_of(g))
    if isinstance(g, GlobalArray):
        g = g._rules.gathered(g, "")
    g = asarray(g, device=param.device)
    # Each device's own parameter takes this gradient, so the norm must count it for each.
    return g + np.zeros_like(param, g.dtype) if is_many[0] > is_many[1] else g


class _Optimizer:
    _settings_for_traces = ("rate",)

    def __init__(self, params: Any, rate: Rate, clip_norm: float | None, *slots: str) -> None:
        if isinstance(params, (Iterator, type({}.values()))):
            params = list(params)
        seen: dict[int, str] = {}
        for path, x in zip(trees.leaf_paths(params), trees.leaves_of(params)):
            name = f"params{trees.path_text(path)}"
            if not isinstance(x, Variable) or x.dtype.kind not in "fc":
                what = f"{x.dtype} variable" if isinstance(x, Variable) else type(x).__name__
                raise TypeError(f"{name} must be a floating-point pdev.Variable, not a {what}")
            if (first := seen.setdefault(id(local_of(x)), name)) != name:
                raise ValueError(f"{first} and {name} are one variable, which would step twice")
        if stray := trees.stray_of_kind(params, Variable):
            warn(f"{stray} is no field of its dataclass, so its variable is not trained through it")
        if not seen:
            raise ValueError("params holds no variable")
        _check("rate", 0 if callable(rate) else rate)
        if clip_norm is not None and clip_norm != math.inf:
            _check("clip_norm", clip_norm)
            if not clip_norm:
                raise ValueError("clip_norm=0 would stop all learning. For no clipping, pass None.")
        self.rate, self._clip_norm = rate, clip_norm
        self._params = trees.tree_map(lambda x: x, params)
        with on_device(trees.leaves_of(params)[0].device):
            self._state = {"count": Variable(0, trainable=False)}
        self._state |= {slot: trees.tree_map(_zeros_like, params) for slot in slots}

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "rate" and not name.startswith("_"):
            raise AttributeError(f"only an optimiser's rate can be set, not its {name}")
        if name == "rate" and isinstance(value, (int, float)):
            _check("rate", value)
        super().__setattr__(name, value)

    @property
    def state(self) -> dict[str, Any]:
        """A tree of variables, for `pdev.save` and `pdev.restore`."""
        return self._state

    def step(self, grads: Any) -> None:
        """Update the parameters, from gradients in the same structure."""
        gradients = stop_gradient(list(_gradients_for(self._params, grads)))
        count, *slots = self._state.values()
        rate = self.rate(count * 1) if callable(self.rate) else self.rate
        if rate is None:
            raise TypeError("rate must be a number, or a function that returns one, and gave None")
        factor = None
        if self._clip_norm is not None:
            factor = np.minimum(1, self._clip_norm / (wide_norm(gradients) + 1e-6))
        update = self._rule(rate, count + 1)
        for g, *own in zip(gradients, *map(trees.leaves_of, [self._params, *slots])):
            g = local_of(g).astype(_working(own[0]), copy=False)
            update(g if factor is None else g * _like(factor, g), *map(local_of, own))
        count += 1

    def _rule(self, rate: Any, count: Any) -> Callable[..., None]:
        """A function of a gradient, its parameter and that one's state, which updates them."""
        raise NotImplementedError


class SGD(_Optimizer):
    """Gradient descent. `rate` is a number, or a function of the count of steps already taken."""

    def __init__(
        self,
        params: Any,
        rate: Rate,
        momentum: float = 0,
        nesterov: bool = False,
        weight_decay: float = 0,
        clip_norm: float | None = None,
    ) -> None:
        _check("momentum", momentum)
        _check("weight_decay", weight_decay)
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above 0")
        super().__init__(params, rate, clip_norm, *["velocity"] * bool(momentum))
        self._momentum, self._nesterov, self._decay = float(momentum), nesterov, float(weight_decay)

    def _rule(self, rate: Any, count: Any) -> Callable[..., None]:
        def update(g: Any, param: Any, velocity: Any = None) -> None:
            g = g + self._decay * param.astype(g.dtype, copy=False) if self._decay else g
            if velocity is not None:
                velocity *= self._momentum
                velocity += g
                g = g + self._momentum * velocity if self._nesterov else velocity
            param -= _like(rate, g) * g

        return update


class Adam(_Optimizer):
    """Steps that are scaled by running averages of the gradient and of its square."""

    _decay = 0.0

    def __init__(
        self,
        params: Any,
        rate: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        clip_norm: float | None = None,
    ) -> None:
        if np.shape(betas) != (2,):
            raise ValueError(f"betas must be two numbers, not {betas!r}")
        _check("betas[0]", betas[0], below=1)
        _check("betas[1]", betas[1], below=1)
        _check("eps", eps)
        super().__init__(params, rate, clip_norm, "mean", "square")
        if any(x.dtype.kind == "c" for x in trees.leaves_of(self._params)):
            raise TypeError("Adam takes real variables: keep a complex one's two parts apart")
        self._betas, self._eps = tuple(map(float, betas)), float(eps)

    def _rule(self, rate: Any, count: Any) -> Callable[..., None]:
        first, second = self._betas
        numbers = rate / (1 - first**count), (1 - second**count) ** -0.5, rate * self._decay
        by_dtype: dict[Any, list[Any]] = {}

        def update(g: Any, param: Any, mean: Any, square: Any) -> None:
            if g.dtype not in by_dtype:
                by_dtype[g.dtype] = [_like(x, g) for x in numbers]
            size, correction, decay = by_dtype[g.dtype]
            mean += (1 - first) * (g - mean)
            square *= second
            square += (1 - second) * g * g
            change = size * mean / (np.sqrt(square) * correction + self._eps)
            param -= change + decay * param.astype(g.dtype, copy=False) if self._decay else change

        return update


class AdamW(Adam):
    """Adam, which also shrinks each weight by `rate * weight_decay` of itself in each step."""

    def __init__(
        self,
        params: Any,
        rate: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip_norm: float | None = None,
    ) -> None:
        _check("weight_decay", weight_decay)
        super().__init__(params, rate, betas, eps, clip_norm)
        self._decay = float(weight_decay)


def warmup_cosine(peak: float, warmup: int, total: int) -> Callable[[Any], Any]:
    """A rate that rises from 0 to `peak` in `warmup` steps, and falls to 0 at step `total`."""
    for name, value in ("peak", peak), ("warmup", warmup), ("total", total):
        _check(name, value)
    if warmup > total:
        raise ValueError(f"warmup is {warmup}, and must not be more than total, which is {total}")

    def rate(count: Any) -> Any:
        done = np.minimum((count - warmup) / max(total - warmup, 1), 1)
        return peak * np.where(
            count < warmup, count / max(warmup, 1), (1 + np.cos(np.pi * done)) / 2
        )

    return rate
