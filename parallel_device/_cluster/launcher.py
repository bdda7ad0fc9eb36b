"""Starting a server with `mpiexec`, and ending it."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress

from parallel_device._cluster.contact import ANNOUNCEMENT, Contact
from pdev_core.base.errors import ClusterError
from pdev_core.runtime.caller.process import exit_text

START_SECONDS = 120.0
_END_SECONDS = 4.0

# MPICH's launcher lists wait statuses by host. Open MPI's reports the first rank to fail.
_STATUSES = re.compile(r"Exit codes: (.*)")
_SIGNAL = re.compile(r"exited on signal (\d+)")
_OPEN_MPI = re.compile(rb"\((?:Open MPI|OpenRTE)\) (\d+)")
# What a rank on another host needs to find the same programs and libraries.
_FORWARDED = re.compile(r"(LD_LIBRARY_|PYTHON)?PATH|(MPI4PY|PDEV)_\w+")


def _find_mpiexec() -> str:
    # Beside this Python first: an environment's MPI is the one that its mpi4py loads.
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join(folders))
    if mpiexec is None or importlib.util.find_spec("mpi4py") is None:
        raise ClusterError(
            f"a cluster needs {'mpi4py' if mpiexec else 'mpiexec'}, which was not found. Run `pip "
            "install 'parallel-device[mpi]'`, and load your site's MPI or `pip install mpich`."
        )
    return mpiexec


def _is_elsewhere(host: str) -> bool:
    with suppress(OSError), socket.socket() as probe:
        probe.bind((host.partition(":")[0], 0))
        return False
    return True


def _open_mpi_options(given: tuple[str, ...]) -> list[str]:
    """Options that make Open MPI start ranks as MPICH does. It refuses any given twice."""
    options = [["--oversubscribe"], ["--bind-to", "none"], ["--allow-run-as-root"]]
    named = {word.lstrip("-").partition("=")[0] for word in given}
    options = [option for option in options if option[0].lstrip("-") not in named]
    options += [["-x", name] for name in os.environ if _FORWARDED.fullmatch(name)]
    return [word for option in options for word in option]


def _command(count: int, hosts: tuple[str, ...], given: tuple[str, ...]) -> list[str]:
    mpiexec, options = _find_mpiexec(), list(given)
    if os.path.exists(os.path.join(os.path.dirname(os.path.realpath(mpiexec)), "hydra_pmi_proxy")):
        options.append("-print-all-exitcodes")  # its summary may be of a rank that it killed itself
    elif found := _OPEN_MPI.search(_version_text(mpiexec)):
        options += _open_mpi_options(given)
        if int(found[1]) < 5:  # It puts rank 0 on this machine, wherever that is in the list.
            hosts = tuple(sorted(hosts, key=_is_elsewhere))
    options += ["-host", ",".join(hosts)] if hosts else []
    serve = [sys.executable, "-m", "parallel_device", "serve", "--launched"]
    first = hosts[0].partition(":")[0] if hosts else "localhost"
    if first not in ("localhost", "127.0.0.1", socket.gethostname()):
        serve += ["--host", "0.0.0.0", "--first-host", first]
    return [mpiexec, *options, "-n", str(count), *serve]


def _version_text(mpiexec: str) -> bytes:
    with suppress(subprocess.TimeoutExpired):
        return subprocess.run([mpiexec, "--version"], capture_output=True, timeout=10).stdout
    return b""


class Launcher:
    def __init__(self, count: int, hosts: tuple[str, ...], options: tuple[str, ...]) -> None:
        self._hosts = hosts
        self._contact: Contact | None = None
        self._answered = threading.Event()
        self._log: deque[str] = deque(maxlen=40)
        self._process = subprocess.Popen(
            _command(count, hosts, options),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # out of the reach of the caller's Ctrl-C
        )
        self._reader = threading.Thread(target=self._read, name="pdev-launcher", daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                _, announced, contact = line.partition(ANNOUNCEMENT)
                if announced:
                    self._contact = Contact.from_json(contact)
                    self._answered.set()
                else:
                    self._log.append(line)
        self._process.wait()
        self._answered.set()

    def contact(self) -> Contact:
        if not self._answered.wait(START_SECONDS):
            raise self.failure(f"has started no server in {START_SECONDS:g} s")
        if self._contact is None:
            raise self.failure(exit_text(self._process.returncode))
        return self._contact

    def failure(self, what: str) -> ClusterError:
        self.end(0.5)
        advice = (
            " Check that each host can be reached without a password, and has this environment at "
            f"{sys.prefix}."
        )
        return ClusterError(
            f"mpiexec {what}.{advice if self._hosts else ''} It said:\n{''.join(self._log).strip()}"
        )

    def how_a_rank_ended(self) -> str | None:
        self._reader.join(2)
        if self._process.returncode is None:
            return None
        log = "".join(self._log)
        if found := _STATUSES.search(log):
            statuses = map(int, re.findall(r"\d+", re.sub(r"\[.*?\]", " ", found[1])))
            # The others get SIGKILL, and a rank that just leaves with code 0 is listed as 1.
            cause = next(
                (one for one in statuses if one not in (0, signal.SIGKILL)), signal.SIGKILL
            )
            return "ended" if cause == 1 else exit_text(os.waitstatus_to_exitcode(cause))
        found, code = _SIGNAL.search(log), self._process.returncode
        # Open MPI may say nothing, and then ends as a shell does: with 128 more than the signal.
        return exit_text(-int(found[1]) if found else 128 - code if 128 < code < 160 else code)

    def end(self, patience: float = _END_SECONDS) -> None:
        """The server ends by itself once its caller has gone. This makes sure."""
        for insist in (self._process.terminate, self._process.kill):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
            insist()
            patience = _END_SECONDS
        self._reader.join(1)
