"""Whatever state the cache of machine code is in, it costs time and nothing else."""

import numpy as np
import pytest

from pdev_core.fusion import cache, machine

IR = "define i64 @nest(ptr %a, ptr %b, ptr %c, ptr %d, i64 %e) {{ ret i64 {} }}"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "parallel-device"


def answer(number):
    function = machine.Function(IR.format(number))
    return function.call(0, 0, 0, 0, 0)


def plant(folder):
    """Put code that gives 2 under the key of code that gives 1."""
    answer(2)
    (other,) = folder.iterdir()
    answer(1)
    (path,) = set(folder.iterdir()) - {other}
    cache.write(path.name, cache.read(other.name))
    return path


def test_code_is_read_from_it(folder):
    plant(folder)
    assert answer(1) == 2


@pytest.mark.parametrize("what", ["folder", "file"])
def test_nothing_is_read_that_others_could_write(folder, what):
    path = plant(folder)
    (folder if what == "folder" else path).chmod(0o770)
    assert answer(1) == 1


def test_a_damaged_file_is_replaced(folder):
    answer(5)
    (path,) = folder.iterdir()
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for place in rng.integers(len(whole), size=5):
        for damaged in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :],
        ):
            path.write_bytes(damaged)
            assert answer(5) == 5
            assert path.read_bytes() == whole


def test_it_need_not_be_writable(folder):
    folder.write_text("A file is in the folder's place.")
    assert answer(3) == 3


def test_it_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_FILES", 8)
    assert [answer(number) for number in range(30)] == list(range(30))
    assert 1 < len(list(folder.iterdir())) <= 8
