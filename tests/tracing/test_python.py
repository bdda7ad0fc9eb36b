"""The Python around the ops, as people write it in a notebook. Each case returns what it saw, and
must see the same with `pdev.function` as without."""

import dataclasses
import functools
import gc
import json
import math
import numbers
import operator
import random
import threading
import types
import weakref

import numpy as np
import pytest

import parallel_device as pdev
from helpers import arrays, check

CASES = []
case = CASES.append


def plain(x):
    def describe(leaf):
        if not isinstance(leaf, pdev.Tensor):
            return repr(leaf)
        parts = pdev.per_device(leaf).components if len(leaf.shapes) > 1 else [leaf]
        return str(leaf.device), leaf.replicated, [repr(np.asarray(part)) for part in parts]

    return pdev.tree_map(describe, x)


@case
def a_name_is_rebound(staged, x):
    w, total, rate, traces = x * 1, 0, 1.0, 0

    @staged
    def step():
        nonlocal w, total, rate, traces
        traces += 1
        w = w - rate * w / 4
        total += pdev.global_sum(w)
        rate *= 0.5

    for _ in range(8):
        step()
    assert traces in (2, 8)
    return w, total, rate


steps = 0


@case
def a_global_step_counter(staged, x):
    global steps

    def correction():
        return 1 - 0.9**steps

    @staged
    def step(x):
        global steps
        steps += 1
        return x * steps / correction()

    seen = []
    for _ in range(2):  # the second time from the cache
        steps = 0
        seen += [step(x), step(x), steps]
    return seen


@case
def a_callee_sets_a_global(staged, x):
    def prepare():
        global steps
        steps = 7

    globals()["steps"] = 0
    return staged(lambda: (prepare(), x * steps))()


@case
def items_of_arguments_are_rebound(staged, x):
    @dataclasses.dataclass
    class State:
        time: float
        layers: list

    @staged
    def step(params, state, log, **options):
        for key in params:
            params[key] = params[key] * 2
        state.time += 0.5
        state.layers[0]["w"] = state.layers[0]["w"] + 1
        log.append(x * options["batch"].pop("y"))

    layer = {"w": x * 3}
    params, state, seen = {"a": x * 1, "b": x * 2}, State(0.0, [layer]), []
    for i in range(3):
        log, batch = [], {"y": float(i), "z": 1}
        step(params, state, log, batch=batch)
        seen.append((log, batch))
    return params, state.time, layer, seen


@case
def names_under_wrappers_are_read_again(staged, x):
    scale = 2.0

    def loss(x):
        return pdev.global_sum(x * scale)

    inner = staged(loss)
    wrapped = [
        functools.partial(loss),
        np.errstate(all="ignore")(loss),
        pdev.grad(loss),
        lambda x: inner(x) + 1,
    ]
    functions, seen = list(map(staged, wrapped)), []
    for scale in (2.0, 5.0, 2.0):  # noqa: B007
        seen += [f(x) for f in functions]
    return seen


@case
def a_float_is_a_float(staged, x):
    @staged
    def f(r):
        kinds = isinstance(r, float), isinstance(r, numbers.Real), np.isscalar(r)
        return kinds, r.is_integer(), r.real, divmod(r, 2), math.trunc(r), getattr(r, "dtype", 0)

    return f(1.5), f(3.0), f(np.float64(2.5))


@case
def equal_arguments_that_differ(staged, x):
    f = staged(pdev.asarray)
    return [f(v) for v in (np.timedelta64(1, "m"), np.timedelta64(60, "s"), 0j, complex(-0.0, 0))]


@case
def a_constant_result_is_the_callers_own(staged, x):
    f = staged(lambda: (np.zeros(2), {1}))
    array, items = f()
    array += 1
    items.add(2)
    return f()


@case
def returned_views_stay_live(staged, x):
    @staged
    def f(x, i):
        doubled = x * 2
        return doubled[:1], doubled[::-1], x[i], np.broadcast_to(x * 1, (2, 2, 1))

    x = x[:, None].copy()
    head, backwards, row, repeated = f(x, x.device.replicate([0, 1]).sum())
    head += 1
    row += 10
    with pytest.raises(ValueError, match="read-only"):
        repeated += 1
    return backwards, x


