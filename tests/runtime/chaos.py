"""Inject random faults into training and a stencil, and check for hangs, wrong values and leaks.

The seed fixes which faults come, on which device and after what delay. Where in the program each
one lands is up to the scheduler.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import os
import random
import signal
import tempfile
import threading
import time
import warnings
from pathlib import Path

import fault_tools as tools
import numpy as np
import psutil

import parallel_device as pdev
from pdev_core.fusion import stretch

DEVICES = 3
TIMEOUT = 2
HANG_SECONDS = 60
LEAK_CHECK_INTERVAL = 100
# How much one process may grow after the first round of faults: pools and allocators keep a little.
ALLOWED_GROWTH = {"descriptors": 8, "threads": 2, "segments": 8, "megabytes": 96}


@contextlib.contextmanager
def raises(kind, *words):
    try:
        yield
    except kind as error:
        text = f"{error}\n{tools.notes(error)}"
        assert all(word in text for word in words), f"{words} are not all in: {text}"
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def compile_at_once():
    stretch.LOADING_WORK = stretch.COMPILING_WORK = stretch.PLANNING_WORK = 0


class Diffusion:
    """A global array, large enough to fuse. A step is one write, so it is never half done."""

    def __init__(self, device):
        self.device, self.start = device, np.random.default_rng(0).random((500, 220))
        self.traced = pdev.function(self.step)
        self.states = [self.start]
        for _ in range(6):
            self.states.append(self.step(self.states[-1].copy()))
        self.reset()

    def reset(self):
        self.device.run(compile_at_once)
        self.field, self.issued = self.device.distribute(self.start), 0

    @staticmethod
    def step(u):
        u[1:-1] = 0.5 * (u[2:] + u[:-2]) + np.tanh(u[1:-1] - u.mean())
        return u

    def issue(self, steps, traced=False):
        for _ in range(steps):
            self.issued += 1
            (self.traced if traced else self.step)(self.field)

    def diffuse_until_a_fault(self):
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            self.field, self.issued = self.device.distribute(self.start), 0
            self.issue(3)
            self.issue(3, traced=True)
            self.device.synchronize()

    def check(self, may_have_lost=0):
        """The mean is summed in parts, and so may be rounded in another way."""
        found = np.asarray(self.field)
        possible = self.states[max(self.issued - may_have_lost, 0) : self.issued + 1]
        assert any(np.allclose(found, x, rtol=0, atol=1e-11) for x in possible), "a torn field"
        self.field, self.issued = self.device.distribute(self.start), 0


class Chaos:
    """Each fault is a method that starts with steps in flight, and leaves the device working."""

    def __init__(self, device, seed):
        self.device = device
        self.rng = random.Random(seed)
        self.training, self.diffusion = tools.Training(device, seed), Diffusion(device)
        # One worker is never replaced, so that whatever it leaks adds up.
        self.elder = self.rng.randrange(DEVICES)
        self.shares = {
            self.exception: 14,
            self.failed_op: 12,
            self.mismatch: 22,
            self.captured_lock: 2,
            self.refused_allocation: 3,
            self.interrupted_function: 12,
            self.interrupted_steps: 10,
            self.interrupted_transfer: 5,
            self.interrupted_fusion: 10,
            self.failed_in_a_stretch: 8,
            self.death: 14,
            self.failed_start: 1,
            self.pause: 3,
            self.stop: 1,
            self.fork: 1,
        }

    def schedule(self, count):
        """Return `count` faults: one of each kind, and then a random draw."""
        kinds = list(self.shares)
        first = self.rng.sample(kinds, len(kinds))
        return (first + self.rng.choices(kinds, list(self.shares.values()), k=count))[:count]

    def inject(self, fault):
        pids = self.device.pids
        self.training.issue(self.rng.randint(1, 5))
        self.diffusion.issue(self.rng.randint(0, 3), traced=self.rng.random() < 0.3)
        fault()
        self.training.check()
        if self.device.pids != pids:  # A part of the field was lost.
            self.diffusion.reset()
        self.diffusion.check()
        tools.assert_works(self.device)

    def any_device(self):
        return self.rng.randrange(DEVICES)

    def victim(self):
        return self.rng.choice([index for index in range(DEVICES) if index != self.elder])

    def long_function(self):
        return self.rng.choice(
            [
                lambda: self.device.run(time.sleep, 60),
                lambda: self.device.run(tools.compute_for, 60),
                lambda: self.device.run(tools.reduce_forever, tools.SMALL),
                lambda: self.device.run(tools.reduce_forever, tools.LARGE),
                lambda: self.device.map(time.sleep, [0.02] * 1000),
            ]
        )

    def transfer(self):
        rows = np.arange(2.0 * tools.LARGE)
        assert np.array_equal(self.device.gather(self.device.shard(rows)), rows)

    def transfer_until_a_fault(self):
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            self.transfer()

    def interrupt(self, work):
        group = self.rng.random() < 0.5 and tools.leads_own_session()
        tools.interrupt(work, self.rng.uniform(0.005, 0.06), group)

    def exception(self):
        kind, make_error = self.rng.choice(
            [
                (KeyError, KeyError),
                (tools.UnpicklableError, tools.UnpicklableError),
                (tools.UnrebuildableError, lambda: tools.UnrebuildableError(row=1)),
                (pdev.Error, SystemExit),
            ]
        )
        index, size = self.any_device(), self.rng.choice([tools.SMALL, tools.LARGE])
        with raises(kind, f"cpu:{index}"):
            self.device.run(tools.raise_before_collective, index, make_error, size)

    def failed_op(self):
        index = self.any_device()
        rows = self.device.pack([np.ones((2, 2))] * DEVICES)
        picks = self.device.pack([[9 if other == index else 0] for other in range(DEVICES)])
        with raises(IndexError, f"cpu:{index}"):
            self.training.weights -= pdev.all_reduce(rows[picks])
            self.training.train(2)

    def mismatch(self):
        name = self.rng.choice(list(tools.MISMATCHES))
        with raises(pdev.CollectiveError, *tools.MISMATCHES[name][1]):
            tools.run_mismatch(self.device, name, self.any_device())

    def captured_lock(self):
        guard = threading.Lock()
        with raises(TypeError, "guard"):
            self.device.run(lambda: guard.locked())

    def refused_allocation(self):
        with raises(MemoryError):
            self.device.run(
                tools.raise_before_collective, self.any_device(), lambda: np.empty(2**57)
            )

    def interrupted_function(self):
        self.interrupt(self.long_function())

    def interrupted_steps(self):
        self.interrupt(self.training.train_until_a_fault)
        self.training.check(may_have_lost=1)

    def interrupted_transfer(self):
        self.interrupt(self.transfer_until_a_fault)

    def interrupted_fusion(self):
        self.diffusion.check()
        self.interrupt(self.diffusion.diffuse_until_a_fault)
        self.diffusion.check(may_have_lost=1)

    def failed_in_a_stretch(self):
        index, field = self.any_device(), self.diffusion.field
        powers = np.ones((len(field), 1), int)
        powers[sum(field.lengths[:index])] = -1
        with raises(ValueError, f"cpu:{index}", "power"):
            float(((field * 9).astype(int) ** powers + field).sum())

    def death(self):
        victim, how = self.victim(), self.rng.choice(list(tools.CAUSES))
        delay = self.rng.uniform(0, 0.05)
        training = self.training.train_until_a_fault
        work = self.rng.choice(
            [
                training,
                self.diffusion.diffuse_until_a_fault,
                self.long_function(),
                self.transfer_until_a_fault,
            ]
        )
        with (
            tools.within(delay + 2),
            raises(pdev.DeviceLostError, f"cpu:{victim}", tools.CAUSES[how]),
        ):
            tools.doom(self.device, victim, how, delay)
            work()
        self.training.recover()

    def failed_start(self):
        victim = self.victim()
        tools.kill(self.device, victim)
        with (
            tempfile.TemporaryDirectory() as folder,
            tools.at_startup(folder, "import os; os._exit(3)"),
            raises(pdev.DeviceLostError, f"cpu:{victim}"),
        ):
            self.device.restart()
            tools.assert_works(self.device)
        self.training.recover()

    def pause(self):
        with tools.stopped(self.device, self.any_device()) as worker:
            timer = threading.Timer(self.rng.uniform(0.01, 0.3), worker.resume)
            timer.start()
            self.training.train(3)
            timer.join()

    def stop(self):
        victim = self.victim()
        with tools.stopped(self.device, victim):
            with tools.within(TIMEOUT + 2), raises(TimeoutError, f"cpu:{victim}"):
                self.training.train(3)
            if self.rng.random() < 0.5:
                self.training.recover()

    def fork(self):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            status = 1
            try:
                with raises(pdev.Error, "fork"):
                    self.training.train(1)
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0, "the forked child got no error that names the fork"

    def usage_at_rest(self):
        """Measure after the same work each time, so that buffers made on demand are counted."""
        self.transfer()
        self.diffusion.issue(2)
        self.diffusion.issue(2, traced=True)
        self.diffusion.check()
        self.device.run(lambda: pdev.all_reduce(np.ones(tools.LARGE)).sum())
        gc.collect()
        self.device.run(gc.collect)
        self.device.synchronize()
        tools.wait_until(lambda: workers() == set(self.device.pids))
        return {"the caller": usage(os.getpid()), "the elder": usage(self.device.pids[self.elder])}


def workers():
    """Return the pids of all descendants, zombies included, except a resource tracker's."""
    pids = set()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if tools.has_ended(child) or "resource_tracker" not in " ".join(child.cmdline()):
                pids.add(child.pid)
    return pids


