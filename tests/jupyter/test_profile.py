"""`pdev.profile`, and `PDEV_DEBUG`."""

import json
import os
import re
import signal
import sys
import time
from collections import Counter

import numpy as np
import pytest
from kernel_tools import Page

import parallel_device as pdev
from helpers import run_python
from parallel_device._profiling.recorded import Place, Recorded, Total
from parallel_device._profiling.report import as_text
from pdev_core.runtime import spans


@pytest.fixture
def events_of(tmp_path):
    def load(profile):
        profile.save(tmp_path / "trace.json")
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        return [{**e, "device": names[e["pid"]]} for e in events if e["ph"] == "X"]

    return load


def findings(profile):
    return [" ".join(item.split()) for item in str(profile).split("\n\n")[0].split("\n- ")[1:]]


def line_before():
    return f"test_profile.py:{sys._getframe(1).f_lineno - 1}"


def test_each_device_has_its_ops_under_their_names_and_lines(device, events_of):
    x = device.shard(np.ones((4, 4)))
    np.cos(x)
    with pdev.profile() as profile:
        for _ in range(3):
            total = pdev.all_reduce(np.tanh(x))
            line = line_before()
        np.asarray(total @ np.eye(4))
    np.sin(x)
    events = events_of(profile)
    seen = Counter((e["device"], e["cat"], e["name"]) for e in events)
    for name in device.components:
        assert seen[name, "op", "tanh"] == seen[name, "collective", "all_reduce"] == 3
        assert seen[name, "wait", "all_reduce for peers"] == 3
        assert seen[name, "op", "matmul"] == seen[name, "transfer", "upload"] == 1
    assert seen["host", "transfer", "upload"] == 1 and seen["host", "wait", "read"]
    assert not {"cos", "sin"} & {e["name"] for e in events}
    assert {e["args"]["line"] for e in events if e["name"] == "tanh"} == {line}
    assert re.search(rf" 3 .* op +tanh +{line} +total = pdev.all_reduce", str(profile))


def test_ops_inside_a_function_and_collectives_inside_run_are_seen(device, events_of):
    step = pdev.function(lambda x: pdev.all_reduce(np.exp(x) @ x))
    x = device.pack([np.eye(3), np.eye(3)])
    with pdev.profile() as profile:
        result = [step(x), step(x)][1]
        device.run(lambda a: pdev.all_gather(a), x)
    np.testing.assert_allclose(np.asarray(result), 2 * np.exp(np.eye(3)))
    events = [e for e in events_of(profile) if e["device"] == device.components[1]]
    seen = Counter((e["cat"], e["name"]) for e in events)
    assert seen["op", "exp"] == seen["op", "matmul"] == seen["collective", "all_reduce"] == 2
    assert seen["collective", "all_gather"] == 1
    ends = []  # Perfetto drops a span that only partly overlaps another
    for event in events:
        start, end = round(event["ts"] * 1000), round((event["ts"] + event["dur"]) * 1000)
        ends = [other for other in ends if other > start]
        assert end <= min(ends, default=end)
        ends.append(end)


def test_a_slow_device_is_named_and_its_peer_is_seen_to_wait(device):
    def uneven():
        time.sleep(0.3 * pdev.device_id())
        pdev.barrier()

    device.run(pdev.barrier)
    with pdev.profile() as profile:
        device.run(uneven)
        line = line_before()
    (slow,) = [text for text in findings(profile) if "slow device" in text]
    assert slow.startswith(device.components[1]) and line in slow
    assert re.search(rf"{device.components[0]} +wait +barrier for peers", str(profile))
    assert f"run, {line}" in Page(profile._repr_html_()).titles


def test_devices_that_are_slow_in_turn_are_found(device):
    device.run(pdev.barrier)
    with pdev.profile() as profile:
        device.run(lambda: time.sleep(0.15 * pdev.device_id()))
        device.run(lambda: time.sleep(0.15 * (1 - pdev.device_id())))
    assert "is a slow device" in " ".join(findings(profile))


def test_time_spent_waiting_in_a_collective_is_named_first():
    recorded, site = Recorded(), ("train.py", 7, "", 0)
    recorded.end = 1.0
    for name in ("cpu:0", "cpu:1"):
        totals = recorded.lanes[name].totals
        totals[spans.WAIT, "all_reduce", site] = Total(100, 0.6)
        totals[spans.OP, "matmul", site] = Total(100, 0.12)
    recorded.host.totals[spans.WAIT, "synchronize", site] = Total(1, 1.0)
    source = "loss = " + " + ".join(["a_long_name"] * 8)
    recorded.places[site] = Place("train.py:7", source)
    text = as_text(recorded)
    assert "waited for each other in all_reduce at train.py:7" in text.splitlines()[1]
    assert "largest cost" not in text and source in text


def test_uploads_reads_and_retracing_are_named_and_a_clean_loop_is_not_blamed(device):
    @pdev.function
    def scaled(x, step):
        return x * step

    x, weights = device.shard(np.ones((8, 100))), np.ones((100, 100))
    with pdev.profile() as wasteful, pytest.warns(UserWarning, match="traced"):
        for step in range(6):
            y = x @ weights
            upload = line_before()
            float(pdev.global_sum(y))
            read = line_before()
            scaled(x, step)
            x + np.full(100, step)
            batch = line_before()
    text = " ".join(findings(wasteful))
    assert f"uploaded on every step at {upload}" in text and "6 times (480 kB" in text
    assert f"Host arrays are uploaded 6 times at {batch}" in text
    assert f"A read stalls the loop at {read}: the caller waited for a value 6 times" in text
    assert "scaled was traced 6 times" in text and "argument 'step' changed" in text
    weights = device.replicate(weights)
    with pdev.profile() as clean:
        for _ in range(6):
            loss = pdev.global_sum(scaled(x @ weights, 0.5))
        float(loss)
    assert not re.search("upload|stalls|Retracing", " ".join(findings(clean)))


