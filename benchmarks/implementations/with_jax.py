"""JAX, with `jit` and `shard_map` over host devices.

It has no eager MLP: without `jit` a step takes over a second, and nobody trains that way.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import applications, programs, training, transforms, workloads
from benchmarks.case import Case, cold_start_case
from benchmarks.workloads import DEVICES, Array

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", DEVICES)
mesh = Mesh(jax.devices(), ("devices",))
SPLIT, WHOLE = PartitionSpec("devices"), PartitionSpec()

# A deeper queue of collectives deadlocks JAX on two cores.
QUEUE_DEPTH = 16

COLD_START = f"""
import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec as P

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", {DEVICES})
mesh = Mesh(jax.devices(), ("i",))
total = jax.shard_map(lambda x: jax.lax.psum(x, "i"), mesh=mesh, in_specs=P("i"), out_specs=P())
print(np.asarray(jax.jit(total)(np.arange(1, {DEVICES + 1}, dtype=np.float32))).item())
"""


def _pack(values: Sequence[Array]) -> jax.Array:
    return jax.device_put(np.concatenate(values), NamedSharding(mesh, SPLIT))


def _read(result: jax.Array, i: int) -> list[Any]:
    return [result.addressable_shards[i].data]


def cold_start() -> Case:
    return cold_start_case(COLD_START)


def tiny_op() -> Case:
    x, y = map(_pack, zip(*map(workloads.operands, range(DEVICES))))
    add = jax.jit(operator.add)

    def run(calls: int) -> jax.Array:
        nonlocal x
        for _ in range(calls):
            x = add(x, y)
        return x.block_until_ready()

    return Case(run, _read)


def op_and_fetch() -> Case:
    x, y = map(_pack, zip(*map(workloads.operands, range(DEVICES))))
    add = jax.jit(operator.add)

    def run(calls: int) -> Array:
        for _ in range(calls):
            value = np.asarray(add(x, y))
        return value

    return Case(run, lambda value, _: [value])


def all_reduce(size: int) -> Case:
    x = _pack([workloads.summand(i, size) for i in range(DEVICES)])

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=SPLIT, out_specs=WHOLE)
    def psum(x: jax.Array) -> jax.Array:
        return jax.lax.psum(x, "devices")

    def run(calls: int) -> jax.Array:
        for call in range(1, calls + 1):
            total = psum(x)
            if call % QUEUE_DEPTH == 0:
                total.block_until_ready()
        return total.block_until_ready()

    return Case(run, _read)


computed_all_reduce = all_reduce


def _iterated(step: Callable[[Any], Any], state: Any) -> Callable[[int], Any]:
    def run(calls: int) -> Any:
        nonlocal state
        for call in range(1, calls + 1):
            state = step(state)
            if call % QUEUE_DEPTH == 0:
                jax.block_until_ready(state)
        return jax.block_until_ready(state)

    return run


def traced_mlp(widths: tuple[int, ...], rows: int) -> Case:
    x, y = map(_pack, zip(*(workloads.mlp_batch(i, widths, rows) for i in range(DEVICES))))
    initial = jax.device_put(workloads.mlp_parameters(widths), NamedSharding(mesh, WHOLE))

    def loss(parameters: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        errors = workloads.mlp_forward(parameters, x, jnp.tanh) - y
        return jax.lax.pmean(jnp.mean(errors**2), "devices")

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=(WHOLE, SPLIT, SPLIT), out_specs=WHOLE)
    def step(parameters: Any, x: jax.Array, y: jax.Array) -> Any:
        gradients = jax.grad(loss)(parameters, x, y)
        return [p - workloads.LEARNING_RATE * g for p, g in zip(parameters, gradients)]

    run = _iterated(lambda parameters: step(parameters, x, y), initial)
    return Case(run, lambda parameters, i: [_read(p, i)[0] for p in parameters])


def stencil() -> Case:
    down = [(i, i + 1) for i in range(DEVICES - 1)]

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=SPLIT, out_specs=SPLIT)
    def step(u: jax.Array) -> jax.Array:
        above = jax.lax.ppermute(u[-1:], "devices", down)
        below = jax.lax.ppermute(u[:1], "devices", [pair[::-1] for pair in down])
        return u.at[:, 1:-1].set(workloads.jacobi(jnp.concatenate([above, u, below])))

    return Case(_iterated(step, _pack([workloads.grid(i) for i in range(DEVICES)])), _read)


def tracing() -> Case:
    x, y = map(_pack, zip(*map(workloads.operands, range(DEVICES))))

    def run(calls: int) -> jax.Array:
        for _ in range(calls):
            # A new function each time, so JAX traces and compiles again.
            result = jax.jit(lambda x, y: workloads.long_chain(x, y, jnp.tanh))(x, y)
        return result.block_until_ready()

    return Case(run, _read)


def application(name: str) -> Case:
    program, arrays = applications.load(name)
    specs = (SPLIT, *[WHOLE] * (len(arrays) - 1))
    inputs = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs)]
    library = applications.Library(
        jnp,
        lambda x: jax.lax.psum(x, "devices"),
        lambda x: jax.lax.all_gather(x, "devices", tiled=True),
    )
    body = functools.partial(program, library)
    step = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=WHOLE, check_vma=False))
    return Case(_iterated(lambda _: step(*inputs).block_until_ready(), None), _read)


def program(name: str, mode: str) -> Case:
    """On one device, whose threads use all the cores."""
    with jax.enable_x64():
        inputs = list(map(jnp.asarray, programs.inputs(name)))
    step = jax.jit(functools.partial(programs.PROGRAMS[name].run, jnp))

    def run(calls: int):
        with jax.enable_x64():
            for _ in range(calls):
                result = None
                result = jax.block_until_ready(step(*inputs))
        return result

    return Case(run, lambda result, _: programs.as_list(result))


def transformed(name: str) -> Case:
    inputs = list(map(jnp.asarray, transforms.inputs(name)))
    library = transforms.Library(jnp, jax.lax.scan, jax.grad, jax.vmap)
    step = jax.jit(functools.partial(transforms.PROGRAMS[name].run, library))
    return Case(_iterated(lambda _: jax.block_until_ready(step(*inputs)), None), lambda x, _: x)


def _gpt2_loss(w, tokens):
    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(x, name):
        return jax.nn.standardize(x, algorithm="stable") * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens[:, :-1]] + w["wpe.weight"][: tokens.shape[1] - 1]
    for layer in (f"h.{i}" for i in range(training.GPT2["n_layer"])):
        mixed = dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        heads = mixed.reshape(*x.shape[:2], 3 * training.GPT2["n_head"], -1)
        seen = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
        x = x + dense(seen.reshape(x.shape), f"{layer}.attn.c_proj")
        hidden = jax.nn.gelu(dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
        x = x + dense(hidden, f"{layer}.mlp.c_proj")
    chances = jax.nn.log_softmax(norm(x, "ln_f") @ w["wte.weight"].T)
    return -jnp.take_along_axis(chances, tokens[:, 1:, None], -1).mean()


def train(name: str) -> Case:
    w, (tokens,) = jax.tree.map(jnp.asarray, training.MODELS[name]())

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state):
        w, mean, square, count, _ = state
        loss, g = jax.value_and_grad(_gpt2_loss)(w, tokens)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, g)
        square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, g)

        def updated(w, m, v):
            change = m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
            return w - training.RATE * (change + 0.01 * w)

        return jax.tree.map(updated, w, mean, square), mean, square, count + 1, loss

    state = w, *[jax.tree.map(jnp.zeros_like, w) for _ in "mv"], jnp.float32(1), jnp.float32(0)
    return Case(_iterated(step, state), lambda state, _: [state[-1]])
