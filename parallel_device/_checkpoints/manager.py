"""`CheckpointManager`."""

from __future__ import annotations

from typing import Any

from parallel_device._checkpoints import commits, manifest
from parallel_device._checkpoints.finding import step_folder, step_numbers
from parallel_device._checkpoints.folder import Folder, PathLike
from parallel_device._checkpoints.jobs import refuse_while_tracing
from parallel_device._checkpoints.loading import restore_from
from parallel_device._checkpoints.saving import save_in
from pdev_core.base.arguments import integer
from pdev_core.base.errors import CheckpointError
from pdev_core.base.sites import warn


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value}")
    if (number := integer(name, value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


class CheckpointManager:
    """Numbered checkpoints in one directory, of which the `keep` highest stay (all, for None)."""

    def __init__(self, directory: PathLike, keep: int | None = 5) -> None:
        self._keep = None if keep is None else _whole_number("keep", keep, 1)
        self._folder = Folder.at(directory)

    def __repr__(self) -> str:
        return f"CheckpointManager({self._folder.url()!r}, keep={self._keep})"

    @property
    def steps(self) -> list[int]:
        """The steps that have a whole checkpoint, from the lowest."""
        found = step_numbers(self._folder)
        return [step for step in found if manifest.exists(step_folder(self._folder, step))]

    @property
    def latest_step(self) -> int | None:
        """The highest of `steps`, or None."""
        return max(self.steps, default=None)

    def save(self, step: int, tree: Any) -> None:
        """Save `tree` as this step, and then remove the checkpoints that are no longer kept."""
        step = _whole_number("step", step, 0)
        refuse_while_tracing("saved")
        self._folder.create()
        with commits.locked(self._folder):
            steps = self.steps
            self._remove(set(step_numbers(self._folder)) - set(steps), whole=False)
            save_in(step_folder(self._folder, step), tree)
            surplus = set(sorted({*steps, step})[: -self._keep]) if self._keep else set()
            self._remove(surplus - {step}, whole=True)
        if step in surplus:
            warn(
                f"{self._folder.url()} keeps its {self._keep} highest steps, up to {steps[-1]}, so "
                f"the next save will remove step {step}. For a new run, or one that has gone back, "
                "use a new directory or remove the higher steps."
            )

    def _remove(self, steps: set[int], whole: bool) -> None:
        """Unless `whole`, only what a crash left: `pdev.save` may have been filling one."""
        for step in sorted(steps):
            folder = step_folder(self._folder, step)
            with commits.tidying():
                if folder.is_link() or folder.size("") is not None:
                    continue  # a checkpoint that lies elsewhere, or someone's file of that name
                with commits.locked(folder):
                    if whole or not manifest.exists(folder):
                        commits.remove(folder)
                        folder.remove_if_empty()

    def restore(self, tree: Any, step: int | None = None, reshard: Any = None) -> Any:
        """`pdev.restore` from this step, or from the latest."""
        steps = self.steps
        if not steps:
            raise CheckpointError(
                f"{self._folder.url()} has no checkpoints yet. On a first run, restore only "
                "`if manager.latest_step is not None`."
            )
        step = steps[-1] if step is None else _whole_number("step", step, 0)
        if step not in steps:
            raise CheckpointError(f"{self._folder.url()} has no step {step}. Choose from {steps}.")
        return restore_from(step_folder(self._folder, step), tree, reshard)
