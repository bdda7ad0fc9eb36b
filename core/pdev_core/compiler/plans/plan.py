"""Building a plan, and running it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pdev_core.base.arrays import DType, Shape
from pdev_core.base.errstate import warning_the_user
from pdev_core.base.sites import LINE_SITES, NO_SITE, Site, site_text, with_gradient
from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.draft import Draft, drop_unused_views, fold_constants
from pdev_core.compiler.plans.buffers import Allocator, assign_buffers, fix_views
from pdev_core.compiler.plans.fused import Fused
from pdev_core.compiler.plans.packing import copy_out_of_buffers, pack_small_buckets
from pdev_core.compiler.plans.shortcuts import choose_functions, simplify_operands, widen_limits
from pdev_core.compiler.plans.source import Source
from pdev_core.compiler.plans.writes import place_writes
from pdev_core.compiler.recipe import Recipe
from pdev_core.model.link import Link


def drafted(recipe: Recipe, rank: int, allocate_shared: Allocator) -> Draft:
    draft = Draft(recipe, rank)
    choose_functions(draft)
    simplify_operands(draft)
    drop_unused_views(draft)
    if "constants" in recipe.passes:
        fold_constants(draft)
    if "packing" in recipe.passes:
        pack_small_buckets(draft)
    if "wide limits" in recipe.passes:
        widen_limits(draft)
    place_writes(draft)
    copy_out_of_buffers(draft)
    for step in [step for step in draft.instructions if step.kind == kinds.FUSED]:
        step.function = Fused(step, [i for i, x in enumerate(step.outs) if x in draft.mutated])
    if "buffers" in recipe.passes:
        assign_buffers(draft, allocate_shared)
        fix_views(draft)
    return draft


class Plan:
    def __init__(self, recipe: Recipe, rank: int, allocate_shared: Allocator) -> None:
        draft = drafted(recipe, rank, allocate_shared)
        for step in draft.instructions:
            if step.kind == kinds.CONTROL:
                plans = [Plan(inner, rank, allocate_shared) for inner in step.recipes]
                step.function = functools.partial(step.function, plans, **step.attrs)
        self.setup, self.instructions, self.buffers = draft.setup, draft.instructions, draft.buffers
        self.outlines = [(draft.shapes.get(x), draft.dtypes.get(x)) for x in recipe.outputs]
        source = Source(draft, collective_follows=not recipe.is_transaction)
        self._names = source.objects
        self._origins = [step and (step.name, step.site) for step in source.origins]
        exec(compile("\n".join(source.lines), "<plan>", "exec"), self._names)
        self._names["steps"] = source.origins  # for a profile, which times it line by line
        self._names[LINE_SITES] = [step.site if step else NO_SITE for step in source.origins]
        self._names["__name__"] = __name__  # so that its frames count as the library's
        # Taken out, so that no cycle keeps the buffers once the plan is dropped.
        self._setup, self._run = self._names.pop("setup"), self._names.pop("run")

    def empty(self, shape: Shape, dtype: DType) -> Any:
        """An array of the sort that this plan works on."""
        return np.empty(shape, dtype)

    def run(self, link: Link | None, holder: Any, keys: Sequence[Any], *inputs: Any) -> list[Any]:
        """`holder[key]` are the held inputs, which it replaces. Returns the other outputs."""
        try:
            if self._setup is not None:
                self._setup(*inputs)
                self._setup = None
            outputs: list[Any] = self._run(link, holder, keys, *inputs)
        except Exception as error:
            self._mark_origin(error)
            raise
        return outputs

    def _mark_origin(self, error: Exception) -> None:
        assert error.__traceback__ is not None
        inner = error.__traceback__.tb_next
        origin = inner and self._origins[inner.tb_lineno - 1]
        if origin:
            vars(error).setdefault("_origin", origin)

    def run_here(self, link: Link | None, inputs: Sequence[Any]) -> list[Any]:
        """In the caller, where no worker will say which op failed."""
        try:
            return cast(list[Any], warning_the_user(self.run, link, None, (), *inputs))
        except Exception as error:
            origin: tuple[str, Site] | None = vars(error).pop("_origin", None)
            if origin:
                name, site = origin
                error.add_note(
                    f"Raised on host by {with_gradient(name, site)}, at {site_text(site)}"
                )
            raise
