"""Random SPMD programs on uneven shards, against the serial program.

A program updates two values: `r`, an array that is split by rows, and `o`, one replicated vector.
Each step is written twice: with collectives, and in plain NumPy on the whole array and the shards'
lengths `n`. The judge is the NumPy version, by finite differences.
"""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import parallel_device as pdev
from helpers import distinct

WIDTH = 2


def shards(rows, lengths):
    return np.split(rows, np.cumsum(lengths)[:-1])


def sums(rows, lengths):
    """Each device's sum of its own rows."""
    return np.array([shard.sum(0) for shard in shards(rows, lengths)])


def spread(values, lengths):
    """Each device's value, for each of its rows."""
    return np.repeat(values, lengths, axis=0)


def exchanged_sums(rows, lengths):
    """Each device's sum of the rows that an all-to-all brings it."""
    pieces = [np.array_split(shard, len(lengths)) for shard in shards(rows, lengths)]
    return np.array([np.concatenate(got).sum(0) for got in zip(*pieces)])


def scaled_in_place(rows, one):
    rows = rows.copy()
    rows[:, 0] *= one[1]
    rows.T[1] += one[0]
    return rows


def smoothed(padded):
    return padded[:-2] - 0.5 * padded[2:]


def both(fn):
    return fn, lambda r, o, n: fn(r, o)


def reduction(name):
    collective, plain = getattr(pdev, f"global_{name}"), getattr(np, name)
    return lambda r, o: o + collective(r, 0), lambda r, o, n: o + plain(r, 0)


def stencil(mode):
    return (
        lambda r, o: r + smoothed(pdev.halo(r, mode=mode)),
        lambda r, o, n: r + smoothed(np.pad(r, [(1, 1), (0, 0)], mode)),
    )


NEW_ROWS = {
    "scale": both(lambda r, o: r * o),
    "add": both(lambda r, o: r + o[::-1]),
    "product": both(lambda r, o: r @ (o[:, None] + np.eye(WIDTH))),
    "write": both(scaled_in_place),
    "copies": (lambda r, o: r - pdev.per_device(o) ** 2, lambda r, o, n: r - o**2),
    **{f"halo {mode}": stencil(mode) for mode in ("constant", "wrap", "edge")},
    "own sum": (lambda r, o: r * r.sum(0), lambda r, o, n: r * spread(sums(r, n), n)),
    "shift": (
        lambda r, o: r + pdev.shift(r.sum(0) * o),
        lambda r, o, n: r + spread(np.roll(sums(r, n) * o, 1, 0), n),
    ),
    "prefix": (
        lambda r, o: r + pdev.prefix_reduce(r.sum(0) + o),
        lambda r, o, n: r + spread(np.cumsum(sums(r, n) + o, 0), n),
    ),
    "gather": (
        lambda r, o: r + pdev.all_gather(r, 0)[::-1][pdev.global_index(r)] / 2,
        lambda r, o, n: r + r[::-1] / 2,
    ),
    "all_to_all": (
        lambda r, o: r + pdev.all_to_all(r).sum(0),
        lambda r, o, n: r + spread(exchanged_sums(r, n), n),
    ),
    "reduce_scatter": (
        lambda r, o: r + pdev.reduce_scatter(r.sum(0) * o).sum(),
        lambda r, o, n: r + spread([[p.sum()] for p in np.array_split(r.sum(0) * o, len(n))], n),
    ),
}
NEW_ONE = {
    "square": both(lambda r, o: o * o[0] + 0.5),
    **{name: reduction(name) for name in ("sum", "mean", "var", "max")},
    "all_reduce": (
        lambda r, o: pdev.all_reduce(r.sum(0) + o, "mean"),
        lambda r, o, n: (sums(r, n) + o).mean(0),
    ),
    "prod": (
        lambda r, o: pdev.all_reduce(np.cos(r.sum(0) * o), "prod"),
        lambda r, o, n: np.cos(sums(r, n) * o).prod(0),
    ),
    "broadcast": (lambda r, o: pdev.broadcast(r.sum(0) + o), lambda r, o, n: sums(r, n)[0] + o),
}
STEPS = NEW_ROWS | NEW_ONE


def loss_of(program, rows, one, lengths=None):
    """The parallel program's, or with `lengths`, the serial one's."""
    for name in program:
        parallel, serial = STEPS[name]
        new = np.sin(parallel(rows, one) if lengths is None else serial(rows, one, lengths))
        rows, one = (new, one) if name in NEW_ROWS else (rows, new)
    mean = pdev.global_mean if lengths is None else np.mean
    return mean(rows**2 * one) + (one**2).sum()


def differences(fn, x):
    steps = 1e-6 * np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([(fn(x + step) - fn(x - step)) / 2e-6 for step in steps], x.shape)


@settings(max_examples=80)
@given(
    program=st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=7),
    lengths=st.lists(st.integers(0, 3), min_size=1, max_size=4).filter(any),
    on_host=st.booleans(),
)
def test_a_random_program_has_the_serial_programs_gradient(staged, program, lengths, on_host):
    device = pdev.ParallelDevice(len(lengths))
    rows, one = distinct((sum(lengths), WIDTH)), distinct((WIDTH,), seed=1)
    evaluate = staged(pdev.value_and_grad(lambda *args: loss_of(program, *args), (0, 1)))
    loss, (for_rows, for_one) = evaluate(
        device.pack(shards(rows, lengths)), pdev.asarray(one, device="host" if on_host else device)
    )
    assert (for_rows.replicated, for_one.replicated) == (False, True)
    assert [shape[0] for shape in for_rows.shapes] == lengths
    for found, expected in [
        (loss, loss_of(program, rows, one, lengths)),
        (for_rows, differences(lambda rows: loss_of(program, rows, one, lengths), rows)),
        (for_one, differences(lambda one: loss_of(program, rows, one, lengths), one)),
    ]:
        np.testing.assert_allclose(device.gather(found), expected, rtol=1e-5, atol=1e-7)
