"""Generators, against NumPy's own."""

import copy
import pickle

import numpy as np
import pytest
from scipy import special, stats

import parallel_device as pdev
from helpers import assert_same, check, program, run_python

TABLE = np.arange(12.0).reshape(4, 3)
CALLS = {
    "beta": (2, [1.0, 3.0]),
    "binomial": (10, 0.3),
    "chisquare": (3,),
    "choice": (7,),
    "dirichlet": ([1, 2, 3],),
    "exponential": (),
    "f": (3, 4),
    "gamma": (2.0,),
    "geometric": (0.2,),
    "gumbel": (),
    "hypergeometric": (5, 6, 4),
    "integers": (5, [10, 1000]),
    "laplace": (),
    "logistic": (),
    "lognormal": (),
    "logseries": (0.6,),
    "multinomial": ([5, 9], [0.2, 0.3, 0.5]),
    "multivariate_hypergeometric": ([4, 5, 6], 7),
    "multivariate_normal": ([0, 1], [[2, 1], [1, 2]]),
    "negative_binomial": (3, 0.4),
    "noncentral_chisquare": (3, 1.5),
    "noncentral_f": (3, 4, 1.5),
    "normal": ([1, 100], 2),
    "pareto": (2,),
    "poisson": (),
    "power": (2,),
    "random": (),
    "rayleigh": (),
    "standard_cauchy": (),
    "standard_exponential": (),
    "standard_gamma": (2,),
    "standard_normal": (),
    "standard_t": (3,),
    "triangular": (0, 1, 3),
    "uniform": (),
    "vonmises": (0, 2),
    "wald": (1, 2),
    "weibull": (2,),
    "zipf": (3,),
}
OTHER_CALLS = [
    lambda rng: rng.integers(9, size=3, dtype=np.uint32),  # leaves half a word over
    lambda rng: rng.integers(9, dtype="int8", endpoint=True),
    lambda rng: rng.integers(2**64, size=2, dtype=np.uint64),
    lambda rng: rng.integers(2, size=np.array([2, 3]), dtype=bool),
    lambda rng: rng.random([0, 3], np.float32),
    lambda rng: rng.standard_normal(np.int64(3), "float32"),
    lambda rng: rng.standard_exponential(3, method="inv"),
    lambda rng: rng.normal(scale=3, size=()),
    lambda rng: rng.normal(size=range(1, 3)),
    lambda rng: rng.choice(TABLE[:0], 0),
    lambda rng: rng.choice(TABLE),
    lambda rng: rng.choice(TABLE, (2, 2), axis=-1),
    lambda rng: rng.choice(["a", "bcd", "é"], 2, replace=False, p=[0.5, 0.25, 0.25]),
    lambda rng: rng.choice(50, 5, replace=False, shuffle=False),
    lambda rng: rng.permutation(9),
    lambda rng: rng.permutation([5, 6, 7, 8]),
    lambda rng: rng.permutation(TABLE, axis=1),
    lambda rng: rng.permuted(TABLE, axis=0),
    lambda rng: rng.permuted(TABLE),
]


def make(device, seed=7, **options):
    with device:
        return pdev.random.default_rng(seed, **options)


def numpys(count=2, seed=7):
    return np.random.default_rng(seed).spawn(count)


def every_call():
    for name, args in CALLS.items():
        for size in (None, (3, 2)):
            yield lambda rng, name=name, args=args, size=size: getattr(rng, name)(*args, size=size)
    yield from OTHER_CALLS


def test_every_sampling_method_of_numpy_is_covered():
    names = {name for name in dir(np.random.Generator) if not name.startswith("_")}
    others = {"bytes", "permutation", "permuted", "shuffle"}
    assert names - {"bit_generator", "spawn"} == {*CALLS, *others}


@pytest.mark.parametrize("count", [1, 3])
def test_each_device_draws_what_its_child_of_the_seed_would(devices, count):
    device = devices(count)
    rng, judges = make(device), numpys(count)
    for call in every_call():
        check(device, call(rng), [call(judge) for judge in judges], exact=True)


@pytest.mark.parametrize("where", ["replicated", "cpu:1", "host"])
def test_one_stream_draws_what_the_seed_would(device, where):
    if where == "replicated":
        rng, where = make(device, replicated=True), device
    else:
        rng = make(pdev.on_device(where))
    judge = np.random.default_rng(7)
    for call in every_call():
        check(where, call(rng), call(judge), exact=True)
    assert np.asarray(rng.bytes(7)).tobytes() == judge.bytes(7)


