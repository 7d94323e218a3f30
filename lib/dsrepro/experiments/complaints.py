"""Does the reporter's complaint show here?

The triage notebook calls `answer`, which picks the experiment that could show the complaint:

    loss, nan     The steps that were checked against plain PyTorch, with any stream race in them.
    crash         The same steps. If they raise the pasted error, a search for what removes it follows.
    checkpoint    The `loading` and `saving` checks of a run that saves and resumes.
    hang          A small watched script, in which one rank makes each slip that the thread speaks of.
    memory        A run that looks for a leak, and otherwise the prediction for their model.
    speed         Timed steps on the oldest and the newest release that the thread names.

A small model can rule out only a wrong loss or a lost checkpoint, so the other answers are yes or unsettled.
Throughout, `theirs` is the finding on the reporter's release, and `today` the one on the installed release.
"""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from dsrepro import plots
from dsrepro.analysis.difference.finding import only_races
from dsrepro.analysis.judge import wording_ranks
from dsrepro.analysis.judge.checks.streams import races_in
from dsrepro.contract.job import Config
from dsrepro.display.chart import Chart
from dsrepro.experiments import pasted_runs
from dsrepro.experiments.checking import check
from dsrepro.experiments.pasted_memory import MemoryComparison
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
from dsrepro.system.wording import first_sentence, joined_by_and
from dsrepro.values.finding import Finding
from dsrepro.values.release_name import is_version
from dsrepro.values.run import Run

ONLY_A_LEAD = "That is only a lead: it may come from what was assumed, and is not shown to be the cause."

_STALL_SECONDS = 30
_TIMED_PAIRS = 30
_GROWTH_STEPS = 8
# A loop may keep a few numbers for each step, and that fills no GPU.
_LEAST_GROWTH_BYTES = 1024
# The reporter's script is never run, and a reader of the headline must know that.
_IN_OUR_SCRIPT = "In a small script that stands in for the reporter's"
_WATCH_IT = "Run your command under `dsrepro watch`, and attach the recording."
_WATCH_THE_HANG = "Run your command under `dsrepro watch --stall 120`, which says where each rank is."


class _Slip(NamedTuple):
    """A mistake by which one rank does what the others do not."""

    option: str
    """This is the `--slip` with which data/scripts/unlike_ranks.py makes it."""
    words: str


# The keys are topics that a thread can speak of.
_SLIPS = {
    "skipped module": _Slip("skip", "one rank skips a module"),
    "evaluation": _Slip("evaluate", "one rank evaluates more than the others"),
    "last batch": _Slip("run_out", "one rank has fewer batches"),
    "save": _Slip("save", "only one rank saves"),
}


@dataclass(frozen=True)
class Answer:
    """What an experiment says of the complaint. The notebook hands it to `Study.claim`."""

    question: str
    holds: bool | None
    """This is True if the complaint shows, False if it is ruled out, and None if that is not settled."""
    text: str
    """This is the answer in words."""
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
    """These looked for the release that fixed it."""
    figure: Chart | None = None
    """This shows the answer, where the loss curves would not."""
    rests_on_thread: bool = False
    """Whether more than the config ties it to the thread: its error, its slip, its model or its releases."""

    @property
    def sentences(self) -> dict[str, str]:
        """`text` already fits `holds`, so a claim gets it for each outcome."""
        return dict.fromkeys(["yes", "no", "unsettled"], self.text)

    def held_back_by(self, doubts: str) -> str:
        """Says why the verdict is held back, if it is. `doubts` say where the run may not be theirs."""
        if self.is_theirs:
            return ""
        return f"{self.doubt} {doubts}".strip() if self.holds else doubts


def answer(
    complaint: Complaint,
    paste: Paste,
    runs: Sequence[Run],
    checked: Sequence[Finding],
    predicted: MemoryComparison,
) -> Answer:
    """Makes the experiment for the complaint.

    The first of `runs` and of `checked` is on their release, and the last on the installed one.
    """
    if complaint == "hang":
        return _answer_hang(paste, runs[0])
    if complaint == "memory":
        return _answer_leak(runs[0]) or _answer_memory(paste, predicted)
    if complaint == "speed":
        return _answer_speed(paste, runs[0])
    theirs = checked[0]
    today = checked[-1]
    if complaint == "crash":
        return _answer_crash(paste, theirs, today)
    if complaint == "checkpoint":
        return _answer_checkpoint(paste, theirs, today)
    # A race can give any wrong number on a GPU, so it answers both a NaN and a loss.
    by_race = _answer_race(theirs, today)
    if by_race:
        return by_race
    if complaint == "nan":
        return _answer_nan(theirs, today)
    return _answer_loss(theirs, today)


