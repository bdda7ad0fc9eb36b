"""Part of the ordinary suite again, on a cluster. `make test-cluster` runs much more of it."""

import re

from helpers import ROOT, run_python

TESTS = {
    "collectives/test_collectives.py": ["test_halo[wrap]"],
    "api/test_run.py": [
        "test_collectives_agree_with_numpy",
        "test_send_never_waits_and_recv_is_in_order",
        "test_recv_picks_by_source_and_tag",
        "test_output_is_labelled_by_device",
        "test_a_warning_comes_back_from_each_call",
    ],
    "runtime/test_errors.py": ["test_the_caller_gets_the_exception_and_not_what_it_caused"],
    "cluster/test_halo.py": ["test_edges_go_to_the_neighbours_unless_a_shard_is_short"],
}


def test_collectives_run_errors_and_mismatches():
    chosen = [f"{file}::{name}" for file, names in TESTS.items() for name in names]
    options = ["--cluster", "-p", "no:cacheprovider", "runtime/test_mismatch.py", *chosen]
    done = run_python("-m", "pytest", *options, cwd=ROOT / "tests")
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 40
