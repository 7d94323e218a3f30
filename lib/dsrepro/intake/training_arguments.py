"""What are Trainer's arguments, where a paste gives them as YAML or as Python?

`TrainingYaml` reads the files of LLaMA-Factory, ms-swift, axolotl and TRL. A thread is no YAML document, so
it goes one key at a time, and takes keys that stand near each other for a file. `TrainingCall` reads a call
such as `TrainingArguments(bf16=True)`. Both leave the meaning of each key to `training_settings.py`.
"""

import ast
import re
import warnings
from dataclasses import dataclass, field

from dsrepro.intake import lines
from dsrepro.intake import training_settings as settings
from dsrepro.intake.items import Item, ItemCollector
from dsrepro.intake.training_settings import FRONT_ENDS, TRAINER, TRL, front_end_of

# These are the settings that are kept, and the keys that tell whose file it is.
YAML_KEYS = {*settings.KEYS, *settings.MODEL_AND_OUTPUT_KEYS, "do_train", "save_strategy", "save_total_limit"}
YAML_KEYS |= {key for front_end in FRONT_ENDS.values() for key in front_end.distinctive_keys}
_NAMES_THE_MODEL = settings.MODEL_AND_OUTPUT_KEYS - {"output_dir"}
# A key with its value: `  learning_rate: 1.0e-5`.
_ENTRY = re.compile(
    r"""(?P<indent>[ \t]*)`{0,3}["']?(?P<key>\w[\w.-]*)["']?[ \t]{0,40}:(?P<space>[ \t]*)(?P<value>.*)"""
)
# Python's annotations and a list of versions look like settings. Their values are such as `bool = False` and
# `0.14.4`.
_NO_SETTING = re.compile(r"(?:str|int|float|bool|Optional|Union|Literal|[Ll]ist|[Dd]ict)\b|v?\d+\.\d+\.\d")
# A value that goes on in later lines: none at all, `|`, or an open bracket or quote such as `[1,`.
_OPENS_A_SECTION = re.compile(r"""$|[|>&]|\[[^\]]*$|\{[^}]*$|"[^"]*$|'[^']*$""")
# The mark with which a sentence ends a value: `true.`
_PUNCTUATION = re.compile(r"(?<=[A-Za-z0-9])[.,;。]$")
_ANY_SETTING = "|".join(sorted(settings.KEYS))
# A setting that is no YAML: `learning_rate = 1e-5`. A line such as "deepspeed 0.14.4" or "stage 2" is more
# likely the reporter's own words.
_GARBLED = re.compile(
    rf"[-+*` ]{{0,4}}(?!deepspeed|stage)(?:{_ANY_SETTING})[*`]{{0,2}}(?:[ =;:]+[-+.\w]+,?)?", re.ASCII
)
# A key in the middle of a line: `true, bf16: true`.
_AMONG_OTHER_TEXT = re.compile(rf"[\s,;](?:{_ANY_SETTING}) ?:")
# Such as `My config: bf16: true`.
_CAPTION_AND_KEY = re.compile(
    rf"(?!\s*[a-z]\w*:)[^:{{`\"']{{1,80}}: ?(?=(?:{'|'.join(sorted(YAML_KEYS))}) ?:)"
)
# A web page shows "### model" as a heading, and a copy of that page has the bare word.
_FILLER = re.compile(r"\w{0,12}|- .*")
_FEWEST_SETTINGS = 2
_LONGEST_LINE = 1000

_CALL_START = re.compile(r"\b(?:(?:Seq2Seq)?TrainingArguments|SFTConfig)\(")
_LONGEST_CALL = 10_000


@dataclass
class _Part:
    """A run of keys that no other text interrupts. A file is one part or several."""

    line: int
    indent: int
    after_caption: bool
    texts: dict[str, list[str]] = field(default_factory=dict)
    """Each key has its value as text, for each time that it appears."""
    problems: dict[str, str] = field(default_factory=dict)
    """Each problem's code has its first sentence."""
    notes: list[str] = field(default_factory=list)

    @property
    def front_end(self) -> str | None:
        """Is None if these keys are too few, or not Trainer's, to make a file by themselves."""
        has_enough = len(self.texts.keys() & settings.KEYS) >= _FEWEST_SETTINGS
        return front_end_of(self.texts) if has_enough else None

    def is_another_file_than(self, earlier: "_Part") -> bool:
        shared = self.texts.keys() & earlier.texts.keys()
        if shared & settings.MODEL_AND_OUTPUT_KEYS or (shared and self.front_end):
            return True
        # Loose keys before a whole file are a reporter's own summary, as in "stage: 2".
        names_the_model = bool(self.texts.keys() & _NAMES_THE_MODEL)
        starts_as_a_file = next(iter(self.texts)) in _NAMES_THE_MODEL or (
            self.after_caption and names_the_model
        )
        return starts_as_a_file and not earlier.front_end

    def absorb(self, later: "_Part", interrupted_at: int) -> None:
        """Adds a later part of the same file. If that brings new settings, the break is a problem."""
        if any(key in settings.KEYS and texts != self.texts.get(key) for key, texts in later.texts.items()):
            add_problem = (
                f"line {interrupted_at} breaks it off, and more settings follow. Ask for the whole file."
            )
            self.problems.setdefault("syntax", add_problem)
        for key, texts in later.texts.items():
            self.texts[key] = [*self.texts.get(key, [])[:2], *texts]
        self.problems = later.problems | self.problems


