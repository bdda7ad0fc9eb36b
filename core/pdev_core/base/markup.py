"""HTML for notebooks. It has no scripts and no style sheets, which viewers strip, and its greys
are translucent and its text inherits its colour, so that it suits any theme."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

BORDER = "1px solid rgba(128,128,128,0.4)"
SHADE = "rgba(128,128,128,0.12)"
MUTED = "opacity:0.75"
CODE = "font-family:monospace;font-size:12px"
RED, AMBER, GREEN, BLUE, PURPLE, PINK, GREY = (
    "#e0524d",
    "#d99114",
    "#2fa66a",
    "#3f88dd",
    "#9a6fd8",
    "#d665a8",
    "#8c8c8c",
)


class Html(str):
    """Markup. Any other string that is put in an element is text, and gets escaped."""


def element(tag: str, style: str, *children: object, title: str = "") -> Html:
    inner = "".join(x if type(x) is Html else html.escape(str(x)) for x in children)
    named = {"style": style, "title": title}
    attributes = "".join(f' {key}="{html.escape(text)}"' for key, text in named.items() if text)
    return Html(f"<{tag}{attributes}>{inner}</{tag}>")


def page(*children: object) -> str:
    # The classes keep MathJax from reading a user's dollar signs as a formula.
    inner = element("div", "font-size:13px;line-height:1.45", *children)
    return f'<div class="tex2jax_ignore mathjax_ignore">{inner}</div>'


def heading(title: str, *details: object) -> Html:
    spaced = [x for detail in details for x in (" ", element("span", "margin-left:6px", detail))]
    return element("div", "margin-bottom:4px", element("b", "", title), *spaced)


def muted(text: str) -> Html:
    return element("span", MUTED, text)


def badge(text: str, colour: str) -> Html:
    style = f"border:1px solid {colour};border-radius:9px;padding:0 7px;white-space:nowrap"
    return element("span", style, text)


def preformatted(*children: object) -> Html:
    style = f"{CODE};margin:0;padding:4px 8px;background:transparent;white-space:pre;overflow:auto"
    return element("pre", style, *children)


def card(title: Iterable[object], body: Html) -> Html:
    top = element("div", f"padding:2px 8px;background:{SHADE}", *title)
    style = "display:inline-block;vertical-align:top;max-width:100%;margin:0 6px 6px 0"
    return element("div", f"{style};border:{BORDER};border-radius:4px", top, body)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[int]) -> Html:
    """The columns in `right` hold numbers, and are aligned to the right."""

    def line(tag: str, cells: Sequence[object]) -> Html:
        sides = ["right" if column in right else "left" for column in range(len(cells))]
        styles = [f"text-align:{side};padding:2px 8px;white-space:nowrap" for side in sides]
        styles[-1] = styles[-1].replace("nowrap", "normal")  # the one that may be long
        return element("tr", "", *[element(tag, *pair) for pair in zip(styles, cells)])

    head = element("thead", "", line("th", header))
    body = element("tbody", "", *[line("td", row) for row in rows])
    return element("table", "margin:4px 0;border-collapse:collapse;table-layout:auto", head, body)