def under_assumed_config(given: Answer, complaint: Complaint) -> Answer:
    """Weakens an answer that was reached with a config of our own making.

    Such a config clears nothing, and what goes wrong under it may come from what we assumed.
    """
    if given.holds and given.rests_on_thread:
        return given
    text = given.text
    if given.holds or (given.evidence and given.evidence.departs):
        text += f" {ONLY_A_LEAD}"
    return replace(given, holds=None, text=text, measured="", advice=how_to_watch(complaint), is_theirs=False)


def _answer_race(theirs: Finding, today: Finding) -> Answer | None:
    """Returns None unless a stream race is all that was found."""
    where = reading.release_of(theirs)
    question = f"On {where}, can a stream race spoil the gradients?"
    if only_races(theirs):
        advice = reading.what_to_do(theirs, today)
        remedy = theirs.causes[0].remedy
        if remedy and not today.races:
            advice += f" If you cannot upgrade: with {remedy}, no race is left."
        return Answer(
            question,
            holds=True,
            text=reading.sentence(theirs),
            evidence=theirs,
            advice=advice,
            doubt="A CPU cannot show that this race is what spoilt the reporter's numbers.",
            figure=plots.races(theirs.races),
        )
    # A second model, whose tensors are larger than a bucket, may have shown one.
    races = [race for record in theirs.records for race in races_in(record)]
    if not races or theirs.verdict != "agrees":
        return None
    text = f"On {where}, this config has a stream race if a tensor is larger than its reduce_bucket_size."
    advice = "Try again with overlap_comm off. If that does not help, run your command under `dsrepro watch`."
    return Answer(question, holds=None, text=text, evidence=theirs, advice=advice, figure=plots.races(races))


def _answer_loss(theirs: Finding, today: Finding) -> Answer:
    text = reading.sentence(theirs)
    advice = reading.what_to_do(theirs, today)
    if theirs.verdict == "agrees" and today.verdict != "differs":
        text += " That clears only the config: the cause may be in the reporter's script, model or data."
        advice = _WATCH_IT
    return Answer(
        f"On {reading.release_of(theirs)}, does it train differently from plain PyTorch?",
        holds=None if theirs.verdict == "crashed" else theirs.departs,
        text=text,
        evidence=theirs,
        measured=f"from step {theirs.first_step}" if theirs.first_step else "",
        advice=advice,
        # The loss curves can look the same with a wrong gradient as with a right one.
        figure=plots.divergence(theirs) if theirs.divergence else None,
    )


def _answer_nan(theirs: Finding, today: Finding) -> Answer:
    question = f"On {reading.release_of(theirs)}, does it stop being finite?"
    if theirs.non_finite:
        return Answer(
            question,
            # If plain PyTorch does the same, the NaN is the small model's own, and settles nothing.
            holds=True if theirs.departs else None,
            text=reading.sentence(theirs),
            evidence=theirs,
            measured=f"at step {theirs.non_finite.step}",
            advice=reading.what_to_do(theirs, today),
        )
    if theirs.verdict == "agrees":
        text = "It stays finite here, but a NaN mostly depends on the model and the data."
    else:
        text = f"No NaN was seen. {reading.sentence(theirs)}"
    return Answer(question, holds=None, text=text, evidence=theirs, advice=how_to_watch("nan"))


def _answer_crash(paste: Paste, theirs: Finding, today: Finding) -> Answer:
    where = reading.release_of(theirs)
    question = f"On {where}, does it raise the reporter's error?"
    raised = pasted_runs.find_their_error(theirs.records[0], paste)
    if raised:
        return _answer_their_error(question, raised, paste, theirs, today)
    if theirs.verdict == "crashed" and not paste.of_kind(failures.TRACEBACK):
        return Answer(
            question,
            holds=True,
            text=reading.sentence(theirs),
            evidence=theirs,
            advice=reading.what_to_do(theirs, today),
            doubt="The paste has no traceback, so it may be another crash.",
        )
    text = f"On {where}, this set-up does not meet the reporter's error."
    if theirs.verdict != "agrees":
        text += f" {reading.sentence(theirs)}"
    return Answer(question, holds=None, text=text, evidence=theirs, advice=how_to_watch("crash"))


