"""`serve` and `connect`: one caller after another, and nobody without the key."""

import contextlib
import importlib
import json
import os
import pickle
import socket
import stat
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from cluster_tools import Relay, Server, wait_until

import parallel_device as pdev
from helpers import assert_ended, program


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), 2) as server:
        pdev.connect(server.file, wait=30).close()
        yield server


def total_of_ids(cluster):
    return int(pdev.all_reduce(pdev.ParallelDevice(cluster.devices).device_ids))


def assert_serves(server):
    with pdev.connect(server.file) as cluster:
        assert total_of_ids(cluster) == 1


def test_a_caller_that_detaches_loses_its_tensors_and_the_ranks_stay(server, tmp_path):
    class Witness:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    cluster = pdev.connect(server.file)
    device = pdev.ParallelDevice(cluster.devices)
    pids, x, handle = device.pids, device.shard(np.arange(4)), device.run(Witness)
    cluster.close()
    cluster.close()
    with pytest.raises(pdev.ClusterError, match="closed"):
        device.gather(x)
    with pytest.raises(pdev.ClusterError, match="closed"):
        pdev.ParallelDevice(cluster.devices)
    with pdev.connect(str(server.file)) as cluster:
        assert sorted(map(int, os.listdir(tmp_path))) == sorted(pids)
        assert pdev.ParallelDevice(cluster.devices).pids == pids
        assert total_of_ids(cluster) == 1
        with pytest.raises(pdev.DeviceLostError):
            device.unpack(handle)


def test_one_caller_at_a_time_and_one_killed_in_a_run_makes_way(server):
    code = program(f"""
        import time
        device = pdev.ParallelDevice(pdev.connect({str(server.file)!r}).devices)
        def work():
            print("running")
            pdev.send(np.ones(500_000), 1 - pdev.device_id())
            time.sleep(100) if pdev.device_id() else pdev.barrier()
        device.run(work)
    """)
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as first:
        try:
            assert b"running" in first.stdout.readline()
            with pytest.raises(pdev.ClusterError, match="another caller"):
                pdev.connect(server.file)
        finally:
            first.kill()
    with pdev.connect(server.file) as cluster:
        device = pdev.ParallelDevice(cluster.devices)
        assert int(device.run(lambda: pdev.all_reduce(1))) == 2


def test_communicators_run_out_clearly_and_come_back_for_the_next_caller(server):
    def hoard():
        sys.hoard = []
        with contextlib.suppress(RuntimeError):
            while len(sys.hoard) < 10**5:
                sys.hoard.append(pdev.mpi_comm().Dup())

    def let_go():
        while sys.hoard:
            sys.hoard.pop().Free()

    def leave_a_probe():
        if pdev.device_id():
            pdev.recv(0)
        else:
            time.sleep(0.1)
            pdev.send(0, 1)

    with pdev.connect(server.file) as cluster:
        device = pdev.ParallelDevice(cluster.devices)
        device.run(hoard)
        device.run(leave_a_probe)
        with pytest.raises(pdev.ClusterError, match=r"another communicator.*attach again"):
            int(pdev.all_reduce(pdev.ParallelDevice(cluster.devices[::-1]).device_ids))
    with pdev.connect(server.file) as cluster:
        device = pdev.ParallelDevice(cluster.devices[::-1])
        assert int(pdev.all_reduce(device.device_ids)) == 1
        device.run(leave_a_probe)
        device.run(let_go)


def test_what_a_caller_does_to_its_communicator_does_not_reach_the_next(server):
    def leave_a_message():
        pdev.mpi_comm().send("left over", 1 - pdev.device_id())

    def is_clean():
        return pdev.mpi_comm().sendrecv("new", 1 - pdev.device_id()) == "new"

    for spoil in (leave_a_message, lambda: pdev.mpi_comm().Free(), bool):
        with pdev.connect(server.file) as cluster:
            device = pdev.ParallelDevice(cluster.devices)
            assert device.unpack(pdev.per_device(device.run(is_clean))) == [True, True]
            assert float(pdev.all_reduce(device.pack([np.ones(10**5)] * 2)).sum()) == 2e5
            device.run(spoil)


