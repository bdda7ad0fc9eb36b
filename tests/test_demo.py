"""The demo, run as a user runs it."""

import re

from helpers import ROOT, run_python


def test_the_demo_learns_and_matches_serial_numpy(tmp_path):
    done = run_python("-W", "error", ROOT / "examples" / "digits.py", cwd=tmp_path)
    rows = re.findall(r"^ *(\d+) +([\d.]+)% +(\S+)$", done.stdout, re.MULTILINE)
    assert [count for count, _, _ in rows] == ["1", "2", "3"]
    for _, accuracy, difference in rows:
        assert float(accuracy) > 94
        assert float(difference) < 1e-10
    assert re.search(r"3 devices: 100%.*loss=", done.stderr)
    assert float(re.findall(r"^held-out accuracy ([\d.]+)%$", done.stdout, re.MULTILINE)[0]) > 96
    assert re.search(r"two layers: 100%.*loss=", done.stderr)
