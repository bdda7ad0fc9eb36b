"""What a halo and its gradient send. `pytest --cluster` has five ranks for that."""

import pickle
from functools import partial

import numpy as np
import pytest

import parallel_device as pdev
from helpers import check
from pdev_core.runtime.worker import here


@pytest.mark.parametrize("mode", ["constant", "wrap", "edge"])
@pytest.mark.parametrize("lengths", [(2, 3, 2, 4, 2), (2, 3, 1, 4, 2), (0, 3, 2, 4, 2)])
def test_edges_go_to_the_neighbours_unless_a_shard_is_short(request, devices, lengths, mode):
    if not request.config.getoption("--cluster"):
        pytest.skip("pass --cluster")

    def halo_and_targets(x):
        link, targets = here.link, set()

        def transfer(outgoing, incoming):
            targets.update(target for target, _ in outgoing)
            type(link).transfer(link, outgoing, incoming)

        link.transfer = transfer
        try:
            return pdev.halo(x, 2, mode=mode), len(targets - {link.rank})
        finally:
            del link.transfer

    device, bounds = devices(5), np.cumsum([0, *lengths])
    whole = np.arange(bounds[-1] * 3000.0).reshape(-1, 3000)
    padded, targets = device.run(halo_and_targets, device.pack(np.split(whole, bounds[1:-1])))
    expected = np.pad(whole, [(2, 2), (0, 0)], mode)
    check(device, padded, [expected[a : a + n + 4] for a, n in zip(bounds, lengths)], exact=True)
    assert int(pdev.all_reduce(targets, "max")) == (2 if min(lengths) >= 2 else 4)


@pytest.mark.parametrize("mode", ["constant", "wrap", "edge"])
@pytest.mark.parametrize("lengths", [(2, 3, 2, 4, 2), (0, 3, 1, 0, 4)])
def test_the_gradient_goes_only_to_the_devices_whose_rows_were_read(devices, lengths, mode):
    def note_targets():
        link = here.link
        link.targets = set()

        def exchange(call, letters, read):
            link.targets.update(rank for rank, letter in enumerate(letters) if letter)
            return type(link).exchange(link, call, letters, read)

        link.exchange = exchange

    def targets():
        del here.link.exchange
        return vars(here.link).pop("targets")

    device, bounds = devices(5), np.cumsum([0, *lengths])
    x = pdev.Variable(device.pack([np.zeros((n, 3)) for n in lengths]))
    with pdev.GradientTape() as tape:
        padded = pdev.halo(x, 2, mode=mode)
    device.run(note_targets)
    gradient = tape.gradient(padded, x)
    found = device.unpack(device.run(targets))
    rows = np.pad(np.arange(1, bounds[-1] + 1), 2, mode)  # counted from 1, and 0 for the fill
    read = [rows[a : a + n + 4] for a, n in zip(bounds, lengths)]
    uses = np.bincount(np.concatenate(read))[1:, None] * np.ones(3)
    check(device, gradient, np.split(uses, bounds[1:-1]))
    owner = [None, *np.repeat(range(5), lengths)]
    assert found == [{owner[row] for row in (*some[:2], *some[-2:])} - {None} for some in read]


def smooth(u):
    u[1:-1] = u[2:] + u[:-2]
    return u


def padded(u):
    around = np.pad(u, [(1, 1), (0, 0)])
    u[...] = around[2:] + around[:-2]
    return u


def test_a_global_stencil_costs_the_same_on_16_ranks_as_on_4():
    class Counting:
        """Stands in for the link's communicator, through which every message goes."""

        def __init__(self, comm):
            self.comm, self.sizes = comm, []

        def __getattr__(self, name):
            return getattr(self.comm, name)

        def isend(self, message, *where):
            self.sizes.append(len(pickle.dumps(message)))
            return self.comm.isend(message, *where)

        def Isend(self, data, *where):
            self.sizes.append(len(data))
            return self.comm.Isend(data, *where)

    def start_counting():
        link = here.link
        link.comm, link.first_round = Counting(link.comm), link.count

    def counted():
        link = here.link
        sizes, link.comm = link.comm.sizes, link.comm.comm
        return np.array([len(sizes), sum(sizes), link.count - link.first_round])

    def cost(device, work):
        device.run(start_counting)
        work()
        return np.max(device.unpack(device.run(counted)), axis=0)

    costs = {}
    with pdev.launch(16) as cluster:
        for count in (4, 16):
            device = pdev.ParallelDevice(cluster.devices[:count])
            x = np.arange(count * 8 * 3000.0).reshape(-1, 3000)
            u, traced = device.distribute(x), pdev.function(smooth)
            idle = cost(device, lambda: None)  # `run` has rounds of its own.
            costs[count] = [cost(device, partial(f, u)) - idle for f in (smooth, traced, padded)]
            np.testing.assert_array_equal(u, padded(smooth(smooth(x))))
    np.testing.assert_array_equal(costs[16], costs[4])
    for messages, nbytes, rounds in costs[16]:
        assert rounds == 0 and 0 < messages <= 12 and 2 * 24_000 <= nbytes < 5 * 24_000


@pytest.fixture(scope="module")
def six():
    with pdev.launch(6) as cluster:
        yield pdev.ParallelDevice(cluster.devices, timeout=60)


def _then_sum(u, v):
    return smooth(smooth(u + np.sqrt(v))).sum()


def _sum_between(u, v):
    w = smooth(u + 0)
    w += w.mean()
    return smooth(smooth(w + np.sqrt(v)))


def _in_a_loop(u, v):
    def step(w, _):
        return smooth(w + np.sqrt(v)), None

    return pdev.scan(step, u, length=5)[0]


def _gradient(u, v):
    return pdev.grad(lambda u: (np.roll(np.roll(u, 1, 0) ** 2, -2, 0) * np.sqrt(v)).sum())(u)


def _last(u, v):
    return smooth(smooth(u + 0) + np.sqrt(v))


@pytest.mark.parametrize("columns", [3, 3000])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("program", [_then_sum, _sum_between, _in_a_loop, _gradient, _last])
def test_a_failure_beside_a_global_stencil_is_raised_and_leaves_the_ranks_in_step(
    six, program, traced, columns
):
    u = np.random.default_rng(0).random((48, columns))
    expected = np.asarray(program(pdev.asarray(u), pdev.asarray(u)))
    run = pdev.function(program) if traced else program
    for bad_row in (0, 20, 47):
        v = u.copy()
        v[bad_row] = -1
        with pytest.raises(FloatingPointError, match="sqrt"), np.errstate(invalid="raise"):
            np.asarray(run(six.distribute(u), six.distribute(v)))
        np.testing.assert_allclose(run(six.distribute(u), six.distribute(u)), expected)


@pytest.mark.parametrize("step", ["open_enclosed", "_margin"])
@pytest.mark.parametrize("program", [_then_sum, _last])
def test_a_rank_without_memory_inside_an_exchange_holds_nobody_up(six, program, step):
    def fail_once():
        from pdev_collectives.ops import rows
        from pdev_collectives.transport.mpi import neighbours

        module = rows if step == "_margin" else neighbours
        original = getattr(module, step)

        def failing(*arguments):
            setattr(module, step, original)
            raise MemoryError("no room")

        if pdev.device_id() == 2:
            setattr(module, step, failing)

    u, run = np.random.default_rng(0).random((48, 3000)), pdev.function(program)
    six.run(fail_once)
    with pytest.raises(MemoryError, match="no room"):
        np.asarray(run(six.distribute(u), six.distribute(u)))
    np.testing.assert_allclose(run(six.distribute(u), six.distribute(u)), program(u, u))