def test_the_next_caller_gets_its_module_as_it_is_now(server, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for answer in (1, 22):
        (tmp_path / "edited.py").write_text(f"def answer(): return {answer}")
        module = importlib.import_module("edited")
        with pdev.connect(server.file) as cluster:
            assert int(pdev.ParallelDevice(cluster.devices).run(module.answer)) == answer
        del sys.modules["edited"]


def test_a_caller_whose_folders_the_cluster_lacks(server, monkeypatch):
    def imports():
        import scipy

        return os.getcwd(), scipy.__name__

    with pdev.connect(server.file) as cluster:
        device = pdev.ParallelDevice(cluster.devices)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", ["/laptop/lib"])
            patch.setattr(os, "getcwd", lambda: "/laptop/notebooks")
            found = device.run(imports)
        assert device.unpack(found) == [(str(server.file.parent), "scipy")] * 2


def test_the_caller_sends_as_much_for_two_ranks_as_for_one_and_no_copy(server, tmp_path):
    def carried(action):
        before = len(relay.carried)
        action()
        return len(relay.carried) - before

    def many_ops(x):
        for _ in range(3000):
            x = x + 1
        x.device.synchronize()

    with Relay(server, tmp_path) as relay, pdev.connect(relay.file) as cluster:
        one, two = (pdev.ParallelDevice(cluster.devices[:count]) for count in (1, 2))
        for_one, for_two = (carried(lambda d=d: many_ops(d.device_ids)) for d in (one, two))
        assert for_two < 1.2 * for_one
        x = pdev.ones(10**6, device=cluster.devices[0])
        assert carried(lambda: float(x.to_device(cluster.devices[1]).sum())) < 20_000
        assert 8e6 < carried(lambda: float(two.replicate(np.ones(10**6)).sum())) < 8.1e6
    key = server.contact()["key"]
    assert key.encode() not in relay.carried
    assert bytes.fromhex(key) not in relay.carried


def check_cut(server, folder, cut):
    with Relay(server, folder) as relay, pdev.connect(relay.file) as cluster:
        device = pdev.ParallelDevice(cluster.devices)
        threading.Timer(0.2, cut, [relay]).start()
        started = time.monotonic()
        with pytest.raises(pdev.DeviceLostError, match=r"connection to task.* was cut"):
            device.run(time.sleep, 100)
        assert time.monotonic() - started < 10
        assert_serves(server)


def test_a_cut_connection_is_a_lost_device_and_frees_the_server(server, tmp_path):
    check_cut(server, tmp_path, Relay.cut)


@pytest.mark.slow
def test_silence_ends_a_callers_connection_and_a_strangers(server, tmp_path):
    with socket.create_connection(server.address()) as stranger:
        check_cut(server, tmp_path, lambda relay: setattr(relay, "frozen", True))
        assert is_dropped(stranger)


# Security


def test_the_key_is_private_and_our_only_port_is_on_loopback(server):
    key, processes = server.contact()["key"], server.processes()
    assert len(bytes.fromhex(key)) == 32
    assert stat.S_IMODE(server.file.stat().st_mode) == 0o600
    assert "Serving 2 ranks" in server.log.read_text()
    assert key not in server.log.read_text()
    assert not [p for p in processes if key in str((p.cmdline(), p.environ()))]
    (hub,) = [process for process in processes if process.cmdline()[-1].endswith(".hub")]
    listening = [c.laddr for c in hub.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", server.contact()["port"])]


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def is_dropped(connection):
    connection.settimeout(2)
    try:
        return len(b"".join(iter(lambda: connection.recv(4096), b""))) <= 48  # a greeting at most
    except ConnectionResetError:
        return True


def test_strangers_are_dropped_unread_and_hold_nobody_up(server, tmp_path):
    pickled = pickle.dumps(Touch(tmp_path / "touched"))
    payloads = [
        b"GET / HTTP/1.1\r\n\r\n" * 9,
        bytes(64),
        len(pickled).to_bytes(8, "little") + pickled,
    ]
    silent = [socket.create_connection(server.address()) for _ in range(300)]
    try:
        silent[-1].send(b"half an answer")
        for payload in payloads:
            with socket.create_connection(server.address()) as stranger:
                stranger.sendall(payload)
                assert is_dropped(stranger)
        started = time.monotonic()
        assert_serves(server)
        assert time.monotonic() - started < 3
        assert is_dropped(silent[0])  # to make room
    finally:
        for connection in silent:
            connection.close()
    assert os.listdir(tmp_path) == []


def test_a_wrong_key_is_refused(server, tmp_path):
    (tmp_path / "wrong").write_text(json.dumps(server.contact() | {"key": "ab" * 32}))
    with pytest.raises(pdev.ClusterError, match="does not take the key") as caught:
        pdev.connect(tmp_path / "wrong")
    assert "abab" not in str(caught.value)
    assert_serves(server)


def test_a_server_without_the_key_is_not_believed(tmp_path):
    def pretend():
        with listener.accept()[0] as connection:
            connection.sendall(b"parallel-device\n" + bytes(32))
            answer = connection.recv(64)
            connection.sendall(answer[32:] + pickle.dumps(Touch(tmp_path / "touched")))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        contact = {"host": "127.0.0.1", "port": listener.getsockname()[1], "key": "ab" * 32}
        (tmp_path / "file").write_text(json.dumps(contact))
        threading.Thread(target=pretend).start()
        with pytest.raises(pdev.ClusterError, match="does not take the key"):
            pdev.connect(tmp_path / "file")
    assert os.listdir(tmp_path) == ["file"]


# Bad input


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "serve --connection-file"),
        ("", "not a connection file"),
        ("[1]", "not a connection file"),
        ('{"host": "127.0.0.1", "port": "x", "key": "ab"}', "not a connection file"),
    ],
)
def test_a_file_that_is_missing_or_something_else(tmp_path, text, words):
    if text is not None:
        (tmp_path / "file").write_text(text)
    with pytest.raises(pdev.ClusterError, match=words):
        pdev.connect(tmp_path / "file")


