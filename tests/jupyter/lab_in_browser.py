"""JupyterLab in Chromium, used as a new user would. `make test-lab` runs it; CI does not.

It leaves a picture of each display, in each theme, under build/lab.
"""

import io
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import nbformat
import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import expect, sync_playwright

from helpers import assert_ended

ROOT = Path(__file__).resolve().parents[2]
TOUR = ROOT / "notebooks" / "01-tour.ipynb"
PICTURES = ROOT / "build" / "lab"
DISPLAYS = ".jp-OutputArea-output .mathjax_ignore"
ERRORS = "[data-mime-type='application/vnd.jupyter.stderr']"
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/extensionmanager-extension/plugin": {"enabled": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
CELLS = {
    "device": """
        import time, os, signal
        import numpy as np
        import parallel_device as pdev
        device = pdev.ParallelDevice(3)
        x = device.shard(np.random.default_rng(0).normal(size=(2000, 64)).round(2))
        device""",
    "ragged": "device.shard(np.arange(14).reshape(7, 2))",
    "variable": "pdev.Variable(device.replicate(np.eye(3)))",
    "huge": "np.broadcast_to(device.pack([1.0, 2.0, 3.0]), (50_000, 25_000))",
    "strings": "device.pack(['<img src=x onerror=alert(1)>', '$a^2$ and $b$', '</pre>'])",
    "graph": """
        @pdev.function
        def step(x, w):
            return pdev.global_mean(np.tanh(x @ w) ** 2)
        w = np.ones((64, 300))
        step.trace(x, w)""",
    "profile": """
        with pdev.profile() as p:
            for _ in range(8):
                float(step(x, w))
            device.run(lambda: (time.sleep(0.1 * (pdev.device_id() == 2)), pdev.barrier()))
        p""",
    "failed": """
        bad = x[device.pack([0, 1, 5000]), :3]
        try:
            device.synchronize()
        except IndexError:
            pass
        bad""",
    "lost": """
        other = pdev.ParallelDevice(['cpu:8', 'cpu:9'])
        gone = other.pack([1, 2])
        os.kill(other.pids[1], signal.SIGKILL)
        display(gone, other)""",
}

pytestmark = pytest.mark.timeout(300)
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A server of its own, on loopback, with nothing of the user's settings."""
    home, folder = tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("notebooks")
    for name, values in SETTINGS.items():
        path = home / "lab" / "user-settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    places = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    token = secrets.token_hex()
    command = [
        *[sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0"],
        *[f"--ServerApp.root_dir={folder}", "--expose-app-in-browser", "--LabApp.news_url=None"],
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        *["--allow-root"] * (os.geteuid() == 0),
    ]
    settings = {**os.environ, **dict.fromkeys(places, str(home)), "JUPYTER_TOKEN": token}
    with subprocess.Popen(command, env=settings) as server:
        try:
            about = home / f"jpserver-{server.pid}.json"
            while not (about.exists() and about.read_text()):
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.1)
            yield folder, f"http://127.0.0.1:{json.loads(about.read_text())['port']}", token
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "this test needs chromium on the PATH: apt-get install chromium"
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    quiet += ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


