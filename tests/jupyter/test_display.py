"""Tensors, devices and graphs as HTML, and `repr` where there is no value to show."""

import os
import signal

import numpy as np
import pytest
from kernel_tools import Page, shown

import parallel_device as pdev

MARKUP = "<img src=x onerror=alert(1)> & </pre><script>"


def test_a_tensor_shows_its_kind_and_each_devices_shape_and_values(device):
    text = shown(device.pack([[11, 22], [33]]))
    first, second = text.split(device.components[1])
    assert "per-device" in first and "int64" in first
    assert "(2,)" in first and "[11, 22]" in first
    assert "(1,)" in second and "[33]" in second


def test_a_replicated_value_is_shown_once(device):
    text = shown(pdev.Variable(device.replicate([44.5, 55.0])))
    assert "Variable" in text and "replicated" in text and text.count("44.5") == 1
    assert "host" in shown(pdev.asarray([1, 2]))


@pytest.mark.parametrize("shape", [(50_000, 25_000), (2,) * 30, (10**9,)])
def test_a_huge_tensor_is_shortened_on_the_devices(device, shape):
    huge = np.broadcast_to(device.pack([1.5, 2.5]), shape)
    assert len(huge._repr_html_()) < 10_000 and "2.5" in shown(huge)
    assert len(repr(huge)) < 100_000


def test_print_options_cannot_make_a_page_long(device):
    with np.printoptions(threshold=10**9, edgeitems=1000, precision=2):
        text = shown(device.shard(np.full(100_000, np.pi)))
    assert len(text) < 1000 and "3.14," in text
    assert len(shown(device.replicate(["x" * 100_000]))) < 1000


def test_users_strings_stay_text(device):
    assert MARKUP in shown(device.pack([MARKUP, "b"]))

    def step(x):
        return pdev.register_op(MARKUP, np.negative)(x)

    def fail(x):
        raise ValueError(MARKUP)

    step.__name__ = MARKUP
    x = device.pack([1.0, 2.0])
    assert shown(pdev.function(step).trace(x)).count(MARKUP) == 3
    with pdev.profile() as profile:
        step(x)
    assert MARKUP in shown(profile)
    failed = pdev.register_op("fail", fail)(x)
    assert MARKUP in shown(failed)
    with pytest.raises(ValueError, match="onerror"):
        device.synchronize()


def test_a_failed_tensor_raises_once_and_then_says_what_failed(device):
    picked = device.replicate([10, 20])[device.pack([1, 7])]
    with pytest.raises(IndexError):
        repr(picked)
    for text in (repr(picked), shown(picked)):
        assert "20" in text and "failed" in text and "index 7 is out of bounds" in text
        assert os.path.basename(__file__) in text


def test_closed_and_traced_tensors_say_so(device):
    x, seen = device.pack([[1.0], [2.0]]), []
    pdev.function(lambda x: seen.extend([repr(x), shown(x)]))(x)
    assert all("traced" in text and "float64" in text for text in seen) and len(seen) == 2
    device.close()
    assert all("closed" in text for text in (repr(x), shown(x), shown(device)))


def test_a_device_shows_its_workers_whatever_their_state(devices):
    device = devices(["cpu:20", "cpu:21"])
    x = device.shard(np.ones(1_000_000))
    text = shown(device)
    assert all(str(pid) in text for pid in device.pids)
    assert text.count("ready") == text.count(" 4 MB") == 2
    os.kill(device.pids[1], signal.SIGSTOP)
    assert "stopped" in shown(device).split("cpu:21")[1]
    os.kill(device.pids[1], signal.SIGKILL)
    for text in (repr(x), shown(x), shown(device)):
        assert "SIGKILL" in text and "device.restart()" in text
    device.restart()
    for text in (repr(x), shown(x)):
        assert "[1., 1., 1., ..." in text and "shard it again" in text


def test_a_graph_shows_its_listing_and_folds_a_long_one(device):
    def step(x, count):
        for _ in range(count):
            x = np.sin(x)
        return pdev.all_reduce(x)

    for count in (1, 50):
        graph = pdev.function(step).trace(device.pack([1.0, 2.0]), count)
        page = Page(graph._repr_html_())
        assert all(line in page.text for line in str(graph).splitlines())
        assert "1 collective" in page.text
        assert ("details" in page.tags) == (count == 50)


def test_a_formatter_among_the_print_options_is_used(device):
    x, on_host = device.pack([[0.25], [0.5]]), pdev.asarray([0.75])
    with np.printoptions(formatter={"float": lambda number: f"{number:.0%}"}):
        assert "[25%]" in repr(x) and "[50%]" in x._repr_html_() and "[75%]" in repr(on_host)
    assert "[0.25]" in repr(x)