@case
def any_keyword_and_a_methods_name(staged, x):
    class Model:
        @staged
        def call(this, *, self):
            return self * 2

    return Model().call(self=x), Model().call.__name__


@case
def variables_are_known_by_identity(staged, x):
    w, b, other = (pdev.Variable(x.device.replicate(1.0)) for _ in range(3))
    rates, exempt, counts = {w: 2, b: 3}, [b], {}

    @staged
    def step(params):
        for p in params:
            if id(p) not in counts:
                counts[id(p)] = pdev.Variable(p * 0)
            p += counts[id(p)].assign_add(1) * rates[p]

    double = staged(lambda p: p * (1 if p is exempt[0] else 2))
    for _ in range(3):
        step([w, b])
    return double(other), double(b), double(w), staged(lambda: w * rates[w])()


@case
def floats_in_a_condition(staged, x):
    f = staged(lambda r: x * ((r > 0) & (r < 5) | (r == -1)))
    return f(4.0), f(-4.0), f(-1.0)


@case
def adam(staged, x):
    with x.device:
        w, t = pdev.Variable(np.ones(2, "float32")), pdev.Variable(0, trainable=False)
        m, v = pdev.zeros(2, "float32"), pdev.zeros(2, "float32")

    @staged
    def step(rate, b1=0.9, b2=0.99):
        g = pdev.grad(lambda w: pdev.global_mean((x * w) ** 2))(w)
        t.assign_add(1)
        m[...] = b1 * m + (1 - b1) * g
        v[...] = b2 * v + (1 - b2) * g * g
        w.assign_sub(rate * (m / (1 - b1**t)) / (np.sqrt(v / (1 - b2**t)) + 1e-8))

    for i in range(1, 9):
        step(0.1 / i)
    return w, t


@case
def a_watched_tensor_and_older_views_of_it(staged, x):
    def slope(whole, part):
        with pdev.GradientTape() as tape:
            tape.watch(whole)
            loss = pdev.global_sum(part * part) + pdev.global_sum(whole)
        return tape.gradient(loss, whole)

    head, other, f = x[:1], x * 3, staged(slope)
    by_name = staged(lambda: slope(x, head))
    by_attribute = staged(functools.partial(slope, x))
    pairs = [(other, head), (x, head), (x, x[1:]), (other, other[:1]), (other, head), (x, x[:1])]
    return by_name(), by_attribute(head), [f(*pair) for pair in pairs]


@case
def an_older_reshape_that_had_to_copy(staged, x):
    w = pdev.Variable(np.outer(x, x))
    view, copy = w.reshape(-1), w.T.reshape(-1)

    @staged
    def slope():
        with pdev.GradientTape() as tape:
            loss = pdev.global_sum(2 * view + copy)
        return tape.gradient(loss, w)

    found = slope()
    assert float(pdev.global_mean(found)) == 2
    return found


@case
def a_flat_variable_and_its_views(staged, x):
    flat = pdev.Variable(x)
    w = flat[:1]

    @staged
    def step(batch):
        with pdev.GradientTape() as tape:
            loss = pdev.global_sum(w * w * batch)
        flat.assign_sub(0.125 * tape.gradient(loss, flat))

    @staged
    def slope(view):
        with pdev.GradientTape() as tape:
            loss = pdev.global_sum(view * view)
        return tape.gradient(loss, view)

    for _ in range(8):  # a new trace for each batch would warn
        step(np.ones_like(x))
    return flat, slope(w), slope(flat[1:])


@case
def overlapping_slices_that_are_cut_for_each_call(staged, x):
    @staged
    def add(a, b):
        a += b
        return a

    whole = np.concatenate([x, x, x])
    for _ in range(8):
        add(whole[1:4], whole[:3])
    add(whole[:3], whole[2:5])[0] = -1
    return whole


