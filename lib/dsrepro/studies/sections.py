"""What does every report say of its runs, whatever the notebook claims?

`Study.conclude` calls this with its experiments and their records, and gets parts of the `Result`:

- `comparison_sections` gives Loss, Accuracy, Timing and Memory, which hold every arm of every experiment. The
  first three are always there, and one with nothing to show says why.
- The functions from `fairness_table` on give the conditions under which the runs were made: their settings,
  hooks, versions and devices, and which checks none of them was put through.

Nothing here trains, and nothing here decides the verdict.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

import pandas as pd

import dsrepro
from dsrepro import plots
from dsrepro.analysis.judge.verdict import judge
from dsrepro.analysis.memory import LINES_SHOWN, ON_A_CPU, PHASE_IN_WORDS, PREDICTION_CAVEAT, remarks_on
from dsrepro.analysis.statistics import WARM_UP, Noise, Timing, fairness
from dsrepro.contract.memory import PHASES
from dsrepro.display.chart import Chart
from dsrepro.display.markdown import TextTable
from dsrepro.publish.result import Fairness, FoldedTable, ReportSection, SectionPart
from dsrepro.system.tables import cell
from dsrepro.system.wording import in_bytes, rounded
from dsrepro.values.checks import CHECK_NAMES, CHECK_WORDS, CheckName
from dsrepro.values.finding import Finding
from dsrepro.values.memory import Memory, place_of
from dsrepro.values.record import SHARED_GPUS, Arms, Record, notes_of, provenance_of
from dsrepro.values.watched import Watched

_NO_RUNS = "No training run finished, so there is nothing to compare."
_MEASURED = "Bytes in live tensors, on the rank whose device peak is highest."
_PREDICTED = "What is marked as predicted ran as one rank, on tensors that have real sizes and no values."
_MOST_NAMED_RELEASES = 3

_Measure = Callable[[Record], float]


@dataclass(frozen=True)
class Experiment:
    """What a notebook gave to `Study.experiment`."""

    title: str
    outcome: Arms | Timing
    noise: Noise | None = None
    loss: Chart | None = None

    @property
    def arms(self) -> Arms:
        return self.outcome.arms if isinstance(self.outcome, Timing) else self.outcome

    @property
    def is_timed(self) -> bool:
        """Whether the arms took turns with nothing else running, as they do under `time_steps`."""
        return isinstance(self.outcome, Timing)

    @property
    def any_finished(self) -> bool:
        return any(record.finished for record in self.arms.all)

    def loss_chart(self) -> Chart:
        return self.loss or plots.loss(self.arms, self.noise)


def comparison_sections(
    experiments: list[Experiment], accuracy: str, no_accuracy: str | None
) -> list[ReportSection]:
    """Returns Loss, Accuracy, Timing and perhaps Memory. `accuracy` and `no_accuracy` are as in `Study`."""
    memory = _memory_section(experiments)
    training = _training_sections(experiments, accuracy, no_accuracy)
    return [*training, memory] if memory else training


def _training_sections(
    experiments: list[Experiment], accuracy: str, no_accuracy: str | None
) -> list[ReportSection]:
    computed = map(_drop_hollow_arms, experiments)
    finished = [experiment for experiment in computed if experiment.any_finished]
    if not finished:
        only_hollow_finished = any(experiment.any_finished for experiment in experiments)
        why = plots.HOLLOW if only_hollow_finished else _NO_RUNS
        return [_empty_section(title, why) for title in ("Loss", "Accuracy", "Timing")]

    # A timed run is cut short, so its loss is shown only if it has an arm that no untimed experiment has.
    untimed_arms = _arm_names([experiment for experiment in finished if not experiment.is_timed])
    trained = [
        experiment
        for experiment in finished
        if not experiment.is_timed or experiment.arms.records.keys() - untimed_arms
    ]
    timed_first = sorted(finished, key=lambda experiment: not experiment.is_timed)
    return [
        _loss_section(trained),
        _empty_section("Accuracy", no_accuracy) if no_accuracy else _accuracy_section(trained, accuracy),
        _timing_section(timed_first),
    ]


def _drop_hollow_arms(experiment: Experiment) -> Experiment:
    """Leaves out the arms that only predict memory, whose losses and times are made up."""
    return experiment if experiment.is_timed else replace(experiment, outcome=experiment.arms.computed)


def _arm_names(experiments: list[Experiment]) -> set[str]:
    return {arm for experiment in experiments for arm in experiment.arms.records}


def _loss_section(experiments: list[Experiment]) -> ReportSection:
    measures: dict[str, _Measure] = {"last step": lambda record: record.steps["loss"].iloc[-1]}
    if not experiments[0].arms.all[0].is_watched:
        measures["evaluation"] = lambda record: record.final_or_nan("loss")
    parts = []
    for experiment in experiments:
        rows = _rows_of_means(experiment.arms, list(measures.values()), digits=4)
        parts.append(_section_part(experiment.title, rows, experiment.loss_chart()))
    return {
        "title": "Loss",
        "remark": "Each set-up's loss at the end, as the mean over its seeds.",
        "columns": ["set-up", *measures],
        "parts": parts,
    }


def _accuracy_section(experiments: list[Experiment], name: str) -> ReportSection:
    charts = [plots.accuracy(experiment.arms, name) for experiment in experiments]
    if all(chart.is_empty for chart in charts):
        return _empty_section("Accuracy", charts[0].caption)
    split = experiments[0].arms.all[0].scored_split

    def final_percent(record: Record) -> float:
        return 100 * record.final_or_nan("accuracy", split)

    parts = []
    for experiment, chart in zip(experiments, charts, strict=True):
        rows = _rows_of_means(experiment.arms, [final_percent], digits=3)
        parts.append(_section_part(experiment.title, rows, chart))
    return {
        "title": "Accuracy",
        "remark": f"Each set-up's {name} on the {split} data at the end, as the mean over its seeds.",
        "columns": ["set-up", f"{name} (%)"],
        "parts": parts,
    }


def _timing_section(experiments: list[Experiment]) -> ReportSection:
    timed_arms = _arm_names([experiment for experiment in experiments if experiment.is_timed])
    parts = []
    for experiment in experiments:
        part = _timing_part(experiment, timed_arms)
        if part:
            parts.append(part)
    if not parts:
        why = f"No run went past its first {WARM_UP} steps, which are too uneven to time."
        return _empty_section("Timing", why)
    if timed_arms:
        remark = "Speed is judged on set-ups that took turns, with nothing else running."
    else:
        remark = "Speed was not judged. These runs shared the machine, so their times are only a guide."
    return {"title": "Timing", "remark": remark, "columns": ["set-up", "median step (ms)"], "parts": parts}


def _timing_part(experiment: Experiment, timed_arms: set[str]) -> SectionPart | None:
    # Once an arm has been timed by itself, its times on a shared machine would only mislead.
    arms = [arm for arm in experiment.arms.records if experiment.is_timed or arm not in timed_arms]
    if not arms:
        return None
    outcome = experiment.outcome if experiment.is_timed else experiment.arms.only(*arms)
    chart = plots.timing(outcome)
    if chart.is_empty:
        return None

    steps = outcome.steps if experiment.is_timed else outcome.steps.query(f"step > {WARM_UP}")
    medians = steps.groupby("arm")["step_ms"].median()
    rows = [[arm, _number_cell(medians.get(arm, math.nan), digits=3)] for arm in arms]
    title = experiment.title
    if timed_arms and not experiment.is_timed:
        title = f"{title}, on a shared machine"
    return _section_part(title, rows, chart)


def _rows_of_means(arms: Arms, measures: list[_Measure], digits: int) -> list[list[str]]:
    """Returns a row for each arm, with each measure's mean over the seeds that finished."""
    rows = []
    for arm, records in arms.records.items():
        finished = [record for record in records if record.finished]
        # One seed's NaN must show in the mean, so it is not skipped.
        means = [pd.Series(map(measure, finished), dtype=float).mean(skipna=False) for measure in measures]
        if not finished:
            missing = "did not finish"
        elif any(record.non_finite for record in records):
            missing = "not finite"
        else:
            missing = "not measured"
        rows.append([arm, *(_number_cell(mean, digits, missing) for mean in means)])
    return rows


