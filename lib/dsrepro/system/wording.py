"""How are numbers, lists and strangers' text written in a sentence?

The sentences for the terminal, the summaries and the pages share these functions, so that they round and
spell things alike.
"""

import math
from decimal import Decimal
from typing import Any

_MOST_DECIMALS = 6
_BYTE_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")
Interval = tuple[float, float, float]
"""The low end, the estimate and the high end."""


def escape_unprintable(text: str, but: str = "") -> str:
    """Spells out the characters that could steer a terminal or begin a line, other than those in `but`."""
    if text.isprintable():
        return text
    # `repr` gives the escape sequence between quotes.
    return "".join(char if char.isprintable() or char in but else repr(char)[1:-1] for char in text)


def spell_out_strings(value: Any) -> Any:
    """Spells out the control characters in every string of a JSON value.

    Names and words from a recording go into our sentences, where they must not act on a terminal or begin a
    line of their own.
    """
    if isinstance(value, str):
        return escape_unprintable(value)
    if isinstance(value, dict):
        return {escape_unprintable(key): spell_out_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(spell_out_strings, value))
    return value


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 rank" and "2 ranks"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def joined_by_and(parts: list[str]) -> str:
    """A list in prose, as in "a, b and c"."""
    *others, last = parts
    return f"{', '.join(others)} and {last}" if others else last


def first_sentence(text: str) -> str:
    """The text up to its first full stop that has a space after it, or else all of it."""
    return text.partition(". ")[0]


def rounded(value: float, digits: int = 2) -> str:
    """The value to so many significant digits, with no exponent: 12345 becomes "12,000"."""
    if not math.isfinite(value):
        return str(value)
    significant = Decimal(f"{value:.{digits}g}")
    return f"{significant:,f}"


def in_percent(share: float) -> str:
    """The share to two digits: 0.1234 becomes "12%"."""
    return f"{rounded(100 * share)}%"


def in_bytes(size: float) -> str:
    """The size to three digits, in the binary units that CUDA's messages and nvidia-smi use."""
    power = min(4, int(math.log(max(1, abs(size)), 1024)))
    return f"{rounded(size / 1024**power, 3)} {_BYTE_UNITS[power]}"


def decimals_for(interval: Interval, margin: float = 0) -> int:
    """How many decimals show two digits of the interval's half-width.

    They go no finer than a hundredth of `margin`, which is the smallest difference that matters.
    """
    low, middle, high = interval
    half_width = (high - low) / 2
    size = half_width if 0 < half_width < math.inf else abs(middle)
    size = max(size, margin / 10)
    if not size or not math.isfinite(size):
        return 0
    decimals = 1 - math.floor(math.log10(size))
    return min(_MOST_DECIMALS, max(0, decimals))


def signed(value: float, decimals: int) -> str:
    """The value with its sign, unless it rounds to zero."""
    return f"{value:+.{decimals}f}" if round(value, decimals) else f"{0:.{decimals}f}"


def point_estimate(interval: Interval, unit: str = "", margin: float = 0) -> str:
    """The estimate alone, with the decimals that its interval deserves, as in "+7.7%"."""
    _, middle, _ = interval
    return signed(middle, decimals_for(interval, margin)) + unit


def estimate(interval: Interval, unit: str = "", margin: float = 0) -> str:
    """An estimate with its interval, as in "+7.7% (+6.5 to +8.8)"."""
    decimals = decimals_for(interval, margin)
    low, middle, high = (signed(value, decimals) for value in interval)
    return f"{middle}{unit} ({low} to {high})"