def test_seeds_of_every_kind(device):
    for seed in (lambda: 2**100, lambda: [1, 2], lambda: np.random.SeedSequence(3)):
        expected = [judge.random() for judge in numpys(seed=seed())]
        check(device, make(device, seed()).random(), expected)
    check(device, make(device, pdev.asarray(7)).random(), [judge.random() for judge in numpys()])
    assert len({float(x) for _ in "ab" for x in device.unpack(make(device, None).random())}) == 4
    assert len(set(map(float, device.unpack(make(device, None, replicated=True).random())))) == 1
    with pytest.raises(ValueError):
        make(device, -1)
    with pytest.raises(TypeError, match="PCG64"):
        make(device, np.random.MT19937(0))


def test_ragged_sizes_and_tensor_parameters(devices):
    device = devices(3)
    parts = [TABLE, TABLE[:1] + 50, TABLE[:0]]
    x, rng, judges = device.pack(parts), make(device), numpys(3)
    for call in (
        lambda rng, x: rng.random(pdev.local_shape(x)),
        lambda rng, x: rng.normal(x, 2.0),
        lambda rng, x: rng.poisson(x),
        lambda rng, x: rng.permutation(x),
        lambda rng, x: rng.permutation(pdev.local_shape(x)[0]),
        lambda rng, x: rng.choice(x, 2, axis=1),
    ):
        check(device, call(rng, x), list(map(call, judges, parts)), exact=True)
    with pytest.raises(TypeError, match="local_shape"):
        rng.random(x.shape)


def test_shuffle_and_out_write_in_place(device):
    parts = [TABLE.copy(), TABLE[:3] * 2]
    x, rng, judges = device.pack(parts), make(device), numpys()
    for call in (
        lambda rng, x: rng.shuffle(x),
        lambda rng, x: rng.shuffle(x[1:], axis=1),
        lambda rng, x: rng.permuted(x, axis=1, out=x),
        lambda rng, x: rng.standard_normal(out=x),
    ):
        call(rng, x)
        for judge, part in zip(judges, parts):
            call(judge, part)
        check(device, x, parts, exact=True)
    with pytest.raises(ValueError, match="out has shape "):
        rng.random(3, out=x)
    with pytest.raises(TypeError):
        rng.random(dtype=np.float32, out=x)
    with pytest.raises(TypeError, match="permutation"):
        rng.shuffle([1, 2, 3])
    with pytest.raises(pdev.DivergenceError, match="replicated=True"):
        rng.shuffle(np.arange(3))
    check(device, rng.random(), [judge.random() for judge in judges])


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda rng: rng.normal(0, -1)),
        (ValueError, lambda rng: rng.normal([1, 2, 3], size=2)),
        (ValueError, lambda rng: rng.normal(size=-1)),
        (TypeError, lambda rng: rng.normal(size=2.5)),
        (TypeError, lambda rng: rng.random(3, dtype=int)),
        (ValueError, lambda rng: rng.integers(5, 5)),
        (ValueError, lambda rng: rng.choice(3, 4, replace=False)),
        (ValueError, lambda rng: rng.choice(3, p=[0.5, 0.6, 0.7])),
        (ValueError, lambda rng: rng.choice([])),
        (ValueError, lambda rng: rng.dirichlet([[1, 2]])),
        (np.exceptions.AxisError, lambda rng: rng.permutation(TABLE, axis=2)),
    ],
)
def test_a_failed_draw_raises_as_numpy_does_and_changes_nothing(device, error, call):
    rng, judges = make(device), numpys()
    with pytest.raises(error):
        call(np.random.default_rng(0))
    with pytest.raises(error):
        device.unpack(call(rng))
    check(device, rng.random(2), [judge.random(2) for judge in judges], exact=True)


def test_one_stream_with_per_device_arguments(device):
    rng, judge = make(device, replicated=True), np.random.default_rng(7)
    noise = judge.normal(size=2)
    check(device, rng.normal(device.pack([np.zeros(2), np.ones(2)])), [noise, noise + 1])
    with pytest.raises(pdev.DivergenceError, match="replicated=False"):
        rng.normal(device.shard(np.zeros(3)))
    with pytest.raises(pdev.DivergenceError, match="cannot draw poisson"):
        rng.poisson(device.pack([1.0, 500.0]))
    with pytest.raises(pdev.DivergenceError, match="inside `with device:`"):
        pdev.random.default_rng(0).normal(device.shard(np.zeros(4)))
    check(device, rng.random(), judge.random())


