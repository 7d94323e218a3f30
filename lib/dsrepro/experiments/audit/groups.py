"""Groups failures by their cause, and drafts an issue for each group."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from string import ascii_uppercase
from textwrap import shorten
from xml.etree import ElementTree

from dsrepro.analysis.difference.finding import only_races, parting_of
from dsrepro.analysis.origin import crash_of, frames_of, message_of
from dsrepro.display.markdown import fenced, markdown_table, text
from dsrepro.experiments.audit.pairs import Levels
from dsrepro.experiments.reproducing import Reproducer
from dsrepro.values.finding import STREAM_RACE, Cause, Finding, Located
from dsrepro.values.record import FROM_STORE, provenance_of
from dsrepro.values.release_name import short_name

# MERGED: (was groups.py) Groups failures by their cause, and drafts an issue for each group.


@dataclass
class FailedSetup:
    setup: Levels
    finding: Finding
    cause: Cause | None


@dataclass
class FailureGroup:
    letter: str
    failures: list[FailedSetup] = field(default_factory=list)

    @property
    def clearest(self) -> FailedSetup:
        """The one with the firmest cause and the fewest others beside it."""
        return min(
            self.failures,
            key=lambda each: (not (each.cause and each.cause.shown_both_ways), len(each.finding.causes)),
        )

    @property
    def seen_in(self) -> str:
        setups = [each.setup for each in self.failures if not is_of_control(each.finding)]
        if not setups:
            return "the simplest training: stage 0; fp32"
        stages, precisions = (
            ", ".join(sorted({str(setup[factor]) for setup in setups})) for factor in ("stage", "precision")
        )
        return f"stage {stages}; {precisions}"

    @property
    def title(self) -> str:
        failure = self.clearest
        if failure.cause:
            return failure.cause.what
        if failure.finding.divergence:
            return f"the {failure.finding.divergence.quantity} differs, for no cause that was found"
        if failure.finding.records[0].finished:
            return failure.finding.why
        record = failure.finding.records[0]
        place = next((f" at {file}:{line}" for file, line in frames_of(record)), "")
        message = shorten(message_of(record).rstrip(":."), 100, placeholder="...")
        return f"crash{place}: {message}"


def is_of_control(finding: Finding) -> bool:
    return isinstance(finding, Located) and finding.is_of_control


def group(results: Sequence[tuple[Levels, Finding]]) -> list[FailureGroup]:
    """A set-up with two causes is in two groups. Crashes come last."""
    groups: dict[Hashable, FailureGroup] = {}
    for setup, finding in sorted(results, key=lambda result: result[1].verdict == "crashed"):
        for key, cause in _keys(finding):
            number, letter = divmod(len(groups), len(ascii_uppercase))
            fresh = FailureGroup(ascii_uppercase[letter] + str(number or ""))
            groups.setdefault(key, fresh).failures.append(FailedSetup(setup, finding, cause))
    return list(groups.values())


def _keys(finding: Finding) -> Iterator[tuple[Hashable, Cause | None]]:
    for cause in finding.causes:
        yield (cause.kind, cause.pattern), cause
    if parting_of(finding):
        yield finding.why, None
    elif finding.divergence and all(cause.kind == STREAM_RACE for cause in finding.causes):
        yield finding.divergence.quantity, None
    elif finding.departs and not finding.causes and not finding.records[0].ran_out:
        yield crash_of(finding.records[0]), None


def draft(found: FailureGroup, reproducer: Reproducer | str) -> str:
    """A bug report in Markdown, for a person to read and file. A sentence can stand for the reproducer."""
    failure = found.clearest
    finding, record = failure.finding, failure.finding.records[0]
    if isinstance(reproducer, str):
        reproducer = Reproducer(record.run, reproducer)
    setups = [each.setup for each in found.failures]
    factors = list(dict.fromkeys(factor for setup in setups for factor in setup))
    facts = provenance_of([record]) or {"deepspeed": short_name(record.run.release, record.run.python)}
    parts = [
        f"# [BUG] {text(found.title[0].upper() + found.title[1:])}",
        "## What happens",
        text(failure.cause.sentence if failure.cause else finding.summary),
        *(
            text(f"This set-up has another cause too: {each.what}.")
            for each in finding.causes
            if each != failure.cause
        ),
        *([text(f"First divergence: {finding.divergence}")] if finding.divergence else []),
        *([text(finding.summary)] if only_races(finding) else []),
        *([fenced(record.traceback[-3000:])] if record.traceback else []),
        "## What is expected",
        "A wait puts each use of a buffer after the last on another stream."
        if failure.cause and failure.cause.kind == STREAM_RACE
        else "Each step equals, within rounding, that of plain PyTorch doing what the config says.",
        "## To reproduce",
        text(reproducer.summary),
        fenced(reproducer.script, "python")
        if reproducer.script
        else fenced(repr(reproducer.run.config), "python"),
        "## Set-ups that show it",
        markdown_table(
            {"columns": factors, "rows": [[str(each.get(name, "")) for name in factors] for each in setups]}
        ),
        "## Environment",
        text("; ".join(f"{name} {value}" for name, value in facts.items())) + ".",
        "\n".join(f"- {text(note)}" for note in finding.notes if not note.startswith(FROM_STORE)),
        "Not confirmed on CUDA." if record.run.device == "cpu" else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


# MERGED: (was junit.py) An audit's findings as JUnit XML, which CI services show test by test.


# Ant's schema requires a duration. Runs overlap or come from the store, so a set-up has none of its own.
_NO_TIME = "0"


def junit(title: str, findings: Mapping[str, Finding]) -> str:
    """A test case for each name. One that has no verdict is skipped."""
    departs = [each.departs for each in findings.values()]
    suite_name = _legal(title)
    suite = ElementTree.Element(
        "testsuite",
        name=suite_name,
        tests=str(len(departs)),
        failures=str(departs.count(True)),
        # Jenkins's schema requires this. The audit tests for crashes, so they count as failures.
        errors="0",
        skipped=str(departs.count(None)),
        time=_NO_TIME,
        # Ant's schema takes no time zone.
        timestamp=datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S"),
        # A report never names the machine that made it.
        hostname="localhost",
    )
    for name, finding in findings.items():
        case = ElementTree.SubElement(
            suite, "testcase", classname=suite_name, name=_legal(name), time=_NO_TIME
        )
        if finding.departs is False:
            continue
        if finding.departs:
            outcome = ElementTree.SubElement(case, "failure", type=finding.verdict)
        else:
            outcome = ElementTree.SubElement(case, "skipped")
        outcome.set("message", _legal(finding.summary))
        outcome.text = _legal(_details(finding))
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, encoding="unicode") + "\n"


def _details(finding: Finding) -> str:
    excerpts = finding.excerpts if isinstance(finding, Located) else []
    parts = [finding.cause, *(f"{each.title}\n{each.diff}" for each in excerpts), finding.traceback]
    return "\n\n".join(filter(None, parts))


def _legal(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return "".join(each for each in text if each.isprintable() or each in "\n\t")