def _answer_their_error(
    question: str, raised: pasted_runs.RaisedError, paste: Paste, theirs: Finding, today: Finding
) -> Answer:
    """Looks for the settings and the release with which an error that we have met goes away."""
    where = reading.release_of(theirs)
    text = f"On {where}, this set-up raises the reporter's own {raised.error}"
    doubt = ""
    if raised.habit:
        text += f", given {raised.habit}"
        doubt = "The paste does not show that the reporter's script has that."
        # The findings so far are of runs without the habit, so both are made again.
        theirs = check(raised.record.run)
        today = check(raised.record.run.but(release=None, python=None))
    cures = pasted_runs.cures(raised, paste)
    advice = f"It goes away with {', or with '.join(cures)}." if cures else ""
    searches: list[Finding] = []
    if pasted_runs.finishes_on_our_release(raised):
        upgrade, searches = _search_for_fix(theirs, today)
        advice = f"{upgrade} {advice}".strip()
    elif today.verdict == "crashed" and today.origin == "deepspeed" and reading.release_of(today) != where:
        advice = f"{advice} It also crashes on {reading.release_of(today)}.".strip()
    if raised.habit and today.verdict == "crashed":
        # DeepSpeed may be right to refuse a habit, so the place of the error does not say whose fault it is.
        theirs = replace(theirs, origin=None)
    return Answer(
        question,
        holds=True,
        text=f"{text}.",
        evidence=theirs,
        measured=raised.error,
        advice=advice or reading.what_to_do(theirs, theirs),
        is_theirs=not raised.habit,
        rests_on_thread=True,
        doubt=doubt,
        searches=searches,
        figure=_draw_steps_reached({reading.release_of(finding): finding for finding in (theirs, today)}),
    )


def _answer_checkpoint(paste: Paste, theirs: Finding, today: Finding) -> Answer:
    where = reading.release_of(theirs)
    run = theirs.records[0].run
    is_export = run.resume_from.endswith("export")
    what = run.saved_by if is_export else "a checkpoint"
    question = f"On {where}, does {what} lose what was trained?"
    results = [made.result for made in theirs.checks if made.name in ("loading", "saving")]
    if "failed" in results:
        advice, searches = _search_for_fix(theirs, today)
        return Answer(
            question,
            holds=True,
            text=f"On {where}, what comes back from {what} is not what was trained.",
            evidence=theirs,
            advice=advice,
            # An export is run only if the thread names it, so on their release that is their own failure.
            is_theirs=is_export and bool(run.release) and theirs.has_failed("saving"),
            searches=searches,
            figure=plots.divergence(theirs) if theirs.divergence else None,
        )
    if all(result == "passed" for result in results) and theirs.verdict == "agrees":
        text = f"On {where}, {what} gives back what was trained."
        caveat = _unlike_their_saving(paste, run)
        if caveat:
            return Answer(question, holds=None, text=f"{text} {caveat}", evidence=theirs, advice=_WATCH_IT)
        return Answer(question, holds=False, text=text, evidence=theirs, advice=_WATCH_IT)
    text = reading.sentence(theirs)
    return Answer(question, holds=None, text=text, evidence=theirs, advice=reading.what_to_do(theirs, today))


def _unlike_their_saving(paste: Paste, run: Run) -> str:
    """Says how the reporter's saving may differ from ours, or returns "".

    Our own loop saves as DeepSpeed's manual says, so it cannot clear a set-up that saves otherwise.
    """
    zero = run.full_config().get("zero_optimization", {})
    gathers = any(zero.get(f"stage3_gather_{name}_weights_on_model_save") for name in ("16bit", "fp16"))
    speaks_of_saving = run.resume_from == "checkpoint" and paste.topics.sentences["save"]
    if zero.get("stage") == 3 and not gathers and (run.resume_from == "16-bit export" or speaks_of_saving):
        return (
            "But without stage3_gather_16bit_weights_on_model_save, which this config lacks, ZeRO-3 saves no "
            "whole model."
        )
    request = case_in(paste, line=None).request
    return f"But {request.front_end}'s own saving and resuming were not run." if request else ""