def usage(pid):
    process = psutil.Process(pid)
    mappings = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "segments": len({line.split()[4] for line in mappings if "memfd:" in line}),
        "megabytes": process.memory_info().rss >> 20,
    }


def check_growth(who, before, after):
    for name, allowed in ALLOWED_GROWTH.items():
        assert after[name] <= before[name] + allowed, (
            f"{who} leaks {name}: from {before[name]} to {after[name]}"
        )


def run(faults, seed):
    with contextlib.closing(pdev.ParallelDevice(DEVICES, timeout=TIMEOUT)) as device:
        chaos = Chaos(device, seed)
        tools.assert_works(device)
        elder_pid, baseline = device.pids[chaos.elder], None
        schedule = chaos.schedule(faults)
        for number, fault in enumerate(schedule, 1):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            try:
                chaos.inject(fault)
                assert device.pids[chaos.elder] == elder_pid, "a healthy worker was replaced"
            except BaseException as error:
                error.add_note(f"In fault {number} ({fault.__name__}) of seed {seed}.")
                raise
            if number in (len(chaos.shares), faults) or number % LEAK_CHECK_INTERVAL == 0:
                now = chaos.usage_at_rest()
                print(f"{number:5} faults, {chaos.training.checked} steps: {now}", flush=True)
                baseline = baseline or now
                for who in now:
                    check_growth(who, baseline[who], now[who])
        return collections.Counter(fault.__name__ for fault in schedule)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # A shell makes its background jobs ignore SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("error")

    start, before = time.monotonic(), usage(os.getpid())
    counts = run(options.faults, options.seed)
    gc.collect()
    tools.wait_until(lambda: not workers())
    check_growth("the caller, after close(),", before, usage(os.getpid()))
    faulthandler.cancel_dump_traceback_later()
    print(", ".join(f"{name} {count}" for name, count in counts.most_common()))
    print(f"Survived {options.faults} faults in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
