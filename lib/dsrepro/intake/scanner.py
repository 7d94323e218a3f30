"""Which readers is a line of a paste shown to, and in what order?

`paste.read` gives each source to a `Scanner`, which goes through it once and returns the items that its
readers collected. A line passes these stages:

    Stage        Readers                               Why here
    1. History   TrainerState                          A long `log_history` is consumed before others see it.
    2. Comments  Comments                              No setting or version may come from a comment.
    3. Mentions  Topics, NamedSetup, NamedCards        They only take notes, so they hide nothing from others.
    4. Failures  OutOfMemoryMessages, Failures,        The first two ask for the frames above an error
                 Tracebacks                            before the third forgets them.
    5. Logs      MemoryLines, Timers, Throughput,      These are the bulk of a large paste. A line that they
                 PipelineSteps, TrainerLines,          take usually stops here.
                 Overflows
    6. Launch    AccelerateYaml, Shell, TrainingYaml,  Accelerate's YAML has the first claim on the keys that
                 TrainingCall                          it shares with Trainer's.
    7. Memory    Tracebacks, OutOfMemoryMessages,      Frames and model names give a failure its context.
                 ModelNames
    8. Configs   ConfigDump, BlockReader (which feeds  A row of the engine's dump may hold braces, so it stops
                 Edits), Versions                      before it can pass for a config.
    9. Breaks    The readers of logs                   A code fence or a caption may start another run.

Most lines of a long log interest no reader, so a cheap substring test stands before most calls. Some tests
leave out a first letter ("rror", "kipp") to match both cases. They are inline, which saves a call.

One line has several forms. `typed` is as it came, `line` is normalized, `text` lacks the prefix of a launcher
or a quoted reply, and `uncommented` has spaces in place of its comments, so that positions still agree.
"""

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
from dsrepro.intake.items import Item, ItemCollector, Problem
from dsrepro.intake.lines import Comments
from dsrepro.intake.logs import TrainerLines, TrainerState, label_of, names_a_rank, with_label_of
from dsrepro.intake.mentions import ModelNames, NamedCards, NamedSetup, Topics
from dsrepro.intake.shell import SCRIPT_LINE, Shell, names_launcher
from dsrepro.intake.training_arguments import YAML_KEYS, TrainingCall, TrainingYaml, without_caption
from dsrepro.intake.versions import Versions

# Reply quoting, then what torchrun, mpirun, Ray, srun and log collectors put before each line: `> `,
# `[rank0]: `, `[1,0]<stdout>:`, `(Worker pid=7) `, ` 3: ` and `2025-01-01T10:00:00Z `.
_PREFIX = re.compile(
    r"(?:[ \t]{0,8}> ?|\[(?:rank|default)\d+\]: ?|\[\d+,\d+\]<std\w+>: ?|\(\w+ pid=\d+[^)]{0,40}\) "
    r"| {0,4}\d{1,4}: |\d{4}-\d\d-\d\dT[\d:.]+Z ){0,20}"
)
# A picture in HTML or Markdown: `![loss](curve.png)`.
_PICTURE = re.compile(r"<img\b|!\[[^\]]{0,200}\]\(")
_OVERFLOW = re.compile("|".join(("Skipping step", ", skipped=", "Grad overflow", "Reducing dynamic")))
_ACCELERATE_KEY = re.compile("|".join(FIRST_KEYS))
# The start of a YAML entry (`bf16: true`, which sets `key`), or of a line of a shell: `#!/bin/bash`, `$ ls`,
# `me@box:~$ ls` or `export GPUS=8`.
_SCRIPT_OR_KEY = re.compile(
    rf"{_PREFIX.pattern}(?:[ \t`]*(?P<key>[a-z]\w*) {{0,40}}:"
    rf"|#!|[$%+] |(?:\(\w+\) )?\[?[\w.-]+@|{SCRIPT_LINE})"
)
_NOT_IN_BRACES = "has a config's keys, but no brace opens a config before them. Ask for the whole config."