def _draw_steps_reached(findings: dict[str, Finding]) -> Chart:
    steps = {}
    for label, finding in findings.items():
        steps[label] = min((rank.step or 0 for rank in finding.ending), default=0)
    return plots.bars(steps, "steps", "The steps that every rank finished. Each run was to take as many.")


def _search_for_fix(theirs: Finding, today: Finding) -> tuple[str, list[Finding]]:
    """Returns advice, and the search behind it for the first release that is right, if today's is."""
    run = theirs.records[0].run
    if today.verdict != "agrees" or not (run.release and is_version(run.release)):
        return reading.what_to_do(theirs, today), []
    installed = today.records[0].provenance["deepspeed"]
    search = bisect(run, good=installed.partition("+")[0], bad=run.release, where=False)
    if search.verdict != "differs":
        return f"Upgrade to {installed}, which is right.", [search]
    return f"Upgrade: it is fixed in {search.good}.", [search]


def _answer_hang(paste: Paste, run: Run) -> Answer:
    """A config alone seldom hangs, so each slip that the thread speaks of is made under it."""
    question = "Does it hang, as the thread says?"
    no_slip = _watch_stand_in(run, slip="none")
    if no_slip.verdict == "crashed" and any(rank.how == "stalled" for rank in no_slip.ending):
        text = f"{_IN_OUR_SCRIPT}, this config hangs by itself. {no_slip.summary}"
        return Answer(question, holds=True, text=text, evidence=no_slip, advice="Please report it.")
    if not any(made.name == "collectives" and made.result == "passed" for made in no_slip.checks):
        text = f"{_IN_OUR_SCRIPT}, the ranks' collectives could not be compared. {no_slip.summary}"
        return Answer(question, holds=None, text=text, evidence=no_slip, advice=_WATCH_THE_HANG)

    topics = paste.topics
    spoken_of = [topic for topic in _SLIPS if topics.sentences[topic]]
    spoken_of.sort(key=lambda topic: topic not in topics.title)  # Those in the title are tried first.
    leads = []
    for topic in spoken_of:
        slip = _SLIPS[topic]
        slipped = _watch_stand_in(run, slip.option)
        if slipped.verdict != "crashed" or not slipped.causes:
            continue
        fits_watchdog = _waits_in_pasted_collective(slipped, paste)
        # Most slips hang under any config, so a word in passing must not make one the reporter's cause.
        if topic in topics.title or (fits_watchdog and topics.sentences[topic] > 1):
            return _blame_slip(question, slip, slipped, no_slip, fits_watchdog)
        leads.append(slip.words)
    text = (
        f"{_IN_OUR_SCRIPT}, this config does not hang while all ranks do alike. A hang mostly comes from one "
        "that does not."
    )
    if leads:
        text += f" It would hang if {', or if '.join(leads)}, but the thread does not show that one does."
    return Answer(question, holds=None, text=text, evidence=no_slip, advice=_WATCH_THE_HANG)


def _waits_in_pasted_collective(finding: Finding, paste: Paste) -> bool:
    """Whether a rank of ours ended in a kind of collective that a pasted watchdog line names."""
    their_kinds = {kind for item in paste.of_kind(failures.WATCHDOG) for kind in item.values["operation"]}
    return any(rank.collective_kind in their_kinds for rank in finding.ending)


def _blame_slip(
    question: str, slip: _Slip, slipped: Finding, no_slip: Finding, fits_watchdog: bool
) -> Answer:
    when = slip.words
    return Answer(
        question,
        holds=True,
        text=f"{_IN_OUR_SCRIPT}, the ranks' collectives part as soon as {when}, and not when all do alike.",
        evidence=slipped,
        measured=f"when {when}",
        advice=f"{wording_ranks.advice_for(slipped.causes[0].kind)} {_WATCH_THE_HANG}",
        doubt="" if fits_watchdog else "No pasted watchdog line shows that it is the reporter's hang.",
        controls={"Does it get to its end when all ranks do alike?": no_slip},
        figure=_draw_steps_reached({"all ranks do alike": no_slip, when: slipped}),
        rests_on_thread=True,
    )


