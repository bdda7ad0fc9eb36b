"""What a halo and its gradient send. `pytest --cluster` has five ranks for that."""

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


def test_a_global_array_sends_the_same_edges_on_16_ranks_as_on_4():
    def note_messages():
        link = here.link
        link.sizes = []

        def transfer(outgoing, incoming):
            link.sizes += [len(data) for target, data in outgoing if target != link.rank]
            type(link).transfer(link, outgoing, incoming)

        link.transfer = transfer

    def messages():
        del here.link.transfer
        return " ".join(map(str, vars(here.link).pop("sizes")))

    def smooth(u):
        u[1:-1] = u[2:] + u[:-2]
        return u

    sent = {}
    with pdev.launch(16) as cluster:
        for count in (4, 16):
            device = pdev.ParallelDevice(cluster.devices[:count])
            x = np.arange(count * 8 * 3000.0).reshape(-1, 3000)
            u = device.distribute(x)
            device.run(note_messages)
            smooth(u)
            sent[count] = set(map(str, device.unpack(device.run(messages))))
            np.testing.assert_array_equal(u, smooth(x))
    assert sent[16] == sent[4]
    for sizes in map(str.split, sent[16]):  # Each slice needs at most a row of each neighbour.
        assert {*sizes} == {"24000"} and len(sizes) <= 4