@case
def slices_of_data_that_no_gradient_is_taken_for(staged, x):
    w, data = pdev.Variable(x), np.concatenate([x] * 5)

    @staged
    def slope(now, then):
        with pdev.GradientTape() as tape:
            loss = pdev.global_sum((w * now - then) ** 2)
        return tape.gradient(loss, w)

    return [slope(data[i : i + 2], data[i + 1 : i + 3]) for i in range(8)]


@case
def a_write_through_a_view_with_another_item_size(staged, x):
    @staged
    def double(z):
        z.view(float)[...] *= 2

    z = x + 1j
    double(z)
    return z


@case
def settings_are_changed_from_outside(staged, x):
    class Layer:
        gain = 2

        def __init__(self):
            self.training, self.keep = True, 0.5

        def __call__(self, x):
            return x * self.gain * (self.keep if self.training else 1)

    @dataclasses.dataclass(slots=True)
    class Options:
        mode: str = "add"

    layers, options, cfg = [Layer(), Layer()], Options(), {"lr": 0.5, "sizes": [1, 2]}
    owner = types.SimpleNamespace(shift=None)

    def forward(x, owner):
        x = layers[1](layers[0](x)) * cfg["lr"] * sum(cfg["sizes"]) + (owner.shift or 0)
        return x + 1 if options.mode == "add" else x - 1

    seen = []
    for holder, name, value in [
        (layers[1], "training", False),
        (layers[0], "keep", 0.25),
        (Layer, "gain", 3),
        (layers[0], "gain", 5),
        (options, "mode", "subtract"),
        (owner, "shift", 4),
        (cfg, "lr", 0.125),
        (cfg["sizes"], 0, 7),
        (layers, 1, Layer()),
    ]:
        f = staged(forward)
        seen.append(f(x, owner))
        (operator.setitem if isinstance(holder, (dict, list)) else setattr)(holder, name, value)
        seen += [f(x, owner), f(x, owner)]
    return seen


@case
def a_schedule_does_not_trace_again_and_again(staged, x):
    class Optimiser:
        def __init__(self):
            self.w, self.lr, self.log = pdev.Variable(x), 0.5, {"step": 0}

        @staged
        def step(self):
            self.w -= self.lr * self.w

    optimiser = Optimiser()
    for i in range(20):  # A trace for each would warn.
        optimiser.lr, optimiser.log["step"] = 0.5 / (i + 1), i
        optimiser.step()
    return optimiser.w, optimiser.lr


@case
def what_helpers_read_is_read_again(staged, x):
    global steps
    table, steps = np.array([1.0, 2.0]), 1

    def helper(x, offset=0):
        return x * steps + table.sum() + offset

    f = staged(lambda x: helper(x))
    seen = [f(x)]
    steps = 2
    seen.append(f(x))
    table[1] = 9
    seen.append(f(x))
    helper.__defaults__ = (3,)
    return seen, f(x)


@case
def keys_and_names_that_are_computed(staged, x):
    table, holder, i = {"k1": 1}, types.SimpleNamespace(k1=1), 1
    functions = [
        staged(lambda x: x * table.get(f"k{i}")),
        staged(lambda x: x * table.get("k" + str(i), 0)),
        staged(lambda x: x * table.get("k{}".format(i))),  # noqa: UP032
        staged(lambda x: x * getattr(holder, "k" + str(i))),
        staged(lambda x: x * getattr(holder, "k%d" % i, 0)),  # noqa: UP031
        staged(lambda x: x * getattr(holder, f"k{2 * i - 1}")),
    ]
    before = [f(x) for f in functions]
    table["k1"] = holder.k1 = 2
    return before, [f(x) for f in functions]


@case
def a_literal_key_or_name_is_all_that_is_compared(staged, x):
    table, holder = {"k": 2, "step": 0}, types.SimpleNamespace(k=2, step=0)
    f = staged(lambda x: x * table.get("k") * table.get("j", holder.k) * getattr(holder, "j", 3))
    for step in range(12):  # A trace for each would warn.
        table["step"] = holder.step = step
        result = f(x)
    return result


