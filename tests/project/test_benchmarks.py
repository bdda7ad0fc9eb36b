"""The benchmarks run and check their answers. No peer is needed, and no time is judged."""

from pathlib import Path

import pytest

from helpers import run_python

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(autouse=True)
def two_devices(monkeypatch):
    monkeypatch.setenv("BENCH_DEVICES", "2")


def test_a_row_is_set_beside_its_limit():
    arguments = "traced-small-mlp", "--only", "ours,limit", "--rounds", "1"
    *_, row, goal = run_python("-m", "benchmarks", *arguments, cwd=ROOT).stdout.splitlines()
    name, ours, limit = row.replace(",", "").split()
    assert name == "traced-small-mlp"
    assert float(goal.split()[-3]) == pytest.approx(float(ours) / float(limit), rel=0.02)


def test_a_wrong_answer_is_found():
    source = """
from dataclasses import replace
from benchmarks import rows, timing, workloads

wrong = replace(rows.ROWS_BY_NAME["tiny-op"], answer=workloads.tracing_answer)
assert not timing.report([wrong], ["ours"], 1)
"""
    assert "differs from serial NumPy" in run_python("-c", source, cwd=ROOT).stdout


def test_every_growth_job_gives_its_answer():
    source = """
from benchmarks.studies import checkpoints, growth, memory

for study in growth.STUDIES:
    if getattr(study.measure, "func", None) is growth.tenfold:
        name, job, *_ = study.measure.args
        print(*growth.tenfold(name, job, size=4, rounds=1)[0])
print(*[f"{name}: {ratio}" for name, ratio in growth.simulations.ratios((16,))], sep="\\n")
"""
    lines = run_python("-c", source, cwd=ROOT).stdout.splitlines()
    assert {line.split(":")[0] for line in lines} >= {
        "mebibytes",
        "ops-taped",
        "live-results",
        "lattice",
    }
