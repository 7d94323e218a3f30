"""The experiment that could show each complaint, and what it says of the reporter's claim."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from dsrepro.analysis.difference.finding import only_races
from dsrepro.analysis.judge import wording_ranks
from dsrepro.analysis.judge.checks.streams import races_in
from dsrepro.display import plots
from dsrepro.display.chart import Chart
from dsrepro.experiments import pasted_runs
from dsrepro.experiments.checking import check
from dsrepro.experiments.pasted_memory import Beside
from dsrepro.experiments.runs import attempt, time_steps
from dsrepro.experiments.searching import bisect
from dsrepro.experiments.triage import reading
from dsrepro.experiments.triage.advice import how_to_watch
from dsrepro.experiments.triage.case import case_in
from dsrepro.experiments.triage.choice import other_releases, releases_named
from dsrepro.experiments.triage.complaint import Complaint
from dsrepro.experiments.watching import watch
from dsrepro.intake import failures
from dsrepro.intake.paste import Paste
from dsrepro.launch.warm.scripts import script_command
from dsrepro.system.wording import joined_by_and
from dsrepro.values.finding import Finding
from dsrepro.values.release_name import is_version
from dsrepro.values.run import Run

STALL_SECONDS = 30
PAIRS = 30
GROWTH_STEPS = 8
# A loop may keep a few numbers for each step, and that fills no GPU.
LEAST_GROWTH = 1024
# The reporter's script is never run, and a reader of the headline must know that.
IN_OUR_SCRIPT = "In a small script that stands in for the reporter's"
WATCH_IT = "Run your command under `dsrepro watch`, and attach the recording."
ONLY_A_LEAD = "That is only a lead: it may come from what was assumed, and is not shown to be the cause."
# By topic, these are the slip that data/scripts/unlike_ranks.py makes, and words for it.
_SLIPS = {
    "skipped module": ("skip", "one rank skips a module"),
    "evaluation": ("evaluate", "one rank evaluates more than the others"),
    "last batch": ("run_out", "one rank has fewer batches"),
    "save": ("save", "only one rank saves"),
}


@dataclass(frozen=True)
class Answer:
    """This is what a study's `claim` is given."""

    question: str
    holds: bool | None
    said: str
    evidence: Finding | None = None
    measured: str = ""
    advice: str = ""
    is_theirs: bool = False
    """Whether the reporter's own error was met, so that nothing which was assumed can matter."""
    doubt: str = ""
    """This says why an answer that holds may not be what the reporter saw."""
    controls: dict[str, Finding] = field(default_factory=dict)
    """These decide nothing. Each question is put so that Yes means that all is well."""
    searches: list[Finding] = field(default_factory=list)
    figure: Chart | None = None
    """This shows the answer, where the loss curves would not."""
    rests_on_thread: bool = False
    """Whether more than the config ties it to the thread: its error, its slip, its model or its releases."""

    @property
    def sentences(self) -> dict[str, str]:
        """`said` already fits `holds`, so a claim gets it for each outcome."""
        return dict.fromkeys(["yes", "no", "unsettled"], self.said)

    def held_back_by(self, doubts: str) -> str:
        """`doubts` say where the run may not be the reporter's."""
        if self.is_theirs:
            return ""
        return f"{self.doubt} {doubts}".strip() if self.holds else doubts


def answer(
    complaint: Complaint, paste: Paste, runs: Sequence[Run], checked: Sequence[Finding], beside: Beside
) -> Answer:
    """The first of `runs` and of `checked` is on their release, and the last on the installed one."""
    if complaint == "hang":
        return _of_hang(paste, runs[0])
    if complaint == "memory":
        return _of_growth(runs[0]) or _of_memory(paste, beside)
    if complaint == "speed":
        return _of_speed(paste, runs[0])
    if complaint in ("nan", "loss") and (race := _of_race(checked[0], checked[-1])):
        return race
    of = {"crash": _of_crash, "checkpoint": _of_checkpoint, "nan": _of_nan, "loss": _of_loss}[complaint]
    return of(paste, checked[0], checked[-1])


def under_assumed_config(found: Answer, complaint: Complaint) -> Answer:
    """A config of our own clears nothing, and what goes wrong under it may come from what we assumed."""
    if found.holds and found.rests_on_thread:
        return found
    said = found.said
    if found.holds or (found.evidence and found.evidence.departs):
        said += f" {ONLY_A_LEAD}"
    return replace(found, holds=None, said=said, measured="", advice=how_to_watch(complaint), is_theirs=False)


