"""The installed package, used from outside the checkout. Nothing here needs a network."""

import os
import shutil
import subprocess
import sysconfig
import zipfile
from importlib.metadata import distributions

import pytest

from helpers import ROOT, program, run_python

PACKAGES = ["parallel_device", "pdev_collectives", "pdev_core"]
PROGRAM = program(f"""
    import sys
    import core

    print("started")
    with pdev.ParallelDevice(2) as device:
        print(float(pdev.global_mean(device.shard(np.arange(12).reshape(3, 4)))), core.OWNER)
    for name in {PACKAGES}:
        print(sys.modules[name].__file__)
""")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder that holds the contents of the wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def check_runs(site, folder, *arguments, **options):
    (folder / "core.py").write_text("OWNER = 'user'\n")
    (folder / "collectives.py").write_text("raise ImportError('this module belongs to the user')\n")
    (folder / "script.py").write_text(PROGRAM)
    # -S skips the .pth file through which an editable install would supply the checkout.
    path = os.pathsep.join([str(site), *map(sysconfig.get_path, ["purelib", "platlib"])])
    environment = {**os.environ, "PYTHONPATH": path}
    done = run_python("-S", *arguments, cwd=folder, env=environment, **options)
    files = [str(site / name / "__init__.py") for name in PACKAGES]
    assert done.stdout.splitlines() == ["started", "5.5 user", *files]
    assert done.stderr == ""


@pytest.mark.parametrize(
    "arguments",
    [["script.py"], ["-m", "script"], ["-c", PROGRAM], ["-"]],
    ids=["script", "module", "command", "stdin"],
)
def test_the_wheel_runs_with_no_main_guard(installed, tmp_path, arguments):
    check_runs(installed, tmp_path, *arguments, input=PROGRAM)


def test_the_wheel_ships_three_typed_packages(installed):
    folders = [path for path in installed.iterdir() if path.suffix != ".dist-info"]
    assert sorted(path.name for path in folders) == PACKAGES
    assert all((path / "py.typed").is_file() for path in folders)


def test_metadata(installed):
    (distribution,) = distributions(path=[str(installed)])
    assert distribution.name == "parallel-device"
    assert "all" in distribution.metadata.get_all("Provides-Extra")
    required = " ".join(line for line in distribution.requires if "extra ==" not in line)
    assert "numpy" in required
    assert "multiprocess" in required
    assert "scikit-learn" not in required


def test_it_installs_from_a_git_url(tmp_path):
    repository, site = tmp_path / "repository", tmp_path / "site"
    for name in ("parallel_device", "collectives", "core"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    # Under a git hook these variables would point git at the real repository.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add the sources"]):
        subprocess.run([*git, *command], cwd=repository, env=environment, check=True)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    url = f"git+{repository.as_uri()}"
    run_python("-m", "pip", "install", *offline, "--target", site, url, env=environment)
    check_runs(site, tmp_path, "script.py")
