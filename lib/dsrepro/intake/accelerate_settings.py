"""What does a pasted accelerate config ask for?

`AccelerateYaml` reads the YAML file, or the same settings as `accelerate env` lists them. It gathers known
keys into files, and decides where one file ends and the next begins, as people often paste two to compare.
Each value is then converted as accelerate would: it loads the file as YAML, and passes each setting on as
text in an environment variable. Triage asks `is_deepspeed_setup` whether the item can stand for a DeepSpeed
config.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from dsrepro.intake import lines
from dsrepro.intake.items import Item, ItemCollector, Problem

# These values of distributed_type use another engine. Each has its wording in a sentence.
OTHER_ENGINES = {"FSDP": "an FSDP", "MEGATRON_LM": "a Megatron-LM"}
_LONGEST_VALUE = 300

# A file is recognized by one of these.
FIRST_KEYS = (
    "compute_environment",
    "deepspeed_config",
    "distributed_type",
    "mixed_precision",
    "num_processes",
    "num_machines",
)
_KEPT_AS_THEY_ARE = (
    "compute_environment",
    "distributed_type",
    "zero_stage",
    "gradient_accumulation_steps",
    "gradient_clipping",
)
# A first key without quotes, before its value or the end of the line: `- mixed_precision: bf16`.
_STARTS = re.compile(rf"(?<![\w\"'])(?:{'|'.join(FIRST_KEYS)}) ?: *(?=[\w'\"{{$]|$)", re.ASCII)
# These can go on with a file after other text. Trainer's YAML has the first two too, but not indented.
_RESUMES = re.compile(
    r"(?:\s+gradient_(?:accumulation_steps|clipping)|\s*zero_stage|\s*offload_(?:optimizer|param)_device) ?:"
)
# A key with its value, in the file or in the list: `- zero_stage: 3`.
_ENTRY = re.compile(r"""[\s*\ufffd-]*["']?(\w+)["']?[ \t]{0,40}:(.*)""")
# The list has DeepSpeed's settings as a dict on one line: `{'zero_stage': 3, 'gradient_clipping': 1.0}`.
_INLINE = re.compile(r"""(?:^|[{,])\s*['"]?(\w+)['"]?: ?([^,{}]+)""")
_TELLING_KEYS = {"compute_environment", "distributed_type", "zero_stage"}
# A key with words on both sides: `I set mixed_precision: bf16 and it hangs`.
_IN_A_SENTENCE = re.compile(r"[A-Za-z,] `?\w+: *[\w'\"]+`?[,.]? +[A-Za-z]+\b(?!:)")
_IN_A_CHINESE_SENTENCE = re.compile(r"[^\W\x00-\x7f] ?`?(?a:\w+: *[\w'\"]+)`?,? ?[^\W\x00-\x7f]")
_KEYS_SHARED_WITH_TRAINER = ("gradient_accumulation_steps", "fp16")
_TRAINER_KEYS = ("model_name_or_path", "base_model", "per_device_train_batch_size")
_LONGEST_LINE = 2000
_MOST_STRAY_LINES = 3


class _SettingLine(NamedTuple):
    line: int
    text: str


@dataclass
class _File:
    """The settings that seem so far to be of one file. `after_gap` says that a blank line came before it."""

    line: int
    first_key: str
    after_gap: bool
    entries: dict[str, _SettingLine] = field(default_factory=dict)
    problem: Problem | None = None

    @property
    def is_whole(self) -> bool:
        """Whether it has enough of accelerate's own keys to be a file by itself."""
        keys = self.entries.keys()
        if keys == {"distributed_type"}:
            return self.entries["distributed_type"].text in OTHER_ENGINES
        return len(keys) > 1 and bool(keys & _TELLING_KEYS)

    def is_apart_from(self, earlier: "_File") -> bool:
        """Whether it is another file. One repeated key is more likely a slip within one file."""
        shared = self.entries.keys() & earlier.entries.keys()
        return self.is_whole and (len(shared) > 1 or (self.after_gap and bool(shared & _TELLING_KEYS)))

    def is_rest_of(self, earlier: "_File") -> bool:
        """Whether it has what the earlier one lacks, and cannot stand beside it as another file."""
        shared = self.entries.keys() & earlier.entries.keys()
        if not earlier.is_whole and self.first_key == "compute_environment":
            return False
        return len(shared) < len(self.entries) and not (shared and self.is_whole)

    def note_stray(self, number: int) -> None:
        sentence = f"line {number} is not a setting or a comment. Ask for the whole file."
        self.problem = self.problem or Problem("syntax", sentence)

    def add(self, key: str, entry: _SettingLine) -> None:
        other = self.entries.setdefault(key, entry)
        if other.text != entry.text:
            sentence = f"{key} appears twice (line {other.line} and {entry.line}). Ask which one ran."
            self.problem = self.problem or Problem("duplicate_key", sentence)


class AccelerateYaml:
    """Reads keys without their indentation, which pasting often loses: no two sections share a key."""

    def __init__(self, collector: ItemCollector) -> None:
        self._collector = collector
        self._files: list[_File] = []
        """The last is being read. If there are two, it may yet prove to be the end of the first."""
        self.is_open = False
        self._prefix = ""
        """What stood before the first key, such as a bullet, is taken off each later line."""
        self._strays: list[int] = []
        """These lines since the last setting were neither settings nor blank."""
        self._after_gap = False
        self._in_braces = False
        self._earlier: _File | None = None
        """Other text has broken this file off. The next keys may be the rest of it."""
        self._broken_at = 0
        self.taken_at = 0
        """This is the last line that gave a setting."""

    @property
    def may_resume(self) -> bool:
        return self._earlier is not None

    def feed(self, number: int, line: str) -> None:
        """`line` has no comments."""
        line = line[:_LONGEST_LINE]
        if self.is_open:
            self._continue_file(number, line.removeprefix(self._prefix))
        elif "```" in line or number - self._broken_at > lines.FURTHEST_APART:
            self.close()
        # Only a line that the open file did not take can start or resume one.
        if self.is_open and self._strays[-1:] != [number]:
            return
        start = _STARTS.search(line)
        if start and not _is_remark(line, start.start()):
            self._break_off(number)
            self.is_open = True
            self._prefix = line[: start.start()].rstrip("` ")
            self._continue_file(number, line[start.start() :])
        elif self._earlier and not self.is_open and _RESUMES.match(line):
            self.is_open = True
            self._continue_file(number, line)

    def close(self) -> None:
        self._break_off(number=0)
        self._hand_in_earlier()

    def _break_off(self, number: int) -> None:
        """Stops reading at other text. The file is held back, as the rest of it may follow."""
        if not self.is_open:
            return
        self._join_or_separate()
        self._end_file()
        self._broken_at = self._strays[0] if self._strays else number
        self.is_open = False
        self._strays = []
        self._after_gap = False
        self._in_braces = False

    def _continue_file(self, number: int, line: str) -> None:
        text = line.strip()
        if self._in_braces and "```" not in text:
            self._take_inline(number, text)
        elif entry := _ENTRY.match(line):
            self._take(number, entry[1], entry[2].strip("` \t\ufffd"))
        elif text in ("", "---"):
            self._after_gap = True
        elif self._files and not self._after_gap and _GARBLED.fullmatch(text):
            self._files[-1].note_stray(number)
        elif text.startswith("-") and not lines.is_omission(text):
            pass  # An item of a list, which none of our keys has.
        elif (text.endswith(":") and self._after_gap) or len(self._strays) >= _MOST_STRAY_LINES:
            self._break_off(number)
        else:
            self._strays.append(number)
        if "```" in text[1:] or (text.startswith("```") and self._files):
            self.close()

    def _take(self, number: int, key: str, text: str) -> None:
        if self._after_gap and key in _TRAINER_KEYS:
            self.close()
        if key not in KEYS and key != "deepspeed_config":
            return
        if self._strays and self._after_gap and key in _KEYS_SHARED_WITH_TRAINER:
            self._break_off(number)
            return
        self.taken_at = number
        last = self._files[-1] if self._files else None
        is_repeat = last is not None and (key == last.first_key or key in last.entries)
        if last and self._strays and is_repeat:
            self._join_or_separate()
            self._end_file()
        elif last and self._strays:
            last.note_stray(self._strays[0])
        # A key that comes again may start a second file. `_join_or_separate` decides once more of it is seen.
        if last is None or (is_repeat and (key == last.first_key or self._after_gap or self._strays)):
            self._join_or_separate()
            self._files.append(_File(number, key, self._after_gap))
        self._strays = []
        self._after_gap = False
        if key != "deepspeed_config":
            self._files[-1].add(key, _SettingLine(number, text))
        elif text.startswith("{"):
            self._take_inline(number, text)

    def _take_inline(self, number: int, text: str) -> None:
        self._in_braces = "}" not in text
        inner = text.partition("}")[0]
        if ":" in _INLINE.sub("", inner):
            self._files[-1].note_stray(number)
        for key, value in _INLINE.findall(inner):
            if key in KEYS:
                self._files[-1].add(key, _SettingLine(number, value.strip()))

    def _join_or_separate(self) -> None:
        """Leaves at most one file. Keys that repeat and make no file of their own belong to the last."""
        if len(self._files) < 2:
            return
        earlier, later = self._files
        if later.is_apart_from(earlier):
            self._files = [earlier]
            self._end_file()
            self._files = [later]
        else:
            for key, entry in later.entries.items():
                earlier.add(key, entry)
            self._files = [earlier]

    def _end_file(self) -> None:
        """Joins the file to the one that was broken off, or else holds it back in that one's place."""
        files = self._files
        self._files = []
        for file in files:
            if self._earlier and self._broken_at and file.is_rest_of(self._earlier):
                self._earlier.note_stray(self._broken_at)
                self._earlier.entries = file.entries | self._earlier.entries
            else:
                self._hand_in_earlier()
                self._earlier = file
            self._broken_at = 0

    def _hand_in_earlier(self) -> None:
        file = self._earlier
        self._earlier = None
        if file and file.is_whole:
            self._collector.add(_item_from(file.entries, file.line, file.problem))


def _is_remark(line: str, start: int) -> bool:
    """Whether the key at `start` is in a sentence, or behind another language's comment mark."""
    if line[:start].rstrip().endswith((";", "/", "%")):
        return True
    # The word before the key ends a few characters back, as a space and a backtick may lie between.
    is_in_english = any(_IN_A_SENTENCE.match(line, max(0, start - back)) for back in (2, 3))
    if is_in_english:
        return True
    return any(_IN_A_CHINESE_SENTENCE.match(line, max(0, start - back)) for back in (1, 2, 3))


def _item_from(entries: dict[str, _SettingLine], line: int, problem: Problem | None) -> Item:
    """Makes the item of a file that starts on `line`. If the file is damaged, no value is kept."""
    settings: dict[str, Any] = dict.fromkeys(KEYS)
    for key, entry in entries.items():
        try:
            settings[key] = _converted(key, entry.text)
        except (yaml.YAMLError, ValueError):
            sentence = f"{key} on line {entry.line} is not a plain value of its type. Ask for the value."
            problem = problem or Problem("unresolved_expression", sentence)
    item = Item("accelerate_yaml", line)
    if problem:
        item.refuse(problem.code, f"In the accelerate config at line {line}, {problem.sentence}")
        return item
    item.values = {key: settings[key] for key in _KEPT_AS_THEY_ARE} | {
        "offload_optimizer": settings["offload_optimizer_device"],
        "offload_param": settings["offload_param_device"],
        # Old files have fp16 in place of mixed_precision.
        "precision": settings["mixed_precision"] or ("fp16" if settings["fp16"] else None),
        "world_size": settings["num_processes"],
        "num_machines": settings["num_machines"],
    }
    if settings["num_machines"] not in (None, 1):
        item.notes.append("num_processes is the total over all machines.")
    if reason := why_not_deepspeed(item):
        item.notes.append(reason)
    elif file := settings["deepspeed_config_file"]:
        # Only a short relative path is shown whole: others can name a host or a user.
        name = file if re.fullmatch(r"[\w-]+/[\w.-]+", file) else re.split(r"[/\\:]", file)[-1]
        sentence = (
            f"The accelerate config at line {line} points to {name}, which is not opened. Ask for that file."
        )
        item.problem = Problem("missing_referenced_file", sentence)
    elif settings["zero_stage"] is not None and settings["gradient_clipping"] is None:
        item.notes.append(
            "gradient_clipping is omitted: accelerate fills in 1.0, and Trainer its max_grad_norm."
        )
    return item


def why_not_deepspeed(item: Item) -> str | None:
    """Returns a sentence if distributed_type names something other than DeepSpeed."""
    kind = item.values.get("distributed_type")
    if kind in (None, "DEEPSPEED"):
        return None
    engine = OTHER_ENGINES.get(kind, f"a {kind}")
    return f"The accelerate config at line {item.line} is {engine} set-up, which does not turn DeepSpeed on."


def is_deepspeed_setup(item: Item) -> bool:
    """Whether the item has a ZeRO stage and turns DeepSpeed on, so that it can stand for a config."""
    return item.values.get("zero_stage") is not None and not why_not_deepspeed(item)


def explain_lack_of_config(item: Item) -> None:
    """Gives a problem to settings that are all that a paste has, and do not stand for a config."""
    if reason := why_not_deepspeed(item):
        item.notes.remove(reason)
        item.problem = Problem("not_deepspeed", f"{reason} Ask for the DeepSpeed config.")
    else:
        sentence = f"The accelerate config at line {item.line} has no zero_stage. Ask which stage ran."
        item.problem = Problem("incomplete", sentence)


def _converted(key: str, text: str) -> Any:
    # Aliases and tags reach beyond the line.
    if len(text) > _LONGEST_VALUE or text.startswith(("[", "{", "*", "!", "|", ">")):
        raise ValueError(text)
    value = yaml.safe_load(text)
    if value is None or (str(value).lower() == "none" and KEYS[key] is not _device):
        return None
    return KEYS[key](str(value))


def _word(text: str) -> str:
    if not re.fullmatch(r"(?:\w+\.)?\w{1,60}", text, re.ASCII):
        raise ValueError(text)
    return text.rpartition(".")[2]  # accelerate can print an enum's whole name.


def _or_auto(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: "auto" if text.lower() == "auto" else convert(text)


def _device(text: str) -> str | bool:
    return False if text.lower() == "none" else _word(text).lower()


def _precision(text: str) -> str:
    # YAML loads a bare `no` as False.
    return "fp32" if text.lower() in ("no", "false") else _word(text).lower()


# Each key has a function that converts its text or raises a ValueError.
KEYS: dict[str, Callable[[str], Any]] = {
    "compute_environment": _word,
    "distributed_type": lambda text: "NO" if text == "False" else _word(text).upper(),
    "zero_stage": int,
    "gradient_accumulation_steps": _or_auto(int),
    "gradient_clipping": _or_auto(float),
    "offload_optimizer_device": _device,
    "offload_param_device": _device,
    "mixed_precision": _precision,
    "fp16": lambda text: text == "True",
    "num_processes": _or_auto(int),
    "num_machines": _or_auto(int),
    "deepspeed_config_file": str,
}
# A setting that has lost its colon: `num_processes 8`.
_GARBLED = re.compile(rf"[\s*-]*(?:{'|'.join(KEYS)})(?:[ =;]+[^ =;]+)?")