class TrainingYaml:
    """Gathers keys into parts, and joins the parts that belong to one file."""

    def __init__(self, collector: ItemCollector) -> None:
        self._collector = collector
        self._part: _Part | None = None
        self._earlier: _Part | None = None
        """This came before the last line that is no setting. The next keys may be the rest of it."""
        self._interrupted_at = 0
        self._inner_indent = 0
        """This is the indent of the first line in the open section."""
        self._after_caption = False
        self._after_gap = False
        self._in_section = False
        self._key: str | None = None
        """The open section's lines go to this key, if it is one that is kept."""

    @property
    def is_open(self) -> bool:
        return bool(self._part or self._earlier)

    def give_way(self) -> None:
        """Another kind of file has begun, so later keys are not the rest of one that was broken off."""
        if not self._part:
            self._emit()

    def feed(self, number: int, line: str) -> None:
        """`line` has no comments."""
        line = line[:_LONGEST_LINE].rstrip()
        entry = _entry_in(line)
        if self._part:
            self._continue_part(self._part, number, line, entry)
        if not self._part:
            self._look_for_keys(number, line, entry)
        self._after_gap = not line
        if line:
            self._after_caption = lines.is_caption(line)
        if "```" in line[3:] or ("```" in line and not entry):
            self.close()

    def close(self) -> None:
        self._end_part()
        self._emit()

    def _look_for_keys(self, number: int, line: str, entry: re.Match[str] | None) -> None:
        if number - self._interrupted_at > lines.FURTHEST_APART:
            self._emit()
        if line.endswith("{") or line.lstrip().startswith("{"):
            self.give_way()  # The keys that follow are a DeepSpeed config's.
        elif entry and entry["key"] in YAML_KEYS and not line.lstrip().startswith(("'", '"')):
            self._part = _Part(number, len(entry["indent"]), self._after_caption)
            self._take(self._part, number, entry)

    def _continue_part(self, part: _Part, number: int, line: str, entry: re.Match[str] | None) -> None:
        text = line.strip()
        indent = len(line) - len(line.lstrip())
        if lines.is_omission(text):
            part.problems.setdefault("incomplete", "an ellipsis stands for settings. Ask for the whole file.")
        elif self._in_section and (
            text.startswith("- ") or indent >= max(part.indent + 1, self._inner_indent)
        ):
            self._inner_indent = self._inner_indent or indent
            if self._key and len(part.texts[self._key][-1]) < _LONGEST_LINE:
                part.texts[self._key][-1] += f"\n{line}"
        # accelerate's file starts with this key.
        elif entry and entry["key"] == "compute_environment":
            self.close()
        elif entry and (indent < part.indent or self._starts_again(part, entry["key"])):
            self._interrupt(number)
        elif entry:
            # Nothing can stand under a key that has its value, so more indentation is a slip.
            self._take(part, number, entry)
        elif _GARBLED.fullmatch(text) or self._hides_a_setting(text):
            part.problems.setdefault("syntax", _unreadable_sentence(number))
        elif not _FILLER.fullmatch(text):
            self._interrupt(number)

    def _starts_again(self, part: _Part, key: str) -> bool:
        """Whether this key starts another file, though no other text came between."""
        if key in part.texts:
            return key in settings.MODEL_AND_OUTPUT_KEYS or key == next(iter(part.texts))
        # A caption of one word looks like a key, so it did not end the part.
        return key in _NAMES_THE_MODEL and self._after_caption and not part.front_end

    def _hides_a_setting(self, text: str) -> bool:
        """After a blank line, a key's name is more likely to stand in a sentence."""
        return not self._after_gap and bool(_AMONG_OTHER_TEXT.search(text))

    def _take(self, part: _Part, number: int, entry: re.Match[str]) -> None:
        key = entry["key"]
        value = _PUNCTUATION.sub("", entry["value"].rstrip("`"))
        self._in_section = bool(_OPENS_A_SECTION.match(value))
        self._inner_indent = 0
        self._key = key if key in YAML_KEYS else None
        if value[:1] not in "\"'{[" and self._hides_a_setting(value):
            part.problems.setdefault("syntax", _unreadable_sentence(number))
        if self._key:
            part.texts[key] = [*part.texts.get(key, [])[:2], value]
        if self._key and value and not entry["space"] and not part.notes:
            part.notes.append(f"Line {number} was read, though YAML needs an ASCII colon and then a space.")

    def _interrupt(self, number: int) -> None:
        self._end_part()
        self._interrupted_at = number

    def _end_part(self) -> None:
        part = self._part
        self._part = None
        if not part:
            return
        if self._earlier and not part.is_another_file_than(self._earlier):
            self._earlier.absorb(part, self._interrupted_at)
        else:
            self._emit()
            self._earlier = part

    def _emit(self) -> None:
        if self._earlier and self._earlier.front_end:
            self._collector.add(_item_from(self._earlier, self._earlier.front_end))
        self._earlier = None


