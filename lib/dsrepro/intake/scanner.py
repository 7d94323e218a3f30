"""Shows each line of one source to the readers that may want it."""

import re
import unicodedata
from collections.abc import Iterable

from dsrepro.intake import engine_logs, failures, lines, mentions
from dsrepro.intake.accelerate_settings import (
    FIRST_KEYS,
    AccelerateYaml,
    explain_lack_of_config,
    is_deepspeed_setup,
)
from dsrepro.intake.blocks import BlockReader
from dsrepro.intake.configs import ConfigDump, mentions_config
from dsrepro.intake.edits import Edits
from dsrepro.intake.engine_logs import MemoryLines, Overflows, PipelineSteps, Throughput, Timers
from dsrepro.intake.failures import Failures, OutOfMemoryMessages
from dsrepro.intake.items import Found, Item
from dsrepro.intake.lines import Comments
from dsrepro.intake.logs import TrainerLines, TrainerState, label_of, names_a_rank, with_label_of
from dsrepro.intake.mentions import ModelNames, NamedCards, NamedSetup, Topics
from dsrepro.intake.shell import SCRIPT_LINE, Shell, names_launcher
from dsrepro.intake.training_arguments import WANTED, TrainingCall, TrainingYaml, without_caption
from dsrepro.intake.versions import Versions

# Reply quoting, then what torchrun, mpirun, Ray, srun and log collectors put before each line.
_PREFIX = re.compile(
    r"(?:[ \t]{0,8}> ?|\[(?:rank|default)\d+\]: ?|\[\d+,\d+\]<std\w+>: ?|\(\w+ pid=\d+[^)]{0,40}\) "
    r"| {0,4}\d{1,4}: |\d{4}-\d\d-\d\dT[\d:.]+Z ){0,20}"
)
_PICTURE = re.compile(r"<img\b|!\[[^\]]{0,200}\]\(")
_OVERFLOWS = ("Skipping step", ", skipped=", "Grad overflow", "Reducing dynamic")
_YAML_KEY, _OVERFLOW = (re.compile("|".join(words)) for words in (FIRST_KEYS, _OVERFLOWS))
_SCRIPT_OR_KEY = re.compile(
    rf"{_PREFIX.pattern}(?:[ \t`]*(?P<key>[a-z]\w*) {{0,40}}:"
    rf"|#!|[$%+] |(?:\(\w+\) )?\[?[\w.-]+@|{SCRIPT_LINE})"
)
_NOT_IN_BRACES = "has a config's keys, but no brace opens a config before them. Ask for the whole config."


