"""`%autoreload`: what it reloads in the caller is reloaded on the workers."""

from __future__ import annotations

import functools
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pdev_core.base.sites import OWN_PACKAGES
from pdev_core.runtime.caller import watching
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.protocol import REQUEST, plain_code
from pdev_core.runtime.worker.imports import note_reloaded_everywhere

_old_objects: dict[Any, Any] = {}


def _reload(names: list[str]) -> None:
    """On a worker. As in the caller, functions, classes and their objects change in place."""
    for name in filter(sys.modules.__contains__, names):
        try:
            autoreload = importlib.import_module("IPython.extensions.autoreload")
            autoreload.superreload(sys.modules[name], importlib.reload, _old_objects)
        except BaseException:
            print(f"autoreload of {name} failed: {traceback.format_exc(-1)}", file=sys.stderr)


_RELOAD = plain_code("autoreload", REQUEST, _reload)


def _forget_traces() -> None:
    """Any traced function may have called what changed."""
    if tracing := sys.modules.get("pdev_core.tracing.calls.cache"):
        for function in [x for x in gc.get_objects() if issubclass(type(x), tracing.TraceCache)]:
            function._forget_traces()


def _check(reloader: Any, check: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    before = dict(reloader.modules_mtimes)
    check(*args, **kwargs)
    names = [
        name
        for name, mtime in reloader.modules_mtimes.items()
        if before.get(name, mtime) != mtime
        and name.partition(".")[0] not in OWN_PACKAGES
        and sys.modules[name].__file__ not in reloader.failed
    ]
    for name in names:
        # Python takes its bytecode for current after an edit in the same second of the same size.
        with suppress(OSError):
            os.remove(getattr(sys.modules[name], "__cached__", None) or "")
    if names:
        _forget_traces()
        note_reloaded_everywhere(names)
        controller.forget(controller.ping(watching.living_workers(), _RELOAD, [names]))


def follow_autoreload(shell: Any) -> None:
    """The extension has no event of its own, and may be loaded at any time."""
    magics = shell.magics_manager.registry.get("AutoreloadMagics")
    reloader: Any = getattr(magics, "_reloader", None)
    if reloader is not None and "check" not in vars(reloader):
        reloader.check = functools.partial(_check, reloader, reloader.check)
