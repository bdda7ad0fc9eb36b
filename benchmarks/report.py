"""The look of the tables."""

import textwrap

Line = tuple[str, ...]  # a name, and cells


def print_line(name: str, *cells: str) -> None:
    print(f"{name:<28}{''.join(f'{cell:>11}' for cell in cells)}".rstrip(), flush=True)


def figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 or isinstance(value, int) else 2}f}"


def judged(value: float, bound: float | None) -> Line:
    """The cells for a value, its bound and the verdict."""
    shown = str(value) if isinstance(value, int) else f"{value:.3f}"
    if bound is None:
        return shown, "-", ""
    return shown, f"{bound:g}", "met" if value <= bound else "MISSED"


def print_failures(failures: dict[str, str]) -> None:
    # One broken import fails every row in the same words.
    for reason in dict.fromkeys(failures.values()):
        where = "; ".join(key for key, value in failures.items() if value == reason)
        print(f"\nFAILED: {where}\n{textwrap.indent(reason, '    ')}")
