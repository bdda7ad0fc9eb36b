"""Find the user's line behind a call into the library."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, ModuleType
from typing import Any

from pdev_core.base import filters

# A file, a line, the op whose gradient is being taken if any, and the warnings filters' number.
Site = tuple[str, int, str, int]
NO_SITE: Site = ("", 0, "", 0)
# The globals of generated code have the site of each line under this name.
LINE_SITES = "__sites__"

OWN_PACKAGES = frozenset(["parallel_device", "pdev_collectives", "pdev_core"])
_PACKAGES = OWN_PACKAGES | {"numpy", "contextlib"}
_is_library: dict[str, bool] = {}
_modules: dict[str, str] = {}  # The name of each file's module, which warnings filters go by.
_shown: dict[str, dict[Any, Any]] = {}  # For each file, the warnings that are not to be repeated.
# Set while the library runs ops on behalf of an earlier line, as a backward pass does.
blamed: ContextVar[tuple[str, int, str] | None] = ContextVar("blamed", default=None)
_running: ContextVar[Site | None] = ContextVar("running", default=None)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    """Whether a frame runs our code, or the NumPy code that dispatches to it."""
    return package_of(frame) in _PACKAGES


def knows_the_library(frame: FrameType) -> bool:
    """Whether a frame's module is ours, or has imported the package or one of its classes."""
    for x in list(frame.f_globals.values()):
        if type(x) is ModuleType and x.__name__ == "parallel_device":
            return True
        if type(x) is type and str(x.__module__).partition(".")[0] in OWN_PACKAGES:
            return True
    return package_of(frame) in OWN_PACKAGES


def user_site(skip: int = 1) -> Site:
    """The innermost user's line. The nearest `skip` callers are known to be the library's."""
    if (earlier := blamed.get()) is not None:
        return *earlier, filters.current()
    frame = sys._getframe(skip)
    while True:
        filename = frame.f_code.co_filename
        try:
            inside = _is_library[filename]
        except KeyError:
            inside = _is_library[filename] = is_library(frame) and os.path.isabs(filename)
            _modules[filename] = str(frame.f_globals.get("__name__"))
        if not inside or frame.f_back is None:
            return filename, frame.f_lineno, "", filters.current()
        frame = frame.f_back


@contextmanager
def blaming(site: Site | None) -> Iterator[None]:
    """Take the ops in this block to be from that line, or with None from their own."""
    token = blamed.set(site[:3] if site and site[1] else None)
    try:
        yield
    finally:
        blamed.reset(token)


def frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


@contextmanager
def running_at(site: Site) -> Iterator[None]:
    """Name the op of a plan whose line of generated code stands for several."""
    token = _running.set(site)
    try:
        yield
    finally:
        _running.reset(token)


def site_in_plan() -> Site | None:
    """The line of the op that a plan is running, if one is."""
    if (known := _running.get()) is not None:
        return known if known[1] else None
    for frame in frames():
        if LINE_SITES in frame.f_globals:
            site: Site = frame.f_globals[LINE_SITES][frame.f_lineno - 1]
            return site if site[1] else None
    return None


def ipython_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def cell_name(filename: str) -> str | None:
    """`Cell In[3]`, if this is the file that IPython made up for a cell."""
    shell = ipython_shell()
    label = shell and shell.compile.format_code_name(filename)
    return " ".join(label) if label else None


def site_text(site: Site | tuple[str, int], short: bool = False) -> str:
    filename, line = site[:2]
    if cell := cell_name(filename):
        return f"{cell.removeprefix('Cell ')}:{line}" if short else f"{cell}, line {line}"
    return f"{os.path.basename(filename) if short else filename}:{line}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line."""
    if blamed.get() is not None or site_in_plan() is not None:
        return warn_for_op(message, category)
    frame, level = sys._getframe(), 1
    while is_library(frame) and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_for_op(message: str, category: type[Warning]) -> None:
    """Warn from inside a kernel."""
    site = site_in_plan() or user_site()
    warn_at(category(with_gradient(message, site)), site)


def with_gradient(text: str, site: Site) -> str:
    return f"{text}, in the gradient of {site[2]}" if site[2] else text


def warn_at(
    warning: Warning, site: Site, module: str | None = None, outer_filters: int = 0
) -> None:
    """Give a warning as if that line had raised it, under the filters that it ran with."""
    filename, line, _, own_filters = site
    module = module or _modules.get(filename, filename)
    action = filters.past_action((own_filters, outer_filters), warning, module, line)
    if action is None:
        registry = _shown.setdefault(filename, {})
        warnings.warn_explicit(warning, type(warning), filename, line, module, registry)
    elif action == "error":
        raise warning
    elif action != "ignore":
        warnings.showwarning(warning, type(warning), filename, line)


def forget_shown() -> None:
    _shown.clear()