def test_a_stale_file(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        contact = {"host": "127.0.0.1", "port": unused.getsockname()[1], "key": "ab" * 32}
        (tmp_path / "file").write_text(json.dumps(contact))
        with pytest.raises(pdev.ClusterError, match=r"stale.*Start the server again"):
            pdev.connect(tmp_path / "file")


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [(pdev, "__version__", "0.0.9", "0.0.9"), (sys, "version_info", (3, 99, 0), "Python 3.99")],
)
def test_other_versions(server, monkeypatch, owner, name, value, words):
    with monkeypatch.context() as patch, pytest.raises(pdev.ClusterError) as caught:
        patch.setattr(owner, name, value)
        pdev.connect(server.file, wait=3600)  # which cannot help, so it is not spent
    assert words in str(caught.value)
    assert "Install the same versions" in str(caught.value)
    assert_serves(server)


def test_serve_overwrites_no_other_file(tmp_path):
    (tmp_path / "cluster.json").write_text("my work")
    with Server(tmp_path, 2) as refused:
        assert refused.job.wait(30) != 0
    assert "is not a connection file" in refused.log.read_text()
    assert "Traceback" not in refused.log.read_text()
    assert refused.file.read_text() == "my work"


def test_serve_leaves_a_live_servers_file_alone(server, tmp_path):
    before = server.contact()
    with Server(tmp_path, 2, "--connection-file", str(server.file)) as second:
        assert second.job.wait(30) != 0
    assert f"still running, at 127.0.0.1:{before['port']}" in second.log.read_text()
    assert server.contact() == before
    assert_serves(server)


def test_serve_replaces_the_file_of_a_server_that_was_killed(tmp_path):
    with Server(tmp_path, 1) as first:
        pdev.connect(first.file, wait=30).close()
        (hub,) = [one for one in first.processes() if one.cmdline()[-1].endswith(".hub")]
        hub.kill()
        first.job.wait(30)
    stale = first.contact()
    with Server(tmp_path, 1) as second:
        wait_until(lambda: second.contact() != stale)
        with pdev.connect(second.file) as cluster:
            assert total_of_ids(cluster) == 0


def test_ending_the_job_ends_all_and_removes_the_file(tmp_path):
    with Server(tmp_path, 2) as server, pdev.connect(server.file, wait=30) as cluster:
        device, processes = pdev.ParallelDevice(cluster.devices), server.processes()
        server.job.terminate()
        with pytest.raises(pdev.DeviceLostError, match="launcher's log"):
            device.run(time.sleep, 100)
        assert_ended([process.pid for process in processes])
        wait_until(lambda: not server.file.exists())
