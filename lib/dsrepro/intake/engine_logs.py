"""Reads DeepSpeed's own log lines: timers, throughput, pipeline steps and overflows."""

import math
import re
from statistics import median
from typing import Any

from dsrepro.intake.items import Item, Series
from dsrepro.intake.logs import NUMBER, Log, names_a_rank

# MERGED: (was engine_logs.py) Reads DeepSpeed's own log lines: timers, throughput, pipeline steps and
# MERGED: overflows.


_TIMER = re.compile(r" ?\| ([\w /-]{1,40}): ?(\d{1,12}\.\d\d)(?!\d)")
_RANK = re.compile(r"(?:\[Rank |rank=| Rank )(\d{1,6})")
_OLD_TIMERS = {f"backward{part}": f"bwd{part}" for part in ("", "_inner", "_allreduce")} | {"forward": "fwd"}
_PHASES = ("fwd", "bwd", "bwd_inner", "bwd_allreduce", "step")
_OPTIMIZER = ("optimizer_allgather", "optimizer_gradients", "optimizer_step")
_PIPE = ("pipe_send_output", "pipe_send_grad", "pipe_recv_input", "pipe_recv_grad")
_FOREIGN = {"optimizer", "batch generator", "batch-generator", "forward-compute", "data loader"}
_THROUGHPUT = re.compile(
    r"(?:epoch=\d+/micro_step=(\d{1,12})/global_step=(\d{1,12})|(?<!\d)\d{1,6}/(\d{1,12})), "
    rf"(RunningAvg)?SamplesPerSec=({NUMBER})(?:, CurrSamplesPerSec=({NUMBER}))?"
    rf"(?:, MemAllocated={NUMBER}GB, MaxMemAllocated=({NUMBER})GB)?"
)
_PIPELINE = re.compile(
    rf"steps: (\d{{1,12}}) loss: ({NUMBER}) .{{0,400}}?"
    rf"iter time \(s\): ({NUMBER}) samples/sec: (\d{{1,12}}\.\d{{3}}|inf)"
)
_SCALES = re.compile(rf"Attempted loss scale: ({NUMBER}), (?:reducing to ({NUMBER})|but hysteresis)")
_REDUCED = re.compile(rf"Reducing dynamic loss scale from {NUMBER} to ({NUMBER})")
_ITERATION = re.compile(r"Grad overflow on iteration:? (\d{1,12})")
_PROGRESS = re.compile(r"step=(\d{1,12}), skipped=(\d{1,12}), lr=\[([^\]]{0,400})\]")


class _OneRank(Log):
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


class Timers(_OneRank):
    kind = "timer_log"

    def reset(self) -> None:
        super().reset()
        self._micro_steps, self._old_names = 0, False
        self._parts = {_OPTIMIZER: Series(), _PIPE: Series()}

    def feed(self, number: int, line: str) -> None:
        label = self.take_label(line)
        before, *prints = line.split("time (ms)")
        for text in prints:
            if text[:2].strip() in ("|", "") and not self.is_other_rank(label, before[-30:]):
                self._read(number, text)
            before = text

    def _read(self, number: int, text: str) -> None:
        times = dict(fields := _TIMER.findall(text))
        if not _FOREIGN.isdisjoint(times):
            sentence = (
                f"Line {number} has Megatron's timers, not the engine's. Ask for "
                "wall_clock_breakdown's lines."
            )
            self._found.add(Item(self.kind, number, problem=("not_deepspeed_timers", sentence)))
            return
        if not fields:
            if text.strip():
                self.cut(number)
            return
        if fields[0][0].endswith("_microstep"):
            self.begin(number)
            self._micro_steps += 1
            return
        old = "forward" in times
        row = {f"{_OLD_TIMERS.get(name, name)}_ms": float(value) for name, value in fields}
        if "fwd_ms" not in row:
            for names, series in self._parts.items():
                if fields[0][0] in names:
                    self.begin(number)
                    series.add(row)
        elif "bwd_ms" in row and "step_ms" in row:
            self.begin(number, new_run=bool(self.series.count) and old != self._old_names)
            self._old_names = old
            row["total_ms"] = round(row["fwd_ms"] + row["bwd_ms"] + row["step_ms"], 2)
            self.series.add(row)
        else:
            self.cut(number)

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        values = self.series.columns(*(f"{name}_ms" for name in (*_PHASES, "total")))
        for names, series in self._parts.items():
            values |= {
                k: v for k, v in series.columns(*(f"{name}_ms" for name in names)).items() if k != "position"
            }
        notes = []
        if self.series.count:
            notes += [
                "total is fwd + bwd + step: bwd holds bwd_inner and bwd_allreduce, and step the "
                "optimizer's parts.",
                "The first step is usually warm-up, and is kept here.",
            ]
        if self._micro_steps:
            notes.append("_microstep lines are counted, and not added to these.")
        if self._parts[_PIPE].count:
            notes.append("pipe_ times cover a whole print interval.")
        counts = {"optimizer_steps": self.series.count, "micro_steps": self._micro_steps or None}
        return (counts | values if values or self._micro_steps else {}), notes