def _of_race(theirs: Finding, today: Finding) -> Answer | None:
    """A race can give any wrong number on a GPU, so it answers both a loss and a NaN."""
    where = reading.release_of(theirs)
    question = f"On {where}, can a stream race spoil the gradients?"
    if only_races(theirs):
        advice = reading.what_to_do(theirs, today)
        if theirs.causes[0].remedy and not today.races:
            advice += f" If you cannot upgrade: with {theirs.causes[0].remedy}, no race is left."
        doubt = "A CPU cannot show that this race is what spoilt the reporter's numbers."
        figure = plots.races(theirs.races)
        return Answer(
            question, True, reading.sentence(theirs), theirs, "", advice, doubt=doubt, figure=figure
        )
    # A second model, whose tensors are larger than a bucket, may have shown one.
    races = [race for record in theirs.records for race in races_in(record)]
    if not races or theirs.verdict != "agrees":
        return None
    said = f"On {where}, this config has a stream race if a tensor is larger than its reduce_bucket_size."
    advice = "Try again with overlap_comm off. If that does not help, run your command under `dsrepro watch`."
    return Answer(question, None, said, theirs, advice=advice, figure=plots.races(races))


def _of_loss(paste: Paste, theirs: Finding, today: Finding) -> Answer:
    said = reading.sentence(theirs)
    advice = reading.what_to_do(theirs, today)
    if theirs.verdict == "agrees" and today.verdict != "differs":
        said += " That clears only the config: the cause may be in the reporter's script, model or data."
        advice = WATCH_IT
    return Answer(
        f"On {reading.release_of(theirs)}, does it train differently from plain PyTorch?",
        None if theirs.verdict == "crashed" else theirs.departs,
        said,
        theirs,
        f"from step {theirs.first_step}" if theirs.first_step else "",
        advice,
        # The loss curves can look the same with a wrong gradient as with a right one.
        figure=plots.divergence(theirs) if theirs.divergence else None,
    )


def _of_nan(paste: Paste, theirs: Finding, today: Finding) -> Answer:
    question = f"On {reading.release_of(theirs)}, does it stop being finite?"
    lost = theirs.non_finite
    if lost:
        # If plain PyTorch does the same, the NaN is the small model's own.
        advice = reading.what_to_do(theirs, today)
        return Answer(
            question, theirs.departs or None, reading.sentence(theirs), theirs, f"at step {lost.step}", advice
        )
    said = "It stays finite here, but a NaN mostly depends on the model and the data."
    if theirs.verdict != "agrees":
        said = f"No NaN was seen. {reading.sentence(theirs)}"
    return Answer(question, None, said, theirs, advice=how_to_watch("nan"))


def _of_crash(paste: Paste, theirs: Finding, today: Finding) -> Answer:
    where = reading.release_of(theirs)
    question = f"On {where}, does it raise the reporter's error?"
    met = pasted_runs.meet(theirs.records[0], paste)
    if met:
        return _of_their_error(question, met, paste, theirs, today)
    if theirs.verdict == "crashed" and not paste.of_kind(failures.TRACEBACK):
        doubt = "The paste has no traceback, so it may be another crash."
        return Answer(
            question,
            True,
            reading.sentence(theirs),
            theirs,
            "",
            reading.what_to_do(theirs, today),
            doubt=doubt,
        )
    said = f"On {where}, this set-up does not meet the reporter's error."
    if theirs.verdict != "agrees":
        said += f" {reading.sentence(theirs)}"
    return Answer(question, None, said, theirs, advice=how_to_watch("crash"))


def _of_their_error(
    question: str, met: pasted_runs.Met, paste: Paste, theirs: Finding, today: Finding
) -> Answer:
    where = reading.release_of(theirs)
    said = f"On {where}, this set-up raises the reporter's own {met.error}"
    doubt = ""
    if met.habit:
        said += f", given {met.habit}"
        doubt = "The paste does not show that the reporter's script has that."
        theirs = check(met.record.run)
        today = check(met.record.run.but(release=None, python=None))
    cures = pasted_runs.cures(met, paste)
    advice = f"It goes away with {', or with '.join(cures)}." if cures else ""
    searched: list[Finding] = []
    if pasted_runs.goes_with_our_release(met):
        fix, searched = _fix_of(theirs, today)
        advice = f"{fix} {advice}".strip()
    elif today.verdict == "crashed" and today.origin == "deepspeed" and reading.release_of(today) != where:
        advice = f"{advice} It also crashes on {reading.release_of(today)}.".strip()
    if met.habit and today.verdict == "crashed":
        # DeepSpeed may be right to refuse a habit, so the place of the error does not say whose fault it is.
        theirs = replace(theirs, origin=None)
    return Answer(
        question,
        True,
        f"{said}.",
        theirs,
        met.error,
        advice or reading.what_to_do(theirs, theirs),
        is_theirs=not met.habit,
        rests_on_thread=True,
        doubt=doubt,
        searches=searched,
        figure=_steps_reached({reading.release_of(each): each for each in (theirs, today)}),
    )


