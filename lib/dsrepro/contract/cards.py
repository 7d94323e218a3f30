"""Which GPUs are known by name, and how much memory does each really have?

`MODELS` is the table, against which `analysis/cards.py` holds a prediction of memory. `mentions` finds the
table's names in free text, such as a pasted thread or the value of `--gpu`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class CardModel:
    """One kind of card. Error correction and the driver take a part of what its name promises."""

    name: str
    gb: int
    """The size under which it is sold."""
    least_gib: float
    most_gib: float
    has_flash: bool = True
    """Flash attention and bf16 both came with Ampere."""
    also_sold_as: tuple[str, ...] = ()


# The least is what torch's out-of-memory messages give for such a card, and the most is a bound.
MODELS = (
    CardModel("RTX 2080 Ti", 11, 10.5, 11.0, has_flash=False),
    CardModel("T4", 16, 14.56, 16.0, has_flash=False),
    CardModel("P100", 16, 15.8, 16.0, has_flash=False),
    CardModel("V100", 16, 15.7, 16.0, has_flash=False, also_sold_as=("V100S",)),
    CardModel("V100", 32, 31.7, 31.8, has_flash=False, also_sold_as=("V100S",)),
    CardModel("RTX A4000", 16, 14.7, 16.0),
    CardModel("RTX 4080", 16, 15.5, 16.0),
    CardModel("L4", 24, 21.96, 24.0),
    CardModel("A10", 24, 21.98, 24.0, also_sold_as=("A10G",)),
    CardModel("A30", 24, 23.4, 24.0),
    CardModel("RTX A5000", 24, 22.0, 24.0),
    CardModel("RTX 3090", 24, 23.4, 24.0),
    CardModel("RTX 4090", 24, 23.4, 24.0, also_sold_as=("RTX 4090D",)),
    CardModel("RTX 5090", 32, 31.3, 31.85),
    CardModel("A100", 40, 39.38, 39.6, also_sold_as=("A800",)),
    CardModel("A100", 80, 79.1, 79.4, also_sold_as=("A800",)),
    CardModel("A40", 48, 44.3, 48.0),
    CardModel("L40", 48, 44.3, 48.0, also_sold_as=("L40S", "L20")),
    CardModel("RTX A6000", 48, 44.3, 48.0, also_sold_as=("RTX 6000 Ada",)),
    CardModel("H100", 80, 79.1, 79.7, also_sold_as=("H800",)),
    CardModel("H100 NVL", 94, 93.0, 94.0),
    CardModel("H20", 96, 94.97, 96.0),
    CardModel("RTX PRO 6000", 96, 94.9, 96.0),
    CardModel("H200", 141, 139.72, 140.4),
    CardModel("B200", 180, 178.35, 179.1),
)
CARD_NAMES = tuple(dict.fromkeys(name for model in MODELS for name in (model.name, *model.also_sold_as)))


@dataclass(frozen=True)
class Mention:
    """A card that a text names."""

    name: str
    """One of `CARD_NAMES`."""
    gb: int | None
    """The size that the text gives with it, if any."""

    def __str__(self) -> str:
        return f"{self.name}-{self.gb}GB" if self.gb else self.name


def _name_pattern(name: str) -> str:
    """People leave out "RTX", and put a space or a hyphen anywhere between the words."""
    words = name.removeprefix("RTX ").split()
    return "(?:RTX[ _-]?)?" + "[ _-]?".join(words)


# The first alternative that matches wins, so "H100 NVL" must come before "H100".
_LONGEST_FIRST = sorted(CARD_NAMES, key=len, reverse=True)
# The group n3 matches the name at index 3, however it is spelt.
_ANY_NAME = "|".join(f"(?P<n{index}>{_name_pattern(name)})" for index, name in enumerate(_LONGEST_FIRST))
_MENTION = re.compile(
    # A size may come first, as in "80GB NVIDIA A100".
    r"(?:(?<![\d.])(?P<before>\d{2,3}) ?Gi?B? (?:NVIDIA |Tesla )?)?"
    # The name is a word by itself or follows a count, and may be a plural, as in "8xA100s".
    rf"(?:(?<![a-z\d.])|(?<=\dx))(?:{_ANY_NAME})s?(?![a-z\d]|\.\d)"
    r"(?:[ _-](?:SXM\d?|PCIE|GPUs?))?"
    # A size may follow. It needs a unit unless it ends the text, as in "A100-40".
    r"(?:(?:[ _:,(-]{1,2}| of | with )(?P<after>\d{2,3}) ?Gi?B?(?![a-z])|[_-](?P<bare>\d{2,3})$)?",
    re.IGNORECASE | re.ASCII,
)


def mentions(text: str) -> Iterator[tuple[Mention, re.Match[str]]]:
    """Finds cards as people and nvidia-smi write them: "8xA100 80G" or "Tesla V100-SXM2-32GB"."""
    for match in _MENTION.finditer(text):
        name = next(name for index, name in enumerate(_LONGEST_FIRST) if match[f"n{index}"])
        size = match["after"] or match["bare"] or match["before"]
        yield Mention(name, int(size) if size else None), match


def models_called(name: str) -> list[CardModel]:
    """Returns one model for each size that is sold under this name."""
    return [model for model in MODELS if name in (model.name, *model.also_sold_as)]