class Throughput(Log):
    kind = "throughput_log"

    def reset(self) -> None:
        self._form: tuple[bool, bool] | None = None

    def feed(self, number: int, line: str) -> None:
        if not (found := _THROUGHPUT.search(line)) or (found[4] and not found[7] and not found[6]):
            if "SamplesPerSec=" in line:
                self.cut(number)
            return
        micro, step, old_step, running, average, current, memory = found.groups()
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
    kind = "pipeline_log"

    def feed(self, number: int, line: str) -> None:
        if found := _PIPELINE.search(line):
            step = int(found[1])
            label = self.take_label(line)
            if self.ranks.is_repeat(label, step):
                return
            numbers = dict(
                zip(("loss", "iter_time_s", "samples_per_s"), map(float, found.groups()[1:]), strict=True)
            )
            goes_back = step <= self.series.last.get("steps", -1)
            self.add_step(number, label, step, {"steps": step, **numbers}, new_run=goes_back)
        elif re.search(r"\bsteps: \d+ loss: ", line):
            self.cut(number)

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        values = self.series.columns("steps", "loss", "iter_time_s", "samples_per_s")
        if values:
            batch = median(row["iter_time_s"] * row["samples_per_s"] for row in self.series.rows)
            values["implied_train_batch_size"] = round(batch) if math.isfinite(batch) else None
        return values, [
            "The first loss on a line is the total. In 0.6.2 and 0.6.3, iter time is really in ms."
        ]


class Overflows(_OneRank):
    kind = "overflow_log"

    def reset(self) -> None:
        super().reset()
        self._lines, self._iterations, self._iteration = 0, 0, ""
        self._scale: float | None = None

    def feed(self, number: int, line: str) -> None:
        if progress := _PROGRESS.search(line):
            step = int(progress[1])
            label = self.take_label(line)
            if self.ranks.is_repeat(label, step):
                return
            learning_rates = [float(each) for each in re.findall(NUMBER, progress[3].replace("float64", ""))]
            row = {"step": step, "skipped": int(progress[2]), "lr": learning_rates}
            self.add_step(number, label, step, row, new_run=step < self.series.last.get("step", 0))
            row["lines"] = self._lines  # Only now, as a new run counts from none.
        elif iteration := _ITERATION.search(line):
            self.begin(number)
            self._iterations += iteration[1] != self._iteration
            self._iteration = iteration[1]
        elif reduced := _REDUCED.search(line):
            self._scale = float(reduced[1])
        elif "Skipping step" in line and not self.is_other_rank(self.take_label(line), line):
            self.begin(number)
            self._lines += 1
            if scales := _SCALES.search(line):
                self._scale = float(scales[2] or scales[1])

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        last = self.series.last
        counted = last.get("skipped", 0) + self._lines - last.get("lines", 0)
        skipped = counted if last else self._iterations or self._lines
        values = {"skipped_steps": skipped, "final_loss_scale": self._scale, "last_step": last.get("step")}
        return values | {"lr": last.get("lr")}, ["A few early skips are normal in fp16."] if skipped else []


# MERGED: (was memory_logs.py) Reads what `see_memory_usage` prints: a label, torch's four counters, and the
# MERGED: host's memory.


