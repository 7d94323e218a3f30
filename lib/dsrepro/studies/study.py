"""How do a notebook's calls become a result? `Study` collects them, and `conclude` puts them together.

    study = Study(1234, "ZeRO-2 trains differently from plain PyTorch")
    arms = study.experiment("Training", train({"PyTorch": plain, "ZeRO-2": run}))
    study.require(arms)
    finding = check(run)
    study.claim("Does it train differently?", finding.departs, finding, yes=f"It does: {finding.why}.")
    study.advise("Try the newest release.")
    study.conclude()

The notebook runs things and decides whether each claim holds. The study keeps what it is told, and each call
feeds some parts of the `Result` (publish/result.py):

    claim                 The verdict, a sentence of the headline, a row of the first table, and a finding.
    ask                   The same, but never the verdict.
    finding               A finding alone.
    experiment, watched   The sections Loss, Accuracy, Timing and Memory, and the default figure.
    say, advise, warn     The headline, the next action and the warnings.
    quote                 Changed lines on the first screen.
    attach, reproducer    Files beside the report.
    needs, require        Nothing if they are met. Otherwise they conclude `cannot_test` and end the notebook.

`conclude` takes the verdict from the claims (`_verdict_from`), unless the notebook gives one. It overrules
that in one case: `not_reproduced` becomes `cannot_test` if a listed run stopped being finite. sections.py
adds what follows from the runs themselves. `cells.show` then displays the result as JSON in the cell's
output, and publish/__init__.py says how that becomes a report.

To add a notebook, start from `dsrepro new NUMBER`, which runs as it is, and see docs/notebooks.md.
"""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import pandas as pd
from IPython.display import display

from dsrepro import plots
from dsrepro.analysis.control import needs_control
from dsrepro.analysis.memory import Prediction
from dsrepro.analysis.origin import as_free_plain_run
from dsrepro.analysis.statistics import Noise, Timing
from dsrepro.display.chart import Chart, forget_colours, nothing_to_draw
from dsrepro.experiments.replaying import control
from dsrepro.experiments.reproducing import Reproducer
from dsrepro.experiments.runs import train
from dsrepro.launch.machine.machine_check import compare_needs
from dsrepro.publish.result import FORMAT, VERDICTS, Attachment, Result, Topic
from dsrepro.studies.cells import Concluded, Stamp, cells, show
from dsrepro.studies.sections import (
    Experiment,
    as_text_table,
    checks_not_run,
    comparison_sections,
    fairness_table,
    hook_sources,
    provenance_for,
    scope_sentence,
    unchecked_sentence,
)
from dsrepro.studies.words import Question, as_question
from dsrepro.system.errors import BadInput, unknown
from dsrepro.values.finding import Finding, unfinished
from dsrepro.values.non_finite import NonFinite
from dsrepro.values.place import Excerpt
from dsrepro.values.record import Arms, Record, notes_of, store_notes
from dsrepro.values.release_name import TRACKER

_ANSWERS = {True: "Yes", False: "No", None: "Not settled"}
_CPU_LIMIT = (
    "What ran on the CPU is not confirmed on CUDA. It cannot speak for CUDA kernels, NCCL or speed on a GPU, "
    "and streams are only simulated."
)
_INTERVALS = " Ranges in brackets are confidence intervals."
_AFTER_NON_FINITE = "Find why the run stops being finite: `check` with enough `steps` judges that step."
_NEXT_ACTION_BY_ORIGIN = {
    "deepspeed": "Look into the crash, from its traceback in the report.",
    "your_code": "Fix the error, whose traceback is in the report, and run this again.",
    "machine": "Run `dsrepro doctor`, supply what is missing, and run this again.",
    "dsrepro": "Leave out what dsrepro cannot follow, if the claim does not rest on it, and run this again.",
    None: "Remove what stopped the run, and run this again.",
}
_ATTACHMENT_NAME = re.compile(r"\w[\w-]{0,60}\.(py|md|txt|csv|xml)", re.ASCII)

Statement = TypeVar("Statement")
Outcome = TypeVar("Outcome", Arms, Timing)


