"""The limits of cgroups, read from trees laid out as the kernel's are."""

import math
import os

import pytest

from pdev_core.runtime.system import linux

V1 = "5:cpuset:/pinned\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n"


def v1_limit(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


CASES = {
    "v2 in a container": ("0::/\n", {"cpu.max": "150000 100000"}, 1.5),
    "v2 with no limit": ("0::/job\n", {"job/cpu.max": "max 100000"}, math.inf),
    "v2 with a tighter ancestor": (
        "0::/pod/job\n",
        {"pod/cpu.max": "100000 50000", "pod/job/cpu.max": "800000 100000"},
        2,
    ),
    "v2 with a limited sibling": ("0::/job\n", {"other/cpu.max": "100000 100000"}, math.inf),
    "v2 with a space and a colon": ("0::/my job:1\n", {"my job:1/cpu.max": "300000 100000"}, 3),
    "v1 on the host": (V1, v1_limit("cpu,cpuacct/docker/abc", 400000), 4),
    "v1 in a container": (V1, v1_limit("cpu,cpuacct", 50000), 0.5),
    "v1 with no limit": (V1, v1_limit("cpu,cpuacct", -1), math.inf),
    "v1 beside v2": (V1 + "0::/job\n", v1_limit("cpu,cpuacct", 200000), 2),
    "no cgroups": (None, {}, math.inf),
}


@pytest.mark.parametrize(("membership", "files", "cores"), CASES.values(), ids=CASES)
def test_the_quota(tmp_path, membership, files, cores):
    if membership is not None:
        (tmp_path / "membership").write_text(membership)
    for name, text in files.items():
        path = tmp_path / "cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert linux.cpu_quota(str(tmp_path / "cgroup"), str(tmp_path / "membership")) == cores


@pytest.mark.parametrize(("quota", "count"), [(0.25, 1), (2.5, 2), (3, 3), (64, 4), (math.inf, 4)])
def test_the_default_count_is_the_lesser_of_quota_and_affinity(devices, monkeypatch, quota, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(linux, "cpu_quota", lambda: quota)
    assert len(devices(None)) == count


@pytest.mark.parametrize(
    ("entry", "files", "limit"),
    [
        ("0::/a/b", {"a/memory.max": "1000", "a/b/memory.max": "max"}, 1000),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "2000"}, 2000),
        ("0::/", {}, math.inf),
    ],
)
def test_the_memory_limit(tmp_path, entry, files, limit):
    (tmp_path / "membership").write_text(entry)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert linux.memory_limit(str(tmp_path), str(tmp_path / "membership")) == limit


@pytest.mark.parametrize(
    ("entry", "files", "limit"),
    [
        ("0::/a", {"a/memory.max": "1000", "a/memory.swap.max": "0"}, 1000),
        ("0::/a/b", {"a/memory.swap.max": "200", "a/b/memory.swap.max": "max"}, 8200),
        ("0::/a", {"a/memory.max": "1000"}, 5000),
        ("4:memory:/a", {"memory/a/memory.memsw.limit_in_bytes": "2500"}, 2500),
    ],
)
def test_the_swap_limit(tmp_path, entry, files, limit):
    (tmp_path / "membership").write_text(entry)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert linux.memory_limit(str(tmp_path), str(tmp_path / "membership"), 8000, 4000) == limit
