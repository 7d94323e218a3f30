"""`Study`: gathers what a notebook tests and claims into its result."""

import base64
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import pandas as pd
from IPython.display import display

from dsrepro.analysis.memory import Prediction
from dsrepro.analysis.origin import free_and_plain, needs_control
from dsrepro.analysis.statistics import Noise, Timing
from dsrepro.display import plots
from dsrepro.display.chart import Chart, forget_colours, nothing_to_draw
from dsrepro.experiments.replaying import control
from dsrepro.experiments.reproducing import Reproducer
from dsrepro.experiments.runs import train
from dsrepro.launch.machine.machine_check import compare_needs
from dsrepro.publish.result import FORMAT, VERDICTS, Attachment, Result, Topic
from dsrepro.studies.cells import Concluded, Stamp, cells, show
from dsrepro.studies.sections import (
    Experiment,
    as_text,
    comparisons,
    fairness_of,
    hooks_of,
    provenance_for,
    scope_of,
    unchecked,
    unchecked_sentence,
)
from dsrepro.studies.words import Question, as_question
from dsrepro.system.errors import BadInput, unknown
from dsrepro.values.finding import Finding, resemblance, unfinished
from dsrepro.values.place import Excerpt
from dsrepro.values.record import Arms, Record, notes_of, store_notes
from dsrepro.values.release_name import TRACKER

# MERGED: (was claims.py) What a notebook states as it goes, and the verdict that follows from its claims.


ANSWERS = {True: "Yes", False: "No", None: "Not settled"}
Statement = TypeVar("Statement")


@dataclass(frozen=True)
class Claim:
    question: str
    holds: bool | None
    is_out_of_reach: bool = False
    """This machine, or what was given, cannot test it. That is said, and rules out only `reproduced`."""


def verdict_of(claims: list[Claim]) -> str:
    tested = [claim.holds for claim in claims if not claim.is_out_of_reach]
    if any(tested):
        return "reproduced" if all(tested) and len(tested) == len(claims) else "partly_reproduced"
    return "not_reproduced" if tested and None not in tested else "cannot_test"


class Stated(Generic[Statement]):
    """In the order of their cells. Running a cell again replaces what it stated."""

    def __init__(self) -> None:
        self._by_cell: dict[str | None, list[tuple[Stamp, Statement]]] = {}

    def add(self, statement: Statement, lasting: bool = False) -> None:
        stamp = cells().stamp()
        self._by_cell.setdefault(stamp[0] if stamp else None, []).append(
            (None if lasting else stamp, statement)
        )

    def current(self) -> list[Statement]:
        return [
            each for stated in self._by_cell.values() for stamp, each in stated if cells().is_current(stamp)
        ]


# MERGED: (was study.py) `Study`: gathers what a notebook tests and claims into its result.


CPU_LIMIT = (
    "What ran on the CPU is not confirmed on CUDA. It cannot speak for CUDA kernels, NCCL or speed on a GPU, "
    "and streams are only simulated."
)
INTERVALS = " Ranges in brackets are confidence intervals."
_NEXT_ACTIONS = {
    "deepspeed": "Look into the crash, from its traceback in the report.",
    "your_code": "Fix the error, whose traceback is in the report, and run this again.",
    "machine": "Run `dsrepro doctor`, supply what is missing, and run this again.",
    "dsrepro": "Leave out what dsrepro cannot follow, if the claim does not rest on it, and run this again.",
    None: "Remove what stopped the run, and run this again.",
}
Outcome = TypeVar("Outcome", Arms, Timing)