class Scanner:
    """Plain substring tests come first throughout: most lines of a long log interest nobody."""

    def __init__(self, is_python: bool = False) -> None:
        found = self._found = Found()
        self._comments, self._edits = Comments(is_python), Edits(found)
        self._blocks = BlockReader(found, self._edits)
        self._yaml, self._dump = AccelerateYaml(found), ConfigDump(found)
        self._timers, self._throughput, self._overflows = Timers(found), Throughput(found), Overflows(found)
        self._pipeline, self._trainer, self._state = (
            PipelineSteps(found),
            TrainerLines(found),
            TrainerState(found),
        )
        self._versions = Versions(found)
        self._shell, self._training_yaml = Shell(found), TrainingYaml(found)
        self._memory, self._messages = MemoryLines(found), OutOfMemoryMessages(found)
        self._call = TrainingCall(found)
        self._models = ModelNames(found)
        self._failures = Failures(found, self._messages.tracebacks)
        self.topics = Topics()
        self.cards = NamedCards()
        self.named_setup = NamedSetup()
        self._picture_at = self._commented_at = self._keys_at = 0
        self._hidden_from = 0
        """The line on which the comment that is still open began."""
        self._last_text_at = 0

    def scan(self, lines: Iterable[tuple[int, str]]) -> list[Item]:
        number = started_at = 0
        start = ""
        for number, typed in lines:
            # A Chinese or Japanese keyboard types full-width marks, which this turns into ASCII's.
            line = unicodedata.normalize("NFKC", typed)
            if self._state.is_open:
                line = self._state.take(number, _without_prefix(line))
            live = self._without_comments(number, line)
            if "log_history" in live and (rest := self._state.open(number, line)) is not line:
                self._blocks.close()
                line = live = rest
            if "%|" in line:
                self._trainer.progress_bar = line.partition("{")[0]
            if number <= mentions.LAST_LINE_READ and not (self._blocks.is_open or self._hidden_from):
                self.topics.feed(line)
                # A heading starts as a comment does, so only comments in code are passed over.
                self.named_setup.feed(number, live if self.topics.is_in_code else line)
            self.cards.feed(number, line)
            if "WorkNCCL" in line:
                self._failures.feed_watchdog(number, line)
            is_error = "rror" in line or "xception" in line or "of memory" in line or "would exceed" in line
            if is_error or self._messages.is_open:
                self._read_error(number, line)
            # Scripts keep their output in comments, but a comment in a config is only that.
            logged = live if self._blocks.is_open or self._yaml.is_open else line
            # A progress bar draws its line again without the rank's prefix, which only the first part has.
            if number == started_at:
                logged = with_label_of(start, logged)
            else:
                started_at = number
                start = line
            if self._read_log(number, logged):
                if self._blocks.is_open or self._blocks.aftermath:
                    self._blocks.close()
                if live is line and "train_" not in line and "zero_" not in line:
                    continue
            self._read_other(number, line, live, typed)
        self._finish(number)
        return self._found.items

    def _without_comments(self, number: int, line: str) -> str:
        has_mark = "#" in line or "//" in line or "/*" in line or "<!--" in line
        if not (has_mark or self._comments.awaited or "```" in line or '"""' in line or "'''" in line):
            return line
        text = _without_prefix(line)
        live = self._comments.blanked(text, self._blocks.is_open, self._edits.is_continued)
        if text.strip():
            self._last_text_at = number
        self._hidden_from = (self._hidden_from or number) if self._comments.is_hiding else 0
        if not self._commented_at and _has_settings(text) and not _has_settings(live):
            self._commented_at = number
        return line[: len(line) - len(text)] + live

    def _read_error(self, number: int, line: str) -> None:
        text = _without_prefix(line)
        self._messages.feed(number, line, text)
        self._failures.feed_error(number, line, text)
        self._messages.tracebacks.feed(number, line)

    def _read_log(self, number: int, line: str) -> bool:
        read = False
        is_label = "nitiali" in line or "Engine" in line or "creating fp" in line or "bf16_" in line
        if is_label or self._memory.is_open or "MA" in line or "emory" in line:
            read = self._memory.feed(number, _without_prefix(line) if self._memory.is_open else line)
        if "time (ms)" in line:
            self._timers.feed(number, line)
            read = True
        if "SamplesPerSec" in line:
            self._throughput.feed(number, line)
            read = True
        if " loss: " in line:
            self._pipeline.feed(number, line)
        if "{" in line and ("loss" in line or "train_runtime" in line):
            read |= self._trainer.feed(number, line)
        if (
            not read
            and ("kipp" in line or "verflow" in line or "Reducing" in line)
            and _OVERFLOW.search(line)
        ):
            self._overflows.feed(number, line)
            read = True
        return read

    def _read_other(self, number: int, line: str, live: str, typed: str) -> None:
        may_resume = self._yaml.is_waiting and not self._blocks.is_open
        if self._yaml.is_open or may_resume or ("_" in live and _YAML_KEY.search(live)):
            self._yaml.feed(number, live[len(line) - len(_without_prefix(line)) :])
        uncaptioned = live if self._training_yaml.is_open else without_caption(live)
        self._read_launch(number, line if uncaptioned == live else uncaptioned, uncaptioned)
        if self._call.is_open or "Arguments(" in live or "SFTConfig(" in live:
            self._call.feed(number, _without_prefix(live))
        self._read_for_memory(number, line, live)
        has_dots = " ." in live or "per_gpu  " in live or "\ufffd" in live
        if "_" in live and has_dots and self._dump.feed(number, live):
            self._blocks.close()
            return
        in_blocks = self._blocks.is_open or self._blocks.aftermath or "{" in live
        in_versions = self._versions.wants(line)
        if in_blocks or in_versions or self._edits.wants(live):
            text = _without_prefix(line)
            live = live[len(line) - len(text) :]
            self._blocks.feed(number, text, live, typed)
            if in_versions:
                self._versions.feed(number, text, live)
        if not self._keys_at and ("train_" in live or '":' in live) and mentions_config(live):
            self._keys_at = number
        if "```" in line or "DeepSpeed info: version" in line:
            self._part_runs()
            self._messages.end_run()
        elif _is_caption(line):
            self._part_runs(is_certain=lines.names_a_run(line))
        if not self._picture_at and ("<img" in line or "![" in line) and _PICTURE.search(line):
            self._picture_at = number

    def _part_runs(self, is_certain: bool = False) -> None:
        # These lines do not count their steps, so only a new code block, engine or caption shows a new run.
        for log in (self._timers, self._overflows, self._memory):
            log.finish()
        for counted in (self._trainer, self._throughput, self._pipeline):
            if is_certain:
                counted.finish()
            else:
                counted.interrupt()

    def _read_for_memory(self, number: int, line: str, live: str) -> None:
        if (".py" in line and " in " in line) or "Traceback" in line:
            self._messages.tracebacks.feed(number, line)
            return
        lowered = line.lower()
        if "oom" in lowered or "memory" in lowered or "存" in line:
            # A heading starts as a comment does, so only comments among settings are passed over.
            self._messages.note_mention(number, live if self._blocks.is_open or self._yaml.is_open else line)
        if "model" in lowered or "len" in lowered or "block_size" in lowered or "pretrained" in lowered:
            self._models.feed(number, live)

    def _read_launch(self, number: int, line: str, live: str) -> None:
        start = _SCRIPT_OR_KEY.match(line)
        # Accelerate's YAML shares some keys with Trainer's.
        is_accelerates = self._yaml.taken_at == number
        if is_accelerates:
            self._training_yaml.give_way()
        starts_yaml = start and start["key"] in WANTED and not is_accelerates
        in_yaml = self._training_yaml.is_open or starts_yaml
        in_shell = (
            self._shell.is_open or (start and not start["key"]) or "```" in line or names_launcher(line)
        )
        if in_shell or in_yaml:
            text = _without_prefix(line)
            live = live[len(line) - len(text) :]
            if in_shell:
                self._shell.feed(number, text, live)
            if in_yaml:
                self._training_yaml.feed(number, live)

    def _finish(self, number: int) -> None:
        self._state.close(number)
        self._blocks.close()
        self._yaml.close()
        self._shell.close()
        self._training_yaml.close()
        for log in (self._timers, self._throughput, self._overflows, self._pipeline, self._trainer):
            log.finish()
        self._dump.finish()
        self._versions.finish()
        self._edits.finish()
        self._memory.finish()
        self._messages.end_run()
        self._explain_lack_of_config()
        self._messages.finish()
        self._failures.finish()
        # Only a prediction of memory needs the model's name, which may be private.
        of_memory = (engine_logs.KIND, failures.KIND, failures.MENTION)
        if any(item.kind in of_memory for item in self._found.items):
            self._models.finish()
        if 0 < self._hidden_from < self._last_text_at:
            sentence = (
                f"Line {self._hidden_from} opens a comment that is never closed, so nothing after it is "
                "read. Close it or remove its mark."
            )
            self._found.add(Item("unknown", self._hidden_from, problem=("syntax", sentence)))
        if self._picture_at:
            sentence = (
                f"Line {self._picture_at} has a picture, which is not fetched or read. For numbers, ask for "
                "text logs or trainer_state.json."
            )
            self._found.add(Item("picture", self._picture_at, problem=("no_data", sentence)))

    def _explain_lack_of_config(self) -> None:
        items = self._found.items
        setups = [item for item in items if item.kind == "accelerate_yaml"]
        if any(item.kind in ("ds_config", "engine_config_dump") for item in items):
            return
        if any(item.problem or is_deepspeed_setup(item) for item in setups):
            return
        for item in setups:
            explain_lack_of_config(item)
        # Hjson needs no outer braces, so loose keys may yet be read as a whole file.
        if self._keys_at and not items:
            problem = ("no_data", f"Line {self._keys_at} {_NOT_IN_BRACES}")
            self._found.add(Item("unknown", self._keys_at, problem=problem))
        elif self._commented_at and not items:
            sentence = (
                f"The settings on line {self._commented_at} are in a comment. Ask for the config that ran."
            )
            self._found.add(Item("unknown", self._commented_at, problem=("no_data", sentence)))


def _is_caption(line: str) -> bool:
    if not lines.is_caption(line.lstrip(">")):
        return False
    # A launcher puts its prefix before an empty line too, and before whatever the program prints.
    return not names_a_rank(label_of(f"{line} "))


def _has_settings(text: str) -> bool:
    return ":" in text and (mentions_config(text) or bool(_YAML_KEY.search(text)))


def _without_prefix(line: str) -> str:
    prefix = _PREFIX.match(line)
    return line[prefix.end() :] if prefix else line
