"""Numbers and strangers' text in sentences."""

import math
from decimal import Decimal

MOST_DECIMALS = 6
Interval = tuple[float, float, float]


def spelled_out(text: str, but: str = "") -> str:
    """Spells out the characters that could steer a terminal or begin a line, other than those in `but`."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in but else repr(each)[1:-1] for each in text)


def counted(count: int, noun: str) -> str:
    """As in "1 rank" and "2 ranks"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def joined_by_and(parts: list[str]) -> str:
    """As in "a, b and c"."""
    *others, last = parts
    return f"{', '.join(others)} and {last}" if others else last


def rounded(value: float, digits: int = 2) -> str:
    """To so many significant digits, and with no exponent."""
    return f"{Decimal(f'{value:.{digits}g}'):,f}" if math.isfinite(value) else str(value)


def in_bytes(size: float) -> str:
    """To three digits, in the binary units that CUDA's messages and nvidia-smi use."""
    power = min(4, int(math.log(max(1, abs(size)), 1024)))
    return f"{rounded(size / 1024**power, 3)} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def decimals_for(interval: Interval, margin: float = 0) -> int:
    """Enough for two digits of the half-width, and no finer than a hundredth of the `margin` that matters."""
    low, middle, high = interval
    half = (high - low) / 2
    size = half if 0 < half < math.inf else abs(middle)
    size = max(size, margin / 10)
    if not size or not math.isfinite(size):
        return 0
    return min(MOST_DECIMALS, max(0, 1 - math.floor(math.log10(size))))


def signed(value: float, decimals: int) -> str:
    """What rounds to zero has no sign."""
    return f"{value:+.{decimals}f}" if round(value, decimals) else f"{0:.{decimals}f}"


def estimate(interval: Interval, unit: str = "", margin: float = 0) -> str:
    """As in "+7.7% (+6.5 to +8.8)"."""
    low, middle, high = (signed(value, decimals_for(interval, margin)) for value in interval)
    return f"{middle}{unit} ({low} to {high})"
