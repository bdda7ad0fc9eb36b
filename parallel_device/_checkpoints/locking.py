"""One save to a folder at a time."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from parallel_device._checkpoints.folder import Folder
from pdev_core.base.errors import CheckpointError
from pdev_core.runtime.system import linux

_thread_locks: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_thread_locks_guard = threading.RLock()
_held: set[str] = set()


@contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """Keep out other threads, and on a local disk other processes. It ends with its holder."""
    key = os.path.realpath(folder.url()) if folder.is_local else folder.url()
    with _thread_locks_guard:
        lock = _thread_locks.setdefault(key, threading.RLock())
    with lock, ExitStack() as stack:
        if key in _held:
            raise CheckpointError(
                f"cannot save to {folder.url()} inside another save to it, as from a signal "
                "handler. Set a flag there, and save when the running save has returned."
            )
        stack.callback(_held.discard, key)
        _held.add(key)
        if folder.is_local:
            with suppress(OSError):  # some network filesystems have no locks
                descriptor = stack.enter_context(folder.descriptor())
                linux.flock(descriptor, "EX")
                # Closing is not enough if a forked child has the descriptor too.
                stack.callback(linux.flock, descriptor, "UN")
        yield