def test_copies_go_on_alone(device):
    rng = make(device)
    rng.random(3)
    twin = copy.deepcopy(rng)
    check(device, rng.random(3), device.unpack(twin.random(3)), exact=True)
    host = pdev.random.default_rng(1)
    assert float(pickle.loads(pickle.dumps(host)).random()) == float(host.random())


# The split stream

SPLIT_CALLS = [
    (0, lambda rng: rng.normal(size=(7, 5), split=0)),
    (0, lambda rng: rng.normal(size=(7, 5), split=0)),
    (0, lambda rng: rng.normal(np.arange(3), [[1.0], [2.0]], (2, 3), split=0)),
    (1, lambda rng: rng.uniform(np.arange(9001), 1e4, (5, 9001), split=-1)),
    (0, lambda rng: rng.random(70_001, np.float32, split=0)),
    (0, lambda rng: rng.standard_normal((3, 20_001), split=0)),
    (0, lambda rng: rng.integers(3, 200, 40_001, np.uint8, split=0)),
    (0, lambda rng: rng.integers(np.arange(1, 8), size=(5001, 7), split=0)),
    (0, lambda rng: rng.random((0, 3), split=0)),
]


@pytest.mark.parametrize(("count", "replicated"), [(1, False), (2, True), (3, False), (4, False)])
def test_a_split_draw_is_the_same_on_any_number_of_devices(devices, count, replicated):
    device = devices(count)
    rng, alone = make(device, replicated=replicated), pdev.random.default_rng(7)
    judges = [np.random.default_rng(7)] if replicated else numpys(count)
    for axis, call in SPLIT_CALLS:
        check(device, call(rng), np.array_split(np.asarray(call(alone)), count, axis), exact=True)
        own = [judge.random() for judge in judges]  # neither stream disturbs the other
        check(device, rng.random(), own[0] if replicated else own)


def test_a_seed_keeps_its_split_draws(device):
    rng, places = make(device), [0, 40_000, -1]
    normal = device.gather(rng.normal(size=70_001, split=0))
    uniform = device.gather(rng.uniform(size=(9, 7001), split=1), 1).ravel()
    assert_same(normal[places], [-1.4878618925823917, 0.5339140249328165, 0.7791086053252665])
    assert_same(uniform[places], [0.4665579967538259, 0.5300514275045545, 0.5020855369876001])


