"""What a halo sends, on the five ranks of `pytest --cluster`."""

import numpy as np
import pytest

import parallel_device as pdev
from helpers import check
from pdev_core.runtime import here


@pytest.mark.parametrize("mode", ["constant", "wrap", "edge"])
@pytest.mark.parametrize("lengths", [(2, 3, 2, 4, 2), (2, 3, 1, 4, 2), (0, 3, 2, 4, 2)])
def test_edges_go_to_the_neighbours_unless_a_shard_is_short(request, devices, lengths, mode):
    if not request.config.getoption("--cluster"):
        pytest.skip("pass --cluster")

    def halo_and_targets(x):
        link, targets = here.link, set()

        def transfer(outgoing, incoming):
            targets.update(target for target, _ in outgoing)
            type(link)._transfer(link, outgoing, incoming)

        link._transfer = transfer
        try:
            return pdev.halo(x, 2, mode=mode), len(targets - {link.rank})
        finally:
            del link._transfer

    device, bounds = devices(5), np.cumsum([0, *lengths])
    whole = np.arange(bounds[-1] * 3000.0).reshape(-1, 3000)
    padded, targets = device.run(halo_and_targets, device.pack(np.split(whole, bounds[1:-1])))
    expected = np.pad(whole, [(2, 2), (0, 0)], mode)
    check(device, padded, [expected[a : a + n + 4] for a, n in zip(bounds, lengths)], exact=True)
    assert int(pdev.all_reduce(targets, "max")) == (2 if min(lengths) >= 2 else 4)
