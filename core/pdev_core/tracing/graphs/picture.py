"""A graph's listing as HTML, with its collectives marked."""

from __future__ import annotations

import re

from pdev_core.base import markup
from pdev_core.base.markup import element
from pdev_core.base.texts import counted
from pdev_core.model.op import COLLECTIVE, NOTE
from pdev_core.model.program import Program, all_nodes

_OPEN_LINES, _MOST_LINES = 30, 2000
_OP_LINE = re.compile(r"( *)(%.*? = )?(\w+)(\(.*)")


def _line(text: str, collectives: set[str]) -> markup.Html:
    match = _OP_LINE.fullmatch(text)
    if match is None:
        return element("span", "", text, "\n")
    indent, results, name, arguments = match.groups("")
    style = f"border-bottom:2px solid {markup.GREEN}" if name in collectives else ""
    op = element("b", style, name)
    return element("span", "", indent, markup.muted(results), op, arguments, "\n")


def graph_html(name: str, program: Program, listing: str) -> str:
    nodes = [node for node in all_nodes(program.nodes) if node.op.role != NOTE]
    collectives = [node.op.name for node in nodes if node.op.role == COLLECTIVE]
    texts, marked = listing.split("\n"), set(collectives)
    lines = [_line(text, marked) for text in texts[:_MOST_LINES]]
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