def _of_checkpoint(paste: Paste, theirs: Finding, today: Finding) -> Answer:
    where = reading.release_of(theirs)
    run = theirs.records[0].run
    is_export = run.resume_from.endswith("export")
    what = run.saved_by if is_export else "a checkpoint"
    question = f"On {where}, does {what} lose what was trained?"
    checks = [each for each in theirs.checks if each.name in ("loading", "saving")]
    if any(each.result == "failed" for each in checks):
        fix, searched = _fix_of(theirs, today)
        said = f"On {where}, what comes back from {what} is not what was trained."
        # An export is run only if the thread names it, so on their release that is their own failure.
        is_theirs = is_export and bool(run.release) and theirs.has_failed("saving")
        figure = plots.divergence(theirs) if theirs.divergence else None
        return Answer(question, True, said, theirs, "", fix, is_theirs, searches=searched, figure=figure)
    if all(each.result == "passed" for each in checks) and theirs.verdict == "agrees":
        said = f"On {where}, {what} gives back what was trained."
        unlike = _unlike_their_saving(paste, run)
        return Answer(
            question, None if unlike else False, f"{said} {unlike}".strip(), theirs, advice=WATCH_IT
        )
    return Answer(question, None, reading.sentence(theirs), theirs, advice=reading.what_to_do(theirs, today))


def _unlike_their_saving(paste: Paste, run: Run) -> str:
    """Our own loop saves as DeepSpeed's manual says, so it cannot clear a set-up that saves otherwise."""
    zero = run.full_config().get("zero_optimization", {})
    gathers = any(zero.get(f"stage3_gather_{name}_weights_on_model_save") for name in ("16bit", "fp16"))
    speaks_of_saving = run.resume_from == "checkpoint" and paste.topics.sentences["save"]
    if zero.get("stage") == 3 and not gathers and (run.resume_from == "16-bit export" or speaks_of_saving):
        return (
            "But without stage3_gather_16bit_weights_on_model_save, which this config lacks, ZeRO-3 saves no "
            "whole model."
        )
    request = case_in(paste, None).request
    return f"But {request.front_end}'s own saving and resuming were not run." if request else ""


def _steps_reached(findings: dict[str, Finding]) -> Chart:
    steps = {
        name: min((rank.step or 0 for rank in each.ending), default=0) for name, each in findings.items()
    }
    return plots.bars(steps, "steps", "The steps that every rank finished. Each run was to take as many.")


def _fix_of(theirs: Finding, today: Finding) -> tuple[str, list[Finding]]:
    """Where the installed release is right, this searches for the first that is."""
    run = theirs.records[0].run
    if today.verdict != "agrees" or not (run.release and is_version(run.release)):
        return reading.what_to_do(theirs, today), []
    installed = today.records[0].provenance["deepspeed"]
    search = bisect(run, installed.partition("+")[0], run.release, where=False)
    if search.verdict != "differs":
        return f"Upgrade to {installed}, which is right.", [search]
    return f"Upgrade: it is fixed in {search.good}.", [search]


def _of_hang(paste: Paste, run: Run) -> Answer:
    """A config alone seldom hangs, so each slip that the thread speaks of is made under it."""
    question = "Does it hang, as the thread says?"
    topics = paste.topics
    slips = sorted(
        (topic for topic in _SLIPS if topics.sentences[topic]), key=lambda topic: topic not in topics.title
    )
    alike = _watched(run, "none")
    if alike.verdict == "crashed" and any(rank.how == "stalled" for rank in alike.ending):
        said = f"{IN_OUR_SCRIPT}, this config hangs by itself. {alike.summary}"
        return Answer(question, True, said, alike, advice="Please report it.")
    advice = "Run your command under `dsrepro watch --stall 120`, which says where each rank is."
    if not any(each.name == "collectives" and each.result == "passed" for each in alike.checks):
        return Answer(
            question,
            None,
            f"{IN_OUR_SCRIPT}, the ranks' collectives could not be compared. {alike.summary}",
            alike,
            advice=advice,
        )
    leads = []
    for topic in slips:
        slip, when = _SLIPS[topic]
        found = _watched(run, slip)
        if found.verdict != "crashed" or not found.causes:
            continue
        their_waits = {each for item in paste.of_kind(failures.WATCHDOG) for each in item.values["operation"]}
        our_waits = {(rank.collective or "").partition(" ")[0] for rank in found.ending}
        is_theirs = bool(their_waits & our_waits)
        # Most slips hang under any config, so a word in passing must not make one the reporter's cause.
        if topic not in topics.title and not (is_theirs and topics.sentences[topic] > 1):
            leads.append(when)
            continue
        return Answer(
            question,
            True,
            f"{IN_OUR_SCRIPT}, the ranks' collectives part as soon as {when}, and not when all do alike.",
            found,
            f"when {when}",
            f"{wording_ranks.advice_for(found.causes[0].kind)} {advice}",
            doubt="" if is_theirs else "No pasted watchdog line shows that it is the reporter's hang.",
            controls={"Does it get to its end when all ranks do alike?": alike},
            figure=_steps_reached({"all ranks do alike": alike, when: found}),
            rests_on_thread=True,
        )
    said = (
        f"{IN_OUR_SCRIPT}, this config does not hang while all ranks do alike. A hang mostly comes from one "
        "that does not."
    )
    if leads:
        said += f" It would hang if {', or if '.join(leads)}, but the thread does not show that one does."
    return Answer(question, None, said, alike, advice=advice)