class Notebook:
    def __init__(self, page, name):
        self.page, self.name = page, name
        self.cells = page.locator(".jp-Notebook .jp-CodeCell")

    def menu(self, title, item):
        self.page.get_by_role("menuitem", name=title, exact=True).click()
        self.page.locator(".lm-Menu").get_by_text(item, exact=True).click()

    def run_all(self):
        self.menu("Edit", "Clear Outputs of All Cells")
        expect(self.page.locator(DISPLAYS)).to_have_count(0)
        count = self.cells.count()
        self.menu("Run", "Run All Cells")
        expect(self.cells.nth(count - 1).locator(".jp-InputPrompt")).to_have_text(f"[{count}]:")
        expect(self.page.locator(ERRORS)).to_have_count(0)

    def type_and_run(self, code):
        """In the last cell, which is empty. Returns its output."""
        # After an error, the kernel drops what was sent before it had become idle.
        expect(self.page.locator(".jp-InputPrompt", has_text="[*]")).to_have_count(0)
        expect(self.page.locator("#jp-main-statusbar")).to_contain_text("Idle")
        cell = self.cells.nth(self.cells.count() - 1)
        cell.locator(".cm-content").click()
        self.page.keyboard.insert_text(code)
        self.page.keyboard.press("Shift+Enter")
        return cell.locator(".jp-OutputArea")

    def use_theme(self, theme):
        change = "theme => { jupyterapp.commands.execute('apputils:change-theme', {theme}) }"
        self.page.evaluate(change, theme)
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def look_in_both_themes(self):
        displays = self.page.locator(DISPLAYS).all()
        assert displays
        for theme in ("Dark", "Light"):
            self.use_theme(f"JupyterLab {theme}")
            for number, display in enumerate(displays):
                path = PICTURES / f"{self.name}-{number:02}-{theme.lower()}.png"
                grey = imread(io.BytesIO(display.screenshot(path=path)))[..., :3].mean(axis=2)
                background = np.median(grey)
                assert (background < 0.5) == (theme == "Dark"), path
                assert (abs(grey - background) > 0.5).mean() > 0.001, f"{path} has no clear text"
                assert display.evaluate("e => e.scrollWidth <= e.clientWidth"), f"{path} overflows"


@pytest.fixture
def open_notebook(lab, browser):
    folder, address, token = lab
    page = browser.new_page(viewport={"width": 1300, "height": 1200})
    dialogs = []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))

    def open_(name, notebook):
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, folder / f"{name}.ipynb")
        page.goto(f"{address}/lab/workspaces/{name}/tree/{name}.ipynb?token={token}")
        expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
        return Notebook(page, name)

    yield open_
    page.close()
    assert not dialogs


def notebook_of(*sources):
    cells = [nbformat.v4.new_code_cell(dedent(source).strip()) for source in sources]
    return nbformat.v4.new_notebook(cells=cells)


def test_the_tour(open_notebook):
    notebook = open_notebook("tour", nbformat.read(TOUR, 4))
    notebook.run_all()
    notebook.look_in_both_themes()


def test_every_display_also_in_a_notebook_that_is_not_trusted(open_notebook, lab):
    notebook = open_notebook("displays", notebook_of(*CELLS.values()))
    notebook.run_all()
    displays = notebook.page.locator(DISPLAYS)
    expect(displays).to_have_count(len(CELLS) + 1)
    strings = displays.nth(list(CELLS).index("strings"))
    expect(strings).to_contain_text("<img src=x onerror=alert(1)>")
    expect(strings).to_contain_text("$a^2$ and $b$")
    notebook.look_in_both_themes()
    notebook.menu("File", "Save Notebook")
    expect(notebook.page.locator("#jp-main-statusbar")).to_contain_text("Saving completed")
    saved = nbformat.read(lab[0] / "displays.ipynb", 4)
    saved.cells[0].source += "  # changed elsewhere, so its outputs are sanitised"
    notebook = open_notebook("untrusted", saved)
    expect(displays).to_have_count(len(CELLS) + 1)
    notebook.look_in_both_themes()


def test_interrupt_go_on_and_restart(open_notebook):
    notebook = open_notebook("interrupt", notebook_of(""))
    output = notebook.type_and_run(dedent(CELLS["device"]) + ".pids")
    expect(output).to_contain_text(re.compile(r"\(\d+, \d+, \d+\)"))
    pids = re.search(r"\(.*\)", output.inner_text())[0]
    output = notebook.type_and_run("device.run(lambda: (print('working'), time.sleep(600)))")
    expect(output).to_contain_text("[cpu:2] working")
    notebook.page.get_by_title("Interrupt the kernel").first.click()
    expect(output).to_contain_text("KeyboardInterrupt")
    output = notebook.type_and_run("print(device.pids, device.gather(x).shape)")
    expect(output).to_contain_text(f"{pids} (2000, 64)")
    notebook.page.screenshot(path=PICTURES / "interrupt.png")
    notebook.menu("Kernel", "Restart Kernel…")
    notebook.page.locator(".jp-Dialog .jp-mod-accept").click()
    assert_ended(list(map(int, re.findall(r"\d+", pids))))
