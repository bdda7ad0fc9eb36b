"""Every python block of the manual runs: a page's in order, in its own namespace and directory.

All pages share one interpreter, which runs this file as a script, and so share its workers.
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

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(error_of, page):
    if error := error_of(page):
        pytest.fail(error, pytrace=False)


def test_a_fault_in_a_page_is_found_at_its_line_even_if_nothing_reads_it(error_of, faulty_page):
    assert "IndexError" in error_of(faulty_page)
    assert f"{faulty_page}:10" in error_of(faulty_page)


if __name__ == "__main__":
    main(*sys.argv[1:])
