"""What a caller needs to reach a server, and the connection file that holds it.

A server keeps a lock on its file, which ends with it. So the next one can tell a live file from a
stale one, even on another machine, from which it could not reach the first.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO

import parallel_device
from pdev_core.base.errors import ClusterError
from pdev_core.runtime.system import linux

# Starts the line on which a server that `launch` started prints its contact.
ANNOUNCEMENT = "parallel-device contact: "


def versions() -> str:
    """What must be equal at both ends, since functions travel as bytecode."""
    python = ".".join(map(str, sys.version_info[:2]))
    return f"Python {python} with parallel-device {parallel_device.__version__}"


@dataclass(frozen=True)
class Contact:
    host: str
    port: int
    key: bytes = field(repr=False)

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def to_json(self) -> str:
        return json.dumps({"host": self.host, "port": self.port, "key": self.key.hex()})

    @classmethod
    def from_json(cls, text: str | bytes) -> Contact:
        fields = json.loads(text)
        if not (type(fields["host"]) is str and fields["port"] in range(1 << 16)):
            raise ValueError("no address")
        return cls(fields["host"], int(fields["port"]), bytes.fromhex(fields["key"]))

    @classmethod
    def read(cls, path: str) -> Contact:
        try:
            with open(path, "rb") as file:
                return cls.from_json(file.read(4096))
        except OSError as error:
            raise ClusterError(
                f"cannot read the connection file {path}: {error.strerror}. Start a server with "
                "`mpiexec -n 4 python -m parallel_device serve --connection-file FILE`; if it is "
                "still starting, pass wait=60 to pdev.connect."
            ) from None
        except (ValueError, KeyError, TypeError):
            raise ClusterError(
                f"{path} is not a connection file. Name the one that `python -m parallel_device "
                "serve --connection-file` writes."
            ) from None

    def publish(self, path: str) -> IO[str]:
        """The file appears whole, and nobody else can ever read it. It is live while it is open."""
        try:
            _check_replaceable(path)
            fd, draft = tempfile.mkstemp(dir=os.path.dirname(path))
            file = os.fdopen(fd, "w")
            print(self.to_json(), file=file, flush=True)
            with suppress(OSError):  # some network filesystems have no locks
                linux.flock(file, "SH")
            os.replace(draft, path)
            return file
        except OSError as error:
            raise ClusterError(
                f"cannot write the connection file {path}: {error.strerror}. Name a file in a "
                "folder that you can write to."
            ) from None

    def remove(self, path: str) -> None:
        with suppress(ClusterError, OSError):
            if Contact.read(path) == self:  # else a newer server has taken the name
                os.unlink(path)


def _check_replaceable(path: str) -> None:
    """Only an empty file, or that of a server that has ended, may be replaced."""
    if not os.path.exists(path) or (os.path.isfile(path) and not os.path.getsize(path)):
        return
    try:
        earlier = Contact.read(path)
    except ClusterError:
        raise ClusterError(
            f"{path} exists, and is not a connection file. Remove it, or name another."
        ) from None
    with suppress(OSError), open(path, "r+b") as file:
        try:
            linux.flock(file, "EX", "NB")
        except BlockingIOError:
            raise ClusterError(
                f"{path} belongs to a server that is still running, at {earlier.address}. Connect "
                "to that one, end it, or name another file."
            ) from None
