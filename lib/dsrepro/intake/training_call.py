"""Reads Trainer's arguments where pasted Python writes them out, as in `TrainingArguments(bf16=True)`."""

import ast
import re
import warnings

from dsrepro.intake import training_settings as settings
from dsrepro.intake.front_ends import TRAINER, TRL
from dsrepro.intake.items import Found, Item

_START = re.compile(r"\b(?:(?:Seq2Seq)?TrainingArguments|SFTConfig)\(")
_LONGEST_CALL = 10_000
_FEWEST_SETTINGS = 2


class TrainingCall:
    """The call is parsed and never run. One that is cut off, or is no Python, is passed over."""

    def __init__(self, found: Found) -> None:
        self._found = found
        self._text = ""
        self._line = 0

    @property
    def is_open(self) -> bool:
        return bool(self._text)

    def feed(self, number: int, line: str) -> None:
        """`line` has no comments."""
        start = _START.search(line)
        if start:
            self._text = line[start.start() :]
            self._line = number
        elif self.is_open:
            self._text += f"\n{line}"
        if len(self._text) > _LONGEST_CALL:
            self._text = ""
        depth = 0
        for bracket in re.finditer(r"[()]", self._text if ")" in line else ""):
            depth += 1 if bracket[0] == "(" else -1
            if not depth:
                self._read(self._text[: bracket.end()])
                self._text = ""
                return

    def _read(self, text: str) -> None:
        try:
            with warnings.catch_warnings():
                # A Windows path in a string has escapes that Python warns of.
                warnings.simplefilter("ignore")
                call = ast.parse(text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        if not isinstance(call, ast.Call):
            return
        given = {each.arg: each.value for each in call.keywords if each.arg in settings.KEYS}
        if len(given) < _FEWEST_SETTINGS:
            return
        front_end = TRL if text.startswith("SFTConfig") else TRAINER
        item = Item(settings.CALL, self._line, {"front_end": front_end})
        config = given.pop("deepspeed", None)
        texts = {}
        for name, value in given.items():
            plain = _plain(value)
            if plain is None:
                settings.fault(item, "unresolved_expression", f"{name} is an expression. Ask for the value.")
            else:
                texts[name] = plain
        if any(each.arg is None for each in call.keywords):
            settings.fault(item, "unresolved_expression", "** may hold more arguments. Ask for them.")
        settings.keep_known(item, texts, front_end)
        if config and _plain(config) != "None":
            item.values["deepspeed"] = settings.A_FILE
        self._found.add(item)


def _plain(value: ast.expr) -> str | None:
    """This gives a literal as a command line would have it, and None for any other expression."""
    try:
        return str(ast.literal_eval(value))
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
