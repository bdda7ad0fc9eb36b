"""The manual's generated pages are those that the op table gives."""

import pytest

from helpers import ROOT, run_python


@pytest.mark.parametrize(
    ("name", "sample"), [("ops", "| `matmul` | yes | yes |"), ("gathering", "`linalg.svd`")]
)
def test_a_generated_page_is_current(name, sample):
    # In an interpreter of its own, which has none of the ops that other tests register.
    current = run_python(ROOT / "docs" / f"make_{name}.py").stdout
    assert sample in current
    page = ROOT / "docs" / "reference" / f"{name}.md"
    assert page.read_text() == current, f"docs/reference/{name}.md is stale: run make docs"
