"""Reads which model a paste trains and on how many tokens, from a command, a YAML file or Python."""

import re

from dsrepro.intake.items import Found, Item

KIND = "model"
_GIVEN = r"""["']?(?:\s{0,8}[=:]\s{0,8}|(?<=\w) {1,8})"""
_MODEL = re.compile(
    r"(?:(?:--|(?<!(?a:[\w.-])))(?i:(?:base_)?model(?:_name|_id|_path)?(?:_or_path)?)"
    + _GIVEN
    + r"""|(?<!Tokenizer)(?<!Processor)\.from_pretrained\(\s{0,8}(?=["']))"""
    + r"""["']?(?P<name>[\w~./-]{1,200})(?=["'`,;。]|\s|$)"""
)
_LENGTH = re.compile(
    r"(?<!(?a:[\w.]))"
    r"(?i:(?:model_)?max[_-](?:seq[_-])?len(?:gth)?|seq(?:uence)?[_-]len(?:gth)?|cutoff_len|block_size)"
    + _GIVEN
    + r"""["']?(\d{1,7})(?=["'`,;)}。]|\.?\s*(?:\\|$)|\s+[-\w])"""
)
_HUB_NAME = re.compile(r"(?:[A-Za-z0-9][\w-]{0,95}/)?[A-Za-z0-9](?:[\w.-]{0,94}[A-Za-z0-9])?", re.ASCII)
_MOST = 8


def is_hub_name(name: str) -> bool:
    """By its form alone. A relative path can have it too, so such a name must never be opened as one."""
    return bool(_HUB_NAME.fullmatch(name)) and ".." not in name and "--" not in name


class ModelNames:
    """A path is never kept, as it may be private."""

    def __init__(self, found: Found) -> None:
        self._found = found
        self._names: dict[str, None] = {}
        self._lengths: dict[int, None] = {}
        self._line, self._has_path = 0, False

    def feed(self, number: int, live: str) -> None:
        for found in _MODEL.finditer(live):
            name = found["name"]
            if not _is_setting(found) or len(self._names) >= _MOST:
                continue
            # With no owner, it must at least look unlike a variable.
            if is_hub_name(name) and ("/" in name or re.search(r"^[^._]*(?:-|[a-z]\d)", name)):
                self._names[name] = None
            elif "/" in name:
                self._has_path = True
            else:
                continue
            self._line = self._line or number
        for found in _LENGTH.finditer(live):
            if _is_setting(found) and int(found[1]) and len(self._lengths) < _MOST:
                self._lengths[int(found[1])] = None
                self._line = self._line or number

    def finish(self) -> None:
        if self._line:
            values = {"name": list(self._names), "tokens": list(self._lengths), "is_a_path": self._has_path}
            notes = ["A length is the most that the script allows. Its batches may be shorter."]
            self._found.add(Item(KIND, self._line, values, notes if self._lengths else []))


def _is_setting(found: re.Match[str]) -> bool:
    """After a space alone, only a flag's value counts: a sentence may say "the model gpt2 works"."""
    is_flag = found[0].startswith("--") or found.string.endswith("--", 0, found.start())
    return is_flag or any(mark in found[0] for mark in "=:(")