class Scanner:
    """Reads one source. The module's docstring lists the stages that its comments number."""

    def __init__(self, is_python: bool = False) -> None:
        collector = ItemCollector()
        self._collector = collector
        self._comments = Comments(is_python)

        self.topics = Topics()
        self.cards = NamedCards()
        self.named_setup = NamedSetup()
        self._models = ModelNames(collector)

        self._out_of_memory = OutOfMemoryMessages(collector)
        self._failures = Failures(collector, self._out_of_memory.tracebacks)

        self._trainer_state = TrainerState(collector)
        self._memory_log = MemoryLines(collector)
        self._timers = Timers(collector)
        self._throughput = Throughput(collector)
        self._pipeline = PipelineSteps(collector)
        self._trainer_log = TrainerLines(collector)
        self._overflows = Overflows(collector)

        self._accelerate = AccelerateYaml(collector)
        self._shell = Shell(collector)
        self._training_yaml = TrainingYaml(collector)
        self._training_call = TrainingCall(collector)

        self._dump = ConfigDump(collector)
        self._edits = Edits(collector)
        self._blocks = BlockReader(collector, self._edits)
        self._versions = Versions(collector)

        # These line numbers explain, at the end, why something was not read. 0 means that there is none.
        self._picture_at = 0
        self._commented_settings_at = 0
        self._config_keys_at = 0
        self._open_comment_at = 0
        self._last_text_at = 0

    def scan(self, numbered_lines: Iterable[tuple[int, str]]) -> list[Item]:
        """Returns the source's items, in the order of their lines."""
        number = 0
        # A line that a progress bar redraws comes in several parts, which share a number.
        first_part = ""
        first_part_at = 0
        for number, typed in numbered_lines:
            # A Chinese or Japanese keyboard types full-width marks, which this turns into ASCII's.
            line = unicodedata.normalize("NFKC", typed)

            # 1 and 2. Only what follows the history goes on. A history in a comment is not opened.
            if self._trainer_state.is_open:
                line = self._trainer_state.take(number, _without_prefix(line))
            uncommented = self._without_comments(number, line)
            if "log_history" in uncommented:
                after_history = self._trainer_state.open(number, line)
                if after_history is not line:
                    self._blocks.close()
                    line = uncommented = after_history

            # 3. Mentions.
            if number <= mentions.LAST_LINE_READ and not (self._blocks.is_open or self._open_comment_at):
                self.topics.feed(line)
                # A heading starts as a comment does, so only comments in code are passed over.
                self.named_setup.feed(number, uncommented if self.topics.is_in_code else line)
            self.cards.feed(number, line)

            # 4. Failures.
            if "WorkNCCL" in line:
                self._failures.feed_watchdog(number, line)
            is_error = "rror" in line or "xception" in line or "of memory" in line or "would exceed" in line
            if is_error or self._out_of_memory.is_open:
                self._read_error(number, line)

            # 5. Logs. Scripts keep their output in comments, but a comment in a config is only that.
            logged = uncommented if self._blocks.is_open or self._accelerate.is_open else line
            if "%|" in line:
                self._trainer_log.progress_bar = line.partition("{")[0]
            if number == first_part_at:
                # Only the first part has the rank's prefix.
                logged = with_label_of(first_part, logged)
            else:
                first_part_at = number
                first_part = line
            if self._read_log(number, logged):
                if self._blocks.is_open or self._blocks.after_config:
                    self._blocks.close()
                # The line still goes on if it may have a comment, or a config's key beside the log's entry.
                if uncommented is line and "train_" not in line and "zero_" not in line:
                    continue

            # 6 to 9.
            self._read_settings_and_prose(number, line, uncommented, typed)
        self._finish(number)
        return self._collector.items

    def _without_comments(self, number: int, line: str) -> str:
        """Blanks the comments. A line that cannot have any comes back as the same object."""
        has_mark = "#" in line or "//" in line or "/*" in line or "<!--" in line
        if not (has_mark or self._comments.awaited or "```" in line or '"""' in line or "'''" in line):
            return line
        text = _without_prefix(line)
        uncommented = self._comments.blanked(text, self._blocks.is_open, self._edits.is_continued)
        if text.strip():
            self._last_text_at = number
        self._open_comment_at = (self._open_comment_at or number) if self._comments.is_hiding else 0
        if not self._commented_settings_at and _has_settings(text) and not _has_settings(uncommented):
            self._commented_settings_at = number
        return line[: len(line) - len(text)] + uncommented

    def _read_error(self, number: int, line: str) -> None:
        text = _without_prefix(line)
        self._out_of_memory.feed(number, line, text)
        self._failures.feed_error(number, line, text)
        self._out_of_memory.tracebacks.feed(number, line)

    def _read_log(self, number: int, line: str) -> bool:
        """Shows the line to the readers of logs, and returns whether one took it."""
        is_taken = False
        # These are parts of the labels that DeepSpeed prints above its memory counters.
        is_label = "nitiali" in line or "Engine" in line or "creating fp" in line or "bf16_" in line
        if is_label or self._memory_log.is_open or "MA" in line or "emory" in line:
            text = _without_prefix(line) if self._memory_log.is_open else line
            is_taken = self._memory_log.feed(number, text)
        if "time (ms)" in line:
            self._timers.feed(number, line)
            is_taken = True
        if "SamplesPerSec" in line:
            self._throughput.feed(number, line)
            is_taken = True
        if " loss: " in line:
            self._pipeline.feed(number, line)
        if "{" in line and ("loss" in line or "train_runtime" in line):
            is_taken |= self._trainer_log.feed(number, line)
        may_overflow = not is_taken and ("kipp" in line or "verflow" in line or "Reducing" in line)
        if may_overflow and _OVERFLOW.search(line):
            self._overflows.feed(number, line)
            is_taken = True
        return is_taken

    def _read_settings_and_prose(self, number: int, line: str, uncommented: str, typed: str) -> None:
        # 6. Launch.
        may_resume = self._accelerate.may_resume and not self._blocks.is_open
        in_accelerate = self._accelerate.is_open or may_resume
        if in_accelerate or ("_" in uncommented and _ACCELERATE_KEY.search(uncommented)):
            prefix_length = len(line) - len(_without_prefix(line))
            self._accelerate.feed(number, uncommented[prefix_length:])
        uncaptioned = uncommented if self._training_yaml.is_open else without_caption(uncommented)
        self._read_launch(number, line if uncaptioned == uncommented else uncaptioned, uncaptioned)
        if self._training_call.is_open or "Arguments(" in uncommented or "SFTConfig(" in uncommented:
            self._training_call.feed(number, _without_prefix(uncommented))

        # 7. Memory.
        self._read_memory_context(number, line, uncommented)

        # 8. Configs. The engine's dump joins a key to its value with dots, unless the key is too long.
        has_dots = " ." in uncommented or "per_gpu  " in uncommented or "\ufffd" in uncommented
        if "_" in uncommented and has_dots and self._dump.feed(number, uncommented):
            self._blocks.close()
            return
        in_blocks = self._blocks.is_open or self._blocks.after_config or "{" in uncommented
        in_versions = self._versions.wants(line)
        if in_blocks or in_versions or self._edits.wants(uncommented):
            text = _without_prefix(line)
            uncommented = uncommented[len(line) - len(text) :]
            self._blocks.feed(number, text, uncommented, typed)
            if in_versions:
                self._versions.feed(number, text, uncommented)
        may_have_first_key = not self._config_keys_at and ("train_" in uncommented or '":' in uncommented)
        if may_have_first_key and mentions_config(uncommented):
            self._config_keys_at = number

        # 9. Breaks. DeepSpeed's banner with its version is printed as each engine starts.
        if "```" in line or "DeepSpeed info: version" in line:
            self._separate_runs()
            self._out_of_memory.end_run()
        elif _is_caption(line):
            self._separate_runs(is_certain=lines.names_a_run(line))

        if not self._picture_at and ("<img" in line or "![" in line) and _PICTURE.search(line):
            self._picture_at = number

    def _separate_runs(self, is_certain: bool = False) -> None:
        """Tells the readers of logs that another run may begin, or that one does if `is_certain`."""
        # These lines do not count their steps, so only a new code block, engine or caption shows a new run.
        for log in (self._timers, self._overflows, self._memory_log):
            log.finish()
        # These count steps or epochs, so the next line can show that the same run goes on.
        for counting_log in (self._trainer_log, self._throughput, self._pipeline):
            if is_certain:
                counting_log.finish()
            else:
                counting_log.interrupt()

    def _read_memory_context(self, number: int, line: str, uncommented: str) -> None:
        """Reads a traceback's frames, mentions of running out of memory, and the model that ran."""
        if (".py" in line and " in " in line) or "Traceback" in line:
            self._out_of_memory.tracebacks.feed(number, line)
            return
        lowered = line.lower()
        if "oom" in lowered or "memory" in lowered or "存" in line:
            # A heading starts as a comment does, so only comments among settings are passed over.
            among_settings = self._blocks.is_open or self._accelerate.is_open
            self._out_of_memory.note_mention(number, uncommented if among_settings else line)
        if "model" in lowered or "len" in lowered or "block_size" in lowered or "pretrained" in lowered:
            self._models.feed(number, uncommented)

    def _read_launch(self, number: int, line: str, uncommented: str) -> None:
        """Shows the line to the readers of shell commands and of Trainer's YAML."""
        start = _SCRIPT_OR_KEY.match(line)
        # Accelerate's YAML shares some keys with Trainer's.
        is_taken_by_accelerate = self._accelerate.taken_at == number
        if is_taken_by_accelerate:
            self._training_yaml.give_way()
        starts_yaml = start and start["key"] in YAML_KEYS and not is_taken_by_accelerate
        in_yaml = self._training_yaml.is_open or starts_yaml
        in_shell = (
            self._shell.is_open or (start and not start["key"]) or "```" in line or names_launcher(line)
        )
        if in_shell or in_yaml:
            text = _without_prefix(line)
            uncommented = uncommented[len(line) - len(text) :]
            if in_shell:
                self._shell.feed(number, text, uncommented)
            if in_yaml:
                self._training_yaml.feed(number, uncommented)

    def _finish(self, number: int) -> None:
        """Has each reader hand in what it still holds. `number` is the last line's."""
        self._trainer_state.close(number)
        self._blocks.close()
        self._accelerate.close()
        self._shell.close()
        self._training_yaml.close()
        for log in (self._timers, self._throughput, self._overflows, self._pipeline, self._trainer_log):
            log.finish()
        self._dump.finish()
        self._versions.finish()
        # From here on the order matters, as several steps depend on which items have been collected.
        self._edits.finish()
        self._memory_log.finish()
        self._out_of_memory.end_run()
        self._explain_lack_of_config()
        self._out_of_memory.finish()
        self._failures.finish()
        # Only a prediction of memory needs the model's name, which may be private.
        memory_kinds = (engine_logs.MEMORY_LOG, failures.OUT_OF_MEMORY, failures.MENTIONED_OUT_OF_MEMORY)
        if any(item.kind in memory_kinds for item in self._collector.items):
            self._models.finish()
        self._explain_unread_text()

    def _explain_unread_text(self) -> None:
        if 0 < self._open_comment_at < self._last_text_at:
            sentence = (
                f"Line {self._open_comment_at} opens a comment that is never closed, so nothing after it is "
                "read. Close it or remove its mark."
            )
            self._collector.add(Item("unknown", self._open_comment_at, problem=Problem("syntax", sentence)))
        if self._picture_at:
            sentence = (
                f"Line {self._picture_at} has a picture, which is not fetched or read. For numbers, ask for "
                "text logs or trainer_state.json."
            )
            self._collector.add(Item("picture", self._picture_at, problem=Problem("no_data", sentence)))

    def _explain_lack_of_config(self) -> None:
        """Says what to ask for if the source has traces of a config, and nothing that stands for one."""
        items = self._collector.items
        setups = [item for item in items if item.kind == "accelerate_yaml"]
        if any(item.kind in ("ds_config", "engine_config_dump") for item in items):
            return
        if any(item.problem or is_deepspeed_setup(item) for item in setups):
            return
        for item in setups:
            explain_lack_of_config(item)
        # Hjson needs no outer braces, so loose keys may yet be read as a whole file.
        if self._config_keys_at and not items:
            problem = Problem("no_data", f"Line {self._config_keys_at} {_NOT_IN_BRACES}")
            self._collector.add(Item("unknown", self._config_keys_at, problem=problem))
        elif self._commented_settings_at and not items:
            number = self._commented_settings_at
            sentence = f"The settings on line {number} are in a comment. Ask for the config that ran."
            self._collector.add(Item("unknown", number, problem=Problem("no_data", sentence)))


def _is_caption(line: str) -> bool:
    if not lines.is_caption(line.lstrip(">")):
        return False
    # A launcher puts its prefix before an empty line too, and before whatever the program prints.
    return not names_a_rank(label_of(f"{line} "))


def _has_settings(text: str) -> bool:
    return ":" in text and (mentions_config(text) or bool(_ACCELERATE_KEY.search(text)))


def _without_prefix(line: str) -> str:
    prefix = _PREFIX.match(line)
    return line[prefix.end() :] if prefix else line
