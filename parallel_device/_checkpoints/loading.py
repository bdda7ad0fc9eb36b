"""`load` and `restore`. Both check all that they can, then read, and only then assign."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._checkpoints import finding, manifest, reading
from parallel_device._checkpoints.checksums import CheckedReader, check_sizes
from parallel_device._checkpoints.fitting import Mismatch, Wanted
from parallel_device._checkpoints.folder import Folder, PathLike
from parallel_device._checkpoints.jobs import refuse_while_tracing
from parallel_device._checkpoints.manifest import Stored
from parallel_device._checkpoints.trees import children, describe, leaves
from pdev_core.base.errors import CheckpointError
from pdev_core.base.texts import listed
from pdev_core.base.trees import Path, containers, is_array_list
from pdev_core.eager.devices import default_device, on_device
from pdev_core.eager.dispatch import synchronize
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.eager.tensor import wrap
from pdev_core.eager.transfer.upload import upload
from pdev_core.eager.variable import Variable
from pdev_core.model.devices import Device
from pdev_core.numpy_api.random import Generator
from pdev_core.ops.random import streams
from pdev_core.runtime.system.interrupts import shield


def _as_axis(reshard: Any) -> int | None:
    if reshard is None or (hasattr(reshard, "__index__") and not isinstance(reshard, bool)):
        return reshard if reshard is None else operator.index(reshard)
    raise Mismatch(f"reshard has {reshard!r:.60} here. Give an axis, such as 0, or None")


def _axes_for(saved: dict[Any, Any], reshard: Any) -> dict[Any, Any]:
    """`reshard` for each of a container's items. One axis, or None, stands for all below it."""
    axes = dict(enumerate(reshard)) if isinstance(reshard, list) else children(reshard)
    if axes is None:
        return dict.fromkeys(saved, _as_axis(reshard))
    if isinstance(reshard, tuple) and len(axes) == len(saved) and not axes.keys() & saved.keys():
        return dict(zip(saved, reshard))  # for a named tuple, which was saved by its fields
    if unknown := [key for key in axes if key not in saved]:
        raise Mismatch(f"reshard names {listed(unknown)}, and the keys are {listed(list(saved))}")
    return {key: axes.get(key) for key in saved}


def _is_stateful(leaf: Any) -> bool:
    return isinstance(leaf, (Variable, Generator, np.random.Generator))


def _holds_state(tree: Any) -> bool:
    return any(_is_stateful(leaf) for _, leaf in leaves(tree))


def _has_grown(saved: Any, template: Any) -> bool:
    """A list with nothing to assign into, such as a log, need not have the length that it had."""
    are_lists = isinstance(saved, list) and isinstance(template, list)
    return are_lists and len(saved) != len(template) and not _holds_state(template)


def _other_kind(saved: str, template: Any) -> Mismatch:
    return Mismatch(
        f"{saved} was saved here, and the tree has a {type(template).__name__}. Put None there to "
        "get what was saved"
    )


Later = Callable[[], Any]