@dataclass(frozen=True)
class _Claim:
    """One thing that the thread reports. `holds` is None if the notebook could not settle it."""

    question: str
    holds: bool | None
    is_out_of_reach: bool = False
    """This machine, or what was given, cannot test it. The report says so, and it rules out only
    `reproduced`."""


class _TableRow(NamedTuple):
    """A row of the first screen's table, which sets what the thread reported beside what was measured."""

    question: str
    reported: str
    measured: str


class _NonFiniteRun(NamedTuple):
    """A run that reached a NaN or an infinity."""

    name: str
    record: Record
    first: NonFinite

    @property
    def is_plain_pytorch(self) -> bool:
        return not (self.record.run.abilities.distributed or self.record.is_watched)


class _Statements(Generic[Statement]):
    """What a notebook has stated, in the order in which its cells first stated something.

    In JupyterLab a cell can be run again or deleted. Each statement is therefore stamped with the run of the
    cell that made it, and counts only while that is the cell's latest run.
    """

    def __init__(self) -> None:
        self._by_cell: dict[str | None, list[tuple[Stamp | None, Statement]]] = {}

    def add(self, statement: Statement, lasting: bool = False) -> None:
        """Keeps a statement. A `lasting` one still counts after its cell is run again."""
        stamp = cells().stamp()
        statements = self._by_cell.setdefault(stamp.cell if stamp else None, [])
        statements.append((None if lasting else stamp, statement))

    def current(self) -> list[Statement]:
        current = []
        for statements in self._by_cell.values():
            current += [statement for stamp, statement in statements if cells().is_current(stamp)]
        return current


