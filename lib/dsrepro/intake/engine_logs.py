"""What do DeepSpeed's own log lines say of a run?

There is one reader for each kind of line: timers, throughput, a pipeline's steps, overflows and memory. The
scanner feeds each the lines that may be its own. They build on `logs.Log`, which tells runs and ranks apart,
and each run becomes one item with a column for each number.
"""

import math
import re
from statistics import median
from typing import Any

from dsrepro.intake.items import Item, LogRow, Problem, Series
from dsrepro.intake.logs import NUMBER, Log, names_a_rank

# One timer of wall_clock_breakdown's line, after "time (ms)": ` | fwd: 12.34`.
_TIMER = re.compile(r" ?\| ([\w /-]{1,40}): ?(\d{1,12}\.\d\d)(?!\d)")
# DeepSpeed's own marks of a rank: `[Rank 0]` or `rank=0`.
_RANK = re.compile(r"(?:\[Rank |rank=| Rank )(\d{1,6})")
# Releases through 0.10.0 spell the names out.
_OLD_TIMERS = {f"backward{part}": f"bwd{part}" for part in ("", "_inner", "_allreduce")} | {"forward": "fwd"}
_PHASE_TIMERS = ("fwd", "bwd", "bwd_inner", "bwd_allreduce", "step")
_OPTIMIZER_TIMERS = ("optimizer_allgather", "optimizer_gradients", "optimizer_step")
_PIPE_TIMERS = ("pipe_send_output", "pipe_send_grad", "pipe_recv_input", "pipe_recv_grad")
_MEGATRON_TIMERS = {"optimizer", "batch generator", "batch-generator", "forward-compute", "data loader"}
# Such as `epoch=0/micro_step=20/global_step=10, RunningAvgSamplesPerSec=9.5, CurrSamplesPerSec=9.7`, or in
# old releases `0/10, SamplesPerSec=9.5`.
_THROUGHPUT = re.compile(
    r"(?:epoch=\d+/micro_step=(?P<micro>\d{1,12})/global_step=(?P<step>\d{1,12})"
    r"|(?<!\d)\d{1,6}/(?P<old_step>\d{1,12})), "
    rf"(?P<running>RunningAvg)?SamplesPerSec=(?P<average>{NUMBER})"
    rf"(?:, CurrSamplesPerSec=(?P<current>{NUMBER}))?"
    rf"(?:, MemAllocated={NUMBER}GB, MaxMemAllocated=(?P<memory>{NUMBER})GB)?"
)
# The pipeline engine's line: `steps: 10 loss: 2.3100 iter time (s): 0.500 samples/sec: 64.000`.
_PIPELINE = re.compile(
    rf"steps: (\d{{1,12}}) loss: ({NUMBER}) .{{0,400}}?"
    rf"iter time \(s\): ({NUMBER}) samples/sec: (\d{{1,12}}\.\d{{3}}|inf)"
)
# What follows "Skipping step": `Attempted loss scale: 65536, reducing to 32768`.
_SCALES = re.compile(rf"Attempted loss scale: ({NUMBER}), (?:reducing to ({NUMBER})|but hysteresis)")
_REDUCED = re.compile(rf"Reducing dynamic loss scale from {NUMBER} to ({NUMBER})")
_ITERATION = re.compile(r"Grad overflow on iteration:? (\d{1,12})")
# The engine prints this every steps_per_print steps: `step=10, skipped=2, lr=[0.001]`.
_PROGRESS = re.compile(r"step=(\d{1,12}), skipped=(\d{1,12}), lr=\[([^\]]{0,400})\]")

