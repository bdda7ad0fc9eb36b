"""A program as text, and that text as HTML with its collectives marked."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pdev_core.base import markup
from pdev_core.base.markup import element
from pdev_core.base.texts import counted
from pdev_core.base.trees import substitute
from pdev_core.compiler import passes
from pdev_core.compiler.stretches import Stretch, in_stretches
from pdev_core.model.attributes import Dimension, PerDevice
from pdev_core.model.op import COLLECTIVE, NOTE, Op
from pdev_core.model.program import Name, Program, all_nodes, free_names, subprograms
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Traced, Value
from pdev_core.tracing.shapes.guesses import shape_of

_OPEN_LINES, _MOST_LINES = 30, 2000
_OP_LINE = re.compile(r"( *)(%.*? = )?(\w+)(\(.*)")


def _outline(x: Any) -> str:
    if not isinstance(x, Value):
        return type(x.value).__name__
    shape = shape_of(x.spec)
    text = f"{x.spec.dtype or 'unknown'} {'(...)' if shape is None else shape}"
    return text if x.spec.replicated else f"{text} per-device"


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def _fusion_notes(program: Program) -> dict[int, str]:
    """For the id of a result, the stretch that its op is fused in, or the one that it cuts."""
    names = free_names(program.nodes, ())
    constants = {x.id for x in names if type(x) not in (Traced, Scalar)}
    items = in_stretches(passes.optimise(program), constants)
    notes: dict[int, str] = {}
    for number, stretch in enumerate([x for x in items if isinstance(x, Stretch)], 1):
        notes |= {node.outputs[0].id: f"  # fused {number}" for node in stretch.nodes}
        if stretch.cut_by is not None:
            notes |= {x.id: f"  # ends fused {number}" for x in stretch.cut_by.outputs}
    return notes


class _Lister:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def name(self, x: Any) -> str:
        if not isinstance(x, Name):
            return repr(x)
        return f"%{self._numbers.setdefault(x.id, len(self._numbers))}"

    def typed(self, names: Sequence[Any]) -> str:
        return ", ".join(f"{self.name(x)}: {_outline(x)}" for x in names)

    def _attribute(self, x: Any) -> _Text:
        if isinstance(x, PerDevice):
            return _Text(f"({' | '.join(map(repr, x.values))})")
        if isinstance(x, Dimension):
            return _Text(f"{self.name(x.value)}.shape[{x.axis}]")
        return _Text(x.name if isinstance(x, Op) else x)

    def lines(self, program: Program) -> Iterator[str]:
        notes = _fusion_notes(program)
        for node in program.nodes:
            if node.op.role == NOTE:
                continue
            attrs = substitute(node.attrs, (PerDevice, Dimension, Op, np.dtype), self._attribute)
            arguments = [*map(self.name, node.inputs)]
            arguments += [f"{key}={x!r}" for key, x in attrs.items() if key != "programs"]
            results = f"{self.typed(node.outputs)} = " if node.outputs else ""
            note = notes.get(node.outputs[0].id, "") if node.outputs else ""
            yield f"{results}{node.op.name}({', '.join(arguments)}){note}"
            for inner in subprograms(node):
                yield f"  with {', '.join(map(self.name, inner.inputs)) or 'nothing'}:"
                yield from (f"    {line}" for line in self.lines(inner))
                yield f"    give {', '.join(map(self.name, inner.outputs))}"


def listing(name: str, program: Program, arguments: int, written: Sequence[int]) -> str:
    lister, inputs = _Lister(), program.inputs
    head = f"graph {name}({lister.typed(inputs[:arguments])}):"
    lines = [f"captured {lister.typed([x])}" for x in inputs[arguments:]]
    known = {x.id for x in inputs}
    constants = [x for x in free_names(program.nodes, program.outputs) if x.id not in known]
    lines += [f"constant {lister.typed([x])}" for x in constants]
    lines += lister.lines(program)
    count = len(program.outputs) - len(written)
    for place, final in zip(written, program.outputs[count:]):
        lines.append(f"write {lister.name(final)} to {lister.name(inputs[place])}")
    lines.append(f"return {', '.join(map(lister.name, program.outputs[:count]))}".rstrip())
    return "\n  ".join([head, *lines])


def _line(text: str, collectives: set[str]) -> markup.Html:
    match = _OP_LINE.fullmatch(text)
    if match is None:
        return element("span", "", text, "\n")
    indent, results, name, arguments = match.groups("")
    style = f"border-bottom:2px solid {markup.GREEN}" if name in collectives else ""
    op = element("b", style, name)
    return element("span", "", indent, markup.muted(results), op, arguments, "\n")


def graph_html(name: str, program: Program, text: str) -> str:
    nodes = [node for node in all_nodes(program.nodes) if node.op.role != NOTE]
    collectives = [node.op.name for node in nodes if node.op.role == COLLECTIVE]
    texts, marked = text.split("\n"), set(collectives)
    lines = [_line(one, marked) for one in texts[:_MOST_LINES]]
    details: list[object] = [name, markup.muted(counted(len(nodes), "op"))]
    if collectives:
        details.append(markup.badge(counted(len(collectives), "collective"), markup.GREEN))
    body = [markup.preformatted(*lines[:_OPEN_LINES])]
    if len(texts) > _OPEN_LINES:
        more = element("summary", "padding:0 8px", f"{len(texts) - _OPEN_LINES:,} more lines")
        cut = "... print(graph) has the rest" * (len(texts) > _MOST_LINES)
        body.append(element("details", "", more, markup.preformatted(*lines[_OPEN_LINES:], cut)))
    box = element("div", f"border:{markup.BORDER};border-radius:4px", *body)
    return markup.page(markup.heading("Graph", *details), box)