class Study:
    """Gathers what a notebook tests and claims. `conclude` then gives the verdict and the report.

    List runs with `experiment`, state what the thread reports with `claim`, and end with `conclude`.
    """

    def __init__(
        self,
        issue: int | None,
        title: str,
        *,
        accuracy: str = "accuracy",
        no_accuracy: str | None = None,
        topic: Topic | None = None,
        pull_request: bool = False,
    ) -> None:
        """Starts a study of the DeepSpeed issue with this number, or of no thread if `issue` is None.

        `accuracy` is what the workload's score is called. If the score means nothing, `no_accuracy` says why.
        A notebook that serves many cases gives a `topic`, and a report never replaces one on another topic.
        `pull_request` says that the number is a pull request's.
        """
        self._topic = topic
        self.issue = issue
        self.title = title
        self._accuracy = accuracy
        self._no_accuracy = no_accuracy
        section = "pull" if pull_request else "issues"
        self._url = f"{TRACKER}/{section}/{issue}" if issue else None
        self._experiments: dict[str, Experiment] = {}
        self._findings: _Statements[Finding] = _Statements()
        self._claims: _Statements[_Claim] = _Statements()
        self._rows: _Statements[_TableRow] = _Statements()
        self._headline: _Statements[str] = _Statements()
        self._advice: _Statements[str] = _Statements()
        self._warnings: _Statements[str] = _Statements()
        self._excerpts: _Statements[Excerpt] = _Statements()
        self._files: _Statements[Attachment] = _Statements()
        self._start_clock = cells().clock
        self._start_time = time.time()
        forget_colours()
        # A table of evidence must not lose the ends of its sentences.
        pd.set_option("display.max_colwidth", None)

    def experiment(
        self, title: str, outcome: Outcome, noise: Noise | None = None, *, loss: Chart | None = None
    ) -> Outcome:
        """Lists what `train` or `time_steps` gave under Loss, Accuracy, Timing, Memory and fairness.

        It returns `outcome`, and replaces an earlier experiment with this title. `noise`, from
        `measure_noise`, is drawn as a band around the loss. `loss` is shown in place of the plain curves.
        """
        if loss is not None and not isinstance(loss, Chart):
            raise BadInput("loss takes a chart from dsrepro.plots, such as plots.loss_gaps(trained).")
        self._experiments[title] = Experiment(title, outcome, noise, loss)
        return outcome

    def watched(self, title: str, findings: Mapping[str, Finding]) -> Arms:
        """Lists what `watch` gave as an experiment, and returns its set-ups as `Arms`.

        If a command took no step, this concludes `cannot_test` and ends the notebook.
        """
        for name, finding in findings.items():
            if not finding.records:
                display(self._list(replace(finding, question=f"Does '{name}' train here?", answer="No")))
                headline = f"The claim cannot be tested here. In {name}: {finding.summary}"
                action = "Run the command by itself, and mend what stops it."
                self.conclude("cannot_test", headline, next_action=action)
                raise Concluded(finding.summary)
        return self.experiment(title, Arms({name: finding.records for name, finding in findings.items()}))

    def claim(
        self,
        question: str | Question,
        holds: bool | None,
        evidence: Finding | str | None = None,
        *,
        reported: str = "",
        measured: str = "",
        yes: str = "",
        no: str = "",
        unsettled: str = "",
        out_of_reach: bool = False,
        cause: str | None = None,
    ) -> Finding | None:
        """States what the thread says, put so that Yes means that it is so. Claims give the verdict.

        Args:
            question: The claim as a question. One from `Words` brings the sentences below with it.
            holds: True, False, or None if it was not settled.
            evidence: A finding or a sentence. It is listed under the question, and returned as a finding.
            reported, measured: What the thread said and what was seen here, for the first screen's table.
            yes, no, unsettled: Sentences for the headline, of which `holds` chooses one.
            out_of_reach: Whether the claim cannot be tested here. If so, it gets the sentence `unsettled`,
                and the verdict cannot be `reproduced`.
            cause: A sentence to show in place of the finding's own cause.
        """
        if holds not in _ANSWERS:
            raise BadInput(
                f"A claim holds (True), does not (False) or is not settled (None), not {holds!r:.60}."
            )
        holds = None if holds is None or out_of_reach else bool(holds)
        answer = "Not tested" if out_of_reach else _ANSWERS[holds]

        asked = as_question(question)
        question = asked["question"]
        cause = cause or asked["cause"]
        self._claims.add(_Claim(question, holds, out_of_reach))
        if holds is None:
            self.say(unsettled or asked["unsettled"] or f"{answer}: {question}")
        elif holds:
            self.say(yes or asked["yes"])
        else:
            self.say(no or asked["no"])
        self._add_row(question, reported or asked["reported"], answer, measured or asked["measured"])

        if isinstance(evidence, str):
            # A thread reports a fault, so a claim that holds is a finding that something differs.
            evidence = _sentence_as_finding(question, evidence, departs=holds)
        if evidence is None:
            return None
        return self._list(replace(evidence, question=question, answer=answer, cause=cause or evidence.cause))

    def ask(
        self,
        question: str | Question,
        evidence: Finding | str,
        answer: bool | str | None = None,
        *,
        cause: str | None = None,
        reported: str = "",
        measured: str = "",
    ) -> Finding:
        """Answers a question that does not decide the verdict, put so that Yes means that all is well.

        A finding gives its own Yes or No, and a sentence needs `answer`, which may also be other words, such
        as a release. With `reported`, the question gets a row in the first screen's table. A question from
        `Words` adds its `yes`, `no` or `unsettled`, if it has one, to the headline.
        """
        asked = as_question(question)
        question = asked["question"]
        cause = cause or asked["cause"]
        reported = reported or asked["reported"]
        if isinstance(evidence, str):
            departs = None if answer is None else not answer
            evidence = _sentence_as_finding(question, evidence, departs)
        if answer is None and evidence.departs is not None:
            answer = not evidence.departs
        if not isinstance(answer, str):
            if answer is None:
                self.say(asked["unsettled"])
            else:
                self.say(asked["yes"] if answer else asked["no"])
            answer = "Not tested" if evidence.verdict == "cannot_test" else _ANSWERS[answer]
        if reported:
            self._add_row(question, reported, answer, measured or asked["measured"])
        return self._list(replace(evidence, question=question, answer=answer, cause=cause or evidence.cause))

    def finding(self, finding: Finding, question: str | None = None) -> Finding:
        """Lists a finding, under `question` if given. One with the same question is replaced."""
        return self._list(replace(finding, question=question) if question else finding, lasting=True)

    def say(self, sentence: str) -> None:
        """Adds a sentence to the headline."""
        self._headline.add(sentence)

    def advise(self, sentence: str) -> None:
        """Adds to what the reader should do. The first sentence stands beside the verdict."""
        self._advice.add(sentence)

    def warn(self, sentence: str) -> None:
        """Puts something that the thread did not ask about on the first screen."""
        self._warnings.add(sentence)

    def quote(self, excerpt: Excerpt) -> Excerpt:
        """Shows changed lines on the first screen, if there are any, and gives them back."""
        if excerpt.diff:
            self._excerpts.add(excerpt)
        return excerpt

    def attach(self, name: str, text: str, about: str) -> None:
        """Writes `text` to a file of this name beside the report. `about` tells the reader what it is."""
        # The report writes a summary.md of its own.
        if not _ATTACHMENT_NAME.fullmatch(name) or name.lower() == "summary.md":
            raise BadInput(
                f"{name!r} cannot be attached. Give a plain name that ends in .py, .md, .txt, .csv or .xml."
            )
        self._files.add({"name": name, "about": about, "text": text})

    def reproducer(self, reproducer: Reproducer, name: str = "repro.py") -> Reproducer:
        """Attaches the script that `shrink` made, if it made one, and gives the reproducer back."""
        if reproducer.script:
            self.attach(name, reproducer.script_named(name), reproducer.summary)
        return reproducer

    def needs(self, *, gpus: int = 0, gpu_gb: float = 0, memory_gb: float = 0, disk_gb: float = 0) -> None:
        """Concludes `cannot_test` and ends the notebook unless the machine has all this."""
        table = compare_needs(gpus, gpu_gb, memory_gb, disk_gb)
        shortfalls = [
            f"{row.needed:g} {row.what} (it has {row.here})"
            for row in table.query("here < needed").itertuples()
        ]
        if shortfalls:
            headline = f"With these parameters the machine needs {' and '.join(shortfalls)}."
            self._list(
                Finding("Does this machine have what the runs need?", "cannot_test", headline, answer="No")
            )
            action = "Run this on a larger machine, or with `--profile quick`."
            self.conclude("cannot_test", headline, next_action=action, figure=plots.needs(table), table=table)
            raise Concluded(headline)

    def require(self, arms: Arms) -> None:
        """Concludes `cannot_test` and ends the notebook unless these runs finish and pass the control.

        The control is ZeRO stage 0 with SGD in fp32. It is run where a run names a release or a Python.
        """
        obstacle = _find_obstacle(arms)
        if not obstacle:
            return
        if not any(experiment.arms is arms for experiment in self._experiments.values()):
            self.experiment("The runs that were needed", arms)
        display(self._list(obstacle))
        why = ", as a run crashed" if obstacle.verdict == "crashed" else ""
        self.conclude(
            "cannot_test",
            f"The claim cannot be tested here{why}. {obstacle.summary}",
            next_action=_NEXT_ACTION_BY_ORIGIN[obstacle.origin],
            figure=plots.outcomes(arms),
            table=arms.table(),
        )
        raise Concluded(obstacle.summary)

    def conclude(
        self,
        verdict: str | None = None,
        headline: str | None = None,
        *,
        next_action: str | None = None,
        figure: Chart | None = None,
        table: pd.DataFrame | None = None,
        limits: Sequence[str] = (),
        lists: Mapping[str, Sequence[str]] | None = None,
        label: str | None = None,
    ) -> None:
        """Gives the result, from which the report is written. Call it last.

        Args:
            verdict: "reproduced", "partly_reproduced", "not_reproduced" or "cannot_test". By default it
                follows from the claims.
            headline: By default, the sentences of `claim`, `ask` and `say`.
            next_action: By default, the sentences of `advise`.
            figure: A chart from `plots`. By default, the first experiment's loss.
            table: By default, what was reported and measured for each question.
            limits: Sentences on what the result cannot speak for.
            lists: Headings with their points, such as questions for the reporter.
            label: Words to show in place of the verdict.

        If a listed run stops being finite, the headline says so, and `not_reproduced` becomes `cannot_test`.
        """
        self._require_no_failed_cell()
        verdict = self._choose_verdict(verdict)
        if figure is None:
            figure = self._default_figure()
        if not isinstance(figure, Chart):
            raise BadInput("figure takes a chart from dsrepro.plots, or plots.Chart(your_figure, caption).")
        if headline is None:
            headline = _join_sentences(self._headline)
        if next_action is None:
            next_action = _join_sentences(self._advice)
        if table is None:
            table = self._default_table()
        findings = self._listed_findings()

        non_finite_sentence = self._describe_non_finite()
        if non_finite_sentence:
            is_in_headline = any(finding.non_finite and finding.summary in headline for finding in findings)
            if not is_in_headline:
                headline = f"{non_finite_sentence} {headline}"
            # A run that went to NaN is no evidence that all is well, whatever the claims made of it.
            if verdict == "not_reproduced":
                verdict = "cannot_test"
                label = None
                next_action = _AFTER_NON_FINITE

        records = self._records()
        experiments = list(self._experiments.values())
        devices = sorted({record.run.device for record in records if record.status != "cannot_test"})
        has_intervals = any(finding.interval and finding.amount in headline for finding in findings)
        intervals = _INTERVALS if has_intervals else ""
        not_checked = checks_not_run(findings, records)
        scope = f"{scope_sentence(records, devices)}{intervals} {unchecked_sentence(not_checked)}"
        cpu_limits = [_CPU_LIMIT] if "cpu" in devices else []
        latest_files = {file["name"]: file for file in self._files.current()}
        # A run that an earlier cell of this study put in the store is not an old answer.
        notes_on_reuse = store_notes(records, before=self._start_time)
        result: Result = {
            "format": FORMAT,
            "issue": self.issue,
            "title": self.title,
            "url": self._url,
            "topic": self._topic,
            "verdict": verdict,
            "label": label or VERDICTS[verdict],
            "headline": headline,
            "next_action": next_action,
            "warnings": self._warnings.current(),
            "scope": scope.strip(),
            "not_checked": not_checked,
            "figure": figure.png_base64,
            "caption": figure.caption,
            "sketch": figure.text_figure,
            "table": as_text_table(table),
            "excerpts": [{"title": quoted.title, "diff": quoted.diff} for quoted in self._excerpts.current()],
            "findings": [finding.to_dict() for finding in findings],
            "comparisons": comparison_sections(
                [*experiments, *self._predictions()], self._accuracy, self._no_accuracy
            ),
            "fairness": [fairness_table(experiment) for experiment in experiments],
            "limits": [*filter(None, limits), *cpu_limits],
            "lists": [
                {"title": title, "points": list(points)} for title, points in (lists or {}).items() if points
            ],
            "notes": [*notes_of(records), *notes_on_reuse],
            "hooks": hook_sources(records),
            "files": list(latest_files.values()),
            "provenance": provenance_for(records, devices),
        }
        if notes_on_reuse:
            result["store_note"] = notes_on_reuse[0]
        show(_as_strict_json(result), findings)

    def _require_no_failed_cell(self) -> None:
        """Refuses a verdict after an error, as the cell that failed may not have stated all its claims."""
        error = cells().standing_error(since=self._start_clock)
        if error:
            raise BadInput(
                f"No verdict, as a cell ended in an error ({error:.200}). Run that cell again once it is "
                "right, or delete it."
            )

    def _choose_verdict(self, given: str | None) -> str:
        if given is None:
            claims = self._claims.current()
            if not claims:
                raise BadInput("No claim was stated. Call study.claim(...), or give conclude a verdict.")
            return _verdict_from(claims)
        if given not in VERDICTS:
            raise unknown("verdict", given, VERDICTS)
        return given

    def _default_table(self) -> pd.DataFrame:
        table = pd.DataFrame(self._rows.current(), columns=["question", "reported", "measured here"])
        return table if table["reported"].any() else table.drop(columns="reported")

    def _add_row(self, question: str, reported: str, answer: str, measured: str) -> None:
        self._rows.add(_TableRow(question, reported, f"{answer}: {measured}" if measured else answer))

    def _list(self, finding: Finding, lasting: bool = False) -> Finding:
        """Adds a finding to the report, and returns it as it will be shown."""
        # A cause does not "resemble" the very thread that the report answers.
        if self._url:
            finding = finding.without_link(self._url)
        self._findings.add(finding, lasting)
        return finding

    def _listed_findings(self) -> list[Finding]:
        """Returns the latest finding for each question, with those of the claims first."""
        latest = {finding.question: finding for finding in self._findings.current()}
        claimed = {claim.question for claim in self._claims.current()}
        return sorted(latest.values(), key=lambda finding: finding.question not in claimed)

    def _predictions(self) -> list[Experiment]:
        """Makes an experiment of each listed prediction of memory that is in none, so that it is drawn."""
        shown = set(self._experiment_records())
        predictions = []
        for finding in self._listed_findings():
            if isinstance(finding, Prediction) and finding.memory and finding.records[0] not in shown:
                record = finding.records[0]
                arms = Arms({f"rank 0 of {record.run.ranks}": [record]})
                predictions.append(Experiment(finding.question, arms))
        return predictions

    def _default_figure(self) -> Chart:
        """Draws the first experiment that has a real loss or, if none has, the first one's memory."""
        for experiment in self._experiments.values():
            if experiment.arms.computed.records:
                return experiment.loss_chart()
        experiments = [*self._experiments.values(), *self._predictions()]
        if experiments:
            return plots.memory(experiments[0].arms)
        return nothing_to_draw("No training run was made.")

    def _describe_non_finite(self) -> str | None:
        """Returns a sentence on the earliest run that stops being finite, or None if all stay finite.

        A run in plain PyTorch is chosen only if no other stops being finite.
        """
        runs = self._non_finite_runs()
        if not runs:
            return None
        earliest = min(runs, key=lambda run: (run.is_plain_pytorch, run.first.step))
        if earliest.is_plain_pytorch:
            return f"In plain PyTorch, {earliest.first}."
        if earliest.record.is_watched:
            return f"In {earliest.name}, {earliest.first}."
        # The same run in plain PyTorch tells the reader whether the engine is to blame.
        plain = train(as_free_plain_run(earliest.record.run))
        what = earliest.first.beside(plain.non_finite) if plain.finished else earliest.first
        return f"In {earliest.name}, {what}."

    def _non_finite_runs(self) -> list[_NonFiniteRun]:
        named: list[tuple[str, Record]] = []
        for experiment in self._experiments.values():
            for arm, records in experiment.arms.records.items():
                named += [(arm, record) for record in records]
        for finding in self._listed_findings():
            if finding.records and not finding.has_failed("saving"):
                named.append(("a run that was checked step by step", finding.records[0]))
        return [_NonFiniteRun(name, record, record.non_finite) for name, record in named if record.non_finite]

    def _experiment_records(self) -> list[Record]:
        return [record for experiment in self._experiments.values() for record in experiment.arms.all]

    def _records(self) -> list[Record]:
        """Returns each record behind the experiments and the findings, once."""
        records = self._experiment_records()
        for finding in self._listed_findings():
            records += finding.records
        return list(dict.fromkeys(records))