def _number_cell(value: float, digits: int, missing: str = "not measured") -> str:
    return rounded(value, digits) if math.isfinite(value) else missing


def _section_part(title: str, rows: list[list[str]], chart: Chart) -> SectionPart:
    part: SectionPart = {"experiment": title, "rows": rows, "caption": chart.caption}
    if not chart.is_empty:
        part["figure"] = chart.png_base64
    return part


def _empty_section(title: str, why: str) -> ReportSection:
    return {"title": title, "remark": why, "columns": [], "parts": []}


def _memory_section(experiments: list[Experiment]) -> ReportSection | None:
    """Returns the section Memory, which a report has only where memory was measured or predicted."""
    by_title = {experiment.title: _records_with_memory(experiment.arms) for experiment in experiments}
    by_title = {title: arms for title, arms in by_title.items() if arms}
    records = [record for arms in by_title.values() for record in arms.values()]
    if not records:
        return None

    seen_phases: set[str] = set()
    for record in records:
        for memory in record.memories:
            seen_phases.update(memory.phases.index)
    phases: list[str] = [phase for phase in PHASES if phase in seen_phases]
    headings = ["start-up" if phase == "start" else phase for phase in phases]
    return {
        "title": "Memory",
        "remark": _memory_remark(records),
        "columns": ["set-up", *headings, "host"],
        "parts": [_memory_part(title, arms, phases) for title, arms in by_title.items()],
    }