KIND = "memory_log"
PHASES = ("start", "forward", "backward", "step")
_GB = r"(\d{1,9}(?:\.\d{1,20})?)GB"
# With no white space, so that a wrapped line reads the same.
_COUNTERS = re.compile(rf"MA{_GB}Max_MA{_GB}CA{_GB}Max_CA{_GB}")
_BEGINS = re.compile(r"(?<!\w)MA(?: \d|\s*$)")
_SO_FAR = re.compile(r"MA[\d.](?:(?!GBMA)[\d.GBMaxCA_]){0,120}")
_HOST = re.compile(r"CPU Virtual Memory: +used = (\d{1,9}(?:\.\d{1,20})?) GB")
_COLUMNS = ("allocated_gib", "peak_gib", "reserved_gib", "peak_reserved_gib")
IN_START, AFTER_START, _OTHER = "in_start", "after_start", "other"
_LABEL = re.compile(
    r"Engine (?P<side>before|after) (?P<phase>forward|backward|step)"
    r"|(?P<started>After initializing ZeRO optimizer|end bf16_ ?optimizer)"
    r"|(?:Before|After) (?:initializing optimizer states|creating fp(?:16|32) partitions)"
    r"|Stage 3 initialize beginning|DeepSpeedZeRoOffload initialize|DeepSpeed Engine: (?:After|Before) "
    r"|begin bf16_optimizer|(?:before|after) initializing group \d"
)
_FURTHEST, _LONGEST = 20, 2000


class MemoryLines(Log):
    """A label of the user's own is kept as `other`, since it may say anything."""

    kind = KIND

    def reset(self) -> None:
        self._label, self._half = (0, _OTHER), (0, "")
        self._row_at = 0
        self.is_open = False
        self._phases: dict[str, dict[str, float]] = {}
        self._start_peak: float | None = None

    def feed(self, number: int, line: str) -> bool:
        """Whether the line was one of these."""
        line = line[:_LONGEST]
        text = "".join(line.split()) if self.is_open else ""
        if self.is_open and text and _SO_FAR.fullmatch(self._half[1] + text):
            return self._go_on(self._half[0], self._half[1] + text)
        self._give_up()
        if begins := _BEGINS.search(line):
            return self._go_on(number, "".join(line[begins.start() :].split()))
        if host := _HOST.search(line):
            if self.series.count and number - self._row_at <= _FURTHEST:
                self.series.last.setdefault("host_gib", float(host[1]))
            return True
        if label := _LABEL.search(line):
            moment = f"{label['side']}_{label['phase']}" if label["phase"] else IN_START
            self._label = (number, AFTER_START if label["started"] else moment)
        elif "see_memory_usage]" in line:
            self._label = (number, _OTHER)
        return False

    def finish(self) -> None:
        self._give_up()
        super().finish()

    def _go_on(self, number: int, text: str) -> bool:
        found = _COUNTERS.match(text)
        self.is_open, self._half = not found, (number, text)
        if found:
            self._add(number, found)
        return bool(found)

    def _give_up(self) -> None:
        if self.is_open and "GB" in self._half[1][:20]:
            self.cut(self._half[0])
        self.is_open = False

    def _add(self, number: int, found: re.Match[str]) -> None:
        labelled_at, moment = self._label
        if not labelled_at or number - labelled_at > _FURTHEST:
            labelled_at, moment = number, _OTHER
        starts_again = moment in (IN_START, AFTER_START) and bool(self._phases)
        self.begin(labelled_at, new_run=starts_again)
        self._label, self._row_at = (0, _OTHER), number
        row = dict(zip(_COLUMNS, map(float, found.groups()), strict=True))
        self.series.add({"moment": moment, **row})
        self._summarize(moment, row["allocated_gib"], row["peak_gib"])

    def _summarize(self, moment: str, allocated: float, peak: float) -> None:
        """From every line, as the sample of a long log could miss a phase. Each line resets the peak."""
        if moment == IN_START or (moment == _OTHER and not self._phases):
            self._start_peak = max(self._start_peak or 0, peak)
        elif moment == AFTER_START:
            self._phases["start"] = {"end_gib": allocated}
            if self._start_peak is not None:
                self._phases["start"]["peak_gib"] = max(self._start_peak, peak)
        elif moment.startswith("after_"):
            most = self._phases.setdefault(moment.removeprefix("after_"), {"end_gib": 0, "peak_gib": 0})
            most.update(end_gib=max(most["end_gib"], allocated), peak_gib=max(most["peak_gib"], peak))

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        notes = [
            "DeepSpeed's GB are GiB. A peak is since the line before. host_gib is the whole machine's.",
            "A phase has the most that was allocated in it, and at its end.",
        ]
        return self.series.columns("moment", *_COLUMNS, "host_gib") | self._phases, notes
