"""The warnings filters that were in force at an op, for a warning that arrives after they are gone.

Each list of filters gets a number, which travels with the op.
"""

import warnings
from collections.abc import Iterable
from typing import Any

Filter = tuple[Any, ...]  # As `warnings.filters` has it.

_MOST_LISTS = 4096
_numbers: dict[tuple[Filter, ...], int] = {(): 0}
_lists: list[tuple[Filter, ...]] = [()]
_latest: tuple[list[Filter], int] = [], 0


def _number_of(filters: Iterable[Filter]) -> int:
    key = tuple(filters)
    if key not in _numbers and len(_lists) < _MOST_LISTS:
        _lists.append(key)
        _numbers[key] = _lists.index(key)
    return _numbers.get(key, 0)


def current() -> int:
    global _latest
    if _latest[0] != warnings.filters:
        _latest = list(warnings.filters), _number_of(warnings.filters)
    return _latest[1]


def added(now: int, before: int) -> int:
    """The number of the filters that one list has and an earlier one did not."""
    return 0 if now == before else _number_of(x for x in _lists[now] if x not in _lists[before])


def past_action(numbers: Iterable[int], warning: Warning, module: str, line: int) -> str | None:
    """What these lists did with a warning, if the filter that decided is no longer in force."""
    for one in [x for number in numbers for x in _lists[number]]:
        action, text, category, where, at = one
        in_module = where is None or (
            where == module if type(where) is str else where.match(module)
        )
        is_text = text is None or text.match(str(warning))
        if isinstance(warning, category) and is_text and in_module and at in (0, line):
            return None if one in warnings.filters else action
    return None