def without_caption(line: str) -> str:
    """Drops a caption that shares its line with a file's first key, as in "My config: bf16: true"."""
    caption = _CAPTION_AND_KEY.match(line)
    return line[caption.end() :] if caption else line


def _entry_in(line: str) -> re.Match[str] | None:
    entry = _ENTRY.match(line)
    return None if entry is None or _NO_SETTING.match(entry["value"]) else entry


def _unreadable_sentence(number: int) -> str:
    return f"line {number} names a setting and cannot be read. Ask for the file that ran."


def _item_from(part: _Part, front_end: str) -> Item:
    item = Item(settings.YAML, part.line, {"front_end": front_end}, part.notes)
    given = {key: _scalar(texts[-1]) for key, texts in part.texts.items()}
    for key, texts in part.texts.items():
        if key in settings.KEYS and len(set(map(_scalar, texts))) > 1:
            settings.add_problem(item, "duplicate_key", f"{key} appears twice. Ask which one ran.")
            del given[key]
    for code, sentence in part.problems.items():
        settings.add_problem(item, code, sentence)
    settings.keep_known(item, given, front_end)
    if not given.keys() & settings.MODEL_AND_OUTPUT_KEYS:
        item.seems_partial = True
        item.notes.append(settings.SEEMS_PARTIAL)
    return item


def _scalar(text: str) -> str:
    """Removes YAML's quotes or anchor. A section, and what cannot be loaded, stay as they are."""
    try:
        value = settings.plain_yaml(text)
    except ValueError:
        return text
    return text if isinstance(value, dict | list) else str(value)


class TrainingCall:
    """Reads a call's literal arguments. It is never run. One that is cut off, or no Python, is skipped."""

    def __init__(self, collector: ItemCollector) -> None:
        self._collector = collector
        self._text = ""
        self._line = 0

    @property
    def is_open(self) -> bool:
        return bool(self._text)

    def feed(self, number: int, line: str) -> None:
        """`line` has no comments."""
        start = _CALL_START.search(line)
        if start:
            self._text = line[start.start() :]
            self._line = number
        elif self.is_open:
            self._text += f"\n{line}"
        if len(self._text) > _LONGEST_CALL:
            self._text = ""
        if ")" not in line:
            return
        depth = 0
        for bracket in re.finditer(r"[()]", self._text):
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
        given = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg in settings.KEYS}
        if len(given) < _FEWEST_SETTINGS:
            return
        front_end = TRL if text.startswith("SFTConfig") else TRAINER
        item = Item(settings.CALL, self._line, {"front_end": front_end})
        config = given.pop("deepspeed", None)
        texts = {}
        for name, value in given.items():
            plain = _literal_text(value)
            if plain is None:
                settings.add_problem(
                    item, "unresolved_expression", f"{name} is an expression. Ask for the value."
                )
            else:
                texts[name] = plain
        if any(keyword.arg is None for keyword in call.keywords):
            settings.add_problem(item, "unresolved_expression", "** may hold more arguments. Ask for them.")
        settings.keep_known(item, texts, front_end)
        if config and _literal_text(config) != "None":
            item.values["deepspeed"] = settings.A_FILE
        self._collector.add(item)


def _literal_text(value: ast.expr) -> str | None:
    """Returns a literal as a command line would have it, and None for any other expression."""
    try:
        return str(ast.literal_eval(value))
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
