"""Every python block of the manual runs: a page's in order, in its own namespace and directory.

All pages share one interpreter, which runs this file as a script, and so share its workers.
Every relative link of a page or a notebook leads to a file, and to a heading if it names one.
"""

import contextlib
import contextvars
import json
import re
import subprocess
import sys
import tempfile
import textwrap
import traceback
from pathlib import Path

import pytest

import parallel_device as pdev

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "benchmarks" / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
ANY_BLOCK = re.compile(r"^( *)```.*?^\1```$", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^\s#)]*)(?:#([^\s)]*))?\)")

FAULTY_PAGE = """\
```text
not Python
```
- A list item:
  ```python
  import parallel_device as pdev
  device = pdev.ParallelDevice(2)
  ```
```python
device.replicate([1, 2])[device.pack([0, 9])]
```
"""


def run_page(page):
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        exec(compile(source, str(page), "exec"), namespace)


def main(report, *pages):
    workers, outcomes = pdev.ParallelDevice(4), {}
    for page in pages:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                contextvars.Context().run(run_page, Path(page))
                workers.synchronize()  # an op whose result the page never read may have failed
                outcomes[page] = None
            except Exception:
                outcomes[page] = traceback.format_exc()
        Path(report).write_text(json.dumps(outcomes))


@pytest.fixture(scope="module")
def faulty_page(tmp_path_factory):
    page = tmp_path_factory.mktemp("docs") / "faulty.md"
    page.write_text(FAULTY_PAGE)
    return page


@pytest.fixture(scope="module")
def error_of(faulty_page):
    report = faulty_page.with_name("report.json")
    command = [sys.executable, __file__, report, faulty_page, *PAGES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert report.exists(), done.stderr
    outcomes = json.loads(report.read_text())
    return lambda page: outcomes.get(str(page), f"the interpreter ended early:\n{done.stderr}")


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page_runs(error_of, page):
    if error := error_of(page):
        pytest.fail(error, pytrace=False)


def test_a_fault_in_a_page_is_found_at_its_line_even_if_nothing_reads_it(error_of, faulty_page):
    assert "IndexError" in error_of(faulty_page)
    assert f"{faulty_page}:10" in error_of(faulty_page)


def prose_of(page):
    """A page's Markdown, or that of a notebook's text cells, without the code blocks."""
    text = page.read_text()
    if page.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n".join("".join(cell["source"]) for cell in cells)
    return ANY_BLOCK.sub("", text)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def dead_links(page):
    dead = []
    for path, anchor in RELATIVE_LINK.findall(prose_of(page)):
        target = page.parent / path if path else page
        if not target.exists():
            dead.append(path)
        elif anchor and anchor not in anchors(target):
            dead.append(f"{path}#{anchor}")
    return dead


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=name_of)
def test_a_page_has_no_dead_links(page):
    assert not dead_links(page)


@pytest.mark.parametrize(
    "name",
    [
        "docs/internals/architecture.md",
        "docs/reference/api.md",
        "docs/reference/equivalents.md",
        "docs/reference/limits.md",
        "notebooks/01-tour.ipynb",
    ],
)
def test_the_links_of_the_pages_that_point_to_others_are_seen(name):
    assert ROOT / name in PAGES + NOTEBOOKS
    assert RELATIVE_LINK.search(prose_of(ROOT / name))


def test_a_dead_link_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# Inside `run`\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n[a](#top) [b](other.md#inside-run) [c](https://example.org/page.md)\n"
        "[d](gone.md) [e](#bottom) [f](other.md#comment)\n"
    )
    assert dead_links(page) == ["gone.md", "#bottom", "other.md#comment"]


if __name__ == "__main__":
    main(*sys.argv[1:])