class Study:
    """Gathers what a notebook tests and claims. `conclude` then gives the verdict and the report."""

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
        """`accuracy` is what the workload's score is called. `no_accuracy` says why it means nothing.

        A report does not replace one with another `topic`. `pull_request` says that the number is one.
        """
        self._topic = topic
        self.issue, self.title = issue, title
        self._accuracy, self._no_accuracy = accuracy, no_accuracy
        section = "pull" if pull_request else "issues"
        self._url = f"{TRACKER}/{section}/{issue}" if issue else None
        self._experiments: dict[str, Experiment] = {}
        self._findings: Stated[Finding] = Stated()
        self._claims: Stated[Claim] = Stated()
        self._rows: Stated[tuple[str, str, str]] = Stated()
        self._headline: Stated[str] = Stated()
        self._advice: Stated[str] = Stated()
        self._warnings: Stated[str] = Stated()
        self._excerpts: Stated[Excerpt] = Stated()
        self._files: Stated[Attachment] = Stated()
        self._begun = cells().clock
        self._begun_at = time.time()
        forget_colours()
        # A table of evidence must not lose the ends of its sentences.
        pd.set_option("display.max_colwidth", None)

    def experiment(
        self, title: str, outcome: Outcome, noise: Noise | None = None, *, loss: Chart | None = None
    ) -> Outcome:
        """Lists these arms under Loss, Accuracy, Timing, Memory and fairness, and gives them back.

        `loss` is shown under Loss in place of the plain curves.
        """
        if loss is not None and not isinstance(loss, Chart):
            raise BadInput("loss takes a chart from dsrepro.plots, such as plots.loss_gaps(trained).")
        self._experiments[title] = Experiment(title, outcome, noise, loss)
        return outcome

    def watched(self, title: str, findings: Mapping[str, Finding]) -> Arms:
        """Lists what `watch` gave as an experiment, or concludes `cannot_test` if one has no step."""
        for name, finding in findings.items():
            if not finding.records:
                display(self._list(replace(finding, question=f"Does '{name}' train here?", answer="No")))
                headline = f"The claim cannot be tested here. In {name}: {finding.summary}"
                action = "Run the command by itself, and mend what stops it."
                self.conclude("cannot_test", headline, next_action=action)
                raise Concluded(finding.summary)
        return self.experiment(title, Arms({name: each.records for name, each in findings.items()}))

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
        """Something that the thread says, put so that Yes means that it is so. Claims give the verdict.

        The headline gets the sentence `yes`, `no` or, if `holds` is None or the claim is out of reach here,
        `unsettled`. A question from `Words` brings these sentences with it.
        """
        if holds not in ANSWERS:
            raise BadInput(
                f"A claim holds (True), does not (False) or is not settled (None), not {holds!r:.60}."
            )
        holds = None if holds is None or out_of_reach else bool(holds)
        answer = "Not tested" if out_of_reach else ANSWERS[holds]
        asked = as_question(question)
        question = asked["question"]
        cause = cause or asked["cause"]
        self._claims.add(Claim(question, holds, out_of_reach))
        if holds is None:
            self.say(unsettled or asked["unsettled"] or f"{answer}: {question}")
        elif holds:
            self.say(yes or asked["yes"])
        else:
            self.say(no or asked["no"])
        self._add_row(question, reported or asked["reported"], answer, measured or asked["measured"])
        if isinstance(evidence, str):
            verdict = "inconclusive" if holds is None else "differs" if holds else "agrees"
            evidence = Finding(question, verdict, evidence)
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
        """A question that does not decide the verdict, put so that Yes means that all is well.

        A finding gives its own Yes or No, and a sentence needs `answer`. With `reported`, it gets a row.
        A question from `Words` adds its `yes` or `no`, if it has one, to the headline.
        """
        asked = as_question(question)
        question = asked["question"]
        cause = cause or asked["cause"]
        reported = reported or asked["reported"]
        if isinstance(evidence, str):
            verdict = "inconclusive" if answer is None else "agrees" if answer else "differs"
            evidence = Finding(question, verdict, evidence)
        if answer is None and evidence.departs is not None:
            answer = not evidence.departs
        if not isinstance(answer, str):
            self.say(asked["unsettled" if answer is None else "yes" if answer else "no"])
            answer = "Not tested" if evidence.verdict == "cannot_test" else ANSWERS[answer]
        if reported:
            self._add_row(question, reported, answer, measured or asked["measured"])
        return self._list(replace(evidence, question=question, answer=answer, cause=cause or evidence.cause))

    def finding(self, finding: Finding, question: str | None = None) -> Finding:
        """Lists a finding, under `question` if given. One with the same question is replaced."""
        return self._list(replace(finding, question=question) if question else finding, lasting=True)

    def say(self, sentence: str) -> None:
        """Adds to the headline."""
        self._headline.add(sentence)

    def advise(self, sentence: str) -> None:
        """What the reader should do. The first sentence stands beside the verdict."""
        self._advice.add(sentence)

    def warn(self, sentence: str) -> None:
        """Something that the thread did not ask about, and that belongs on the first screen."""
        self._warnings.add(sentence)

    def quote(self, excerpt: Excerpt) -> Excerpt:
        """Shows changed lines on the first screen, if there are any, and gives them back."""
        if excerpt.diff:
            self._excerpts.add(excerpt)
        return excerpt

    def attach(self, name: str, text: str, about: str) -> None:
        """Writes `text` to a file beside the report."""
        if (
            not re.fullmatch(r"\w[\w-]{0,60}\.(py|md|txt|csv|xml)", name, re.ASCII)
            or name.lower() == "summary.md"
        ):
            raise BadInput(
                f"{name!r} cannot be attached. Give a plain name that ends in .py, .md, .txt, .csv or .xml."
            )
        self._files.add({"name": name, "about": about, "text": text})

    def reproducer(self, reproducer: Reproducer, name: str = "repro.py") -> Reproducer:
        """Attaches its script, if it has one, and gives it back."""
        if reproducer.script:
            self.attach(name, reproducer.script_named(name), reproducer.summary)
        return reproducer

    def needs(self, *, gpus: int = 0, gpu_gb: float = 0, memory_gb: float = 0, disk_gb: float = 0) -> None:
        """Concludes `cannot_test` and ends the notebook unless the machine has all this."""
        table = compare_needs(gpus, gpu_gb, memory_gb, disk_gb)
        short = [
            f"{row.needed:g} {row.what} (it has {row.here})"
            for row in table.query("here < needed").itertuples()
        ]
        if short:
            headline = f"With these parameters the machine needs {' and '.join(short)}."
            self._list(
                Finding("Does this machine have what the runs need?", "cannot_test", headline, answer="No")
            )
            action = "Run this on a larger machine, or with `--profile quick`."
            self.conclude("cannot_test", headline, next_action=action, figure=plots.needs(table), table=table)
            raise Concluded(headline)

    def require(self, arms: Arms) -> None:
        """Concludes `cannot_test` and ends the notebook unless these runs finish and pass the control."""
        failed = unfinished("Do the runs that the claim needs finish here?", arms.all)
        for run in (arms[arm].run for arm in arms.records):
            if not failed and needs_control(run) and (controlled := control(run)).verdict != "agrees":
                failed = controlled
        if failed:
            if not any(each.arms is arms for each in self._experiments.values()):
                self.experiment("The runs that were needed", arms)
            display(self._list(failed))
            why = ", as a run crashed" if failed.verdict == "crashed" else ""
            self.conclude(
                "cannot_test",
                f"The claim cannot be tested here{why}. {failed.summary}",
                next_action=_NEXT_ACTIONS[failed.origin],
                figure=plots.outcomes(arms),
                table=arms.table(),
            )
            raise Concluded(failed.summary)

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
        """Gives the result. What is not given follows from the claims, and the figure is the first loss.

        `lists` are headings with their points, such as questions for the reporter. `label` is shown in place
        of the verdict.
        """
        if failed := cells().error_behind(self._begun):
            raise BadInput(
                f"No verdict, as a cell ended in an error ({failed:.200}). Run that cell again once it is "
                "right, or delete it."
            )
        if verdict is None:
            if not self._claims.current():
                raise BadInput("No claim was stated. Call study.claim(...), or give conclude a verdict.")
            verdict = verdict_of(self._claims.current())
        if verdict not in VERDICTS:
            raise unknown("verdict", verdict, VERDICTS)
        figure = self._first_loss() if figure is None else figure
        if not isinstance(figure, Chart):
            raise BadInput("figure takes a chart from dsrepro.plots, or plots.Chart(your_figure, caption).")
        headline = _joined(self._headline) if headline is None else headline
        next_action = _joined(self._advice) if next_action is None else next_action
        if table is None:
            table = pd.DataFrame(self._rows.current(), columns=["question", "reported", "measured here"])
            table = table if table["reported"].any() else table.drop(columns="reported")
        findings = self._listed()
        if (lost := self._non_finite()) and not any(
            each.non_finite and each.summary in headline for each in findings
        ):
            headline = f"{lost} {headline}"
        if lost and verdict == "not_reproduced":
            verdict, label = "cannot_test", None
            next_action = "Find why the run stops being finite: `check` with enough `steps` judges that step."
        records, experiments = self._records(), list(self._experiments.values())
        devices = sorted({record.run.device for record in records if record.status != "cannot_test"})
        has_intervals = any(each.interval and each.amount in headline for each in findings)
        intervals = INTERVALS if has_intervals else ""
        not_checked = unchecked(findings, records)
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
            "scope": f"{scope_of(records, devices)}{intervals} {unchecked_sentence(not_checked)}".strip(),
            "not_checked": not_checked,
            "figure": base64.b64encode(figure.png).decode(),
            "caption": figure.caption,
            "sketch": figure.sketch,
            "table": as_text(table),
            "excerpts": [{"title": each.title, "diff": each.diff} for each in self._excerpts.current()],
            "findings": [finding.to_dict() for finding in findings],
            "comparisons": comparisons(
                [*experiments, *self._predictions()], self._accuracy, self._no_accuracy
            ),
            "fairness": [fairness_of(each.title, each.arms) for each in experiments],
            "limits": [*filter(None, limits), *([CPU_LIMIT] if "cpu" in devices else [])],
            "lists": [{"title": name, "points": list(each)} for name, each in (lists or {}).items() if each],
            # A run that an earlier cell of this study made is no old answer.
            "notes": [*notes_of(records), *store_notes(records, before=self._begun_at)],
            "hooks": hooks_of(records),
            "files": list({file["name"]: file for file in self._files.current()}.values()),
            "provenance": provenance_for(records, devices),
        }
        show(json.loads(json.dumps(result, default=float), parse_constant=lambda not_finite: None), findings)

    def _add_row(self, question: str, reported: str, answer: str, measured: str) -> None:
        self._rows.add((question, reported, f"{answer}: {measured}" if measured else answer))

    def _list(self, finding: Finding, lasting: bool = False) -> Finding:
        if finding.cause and self._url:  # A cause does not "resemble" the thread that the report answers.
            causes = [replace(c, upstream=None) if c.upstream == self._url else c for c in finding.causes]
            finding = replace(finding, cause=finding.cause.replace(resemblance(self._url), ""), causes=causes)
        self._findings.add(finding, lasting)
        return finding

    def _listed(self) -> list[Finding]:
        """The claims come first."""
        latest = {finding.question: finding for finding in self._findings.current()}
        claimed = {claim.question for claim in self._claims.current()}
        return sorted(latest.values(), key=lambda finding: finding.question not in claimed)

    def _predictions(self) -> list[Experiment]:
        """Those that are listed as findings, and in no experiment."""
        shown = {record for each in self._experiments.values() for record in each.arms.all}
        return [
            Experiment(each.question, Arms({f"rank 0 of {each.records[0].run.ranks}": each.records[:1]}))
            for each in self._listed()
            if isinstance(each, Prediction) and each.memory and each.records[0] not in shown
        ]

    def _first_loss(self) -> Chart:
        for each in self._experiments.values():
            if each.arms.computed.records:
                return each.loss or plots.loss(each.arms, each.noise)
        for each in [*self._experiments.values(), *self._predictions()]:
            return plots.memory(each.arms)
        return nothing_to_draw("No training run was made.")

    def _non_finite(self) -> str | None:
        """A sentence on the earliest run that stops being finite, with plain PyTorch's as the last resort."""
        runs = [
            (arm, each)
            for experiment in self._experiments.values()
            for arm, records in experiment.arms.records.items()
            for each in records
        ]
        runs += [
            ("a run that was checked step by step", each.records[0])
            for each in self._listed()
            if each.records and not each.has_failed("saving")
        ]
        lost = [
            (not (each.run.abilities.distributed or each.is_watched), each.non_finite, arm, each)
            for arm, each in runs
            if each.non_finite
        ]
        if not lost:
            return None
        is_plain, first, arm, record = min(lost, key=lambda each: (each[0], each[1].step))
        if is_plain:
            return f"In plain PyTorch, {first}."
        if record.is_watched:
            return f"In {arm}, {first}."
        plain = train(free_and_plain(record.run))
        return f"In {arm}, {first.beside(plain.non_finite) if plain.finished else first}."

    def _records(self) -> list[Record]:
        listed = [record for each in self._experiments.values() for record in each.arms.all]
        return list(dict.fromkeys([*listed, *(r for finding in self._listed() for r in finding.records)]))


def _joined(sentences: Stated[str]) -> str:
    return " ".join(dict.fromkeys(filter(None, sentences.current())))