# The rest is for what `see_memory_usage` prints: a label, torch's four counters, and the host's memory.
MEMORY_LOG = "memory_log"
PHASES = ("start", "forward", "backward", "step")
_GB = r"(\d{1,9}(?:\.\d{1,20})?)GB"
# This sees the line with no white space, so that a wrapped one reads the same:
# `MA1.5GBMax_MA2.0GBCA2.5GBMax_CA3GB`.
_COUNTERS = re.compile(rf"MA{_GB}Max_MA{_GB}CA{_GB}Max_CA{_GB}")
# Such as `MA 1.5 GB`, or a bare `MA` where the line was wrapped.
_COUNTERS_START = re.compile(r"(?<!\w)MA(?: \d|\s*$)")
# As much of the counters as a wrapped line may have given so far: `MA1.5GBMax_`.
_PARTIAL_COUNTERS = re.compile(r"MA[\d.](?:(?!GBMA)[\d.GBMaxCA_]){0,120}")
_HOST = re.compile(r"CPU Virtual Memory: +used = (\d{1,9}(?:\.\d{1,20})?) GB")
_COLUMNS = ("allocated_gib", "peak_gib", "reserved_gib", "peak_reserved_gib")
IN_START = "in_start"
AFTER_START = "after_start"
_OTHER = "other"
# The labels that DeepSpeed itself prints: `Engine after backward`, `After initializing ZeRO optimizer`, which
# ends the start, and those within the start, such as `Stage 3 initialize beginning`.
_LABEL = re.compile(
    r"Engine (?P<side>before|after) (?P<phase>forward|backward|step)"
    r"|(?P<started>After initializing ZeRO optimizer|end bf16_ ?optimizer)"
    r"|(?:Before|After) (?:initializing optimizer states|creating fp(?:16|32) partitions)"
    r"|Stage 3 initialize beginning|DeepSpeedZeRoOffload initialize|DeepSpeed Engine: (?:After|Before) "
    r"|begin bf16_optimizer|(?:before|after) initializing group \d"
)
_MOST_LINES_APART = 20
_LONGEST_LINE = 2000


class _OneRankLog(Log):
    """Some releases print from every rank. The first that is seen stands for all."""

    def reset(self) -> None:
        self._rank = self._label = ""

    def is_other_rank(self, label: str, text: str) -> bool:
        """DeepSpeed's own mark of the rank is in `text`, and the launcher's is `label`."""
        rank = _RANK.search(text)
        if rank:
            self._rank = self._rank or rank[1]
            is_other = rank[1] != self._rank
        elif names_a_rank(label):
            self._label = self._label or label
            is_other = label != self._label
        else:
            is_other = False
        self.ranks.repeats += is_other
        return is_other


class Timers(_OneRankLog):
    """Reads the lines of wall_clock_breakdown."""

    kind = "timer_log"

    def reset(self) -> None:
        super().reset()
        self._micro_steps = 0
        self._old_names = False
        self._parts = {_OPTIMIZER_TIMERS: Series(), _PIPE_TIMERS: Series()}

    def feed(self, number: int, line: str) -> None:
        label = self.take_label(line)
        # Ranks that print at once can share a line. Each one's mark stands just before its "time (ms)".
        before, *prints = line.split("time (ms)")
        for text in prints:
            if text[:2].strip() in ("|", "") and not self.is_other_rank(label, before[-30:]):
                self._read(number, text)
            before = text

    def _read(self, number: int, text: str) -> None:
        fields = _TIMER.findall(text)
        times = dict(fields)
        if not _MEGATRON_TIMERS.isdisjoint(times):
            sentence = (
                f"Line {number} has Megatron's timers, not the engine's. Ask for "
                "wall_clock_breakdown's lines."
            )
            self._collector.add(Item(self.kind, number, problem=Problem("not_deepspeed_timers", sentence)))
            return
        if not fields:
            if text.strip():
                self.note_cut_line(number)
            return
        first_name, _ = fields[0]
        if first_name.endswith("_microstep"):
            self.begin(number)
            self._micro_steps += 1
            return
        has_old_names = "forward" in times
        row = {f"{_OLD_TIMERS.get(name, name)}_ms": float(value) for name, value in fields}
        # The optimizer's and the pipeline's timers come on lines of their own.
        if "fwd_ms" not in row:
            for names, series in self._parts.items():
                if first_name in names:
                    self.begin(number)
                    series.add(row)
        elif "bwd_ms" in row and "step_ms" in row:
            self.begin(number, new_run=bool(self.series.count) and has_old_names != self._old_names)
            self._old_names = has_old_names
            row["total_ms"] = round(row["fwd_ms"] + row["bwd_ms"] + row["step_ms"], 2)
            self.series.add(row)
        else:
            self.note_cut_line(number)

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        values = self.series.columns(*(f"{name}_ms" for name in (*_PHASE_TIMERS, "total")))
        for names, series in self._parts.items():
            columns = series.columns(*(f"{name}_ms" for name in names))
            columns.pop("position", None)  # The item's positions are those of the main line.
            values |= columns
        notes = []
        if self.series.count:
            notes += [
                "total is fwd + bwd + step: bwd holds bwd_inner and bwd_allreduce, and step the "
                "optimizer's parts.",
                "The first step is usually warm-up, and is kept here.",
            ]
        if self._micro_steps:
            notes.append("_microstep lines are counted, and not added to these.")
        if self._parts[_PIPE_TIMERS].count:
            notes.append("pipe_ times cover a whole print interval.")
        counts = {"optimizer_steps": self.series.count, "micro_steps": self._micro_steps or None}
        return (counts | values if values or self._micro_steps else {}), notes


