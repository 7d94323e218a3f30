"""Shows each line of one source to the readers that may want it."""

import re
from collections.abc import Iterable

from dsrepro.intake.accelerate_yaml import AccelerateYaml
from dsrepro.intake.blocks import Blocks
from dsrepro.intake.config_dump import ConfigDump
from dsrepro.intake.engine_logs import Overflows, PipelineSteps, Throughput, Timers
from dsrepro.intake.items import Found, Item
from dsrepro.intake.trainer_logs import TrainerLines, TrainerState
from dsrepro.intake.versions import Versions

# Reply quoting, then what torchrun, mpirun, Ray, srun and log collectors put before each line.
_PREFIX = re.compile(
    r"(?:[ \t]{0,8}> ?|\[(?:rank|default)\d+\]: ?|\[\d+,\d+\]<std\w+>: ?|\(\w+ pid=\d+[^)]{0,40}\) "
    r"| {0,4}\d{1,4}: |\d{4}-\d\d-\d\dT[\d:.]+Z ){0,20}"
)
_PICTURE = re.compile(r"<img\b|!\[[^\]]{0,200}\]\(")
_PACKAGE = re.compile(
    r"(?:eep[sS]peed|orch|ransformers|ccelerate|nvcc)(?:[^/\]]{0,70}?\d\.\d|"
    r"[\w .]{0,20} [.\u2026]{2}|\s*$)|ds_report"
)
_YAML = ("compute_environment", "deepspeed_config:", "distributed_type", "num_processes", "mixed_precision")
_OVERFLOWS = ("Skipping step", ", skipped=", "Grad overflow", "Reducing dynamic")
_YAML_KEY, _OVERFLOW = (re.compile("|".join(words)) for words in (_YAML, _OVERFLOWS))


class Scanner:
    """Plain substring tests come first throughout: most lines of a long log interest nobody."""

    def __init__(self) -> None:
        found = self._found = Found()
        self._blocks, self._yaml, self._dump = Blocks(found), AccelerateYaml(found), ConfigDump(found)
        self._timers, self._throughput, self._overflows = Timers(found), Throughput(found), Overflows(found)
        self._pipeline, self._trainer, self._state = (
            PipelineSteps(found),
            TrainerLines(found),
            TrainerState(found),
        )
        self._versions = Versions(found)
        self._picture_at = 0

    def scan(self, lines: Iterable[tuple[int, str]]) -> list[Item]:
        number = 0
        for number, line in lines:
            if self._state.is_open:
                line = self._state.take(number, _without_prefix(line))
            elif "log_history" in line:
                self._blocks.close()
                line = self._state.open(number, line)
            if "%|" in line:
                self._trainer.progress_bar = line.partition("{")[0]
            if self._read_log(number, line):
                self._blocks.close()
                if "train_" not in line and "zero_" not in line:
                    continue
            self._read_other(number, line)
        self._finish(number)
        return self._found.items

    def _read_log(self, number: int, line: str) -> bool:
        read = False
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

    def _read_other(self, number: int, line: str) -> None:
        if ("_" in line and (" ." in line or "per_gpu  " in line or "\u2026" in line)) and self._dump.feed(
            number, line
        ):
            self._blocks.close()
            return
        if self._blocks.is_open or "{" in line:
            self._blocks.feed(number, _without_prefix(line))
        if "] " in line or "]=" in line or ".update(" in line or ".pop(" in line:
            self._blocks.note_edit(number, line)
        if self._yaml.is_open or ("_" in line and _YAML_KEY.search(line)):
            self._yaml.feed(number, _without_prefix(line))
        if self._versions.shown or _PACKAGE.search(line):
            self._versions.feed(number, _without_prefix(line))
        # These lines do not count their steps, so only a new code block, engine or caption shows a new run.
        if "```" in line or "DeepSpeed info: version" in line:
            self._timers.finish()
            self._overflows.finish()
            self._trainer.interrupt()
        elif line.endswith(":") and " " in line and line[:1].isalpha():
            self._timers.finish()
            self._trainer.interrupt()
        if not self._picture_at and ("<img" in line or "![" in line) and _PICTURE.search(line):
            self._picture_at = number

    def _finish(self, number: int) -> None:
        self._state.close(number)
        self._blocks.close()
        self._yaml.close()
        for log in (self._timers, self._throughput, self._overflows, self._pipeline, self._trainer):
            log.finish()
        self._dump.finish()
        self._versions.finish()
        if self._picture_at:
            sentence = (
                f"Line {self._picture_at} has a picture, which is not fetched or read. For numbers, ask for "
                "text logs or trainer_state.json."
            )
            self._found.add(Item("picture", self._picture_at, problem=("no_data", sentence)))


def _without_prefix(line: str) -> str:
    prefix = _PREFIX.match(line)
    return line[prefix.end() :] if prefix else line
