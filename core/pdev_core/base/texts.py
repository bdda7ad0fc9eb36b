"""Amounts and tables as plain text."""

from collections.abc import Container, Sequence


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def time_text(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-5 else f"{seconds * 1e3:.3f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[object], most: int = 8) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(repr, items[:most])) + rest


def table_text(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """The columns in `right` hold numbers, and are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    pads = [str.rjust if column in right else str.ljust for column in range(len(widths))]
    lines = [[pad(cell, width) for pad, cell, width in zip(pads, row, widths)] for row in rows]
    return "\n".join("  ".join(cells).rstrip() for cells in lines)