class Throughput(Log):
    """Reads the SamplesPerSec lines of the engine's ThroughputTimer."""

    kind = "throughput_log"

    def reset(self) -> None:
        self._form: tuple[bool, bool] | None = None
        """Whether the lines have micro_step, and RunningAvg. Releases differ in both."""

    def feed(self, number: int, line: str) -> None:
        match = _THROUGHPUT.search(line)
        # A running average is never the last number on a whole line.
        if not match or (match["running"] and not match["memory"] and not match["current"]):
            if "SamplesPerSec=" in line:
                self.note_cut_line(number)
            return
        micro, step, old_step, running, average, current, memory = match.groups()
        form = (bool(micro), bool(running))
        step = int(step or old_step)
        label = self.take_label(line)
        if self.ranks.is_repeat(label, step):
            return
        row = {
            "step": step,
            "running_avg": float(average),
            "current": current and float(current),
            "max_mem_gb": memory and float(memory),
            "micro_step": micro and int(micro),
        }
        last_step = self.series.last.get("step", -1)
        goes_back = step <= last_step if self.is_interrupted else step < last_step
        self.add_step(number, label, step, row, new_run=goes_back or self._form not in (None, form))
        self._form = form

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        values = self.series.columns("step", "running_avg", "current", "max_mem_gb")
        if values:
            # micro_step starts again in each epoch, so only a whole ratio that holds throughout is believed.
            ratios = {(row["micro_step"] or 0) / (row["step"] or math.inf) for row in self.series.rows}
            ratio = ratios.pop()
            values["implied_gas"] = int(ratio) if ratio and ratio.is_integer() and not ratios else None
        return values, ["Another format, or a step that goes back, is another run. Runs are not pooled."]


class PipelineSteps(Log):
    """Reads the line that the pipeline engine prints every steps_per_print steps."""

    kind = "pipeline_log"

    def feed(self, number: int, line: str) -> None:
        if match := _PIPELINE.search(line):
            step = int(match[1])
            label = self.take_label(line)
            if self.ranks.is_repeat(label, step):
                return
            loss, seconds, rate = map(float, match.group(2, 3, 4))
            row: LogRow = {"steps": step, "loss": loss, "iter_time_s": seconds, "samples_per_s": rate}
            goes_back = step <= self.series.last.get("steps", -1)
            self.add_step(number, label, step, row, new_run=goes_back)
        elif re.search(r"\bsteps: \d+ loss: ", line):
            self.note_cut_line(number)

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        values = self.series.columns("steps", "loss", "iter_time_s", "samples_per_s")
        if values:
            batch = median(row["iter_time_s"] * row["samples_per_s"] for row in self.series.rows)
            values["implied_train_batch_size"] = round(batch) if math.isfinite(batch) else None
        return values, [
            "The first loss on a line is the total. In 0.6.2 and 0.6.3, iter time is really in ms."
        ]


class Overflows(_OneRankLog):
    """Counts the steps that were skipped for an overflow, and follows the loss scale."""

    kind = "overflow_log"

    def reset(self) -> None:
        super().reset()
        self._skip_lines = 0
        self._overflowed_iterations = 0
        self._last_iteration = ""
        self._scale: float | None = None

    def feed(self, number: int, line: str) -> None:
        if progress := _PROGRESS.search(line):
            step = int(progress[1])
            label = self.take_label(line)
            if self.ranks.is_repeat(label, step):
                return
            learning_rates = [float(rate) for rate in re.findall(NUMBER, progress[3].replace("float64", ""))]
            row = {"step": step, "skipped": int(progress[2]), "lr": learning_rates}
            self.add_step(number, label, step, row, new_run=step < self.series.last.get("step", 0))
            row["lines"] = self._skip_lines  # Only now, as a new run counts from none.
        elif iteration := _ITERATION.search(line):
            self.begin(number)
            self._overflowed_iterations += iteration[1] != self._last_iteration
            self._last_iteration = iteration[1]
        elif reduced := _REDUCED.search(line):
            self._scale = float(reduced[1])
        elif "Skipping step" in line and not self.is_other_rank(self.take_label(line), line):
            self.begin(number)
            self._skip_lines += 1
            if scales := _SCALES.search(line):
                self._scale = float(scales[2] or scales[1])

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        last = self.series.last
        # The engine's own count is best, plus the skips printed since. Without it, messages are counted.
        counted = last.get("skipped", 0) + self._skip_lines - last.get("lines", 0)
        skipped = counted if last else self._overflowed_iterations or self._skip_lines
        values = {"skipped_steps": skipped, "final_loss_scale": self._scale, "last_step": last.get("step")}
        notes = ["A few early skips are normal in fp16."] if skipped else []
        return values | {"lr": last.get("lr")}, notes


