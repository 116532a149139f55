"""The messages of assertions, which may show integers that only a launch knows.

Such a text has a marker for each. A `Check` reports two words, so more integers share those.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from pypto.ir import scalar
from pypto.ir.expr import ZERO, Expr

# The brackets are printable, so that a marker survives `repr`.
_MARKER = re.compile("⟦([0-9]+)⟧⟦(.*?)⟧⟦(.*?)⟧")
_SHARED_BITS = 60  # of a word. So little is beyond the concern of `overflow`.


def marker(number: int, spec: str, spelling: str) -> str:
    """Stands for the integer of this number in a format. Failing its value, `spelling` is shown."""
    return f"⟦{number}⟧⟦{spec}⟧⟦{spelling}⟧"


def filled(text: str, values: Sequence[int | None]) -> str:
    def shown(match: re.Match[str]) -> str:
        value = values[int(match[1])]
        return match[3] if value is None else format(value, match[2])

    return _MARKER.sub(shown, text)


def packed(text: str, values: Sequence[Expr]) -> tuple[Expr, Expr]:
    """The two words from which `unpacked` gets the values that the text shows."""
    first, second = (_word([values[k] for k in numbers]) for numbers in _shares(text))
    return first, second


def unpacked(text: str, words: Sequence[int]) -> list[int | None]:
    """None stands for a value that was too large for its part of a word."""
    values: dict[int, int | None] = {}
    for numbers, word in zip(_shares(text), words):
        if len(numbers) == 1:
            values[numbers[0]] = word
            continue
        for number in numbers:
            word, digit = divmod(word, base := _base(len(numbers)))
            values[number] = digit - base // 2 if 0 < digit < base - 1 else None
    return [values.get(k) for k in range(max(values, default=-1) + 1)]


def _shares(text: str) -> tuple[list[int], list[int]]:
    numbers = sorted({int(match[1]) for match in _MARKER.finditer(text)})
    return numbers[::2], numbers[1::2]


def _base(count: int) -> int:
    return 1 << _SHARED_BITS // count


def _word(values: Sequence[Expr]) -> Expr:
    if len(values) <= 1:
        return values[0] if values else ZERO
    base = _base(len(values))
    digits = (scalar.clamp(x, -(base // 2), (base - 1) // 2) + base // 2 for x in values)
    return sum((digit * base**k for k, digit in enumerate(digits)), start=ZERO)