def test_time_that_no_device_spent_is_explained_first(device, devices):
    x = device.pack([1.0, 2.0])
    with pdev.profile() as busy_caller:
        np.sin(x)
        time.sleep(0.3)
    assert "idle for" in findings(busy_caller)[0] and "ran Python" in findings(busy_caller)[0]
    with pdev.profile() as busy_devices:
        device.run(time.sleep, 0.3)
    assert not re.search("ran Python|started inside", " ".join(findings(busy_devices)))
    with pdev.profile() as starting:
        devices(["cpu:21"]).synchronize()
    assert findings(starting)[0].startswith("cpu:21 started inside the profile")


def test_a_map_with_one_long_item_gets_advice_that_it_can_follow(device):
    with pdev.profile() as profile:
        device.map(time.sleep, [0, 0, 0, 0.3])
    assert "Put the longest items first" in findings(profile)[0]


def test_one_structure_of_many_leaves_is_no_loop(device):
    with pdev.profile() as profile:
        device.gather(device.shard([np.full(4, leaf) for leaf in range(8)]))
    assert not re.search("uploaded|stalls", " ".join(findings(profile)))


def test_profiles_nest_and_survive_an_error(device, events_of):
    x = device.pack([1.0, 2.0])
    with pdev.profile() as outer:
        np.sin(x)
        with pytest.raises(KeyError), pdev.profile() as inner:
            np.cos(x)
            raise KeyError
        np.tan(x)
        assert "still open" in repr(outer)
    assert {e["name"] for e in events_of(inner)} == {"cos"}
    assert {e["name"] for e in events_of(outer)} == {"sin", "cos", "tan"}
    with pytest.raises(pdev.Error, match="has not run"):
        events_of(pdev.profile())
    with pdev.profile() as empty:
        pass
    assert "No worker did anything" in Page(empty._repr_html_()).text


def test_workers_may_start_die_and_end_inside_a_profile(devices, events_of):
    with pdev.profile() as profile:
        device = devices(["cpu:20"])
        os.kill(device.pids[0], signal.SIGKILL)
        device.restart()
        np.sin(device.pack([1.0]))
        device.close()
    assert ("cpu:20", "sin") in {(e["device"], e["name"]) for e in events_of(profile)}


def test_a_long_profile_keeps_its_totals_whole(device, events_of, monkeypatch):
    monkeypatch.setattr(spans, "MOST_SPANS", 50)
    x = device.pack([1.0, 2.0])
    with pdev.profile() as profile:
        for _ in range(1000):
            np.sin(x)
    assert len(events_of(profile)) == 100
    assert re.search(r"1,000 .* sin", str(profile))
    assert "ends after 50 spans" in Page(profile._repr_html_()).text


def test_a_closed_profile_leaves_nothing_on_an_ops_path(device):
    def traces_left():
        from pdev_core.runtime.worker import here, observing

        return observing.observer is not None or "arrive" in vars(here.link)

    with pdev.profile():
        assert all(device.unpack(device.run(traces_left)))
    assert not any(device.unpack(device.run(traces_left)))


def test_a_cluster_with_another_clock_is_put_in_step(events_of):
    def set_clock_ahead():
        true = time.monotonic
        time.monotonic = lambda: true() + 1000 * (1 + rank)
        rank = pdev.device_id()

    with pdev.launch(2) as cluster:
        device = pdev.ParallelDevice(cluster.devices)
        device.run(set_clock_ahead)
        before = pdev.monitoring.read("bytes_exchanged")
        with pdev.profile() as profile:
            time.sleep(0.2)
            np.asarray(pdev.all_reduce(device.pack([np.ones(100), np.ones(100)])))
        assert pdev.monitoring.read("bytes_exchanged") - before == 1600
    events = events_of(profile)
    upload = next(e for e in events if (e["device"], e["name"]) == ("host", "upload"))
    end = max(e["ts"] + e["dur"] for e in events if e["device"] == "host")
    starts = [e["ts"] for e in events if e["name"] == "all_reduce"]
    assert len(starts) == 2
    assert all(upload["ts"] - 50_000 < start < end + 50_000 for start in starts)


def test_the_debug_switch_prints_commands_and_timings():
    code = "import parallel_device as p\nd = p.ParallelDevice(1)\nx = d.pack([1.0]) * 2\nfloat(x)"
    text = run_python("-c", code, env={**os.environ, "PDEV_DEBUG": "1"}).stderr
    assert re.search(r"^\[cpu:0\] +[\d.]+ ms op multiply at <string>:3$", text, re.M)
    assert re.search(r"^\[host\] +[\d.]+ ms transfer upload, 8 bytes at <string>:3$", text, re.M)
    assert re.search(r"^\[host\] +[\d.]+ ms wait read at <string>:4$", text, re.M)


@pytest.mark.parametrize("staged", [lambda fn: fn, pdev.function])
def test_a_collective_shows_what_it_sent(device, staged):
    x, total = device.pack([np.ones(100)] * len(device)), staged(lambda x: pdev.all_reduce(x * 2))
    total(x)
    with pdev.profile() as profile:
        total(x)
    assert re.search(r"collective +all_reduce +[\d.,]+ [kKM]?i?B", str(profile))