def _records_with_memory(arms: Arms) -> dict[str, Record]:
    """Returns, for each arm, the first seed's record that holds memory readings."""
    by_arm = {}
    for arm, records in arms.records.items():
        first = next((record for record in records if record.memory), None)
        if first:
            by_arm[arm] = first
    return by_arm


def _memory_remark(records: list[Record]) -> str:
    measured = [record for record in records if not record.run.hollow]
    sentences = []
    if measured:
        sentences.append(_MEASURED)
    if any(record.run.device == "cpu" for record in measured):
        sentences.append(ON_A_CPU)
    if len(measured) < len(records):
        sentences += [_PREDICTED, PREDICTION_CAVEAT]
    sentences.append("The table has the device's peak in each phase, and the host's.")
    return " ".join(sentences)


def _memory_part(title: str, arms: dict[str, Record], phases: list[str]) -> SectionPart:
    chart = plots.memory(arms)
    memories = {_memory_label(arm, record): record.memory for arm, record in arms.items() if record.memory}
    rows = []
    remarks = []
    details = []
    for label, memory in memories.items():
        rows.append([label, *_peak_cells(memory, phases), in_bytes(memory.host_peak)])
        remarks += [f"{label}: {remark}" for remark in remarks_on(memory)]
        if len(memory.lines()):
            details.append(_largest_lines(label, memory))
    part: SectionPart = {
        "experiment": title,
        "rows": rows,
        "caption": chart.caption,
        "remarks": remarks,
        "details": details,
    }
    if not chart.is_empty:
        part["figure"] = chart.png_base64
    return part


def _memory_label(arm: str, record: Record) -> str:
    marks = []
    if record.run.hollow:
        marks.append("predicted")
    if not record.finished:
        marks.append("did not finish")
    return f"{arm} ({', '.join(marks)})" if marks else arm


def _peak_cells(memory: Memory, phases: list[str]) -> list[str]:
    peaks = memory.phases["device_peak"]
    return [in_bytes(peaks[phase]) if phase in peaks else "" for phase in phases]


def _largest_lines(arm: str, memory: Memory) -> FoldedTable:
    lines = memory.lines().head(LINES_SHOWN).to_dict("records")
    rows = [[str(place_of(line)), line["kind"], in_bytes(line["bytes"])] for line in lines]
    return {
        "title": f"{arm}: the lines that hold most at its peak, {PHASE_IN_WORDS[memory.peak_phase()]}",
        "table": {"columns": ["made at", "kind", "size"], "rows": rows},
    }


def fairness_table(experiment: Experiment) -> Fairness:
    """Lists the settings that an experiment's arms share, and those in which they differ."""
    shared, differing = fairness(experiment.arms)
    return {"experiment": experiment.title, "shared": shared, "table": as_text_table(differing)}