@case
def what_lies_in_long_lists_keys_views_and_masks(staged, x):
    class Layer:
        scale = 1

    pairs, scales = [(Layer(), i) for i in range(100)], {"a": 1}
    by_layer, values, masked = {Layer(): 1}, scales.values(), np.ma.array([1, 2], mask=[0, 0])
    functions = [
        staged(lambda x: x * pairs[0][0].scale),
        staged(lambda x: x * sum(layer.scale for layer in by_layer)),
        staged(lambda x: x * sum(values)),
        staged(lambda x: x * int(masked.sum())),
    ]
    before = [f(x) for f in functions]
    pairs[0][0].scale = next(iter(by_layer)).scale = scales["a"] = 2
    masked[0] = np.ma.masked
    return before, [f(x) for f in functions]


@case
def the_body_changes_a_float_that_was_changed_from_outside(staged, x):
    settings = types.SimpleNamespace(rate=1.0)

    @staged
    def f(x):
        rate = settings.rate
        settings.rate = rate * 2
        result, settings.rate = x * settings.rate, float(rate)
        return result

    seen = []
    for settings.rate in 1.0, 2.0, 3.0:
        seen.append(f(x))
    return seen, settings.rate


@case
def equal_keys_that_differ(staged, x):
    f, whole = staged(lambda table: [key * x for key, x in table.items()]), x.astype(int)
    return f({1: whole}), f({1.0: whole})


@case
def the_body_of_a_class_reads_a_global(staged, x):
    global steps

    @staged
    def f(x):
        class Settings:
            scale = steps

        return x * Settings.scale

    seen = []
    for steps in 1, 2, 0.5, 0.25:  # noqa: B007
        seen.append(f(x))
    return seen


@case
def equal_results_have_gradients_of_their_own(staged, x):
    twice = staged(lambda x: (x * x, x * x))
    constant = staged(lambda: pdev.asarray(np.ones(2), device=x.device))
    passed_on = staged(pdev.remat(lambda x: x))
    sources = [x, *twice(x), constant(), constant(), passed_on(x * 1)]
    with pdev.GradientTape() as tape:
        sources += [constant(), constant()]
        tape.watch(sources)
        total = sum(pdev.global_sum(10**i * source) for i, source in enumerate(sources))
    return tape.gradient(total, sources)


@case
def what_it_never_reads_may_change(staged, x):
    class Trainer:
        def __init__(self):
            self.loss, self.step, self.optimiser = [], 0, types.SimpleNamespace(step=abs)

        @staged
        def train(self, x):
            return {"loss": self.optimiser.step(x)}

    class Net:
        activation = "tanh"

        @staged
        def forward(self, x):
            return getattr(np, self.activation)(x)

    trainer, net = Trainer(), Net()
    for _ in range(12):  # A trace for each would warn.
        trainer.loss.append(net.forward(trainer.train(x)["loss"]))
        trainer.step += 1
    return trainer.loss


@case
def a_changed_float_is_still_a_float(staged, x):
    cfg, table = {"p": 0.5}, {"0.5": 1, "0.1": 2, "0.2": 3}
    mode = threading.local()
    bodies = [
        lambda x: x * table[f"{cfg['p']}"],
        lambda x: x * len(json.dumps(cfg["p"] / 3)),
        lambda x: x * (cfg["p"] if type(cfg["p"]) is float else -1),
        lambda x: x * mode.p,
    ]
    functions, seen = list(map(staged, bodies)), []
    for cfg["p"] in (0.5, 0.1, 0.2):
        mode.p = cfg["p"]
        seen += [f(x) for f in functions]
    return seen


@case
def a_variable_is_frozen(staged, x):
    w = pdev.Variable(x)

    @staged
    def slope():
        with pdev.GradientTape() as tape:
            loss = pdev.global_sum(w * w)
        return tape.gradient(loss, w)

    first = slope()
    w.trainable = False
    return first, slope()


@case
def models_that_compare_equal(staged, x):
    a, b = (types.SimpleNamespace(w=pdev.Variable(x.device.replicate(1.0))) for _ in range(2))
    step = staged(lambda model, by: model.w.assign_add(by))
    for model, by in [(a, 0.0), (b, 1.0), (a, 1.0), (b, 5.0)]:
        step(model, by)
    return a.w, b.w


