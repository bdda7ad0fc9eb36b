"""Find the user's line behind a call into the library."""

import os
import sys
import warnings
from types import FrameType
from typing import Any

Site = tuple[str, int]  # A file and a line.
NO_SITE: Site = ("", 0)

OWN_PACKAGES = frozenset(["parallel_device", "pdev_collectives", "pdev_core"])
_PACKAGES = OWN_PACKAGES | {"numpy", "contextlib"}
_is_library: dict[str, bool] = {}


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    """Whether a frame runs our code, or the NumPy code that dispatches to it."""
    return package_of(frame) in _PACKAGES


def user_site(skip: int = 1) -> Site:
    """The innermost user's line. The nearest `skip` callers are known to be the library's."""
    frame = sys._getframe(skip)
    while True:
        filename = frame.f_code.co_filename
        try:
            inside = _is_library[filename]
        except KeyError:
            inside = _is_library[filename] = is_library(frame) and os.path.isabs(filename)
        if not inside or frame.f_back is None:
            return filename, frame.f_lineno
        frame = frame.f_back


def ipython_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def cell_name(filename: str) -> str | None:
    """`Cell In[3]`, if this is the file that IPython made up for a cell."""
    shell = ipython_shell()
    label = shell and shell.compile.format_code_name(filename)
    return " ".join(label) if label else None


def site_text(site: Site, short: bool = False) -> str:
    filename, line = site
    if cell := cell_name(filename):
        return f"{cell.removeprefix('Cell ')}:{line}" if short else f"{cell}, line {line}"
    return f"{os.path.basename(filename) if short else filename}:{line}"


def warn(message: str) -> None:
    """Warn at the user's line."""
    frame, level = sys._getframe(), 1
    while is_library(frame) and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
