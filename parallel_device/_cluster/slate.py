"""A server's ranks outlive their callers, and each caller finds them as new."""

from __future__ import annotations

import gc
import os
import sys
import sysconfig

from pdev_core.runtime.worker import here, startup


def _is_installed(module: object) -> bool:
    """Compiled modules count, since they cannot be loaded twice."""
    path = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(path, str):
        return False
    in_python = path.startswith(os.path.join(sysconfig.get_path("stdlib"), ""))
    return in_python or "-packages/" in path or not path.endswith(".py")


class Slate:
    """What a rank was like before its first caller, and is again before each later one."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._directory = os.getcwd()
        self._packages = {name.partition(".")[0] for name in sys.modules}

    def wipe(self) -> None:
        # The user may edit their own modules before they connect again.
        kept = self._packages | {
            name.partition(".")[0]
            for name, module in list(sys.modules.items())
            if _is_installed(module)
        }
        for name in [name for name in sys.modules if name.partition(".")[0] not in kept]:
            del sys.modules[name]
        sys.path[:] = here.own_path
        if os.access(self._directory, os.X_OK):
            os.chdir(self._directory)
        startup.set_threads(self._threads)
        gc.collect()
