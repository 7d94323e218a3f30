"""Where do a report's sentences come from? `Words` reads them from a file, so cells only run and measure.

`data/NUMBER.toml` holds Jinja templates, and the notebook supplies their values:

    upgrade = "Upgrade to {{ good }}."        words("upgrade") gives a sentence.
    limits = ["{{ steps }} steps were run."]  words("limits", steps=20) gives a list of sentences.
    [differs]                                 words("differs") gives a `Question`, for `Study.claim`
    question = "Does it train differently?"   or `Study.ask`.
    yes = "It does: {{ finding.why }}."
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tomllib
from jinja2 import Environment, StrictUndefined, TemplateError

from dsrepro.system.errors import BadInput, unknown
from dsrepro.system.folders import folders_named
from dsrepro.system.wording import joined_by_and, rounded

_SIGNIFICANT_DIGITS = 3
PARTS = ("question", "reported", "measured", "yes", "no", "unsettled", "cause")


def _format_value(value: Any) -> Any:
    """Writes a value alike in every sentence, so that a headline and a table cannot round apart."""
    if isinstance(value, float):
        return rounded(value, _SIGNIFICANT_DIGITS)
    if isinstance(value, list | tuple):
        return joined_by_and([str(_format_value(item)) for item in value]) if value else "none"
    return value


TEMPLATES = Environment(undefined=StrictUndefined, finalize=_format_value)


@dataclass(frozen=True)
class Question:
    """A question with the sentences that may answer it. A part that it lacks is an empty string.

    A part is filled in only when it is used, so `yes` may name values that exist only if the claim holds.
    """

    parts: Mapping[str, str]
    fill: Callable[[str], str] = str

    def __getitem__(self, part: str) -> str:
        return self.fill(self.parts[part]) if part in self.parts else ""


def as_question(question: str | Question) -> Question:
    """Wraps a plain string, so that `Study` can treat it as a question with no sentences."""
    return question if isinstance(question, Question) else Question({"question": question})


class Words:
    """A report's sentences: the Jinja templates in `data/NAME.toml`, and the values that go into them.

    Make one with `Words(1234, bad="0.18.2")`, and call it with a key, as in `words("upgrade", good=newest)`.
    Values given here or to `fill` go into every entry.
    """

    def __init__(self, name: int | str, /, **values: Any) -> None:
        self._file_name = f"data/{name}.toml"
        self._values = values
        paths = [folder / f"{name}.toml" for folder in folders_named("data")]
        path = next(filter(Path.is_file, paths), None)
        if path is None:
            raise BadInput(f"There is no {self._file_name} with the report's sentences.")
        try:
            self._entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise BadInput(f"{self._file_name} is not valid TOML in UTF-8: {error}.") from None

    def fill(self, /, **values: Any) -> None:
        """Gives values to every sentence that is asked for from now on."""
        self._values.update(values)

    def __call__(self, key: str, /, **values: Any) -> Any:
        """Gives a sentence for a string in the file, sentences for an array, and a question for a table.

        `values` go into this entry alone. An array's sentences that come out empty are left out.
        """
        if key not in self._entries:
            raise unknown(f"entry of {self._file_name}", key, self._entries)
        entry = self._entries[key]
        fill = partial(self._render, key, self._values | values)
        if isinstance(entry, list):
            return list(filter(None, map(fill, entry)))
        if not isinstance(entry, dict):
            return fill(entry)
        for part in entry:
            if part not in PARTS:
                raise unknown(f"part of a question in {self._file_name}", part, PARTS)
        return Question(entry, fill)

    def _render(self, key: str, values: Mapping[str, Any], template: str) -> str:
        try:
            sentence = TEMPLATES.from_string(str(template)).render(values)
        except TemplateError as error:
            raise BadInput(f"{key} in {self._file_name} cannot be filled in: {error}.") from None
        return " ".join(sentence.split())