def as_text_table(table: pd.DataFrame) -> TextTable:
    """Writes out each cell as a report shows it. An index that is not just row numbers becomes a column."""
    if not isinstance(table.index, pd.RangeIndex):
        table = table.rename_axis(table.index.name or "").reset_index()
    rows = [[cell(value) for value in row] for row in table.astype(object).to_numpy()]
    # The API calls a set-up an arm, which a report's reader has never heard.
    columns = ["set-up" if name == "arm" else str(name) for name in table.columns]
    return {"columns": columns, "rows": rows}


def hook_sources(records: list[Record]) -> dict[str, str]:
    """Returns each hook's source by name. Hooks that differ under one name, as those fitted to a cause do,
    are numbered.
    """
    versions: dict[str, dict[str, None]] = {}  # The inner dicts serve as sets that keep their order.
    for record in records:
        if record.job:
            for hook in [*record.job.hooks, *record.job.reference_hooks]:
                versions.setdefault(hook.name, {})[hook.source] = None
    by_name = {}
    for name, sources in versions.items():
        for number, source in enumerate(sources, 1):
            by_name[name if number == 1 else f"{name} ({number})"] = source
    return by_name


def provenance_for(records: list[Record], devices: list[str]) -> dict[str, Any]:
    """Returns the versions, the hardware and the date, as `Result` holds them."""
    return {
        "dsrepro": dsrepro.__version__,
        **provenance_of(records),
        "device": " and ".join(devices) or "none",
        "date": datetime.now(timezone.utc).date().isoformat(),
    }


def scope_sentence(records: list[Record], devices: list[str]) -> str:
    """Says on the first screen what the runs were made on, and so what they cannot speak for."""
    provenance = provenance_for(records, devices)
    versions = _describe_versions(provenance)
    if not versions:
        return "No run finished."
    predicted = [record.run.hollow for record in records]
    if all(predicted):
        return f"Predicted on a CPU with {versions}; not confirmed on CUDA."
    how = "Memory is predicted; smaller runs were measured" if any(predicted) else "Measured"
    if devices == ["cpu"]:
        return f"{how} on a CPU with {versions}; not confirmed on CUDA."
    partly = " Experiments that needed more GPUs ran on the CPU, and say so." if "cpu" in devices else ""
    shared = f" {SHARED_GPUS}" if SHARED_GPUS in notes_of(records) else ""
    return f"{how} on {provenance.get('gpu', 'a GPU')} with {versions}.{shared}{partly}"


def _describe_versions(provenance: dict[str, Any]) -> str:
    """Returns words such as "DeepSpeed 0.18.2 and torch 2.9.0", which are empty if no run gave a version."""
    versions = []
    if "deepspeed" in provenance:
        releases = provenance["deepspeed"].split(", ")
        if len(releases) > _MOST_NAMED_RELEASES:
            versions.append(f"DeepSpeed {releases[0]} to {releases[-1]}")
        else:
            versions.append(f"DeepSpeed {provenance['deepspeed']}")
    if "torch" in provenance:
        # A suffix such as +cu130 would suggest a GPU. The report's list of versions keeps it.
        torch = re.sub(r"\+[\w.]+", "", provenance["torch"])
        versions.append(f"torch {torch}")
    return " and ".join(versions)


def checks_not_run(findings: list[Finding], records: list[Record]) -> list[CheckName]:
    """Returns the names of the checks that no run of a study was put through."""
    checks = [check for finding in findings for check in finding.checks]
    # A search does not list the checks of every run that it judged, so the records are asked too.
    for record in records:
        if isinstance(record, Watched):
            checks += record.results.checks
        elif record.finished and record.run.replay:
            checks += judge(record).checks
    were_run = {check.name for check in checks if check.result != "not_run"}
    return [name for name in CHECK_NAMES if name not in were_run]


def unchecked_sentence(names: list[CheckName]) -> str:
    """Words what `checks_not_run` gave, for the first screen."""
    if len(names) == len(CHECK_NAMES):
        return "Not checked: whether the training is correct."
    return f"Not checked: {', '.join(CHECK_WORDS[name].looks_at for name in names)}." if names else ""
