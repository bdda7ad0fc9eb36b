"""A worker imports what its caller would: from the same places, and anew after a reload."""

from __future__ import annotations

import importlib
import os
import pickle
import sys
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from pdev_core.base.shipping import ship
from pdev_core.base.sites import OWN_PACKAGES
from pdev_core.runtime.system import linux
from pdev_core.runtime.system.machine import working_directory
from pdev_core.runtime.worker import here

_imported: set[str] = set()  # The modules that the caller has had, and so a worker may have.
_noted_at = 0, 0  # The counts of imports and of modules when that set was last brought up to date.
_followed: set[bytes] = set()
_reloads: deque[tuple[str, bytes]] = deque(maxlen=64)  # Modules' names with tokens, oldest first.


class Imports(NamedTuple):
    path: list[str]
    directory: str | None
    reloads: list[tuple[str, bytes]]

    def follow(self) -> None:
        """On a worker."""
        path = self.path + [entry for entry in here.own_path if entry not in self.path]
        if path != sys.path:
            sys.path[:] = path
        if not here.own_path:
            # Follow the caller into a deleted one too, or relative paths would lead elsewhere.
            os.chdir(self.directory or linux.parents_directory())
        elif self.directory and os.access(self.directory, os.X_OK):  # A cluster may not have it.
            os.chdir(self.directory)
        for name, token in self.reloads:
            if token not in _followed and name in sys.modules:
                try:
                    importlib.reload(sys.modules[name])
                except Exception as error:  # Then the caller's reload most likely failed too.
                    print(f"reloading {name} failed: {error!r}", file=sys.stderr)
            _followed.add(token)


class _ReloadWatcher:
    """An import finder that finds nothing. Python asks it about each reload too."""

    count = 0  # It has been asked about this many imports.

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> None:
        cls.count += 1
        is_again = target is not None or (name in _imported and name not in sys.modules)
        if is_again and name.partition(".")[0] not in OWN_PACKAGES:
            _reloads.append((name, os.urandom(8)))


sys.meta_path.insert(0, _ReloadWatcher)


def callers_imports() -> Imports:
    global _noted_at
    # The count of modules alone would hide a new one after others have gone.
    if (now := (_ReloadWatcher.count, len(sys.modules))) != _noted_at:
        _imported.update(sys.modules)
        _noted_at = now
    return Imports(sys.path[:], working_directory(), list(_reloads))


def note_reloaded_everywhere(names: Collection[str]) -> None:
    for entry in [entry for entry in _reloads if entry[0] in names]:
        _reloads.remove(entry)


class _Shipped(NamedTuple):
    imports: Imports
    value: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, tuple(self)


def _load(imports: Imports, value: bytes) -> Any:
    if here.is_busy():
        imports.follow()
    return pickle.loads(value)


def ship_with_imports(value: Any) -> bytes:
    """A pickle of the user's code, which first sets a worker up to import it."""
    return pickle.dumps(_Shipped(callers_imports(), ship(value)))
