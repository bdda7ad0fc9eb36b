"""The look of the tables."""

import textwrap


def print_line(name: str, *cells: str) -> None:
    print(f"{name:<26}{''.join(f'{cell:>11}' for cell in cells)}".rstrip(), flush=True)


def verdict(value: float, bound: float | None) -> str:
    if bound is None:
        return ""
    return "met" if value <= bound else "MISSED"


def print_failures(failures: dict[str, str]) -> None:
    # One broken import fails every row in the same words.
    for reason in dict.fromkeys(failures.values()):
        where = "; ".join(key for key, value in failures.items() if value == reason)
        print(f"\nFAILED: {where}\n{textwrap.indent(reason, '    ')}")