class _Load:
    def __init__(self, folder: Folder, device: Device) -> None:
        refuse_while_tracing("loaded")
        self._folder, self._device = finding.our_checkpoint(folder), device
        self._manifest = manifest.read(self._folder)
        check_sizes(self._folder, self._manifest.files.values())
        self._reader = CheckedReader(self._folder)
        self._planned: dict[tuple[Any, ...], Later] = {}
        self._wanted: defaultdict[Device, list[Wanted]] = defaultdict(list)
        self._arrays: dict[Stored, Any] = {}
        self._assignments: list[Later] = []
        self._sources: dict[int, Stored] = {}  # by the id of what each is assigned to

    def run(self, template: Any, reshard: Any) -> Any:
        result = self._plan(self._manifest.tree, template, reshard, ())
        arrays = reading.read_parts(self._reader, self._arrays)  # each has one part
        self._arrays.update(zip(list(self._arrays), arrays))
        for device, wanted in self._wanted.items():
            reading.read_all(device, self._reader, wanted)
            synchronize(device)
        tree = result()
        with shield:  # Ctrl-C between two assignments would leave some old and some new
            for assign in self._assignments:
                assign()
        return tree

    def _plan(self, saved: Any, template: Any, reshard: Any, path: Path) -> Later:
        """A function that gives this subtree once all is read. A template of None fits any."""
        try:
            items = children(saved)
            if is_array_list(template) or _has_grown(saved, template):
                template = None
            if items is None:
                return self._plan_leaf(saved, template, reshard)
            # The version that saved it may have stored static fields too.
            items = {key: x for key, x in items.items() if key not in containers.settings(template)}
            like = saved if template is None else template
            templates = dict.fromkeys(items) if template is None else _matching(items, template)
            axes = _axes_for(items, reshard)
        except Mismatch as mismatch:
            where = f"{describe(path)} from {self._folder.url()}"
            raise CheckpointError(f"cannot load {where}: {mismatch}.") from None
        plans = {
            key: self._plan(items[key], child, axes[key], (*path, key))
            for key, child in templates.items()
        }
        return lambda: containers.rebuild(like, {key: plan() for key, plan in plans.items()})

    def _plan_leaf(self, saved: Any, template: Any, reshard: Any) -> Later:
        if children(template) is not None:
            # What was empty when it was saved, such as a log, may have been filled since.
            if not (saved is None or isinstance(saved, list)) or _holds_state(template):
                raise Mismatch(f"one value was saved here, and the tree has {_outline(template)}")
            template = None
        if isinstance(template, np.random.Generator):
            return self._plan_numpy_generator(saved, template)
        if not isinstance(saved, Stored):
            if _is_stateful(template):
                raise _other_kind(f"{saved!r:.60}", template)
            return lambda: saved
        axis = _as_axis(reshard)
        target = template if _is_stateful(template) else None
        if target is not None and self._sources.setdefault(id(target), saved) is not saved:
            raise Mismatch(
                f"this {type(target).__name__} is in the tree twice, and two separate values were "
                "saved. Put None in place of the one that it should not take"
            )
        device = template.device if isinstance(template, ON_DEVICES) else self._device
        key = (saved, axis, id(target), device)
        if key not in self._planned:
            self._planned[key] = self._plan_stored(saved, target, device, axis)
        return self._planned[key]

    def _plan_numpy_generator(self, saved: Any, template: np.random.Generator) -> Later:
        bits = template.bit_generator
        if type(getattr(saved, "bit_generator", None)) is not type(bits):
            raise Mismatch(
                f"the tree has a NumPy generator of {type(bits).__name__}, and something else was "
                "saved. Use pdev.load to see what"
            )
        # Nothing else replaces the seed sequence, by which `spawn` gives children not seen before.
        state = saved.bit_generator.state, saved.bit_generator.seed_seq
        self._assignments.append(lambda: bits.__setstate__(state))
        return lambda: template

    def _plan_stored(self, saved: Stored, target: Any, device: Device, axis: int | None) -> Later:
        if target is None and saved.type == "array":
            self._arrays[saved] = None
            return lambda: self._arrays[saved]
        if target is not None and (saved.type == "generator") != isinstance(target, Generator):
            raise _other_kind("an array" if saved.type == "array" else f"a {saved.type}", target)
        if saved.type == "generator":
            return self._plan_generator(saved, target, axis is not None)
        device._check_open()
        wanted = Wanted(saved, device, axis, target)
        self._wanted[device].append(wanted)
        if target is None:
            return lambda: wanted.result
        self._assignments.append(lambda: target.assign(wanted.result))
        return lambda: target

    def _plan_generator(self, saved: Stored, target: Generator | None, reshard: bool) -> Later:
        device = self._device if target is None else target._state.device
        device._check_open()
        per_device = saved.per_device if target is None else not target._state.replicated
        count = device._group.size if per_device else 1
        if count != len(saved.parts) and not reshard:
            raise Mismatch(
                f"the generator was saved with {len(saved.parts)} streams, and needs {count} on "
                f"{device}. With reshard=0, each device goes on with the stream of its number, or "
                "starts a new one"
            )
        states = streams.for_devices(reading.read_parts(self._reader, [saved]), count)
        state = wrap(upload(device, states, saved.dtype, not per_device))
        self._wanted.setdefault(device, [])  # so that it has arrived before any assignment
        if target is None:
            with on_device(device):
                generator = Generator._from_state(state)
            return lambda: generator
        self._assignments.append(lambda: target._state.assign(state))
        return lambda: target


def _outline(node: Any) -> str:
    items = children(node)
    return f"a {type(node).__name__}" + (f" with keys {listed(list(items))}" if items else "")


def _matching(saved: dict[Any, Any], template: Any) -> dict[Any, Any]:
    items = children(template)
    if items is None:
        raise Mismatch(
            f"{_outline(saved)} was saved here, and the tree has {_outline(template)}. Give the "
            "tree the saved structure, or put None there to get what was saved"
        )
    faults = []
    if absent := [key for key in items if key not in saved]:
        faults.append(f"the checkpoint has no {listed(absent)}")
    if extra := [key for key in saved if key not in items]:
        faults.append(f"the tree has no {listed(extra)}")
    if faults:
        raise Mismatch(
            f"{', and '.join(faults)}. Give the tree the keys that were saved, or use pdev.load "
            "and assign what you need"
        )
    return items


def load(path: PathLike, device: str | Device | None = None, reshard: Any = None) -> Any:
    """The saved tree, with its tensors on `device`, or else where the scope says.

    A per-device tensor needs as many devices as it was saved from, or `reshard`: the axis along
    which to join and split it, or a tree of axes with None for a leaf that is not resharded.
    """
    return _Load(Folder.at(path), default_device(device)).run(None, reshard)


def restore_from(folder: Folder, tree: Any, reshard: Any) -> Any:
    return _Load(folder, default_device()).run(tree, reshard)


def restore(path: PathLike, tree: Any, reshard: Any = None) -> Any:
    """Assign a checkpoint into the tree's variables and generators: all of them, or none.

    Returns the tree with its other leaves as they were saved. `reshard` is as for `load`.
    """
    return restore_from(Folder.at(path), tree, reshard)