def _verdict_from(claims: list[_Claim]) -> str:
    """Returns the report's verdict. Only claims that were tested and refuted earn `not_reproduced`."""
    answers = [claim.holds for claim in claims if not claim.is_out_of_reach]
    if any(answers):
        all_hold = all(answers) and len(answers) == len(claims)
        return "reproduced" if all_hold else "partly_reproduced"
    all_refuted = bool(answers) and None not in answers
    return "not_reproduced" if all_refuted else "cannot_test"


def _sentence_as_finding(question: str, sentence: str, departs: bool | None) -> Finding:
    if departs is None:
        return Finding(question, "inconclusive", sentence)
    return Finding(question, "differs" if departs else "agrees", sentence)


def _find_obstacle(arms: Arms) -> Finding | None:
    """Returns why these runs cannot test a claim: one did not finish, or its release fails the control."""
    obstacle = unfinished("Do the runs that the claim needs finish here?", arms.all)
    if obstacle:
        return obstacle
    for arm in arms.records:
        run = arms[arm].run
        if needs_control(run):
            finding = control(run)
            if finding.verdict != "agrees":
                return finding
    return None


def _join_sentences(sentences: _Statements[str]) -> str:
    """Joins the sentences that are not empty, each once."""
    return " ".join(dict.fromkeys(filter(None, sentences.current())))


def _as_strict_json(result: Result) -> Result:
    """Turns numpy's numbers into floats, and NaN and infinity, which JSON does not have, into None."""
    return json.loads(json.dumps(result, default=float), parse_constant=lambda not_finite: None)