def _watched(run: Run, slip: str) -> Finding:
    config = run.full_config()
    config.pop("train_batch_size", None)
    zero = config.get("zero_optimization", {})
    # A real model is far larger than what ZeRO-3 keeps gathered or fetches ahead, so those sizes are cut.
    zero |= {"reduce_bucket_size": 2000, "stage3_param_persistence_threshold": 0}
    zero |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
    with tempfile.TemporaryDirectory() as name, Path(name, "output.txt").open("w") as output:
        Path(name, "config.json").write_text(json.dumps(config | {"zero_optimization": zero}))
        command = [
            *script_command("unlike_ranks.py", max(2, run.ranks), run.device),
            f"--config={name}/config.json",
        ]
        command += [f"--slip={slip}", f"--folder={name}"]
        out = Path(name, "recording")
        return watch(
            command, release=run.release, out=out, output=output, stall=STALL_SECONDS, end_on_stall=True
        )


def _of_growth(run: Run) -> Answer | None:
    """A leak of the release's or the config's own shows on any model, so it needs no prediction."""
    record = attempt(run.but(memory=True, steps=GROWTH_STEPS, eval_every=None))
    memory = record.memory if record.finished else None
    growth = [each for each in memory.growth if each.bytes_per_step >= LEAST_GROWTH] if memory else []
    if not growth:
        return None
    return Answer(
        "Does its memory grow from step to step?",
        True,
        f"On a small model, this set-up's {growth[0]}.",
        advice=how_to_watch("memory"),
        doubt="It may be another leak than the reporter's.",
    )


def _of_memory(paste: Paste, beside: Beside) -> Answer:
    question = "Does it need more memory than the reporter's GPU has?"
    prediction = beside.prediction
    if not prediction:
        said = "Memory depends on the model, and none was given, so it was not predicted."
        advice = f"{how_to_watch('memory')} For a prediction, run this again with -p model= and its name."
        return Answer(question, None, said, advice=advice)
    is_over = prediction.verdict == "does_not_fit" and bool(paste.of_kind(failures.KIND))
    said = prediction.summary.partition(". ")[0].rstrip(".") + "."
    advice = how_to_watch("memory")
    if prediction.verdict == "does_not_fit" and prediction.cheapest:
        advice = (
            f"Try {joined_by_and(list(prediction.cheapest.changes))}, the cheapest change that was found."
        )
    return Answer(
        question,
        is_over or None,
        said,
        prediction,
        advice=advice,
        doubt="That is predicted, and not measured.",
        rests_on_thread=True,
    )


def _of_speed(paste: Paste, run: Run) -> Answer:
    """On a small model DeepSpeed is always slower than no DeepSpeed, so only two releases say anything."""
    named = [each for each in [*releases_named(paste), *other_releases(paste)] if is_version(each)]
    advice = "Run the slow command and a fast one under `dsrepro watch`. `compare` then says where time goes."
    if len(named) < 2:
        said = "Speed depends on the model and the GPUs, and the paste names no two releases to compare."
        return Answer("Is it slower?", None, said, advice=advice)
    older, *_, newer = sorted(named, key=Version)
    timing = time_steps({version: run.but(release=version) for version in (older, newer)}, pairs=PAIRS)
    found = timing.compare(older, newer)
    question = f"Is a step slower on {newer} than on {older}?"
    if found.verdict != "slower":
        return Answer(
            question,
            None,
            f"On a small model, no slowdown from {older} to {newer} was seen.",
            found,
            advice=advice,
        )
    said = f"On a small model, a step is slower on {newer} than on {older}, by {found.amount}."
    search = f"`dsrepro bisect --good {older} --bad {newer} --judge count` can find the release."
    return Answer(
        question,
        True,
        said,
        found,
        found.amount,
        search,
        doubt="It may be another slowdown than the reporter's.",
        rests_on_thread=True,
    )