@case
def arithmetic_on_floats_raises(staged, x):
    def scaled(x, total):
        try:
            scale = 1 / total
        except ZeroDivisionError:
            scale = 0
        try:
            total**400
        except OverflowError:
            scale = -1
        return x * scale * total**0.5

    orders = [(0.0, 4.0, 0.0), (4.0, 0.0, 16.0, 1.0), (1.0, -4.0)]
    return [f(x, total) for order in orders for f in [staged(scaled)] for total in order]


@case
def a_float_in_plain_numpy_code(staged, x):
    @staged
    def f(x, h):
        n, total = np.zeros(3), np.zeros(3)
        n[np.arange(3.0) < h] = 1
        total += np.arange(3.0) * h
        total[1:] = np.cumsum(np.ones(2) * h)
        return x * n.sum() + total.sum() + (1 if (np.arange(3.0) > h).any() else 0)

    return f(x, 2.0), f(x, 0.5), f(x, 2.0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_the_same_as_eager(device, case):
    eager, traced = (
        plain(case(staged, device.shard(np.arange(1.0, 5.0))))
        for staged in (lambda fn: fn, pdev.function)
    )
    assert traced == eager


def test_rebinding_a_held_tensor_is_refused_and_loses_nothing(device):
    class Model:
        def __init__(self):
            self.layers = [{"w": device.pack([1.0, 2.0])}]

        @pdev.function
        def step(self):
            self.layers[0]["w"] = self.layers[0]["w"] * 2

        @pdev.function
        def forward(self):
            self.activation = self.layers[0]["w"] * 2  # for use in this trace alone
            return self.activation + 1

    def step():
        params["w"] = params["w"] * 2

    def swap():
        params["w"], params["u"] = params["u"], params["w"]
        return params["u"] * 2

    model = Model()
    params = model.layers[0]
    params["u"] = device.pack([0.0, 0.0])
    for f in (model.step, pdev.function(step), pdev.function(swap)):
        with pytest.raises(pdev.TraceError, match=r"rebinds .*'w'.*-="):
            f()
        check(device, params["w"], arrays(1.0, 2.0))
    for _ in range(3):
        check(device, model.forward(), arrays(3.0, 5.0))


def test_a_captured_tensor_can_be_replaced(device, tmp_path):
    class Model:
        def __init__(self):
            self.layers, self.unused = [{"w": device.pack([1.0, 2.0])}], device.replicate(0)

        @pdev.function
        def step(self):
            self.layers[0]["w"] += 1

    model = Model()
    model.step()
    model.unused, model.layers = device.replicate(1), [*model.layers]
    model.step()
    pdev.save(tmp_path / "c", model.layers)
    model.layers = pdev.restore(tmp_path / "c", model.layers)
    model.step()
    model.step()
    check(device, model.layers[0]["w"], arrays(5.0, 6.0))


def test_watching_an_objects_attributes_does_not_keep_it_alive():
    class Model:
        @pdev.function
        def forward(self, x):
            return x * self.inner.scale

    model = Model()
    model.inner = Model()
    model.inner.scale, model.inner.parent = 2, model
    model.forward(pdev.ones(1))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "draw", [lambda: np.random.default_rng().random(), lambda: random.random()]
)
def test_fresh_random_numbers_warn(draw):
    with pytest.warns(UserWarning, match="same numbers"):
        pdev.function(lambda x: x * draw())(pdev.ones(1))


def test_a_matrix_warns_that_it_becomes_an_array(device):
    matrix = np.ones((2, 2)).view(np.matrix)
    for use in (pdev.function(lambda a: a * a), device.shard, lambda a: pdev.ones((2, 2)) * a):
        with pytest.warns(UserWarning, match="operators of this matrix"):
            use(matrix)


