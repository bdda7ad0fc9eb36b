"""The manual's table of ops is the op table's."""

from helpers import ROOT, run_python


def test_the_page_of_ops_is_current():
    # In an interpreter of its own, which has none of the ops that other tests register.
    current = run_python(ROOT / "docs" / "make_ops.py").stdout
    assert "| `matmul` | yes | yes |" in current
    page = ROOT / "docs" / "reference" / "ops.md"
    assert page.read_text() == current, "docs/reference/ops.md is stale: run make docs"
