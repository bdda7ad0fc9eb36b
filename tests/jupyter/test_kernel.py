"""What a notebook's user sees, in a real kernel."""

import os

import psutil
import pytest
from kernel_tools import Kernel, Page

from helpers import assert_ended

SETUP = """
    import os, time, warnings
    import numpy as np
    import parallel_device as pdev
    device = pdev.ParallelDevice(2)
    x = device.shard(np.arange(12.0).reshape(4, 3))
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("notebook"))
    try:
        kernel.run(SETUP)
        yield kernel
    finally:
        kernel.close()


def test_output_lands_in_its_cell(kernel):
    first = kernel.run("device.run(lambda: print('from', pdev.device_id(), end=''))")
    assert sorted(first.stdout.splitlines()) == ["[cpu:0] from 0", "[cpu:1] from 1"]
    second = kernel.run("""
        def slowly(a):
            time.sleep(0.1)
            os.write(2, b"from a kernel\\n")
            return a
        y = pdev.register_op("slowly", slowly)(x)
    """)
    assert second.stderr.count("from a kernel") == 2
    third = kernel.run("device.synchronize()")
    assert (third.stdout, third.stderr) == ("", "")


def test_a_warning_lands_in_its_cell_each_time_though_nothing_is_read(kernel):
    for _ in range(2):
        cell = kernel.run("y = np.log(x)")
        assert "divide by zero encountered in log (on cpu:0)" in cell.stderr
        assert "y = np.log(x)" in cell.stderr
    assert kernel.run("device.synchronize()").stderr == ""


def test_work_that_outlasts_its_cell_still_reports_there(kernel):
    slow = kernel.start("""
        def late(a):
            print("begun", flush=True)
            while not os.path.exists("go"):
                time.sleep(0.005)
            print("late words")
            warnings.warn("late warning")
            time.sleep(0.05)
            return a
        y = pdev.register_op("late", late)(x)
    """)
    kernel.wait_until(lambda: slow.is_done)
    assert "busy" in Page(kernel.run("device").data["text/html"]).text
    later = kernel.run("open('go', 'w').close(); device.synchronize()")
    kernel.wait_until(lambda: slow.stdout.count("late words") == 2 and slow.stderr)
    assert "late warning" in slow.stderr
    assert (later.stdout, later.stderr) == ("", "")


def test_a_traceback_has_the_users_code_and_not_the_librarys(kernel):
    kernel.run("def inner(a):\n    return 1 / pdev.device_id()")
    text = kernel.run("device.run(lambda a: inner(a), x)", "ZeroDivisionError").traceback
    assert text.index("in <lambda>") < text.index("in inner") < text.index("1 / pdev.device_id()")
    assert "Raised on cpu:0 by run, at Cell In[" in text
    others = [kernel.run("float(x)", "DivergenceError"), kernel.run("x @ x", "ValueError")]
    for traceback in [text, *[cell.traceback for cell in others]]:
        assert "----> 1" in traceback
        assert ".py" not in traceback


def test_other_tracebacks_are_left_whole(kernel):
    assert "_linalg.py" in kernel.run("np.linalg.inv(np.zeros((2, 2)))", "LinAlgError").traceback


def test_a_failure_is_announced_in_its_cell_and_spares_the_next(kernel):
    cell = kernel.run("bad = x[device.pack([0, 9])]")
    assert "IndexError" in cell.stderr and "cpu:1" in cell.stderr
    assert kernel.run("device.unpack(x[device.pack([0, 1])])").stderr == ""
    assert (
        "bad = x[device.pack([0, 9])]" in kernel.run("device.unpack(bad)", "IndexError").traceback
    )
    assert "out of bounds" in Page(kernel.run("bad").data["text/html"]).text


@pytest.mark.parametrize("shown", ["bad", "print(bad)", "bad, bad", "device.gather(bad)"])
def test_an_error_is_shown_once_and_without_our_frames(kernel, shown):
    cell = kernel.start(f"bad = x[device.pack([9, 9])] * 2\n{shown}")
    kernel.wait_until(lambda: cell.is_done)
    text = cell.stdout + cell.stderr + cell.traceback + cell.data.get("text/html", "")
    assert text.count("out of bounds") == 1 and ".py" not in text, text
    assert kernel.run("device.synchronize()").stderr == ""


def test_a_progress_bar_stays_in_one_place(kernel):
    cell = kernel.run("_ = device.map(print, range(6), progress=True)")
    assert cell.stderr == "" and "%" not in cell.stdout
    assert "6/6" in cell.data["text/plain"]


def test_autoreload_reaches_the_workers(kernel):
    def write(factor):
        path = kernel.folder / "helper.py"
        path.write_text(
            f"def scale(a):\n    return a * {factor}\n"
            f"class Model:\n    def predict(self):\n        return {factor}\n"
        )
        moment = 1_700_000_000 + factor / 10  # in one second, which bytecode cannot tell apart
        os.utime(path, (moment, moment))

    write(2)
    kernel.run("""
        import sys
        sys.dont_write_bytecode = False
        import helper
        from helper import scale
        model = device.run(helper.Model)
        one = device.pack([1, 1])
        op, traced = pdev.register_op("scale", scale), pdev.function(lambda a: helper.scale(a))
        def results():
            got = device.run(scale, one), device.run(lambda m: m.predict(), model)
            return [int(t) for t in (*got, op(one), traced(one))]
    """)
    kernel.run("%load_ext autoreload\n%autoreload 2")
    assert kernel.value("results()") == [2] * 4
    write(3)
    assert kernel.value("results()") == [3] * 4
    kernel.run("%autoreload 0")
    write(4)
    assert kernel.value("results()") == [3] * 4
    assert kernel.value("%autoreload\nresults()") == [4] * 4


@pytest.mark.parametrize(
    "code",
    [
        "device.run(lambda: (print('begun'), time.sleep(60)))",
        "y = x + 1; print('begun', flush=True)\nwhile True: y = pdev.global_mean(y) + x",
    ],
    ids=["run", "ops"],
)
def test_an_interrupt_keeps_the_workers_and_their_tensors(kernel, code):
    pids = kernel.value("device.pids")
    cell = kernel.start(code)
    kernel.wait_until(lambda: "begun" in cell.stdout)
    kernel.manager.interrupt_kernel()
    kernel.wait_until(lambda: cell.is_done)
    assert cell.error == "KeyboardInterrupt"
    assert "pdev_core" not in cell.traceback
    assert kernel.value("device.pids, float(pdev.global_sum(x))") == (pids, 66)


def test_old_results_are_harmless(kernel):
    kernel.run("w = device.shard(np.zeros((4, 3)))")
    for code in ["w", "w.T", "w.reshape(-1)", "w[0]", "w + 1"]:
        kernel.run(code)
    assert kernel.value("w += 1; w[0] = 2; float(pdev.global_sum(w))") == 18
    kernel.run("extra = pdev.ParallelDevice(['cpu:7']); extra.replicate(5) + 1")
    kernel.run("extra")
    pids = kernel.value("extra.pids")
    kernel.run("extra.close()")
    assert_ended(pids)
    assert "closed" in kernel.run("Out").data["text/plain"]


def test_a_profile_names_cells(kernel):
    cell = kernel.run("with pdev.profile() as p:\n    y = np.tanh(x)\np")
    for text in (cell.data["text/plain"], Page(cell.data["text/html"]).text):
        assert "In[" in text and "y = np.tanh(x)" in text


def test_a_restart_leaves_no_worker(kernel):
    """It comes last, since it ends what the others share."""
    children = [child.pid for child in psutil.Process(kernel.value("os.getpid()")).children()]
    assert set(kernel.value("device.pids")) <= set(children)
    cell = kernel.start("device.run(lambda: (print('begun'), time.sleep(60)))")
    kernel.wait_until(lambda: "begun" in cell.stdout)
    kernel.manager.restart_kernel(now=True)
    assert_ended(children)