def test_a_graph_from_specs_knows_a_view_of_its_variable(device):
    flat = pdev.Variable(device.replicate(np.ones(3)))
    head = flat[:2]

    @pdev.function
    def slope(x):
        with pdev.GradientTape() as tape:
            loss = pdev.global_sum(x * head) + flat.sum()
        return tape.gradient(loss, flat)

    graph = slope.trace(pdev.TensorSpec((None, 2), "float64"))
    check(device, graph(device.shard(np.ones((5, 2)))), np.array([6.0, 6, 1]))


def test_an_accumulator_of_numpys_is_refused_with_the_fix(device):
    def total(x):
        sums = np.zeros(2)
        sums += pdev.global_sum(x, 0)

    with pytest.raises(pdev.TraceError, match=r"NumPy array: make that with pdev\.zeros"):
        pdev.function(total)(device.shard(np.ones((3, 2))))


def test_drawing_from_a_generator_in_a_container_warns():
    f = pdev.function(lambda x, state: x * state["streams"][0].random())
    with pytest.warns(UserWarning, match="same numbers"):
        f(pdev.ones(1), {"streams": [np.random.default_rng(0)]})


def test_state_made_while_tracing_does_not_silently_start_afresh(device):
    class Momentum:
        velocity = None

        @pdev.function
        def step(self, g):
            if self.velocity is None:
                self.velocity = [np.zeros_like(g)]
            self.velocity[0] += g
            return self.velocity[0] * 1

    momentum, g = Momentum(), device.pack([1.0, 2.0])
    check(device, momentum.step(g), arrays(1.0, 2.0))
    with pytest.raises(pdev.TraceError, match=r"must be a pdev\.Variable"):
        momentum.step(g)


def test_a_trace_that_fails_or_runs_nothing_leaves_names_alone(device):
    w = start = device.pack([1.0, 2.0])

    @pdev.function
    def f(fail):
        nonlocal w
        w = w * 2
        return fail and bool(w)

    with pytest.raises(pdev.TraceError, match=r"pdev\.cond"):
        f(True)
    with pytest.raises(pdev.TraceError, match="a graph cannot"):
        f.trace(False)
    assert w is start


def test_arrays_that_a_copy_cannot_stand_for():
    f, array = pdev.function(lambda a, b: np.add(a, b, out=a)), np.arange(4.0)
    with pytest.raises(pdev.TraceError, match="overlaps"):
        f(array[1:], array[:-1])
    with pytest.raises(ValueError, match="read-only"):
        f(np.broadcast_to(1.0, 3), array[1:])
    f(array[::2], array[1::2])
    assert array.tolist() == [1, 1, 5, 3]


def test_a_tape_from_outside_is_refused():
    w = pdev.Variable(2.0)
    with pdev.GradientTape() as tape:
        loss = w * w
    with pytest.raises(pdev.TraceError, match="tape from outside"):
        pdev.function(lambda: tape.gradient(loss, w))()
    assert float(tape.gradient(loss, w)) == 4


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_drawing_from_an_attributes_generator_warns(make):
    class Dropout:
        def __init__(self):
            self.rng = make(0)

        @pdev.function
        def __call__(self, x):
            return x * self.rng.random()

    with pytest.warns(UserWarning, match="same numbers"):
        Dropout()(pdev.ones(1))


def test_a_check_whose_result_is_unused_still_raises(device):
    f = pdev.function(lambda x: (pdev.as_replicated(x), x * 1)[1])
    with pytest.raises(pdev.DivergenceError):
        device.unpack(f(device.pack([1, 2])))


def test_a_generator_in_a_function_resumes_from_a_checkpoint(device, tmp_path):
    with device:
        rng = pdev.random.default_rng(0)
    f = pdev.function(lambda: rng.normal(size=2))
    judges = np.random.default_rng(0).spawn(2)
    first, second = ([judge.normal(size=2) for judge in judges] for _ in range(2))
    check(device, f(), first)
    pdev.save(tmp_path / "c", {"rng": rng})
    check(device, f(), second)
    pdev.restore(tmp_path / "c", {"rng": rng})
    check(device, f(), second)
    rng = pdev.load(tmp_path / "c", device)["rng"]
    check(device, f(), second)
