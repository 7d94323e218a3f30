"""What is kept of a script's own words, so that a recording holds no path, token or sample."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

OTHER = "other"
_WORD = re.compile(r"[A-Za-z][\w.]{0,39}", re.ASCII)
_NUMBER = re.compile(r"[\d.]{1,12}(e[+-]?\d{1,3})?")
_TAKES_A_WORD = re.compile(r"(\w+_)?(type|dtype|device|op|precision)")
_TOKEN = re.compile(r"(hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|AKIA)(?=[\w-]*[A-Z0-9])[\w-]{16,}")
DEEPEST, LONGEST = 8, 256


def plain_config(value: Any, key: str = "", depth: int = 0) -> Any:
    """Numbers and switches, and words only where DeepSpeed has a list of them."""
    if isinstance(value, Mapping) and depth < DEEPEST:
        kept = [each for each in value if isinstance(each, str) and _is_word(each)][:LONGEST]
        return {each: plain_config(value[each], each, depth + 1) for each in kept}
    if isinstance(value, list | tuple) and depth < DEEPEST:
        return [plain_config(each, key, depth + 1) for each in value[:LONGEST]]
    if isinstance(value, str):
        is_listed = value == "auto" or (_TAKES_A_WORD.fullmatch(key) and _is_word(value))
        return value if is_listed or _NUMBER.fullmatch(value) else OTHER
    return value if value is None or isinstance(value, bool | int | float) else OTHER


def plain_names(names: Iterable[str]) -> list[str]:
    """Of tensors and modules. One that a script made of other text is numbered."""
    return [
        name if re.fullmatch(r"[\w.-]{1,300}", name) and not _TOKEN.search(name) else f"unnamed{number}"
        for number, name in enumerate(names)
    ]


def _is_word(text: str) -> bool:
    return bool(_WORD.fullmatch(text)) and not _TOKEN.search(text)
