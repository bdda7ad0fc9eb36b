"""Every notebook runs in a real kernel, and is committed with outputs that are fit to read.

Run this file as a script, with or without the paths of some notebooks, to refresh those outputs.
"""

import asyncio
import json
import re
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

ROOT = Path(__file__).resolve().parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
MOST_BYTES = 200_000
ABSOLUTE_PATH = re.compile(r"(?<![\w/.<:])/(tmp|home|root|usr|opt|var|work|Users)/|site-packages")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


async def execute(path):
    """The notebook with new outputs, from a new kernel in an empty folder."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        await NotebookClient(
            notebook,
            timeout=180,  # One cell differentiates 10,000 steps eight times, beside other tests.
            record_timing=False,
            coalesce_streams=True,
            resources={"metadata": {"path": folder}},
        ).async_execute()
        assert not list(Path(folder).iterdir()), "the notebook leaves files behind"
    return notebook


@pytest.fixture(scope="module")
def outcome_of():
    """Each notebook as executed, or its error. Much of a run is imports, so two go at a time."""

    async def execute_all():
        turns = asyncio.Semaphore(2)

        async def in_turn(path):
            async with turns:
                return await execute(path)

        return await asyncio.gather(*map(in_turn, NOTEBOOKS), return_exceptions=True)

    return dict(zip(NOTEBOOKS, asyncio.run(execute_all())))


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def check_outputs(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs), "there is no plot"
    for output in outputs:
        assert output.output_type != "error"
        assert output.get("name") != "stderr", output.text
        text = {**output.get("data", output), "image/png": None}
        assert not ABSOLUTE_PATH.search(json.dumps(text)), text


@pytest.mark.timeout(300)  # the first waits for all
@each_notebook
def test_a_notebook_runs(outcome_of, path):
    if isinstance(outcome_of[path], BaseException):
        raise outcome_of[path]
    check_outputs(outcome_of[path])


@each_notebook
def test_a_notebook_can_be_read_without_running_it(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1)), "run it once, from top to bottom"
    check_outputs(notebook)
    assert path.stat().st_size < MOST_BYTES


def test_a_failed_check_fails_its_notebook(tmp_path):
    cell = nbformat.v4.new_code_cell("assert 1 + 1 == 3, 'the sums differ'")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), tmp_path / "wrong.ipynb")
    with pytest.raises(CellExecutionError, match="the sums differ"):
        asyncio.run(execute(tmp_path / "wrong.ipynb"))


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        nbformat.write(asyncio.run(execute(path)), path)