def test_split_draws_are_fresh_and_have_their_distributions(device):
    rng = make(device)
    first, second = (device.gather(rng.normal(3, 2, 100_000, split=0)) for _ in "ab")
    other_seed = device.gather(make(device, 8).normal(3, 2, 100_000, split=0))
    assert len(np.unique([first, second, other_seed])) == 300_000
    assert stats.kstest(first, stats.norm(3, 2).cdf).pvalue > 0.001
    correlations = np.corrcoef(first[: 6 << 14].reshape(6, -1)) - np.eye(6)
    assert abs(correlations).max() < 0.04
    lows = np.arange(6).reshape(2, 3) * 10
    assert_same(device.gather(rng.uniform(lows, lows + 1, (2, 3), split=1), 1) // 1, lows * 1.0)


def test_bad_split_draws(device):
    rng = make(device)
    for options in ({"split": 0}, {"size": 4, "split": True}, {"size": 4, "split": 1}):
        with pytest.raises(ValueError, match="axis"):
            rng.normal(**options)
    with pytest.raises(ValueError, match="whole array"):
        rng.normal(size=pdev.local_shape(device.shard(np.zeros(3))), split=0)
    with pytest.raises(pdev.DivergenceError, match="whole array"):
        rng.normal(device.device_ids, size=4, split=0)
    with pytest.raises(ValueError, match="scale"):
        device.gather(rng.normal(0, -1, size=4, split=0))


# categorical


@pytest.mark.parametrize("classes", [1, 2, 5, 8])
def test_categorical_has_the_frequencies_of_the_softmax(device, classes):
    logits = np.random.default_rng(0).normal(size=(3, classes)).astype(np.float32) + 1e4
    drawn = make(device).categorical(device.shard(logits), 20_000)
    assert (drawn.dtype, drawn.shapes) == (np.int64, ((2, 20_000), (1, 20_000)))
    frequencies = [np.bincount(row, minlength=classes) / 20_000 for row in device.gather(drawn)]
    np.testing.assert_allclose(frequencies, special.softmax(logits, 1), atol=0.015)


def test_categorical_never_draws_a_masked_class(device):
    rng, logits = make(device), [-np.inf, 0, -np.inf, 0, -np.inf]
    assert set(device.gather(rng.categorical(logits, 1000))) == {1, 3}
    assert rng.categorical(np.zeros((2, 3, 4))).shape == (2, 3)
    assert device.gather(rng.categorical(device.shard(np.zeros((1, 4))), 2)).shape == (1, 2)
    for bad in (np.nan, np.inf, -np.inf):
        with pytest.raises(ValueError, match="row 1 of the logits"):
            device.unpack(rng.categorical([[0, 0], [bad, -np.inf]], 1))
    with pytest.raises(ValueError, match="axis of classes"):
        rng.categorical(1.0, 1)


# Tapes


@pytest.mark.parametrize("name", ["normal", "uniform"])
def test_a_sample_varies_with_its_location_and_scale(device, name):
    def sample(a, b):
        return getattr(make(device), name)(a, b, (3, 2))

    pdev.check_gradients(sample, device.replicate([0.5, 1.0]), device.pack([2.0, 3.0]))


def test_other_parameters_have_no_gradient_and_say_so(device):
    rng, w = make(device), pdev.Variable(device.pack([2.0, 3.0]))
    with pdev.GradientTape(persistent=True) as tape:
        noise, gamma = rng.random(), rng.gamma(w)
        scaled = w * noise
    check(device, tape.gradient(scaled, w), device.unpack(noise))
    with pytest.raises(pdev.GradientError, match=r"random\.gamma"):
        tape.gradient(gamma, w)


# run


def test_run_gets_numpys_generator_and_its_draws_are_kept(device):
    rng, judges = make(device), numpys()

    def draw(passed):
        assert type(passed) is np.random.Generator and passed is rng
        return passed.integers(9, size=1 + pdev.device_id(), dtype=np.uint32)

    for _ in range(2):
        expected = [j.integers(9, size=1 + i, dtype=np.uint32) for i, j in enumerate(judges)]
        check(device, device.run(draw, rng), expected)
        check(device, rng.random(), [judge.random() for judge in judges])


def test_children_spawned_inside_run_all_differ(device):
    rng = make(device)
    drawn = [device.unpack(device.run(lambda: rng.spawn(1)[0].random())) for _ in "ab"]
    assert len(np.unique(drawn)) == 4


def test_one_stream_inside_run(device):
    rng, judge = make(device, replicated=True), np.random.default_rng(7)
    check(device, device.run(lambda: rng.random()), [judge.random()] * 2)
    with pytest.raises(pdev.DivergenceError, match="different amounts"):
        device.run(lambda: rng.random(pdev.device_id()))
    check(device, rng.random(), judge.random())
    host, judge = pdev.random.default_rng(7), np.random.default_rng(7)
    with pytest.warns(UserWarning, match="will draw the same"):
        check(device, device.run(lambda: host.random()), [judge.random()] * 2)
    check("host", host.random(), judge.random())


def test_generators_made_inside_run_differ_between_devices(device):
    drawn = device.run(lambda: pdev.random.default_rng(7).random())
    check(device, drawn, [judge.random() for judge in numpys()])
    assert len(np.unique(device.unpack(device.run(lambda: np.random.random())))) == 2


def test_map_refuses_a_generator(device):
    rng = make(device)
    with pytest.raises(pdev.DivergenceError, match="seed with each item"):
        device.map(lambda _: rng.random(), range(3))


def test_importing_leaves_numpy_random_unloaded():
    run_python("-c", program("import sys; pdev.random; assert 'numpy.random' not in sys.modules"))


def test_a_single_draw_has_the_dtype_that_was_asked_for(device):
    with device:
        sample = pdev.random.default_rng(0, replicated=True).random(dtype=np.float32)
    expected = np.random.default_rng(0).random(dtype=np.float32)
    assert (sample.dtype, sample.numpy().dtype, float(sample)) == (np.float32, np.float32, expected)