def _watch_stand_in(run: Run, slip: str) -> Finding:
    """Watches our small script under the run's config and release, and ends it if it stalls."""
    config = _config_for_stand_in(run)
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output.txt").open("w") as output:
        Path(folder, "config.json").write_text(json.dumps(config))
        command = [
            *script_command("unlike_ranks.py", max(2, run.ranks), run.device),
            f"--config={folder}/config.json",
            f"--slip={slip}",
            f"--folder={folder}",
        ]
        out = Path(folder, "recording")
        return watch(
            command, release=run.release, out=out, output=output, stall=_STALL_SECONDS, end_on_stall=True
        )


def _config_for_stand_in(run: Run) -> Config:
    config = run.full_config()
    # The script needs two ranks even if the run has one, and then the total would not fit.
    config.pop("train_batch_size", None)
    zero = config.get("zero_optimization", {})
    # A real model is far larger than what ZeRO-3 keeps gathered or fetches ahead, so those sizes are cut.
    zero |= {
        "reduce_bucket_size": 2000,
        "stage3_param_persistence_threshold": 0,
        "stage3_prefetch_bucket_size": 0,
        "stage3_max_reuse_distance": 0,
    }
    return config | {"zero_optimization": zero}


def _answer_leak(run: Run) -> Answer | None:
    """Looks for a leak. One of the release's or the config's shows on any model, and needs no prediction."""
    record = attempt(run.but(memory=True, steps=_GROWTH_STEPS, eval_every=None))
    memory = record.memory if record.finished else None
    if not memory:
        return None
    leaks = [growth for growth in memory.growth if growth.bytes_per_step >= _LEAST_GROWTH_BYTES]
    if not leaks:
        return None
    return Answer(
        "Does its memory grow from step to step?",
        holds=True,
        text=f"On a small model, this set-up's {leaks[0]}.",
        advice=how_to_watch("memory"),
        doubt="It may be another leak than the reporter's.",
    )


def _answer_memory(paste: Paste, predicted: MemoryComparison) -> Answer:
    question = "Does it need more memory than the reporter's GPU has?"
    prediction = predicted.prediction
    if not prediction:
        text = "Memory depends on the model, and none was given, so it was not predicted."
        advice = f"{how_to_watch('memory')} For a prediction, run this again with -p model= and its name."
        return Answer(question, holds=None, text=text, advice=advice)
    does_not_fit = prediction.verdict == "does_not_fit"
    ran_out = bool(paste.of_kind(failures.OUT_OF_MEMORY))
    advice = how_to_watch("memory")
    if does_not_fit and prediction.cheapest:
        changes = joined_by_and(list(prediction.cheapest.changes))
        advice = f"Try {changes}, the cheapest change that was found."
    return Answer(
        question,
        # A prediction that fits rules nothing out, as their script may hold more than the thread tells.
        holds=True if does_not_fit and ran_out else None,
        text=first_sentence(prediction.summary).rstrip(".") + ".",
        evidence=prediction,
        advice=advice,
        doubt="That is predicted, and not measured.",
        rests_on_thread=True,
    )


def _answer_speed(paste: Paste, run: Run) -> Answer:
    """On a small model DeepSpeed is always slower than no DeepSpeed, so only two releases say anything."""
    versions = list(filter(is_version, [*releases_named(paste), *other_releases(paste)]))
    advice = "Run the slow command and a fast one under `dsrepro watch`. `compare` then says where time goes."
    if len(versions) < 2:
        text = "Speed depends on the model and the GPUs, and the paste names no two releases to compare."
        return Answer("Is it slower?", holds=None, text=text, advice=advice)
    older, *_, newer = sorted(versions, key=Version)
    timing = time_steps({version: run.but(release=version) for version in (older, newer)}, pairs=_TIMED_PAIRS)
    compared = timing.compare(older, newer)
    question = f"Is a step slower on {newer} than on {older}?"
    if compared.verdict != "slower":
        text = f"On a small model, no slowdown from {older} to {newer} was seen."
        return Answer(question, holds=None, text=text, evidence=compared, advice=advice)
    return Answer(
        question,
        holds=True,
        text=f"On a small model, a step is slower on {newer} than on {older}, by {compared.amount}.",
        evidence=compared,
        measured=compared.amount,
        advice=f"`dsrepro bisect --good {older} --bad {newer} --judge count` can find the release.",
        doubt="It may be another slowdown than the reporter's.",
        rests_on_thread=True,
    )