class MemoryLines(Log):
    """Reads what `see_memory_usage` prints. A user's own label is kept as `other`: it may be private."""

    kind = MEMORY_LOG

    def reset(self) -> None:
        # The last label says which moment the next counters are of.
        self._moment = _OTHER
        self._label_at = 0
        # While the reader is open, this is the text of counters that a terminal has wrapped.
        self._counters = ""
        self._counters_at = 0
        self._row_at = 0
        self.is_open = False
        self._phases: dict[str, dict[str, float]] = {}
        self._start_peak: float | None = None

    def feed(self, number: int, line: str) -> bool:
        """Returns whether the line gave numbers. A label alone is noted, and left for other readers too."""
        line = line[:_LONGEST_LINE]
        text = "".join(line.split()) if self.is_open else ""
        if self.is_open and text and _PARTIAL_COUNTERS.fullmatch(self._counters + text):
            return self._continue_counters(self._counters_at, self._counters + text)
        self._drop_unfinished_counters()
        if begins := _COUNTERS_START.search(line):
            return self._continue_counters(number, "".join(line[begins.start() :].split()))
        if host := _HOST.search(line):
            if self.series.count and number - self._row_at <= _MOST_LINES_APART:
                self.series.last.setdefault("host_gib", float(host[1]))
            return True
        if label := _LABEL.search(line):
            moment = f"{label['side']}_{label['phase']}" if label["phase"] else IN_START
            self._label_at = number
            self._moment = AFTER_START if label["started"] else moment
        elif "see_memory_usage]" in line:
            self._label_at = number
            self._moment = _OTHER
        return False

    def finish(self) -> None:
        self._drop_unfinished_counters()
        super().finish()

    def _continue_counters(self, number: int, text: str) -> bool:
        match = _COUNTERS.match(text)
        self.is_open = not match
        self._counters_at = number
        self._counters = text
        if match:
            self._add(number, match)
        return bool(match)

    def _drop_unfinished_counters(self) -> None:
        if self.is_open and "GB" in self._counters[:20]:
            self.note_cut_line(self._counters_at)
        self.is_open = False

    def _add(self, number: int, match: re.Match[str]) -> None:
        labelled_at = self._label_at
        moment = self._moment
        if not labelled_at or number - labelled_at > _MOST_LINES_APART:
            labelled_at = number
            moment = _OTHER
        starts_again = moment in (IN_START, AFTER_START) and bool(self._phases)
        self.begin(labelled_at, new_run=starts_again)
        self._label_at = 0
        self._moment = _OTHER
        self._row_at = number
        row = dict(zip(_COLUMNS, map(float, match.groups()), strict=True))
        self.series.add({"moment": moment, **row})
        self._summarize(moment, row["allocated_gib"], row["peak_gib"])

    def _summarize(self, moment: str, allocated: float, peak: float) -> None:
        """Updates each phase's largest numbers. This sees every line, as a sample could miss a phase.

        `see_memory_usage` resets torch's peak each time, so the start's peak is the largest of its lines.
        """
        if moment == IN_START or (moment == _OTHER and not self._phases):
            self._start_peak = max(self._start_peak or 0, peak)
        elif moment == AFTER_START:
            self._phases["start"] = {"end_gib": allocated}
            if self._start_peak is not None:
                self._phases["start"]["peak_gib"] = max(self._start_peak, peak)
        elif moment.startswith("after_"):
            largest = self._phases.setdefault(moment.removeprefix("after_"), {"end_gib": 0, "peak_gib": 0})
            largest.update(
                end_gib=max(largest["end_gib"], allocated), peak_gib=max(largest["peak_gib"], peak)
            )

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        notes = [
            "DeepSpeed's GB are GiB. A peak is since the line before. host_gib is the whole machine's.",
            "A phase has the most that was allocated in it, and at its end.",
        ]
        return self.series.columns("moment", *_COLUMNS, "host_gib") | self._phases, notes
