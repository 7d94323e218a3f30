"""Which of an audit's failures are the same defect, and how are they written out?

`group` gives one letter to all the set-ups that fail for the same cause, or crash at the same line. `draft`
writes a group as a bug report for a person to read and file. `junit` writes all the findings for a CI
service, which shows them test by test. `survey.py` and the audit's notebook call them.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from string import ascii_uppercase
from textwrap import shorten
from xml.etree import ElementTree

from dsrepro.analysis.difference.finding import only_races, parting_of
from dsrepro.analysis.origin import crash_key, deepspeed_frames, message_of
from dsrepro.display.markdown import fenced, markdown_table, text
from dsrepro.experiments.audit.pairs import Levels
from dsrepro.experiments.reproducing import Reproducer
from dsrepro.values.finding import STREAM_RACE, Cause, Finding, Located
from dsrepro.values.record import StoreNote, provenance_of
from dsrepro.values.release_name import short_name

# Ant's schema requires a duration. Runs overlap or come from the store, so a set-up has none of its own.
_NO_TIME = "0"


@dataclass
class FailedSetup:
    """A set-up that failed, with the one of its finding's causes by which it is in its group."""

    setup: Levels
    finding: Finding
    cause: Cause | None


@dataclass
class FailureGroup:
    """The set-ups that fail for one cause."""

    letter: str
    failures: list[FailedSetup] = field(default_factory=list)

    @property
    def clearest(self) -> FailedSetup:
        """This is the failure with the firmest cause, and the fewest other causes beside it."""

        def obscurity(failure: FailedSetup) -> tuple[bool, int]:
            is_firm = failure.cause and failure.cause.shown_both_ways
            return not is_firm, len(failure.finding.causes)

        return min(self.failures, key=obscurity)

    @property
    def seen_in(self) -> str:
        """This lists the stages and precisions of the set-ups."""
        setups = [failure.setup for failure in self.failures if not is_of_control(failure.finding)]
        if not setups:
            return "the simplest training: stage 0; fp32"
        return f"stage {_levels_of('stage', setups)}; {_levels_of('precision', setups)}"

    @property
    def title(self) -> str:
        failure = self.clearest
        finding = failure.finding
        if failure.cause:
            return failure.cause.what
        if finding.divergence:
            return f"the {finding.divergence.quantity} differs, for no cause that was found"
        record = finding.records[0]
        if record.finished:
            return finding.why
        place = ""
        if frames := deepspeed_frames(record):
            # The innermost of DeepSpeed's frames comes first.
            file, line = frames[0]
            place = f" at {file}:{line}"
        message = shorten(message_of(record).rstrip(":."), 100, placeholder="...")
        return f"crash{place}: {message}"


def group(results: Sequence[tuple[Levels, Finding]]) -> list[FailureGroup]:
    """Groups the set-ups that failed. One with two causes is in two groups, and crashes come last."""

    def has_crashed(result: tuple[Levels, Finding]) -> bool:
        _, finding = result
        return finding.verdict == "crashed"

    groups: dict[Hashable, FailureGroup] = {}
    for setup, finding in sorted(results, key=has_crashed):
        for key, cause in _group_keys(finding):
            if key not in groups:
                groups[key] = FailureGroup(_letter(len(groups)))
            groups[key].failures.append(FailedSetup(setup, finding, cause))
    return list(groups.values())


def is_of_control(finding: Finding) -> bool:
    """Whether this is the failure of the simplest training, so that the set-up itself was never judged."""
    return isinstance(finding, Located) and finding.is_of_control


def _group_keys(finding: Finding) -> Iterator[tuple[Hashable, Cause | None]]:
    """Yields a key for each of a finding's faults, with its cause. Failures with one key are one group."""
    for cause in finding.causes:
        yield (cause.kind, cause.pattern), cause
    if parting_of(finding):
        # It parts from another run, such as the same one with a setting off.
        yield finding.why, None
    elif finding.divergence and all(cause.kind == STREAM_RACE for cause in finding.causes):
        # No cause explains the difference. A race cannot, as it changes no number on a CPU.
        yield finding.divergence.quantity, None
    elif finding.departs and not finding.causes and not finding.records[0].ran_out:
        # It raised an error. A run that hung or was killed is in no group, as the machine may be at fault.
        yield crash_key(finding.records[0]), None


def _letter(index: int) -> str:
    """Counts from A to Z, and then from A1 to Z1, and so on."""
    number, position = divmod(index, len(ascii_uppercase))
    return ascii_uppercase[position] + str(number or "")


def _levels_of(factor: str, setups: list[Levels]) -> str:
    return ", ".join(sorted({str(setup[factor]) for setup in setups}))


def draft(failure_group: FailureGroup, reproducer: Reproducer | str) -> str:
    """Writes a bug report in Markdown. A sentence can stand for the reproducer."""
    failure = failure_group.clearest
    title = failure_group.title
    if isinstance(reproducer, str):
        reproducer = Reproducer(failure.finding.records[0].run, reproducer)
    paragraphs = [
        f"# [BUG] {text(title[0].upper() + title[1:])}",
        "## What happens",
        *_what_happens(failure),
        "## What is expected",
        _what_is_expected(failure),
        "## To reproduce",
        text(reproducer.summary),
        fenced(reproducer.script or repr(reproducer.run.config), "python"),
        "## Set-ups that show it",
        _setups_table(failure_group),
        "## Environment",
        *_environment(failure.finding),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _what_happens(failure: FailedSetup) -> Iterator[str]:
    finding = failure.finding
    yield text(failure.cause.sentence if failure.cause else finding.summary)
    for cause in finding.causes:
        if cause != failure.cause:
            yield text(f"This set-up has another cause too: {cause.what}.")
    if finding.divergence:
        yield text(f"First divergence: {finding.divergence}")
    if only_races(finding):
        yield text(finding.summary)
    if traceback := finding.records[0].traceback:
        yield fenced(traceback[-3000:])


def _what_is_expected(failure: FailedSetup) -> str:
    if failure.cause and failure.cause.kind == STREAM_RACE:
        return "A wait puts each use of a buffer after the last on another stream."
    return "Each step equals, within rounding, that of plain PyTorch doing what the config says."


def _setups_table(failure_group: FailureGroup) -> str:
    setups = [failure.setup for failure in failure_group.failures]
    # The set-ups may come from several parts, which have different factors.
    factors = list(dict.fromkeys(factor for setup in setups for factor in setup))
    rows = [[str(setup.get(factor, "")) for factor in factors] for setup in setups]
    return markdown_table({"columns": factors, "rows": rows})


def _environment(finding: Finding) -> Iterator[str]:
    record = finding.records[0]
    facts = provenance_of([record]) or {"deepspeed": short_name(record.run.release, record.run.python)}
    yield text("; ".join(f"{name} {value}" for name, value in facts.items())) + "."
    yield "\n".join(f"- {text(note)}" for note in finding.notes if not isinstance(note, StoreNote))
    if record.run.device == "cpu":
        yield "Not confirmed on CUDA."


def junit(title: str, findings: Mapping[str, Finding]) -> str:
    """Writes the findings as JUnit XML, with a test case for each name. One with no verdict is skipped."""
    # Each of these is True for a failure, False for a pass, and None if nothing was settled.
    departs = [finding.departs for finding in findings.values()]
    suite_name = _legal_xml(title)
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
            suite, "testcase", classname=suite_name, name=_legal_xml(name), time=_NO_TIME
        )
        if finding.departs is False:
            continue
        if finding.departs:
            outcome = ElementTree.SubElement(case, "failure", type=finding.verdict)
        else:
            outcome = ElementTree.SubElement(case, "skipped")
        outcome.set("message", _legal_xml(finding.summary))
        outcome.text = _legal_xml(_failure_details(finding))
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, encoding="unicode") + "\n"


def _failure_details(finding: Finding) -> str:
    excerpts = finding.excerpts if isinstance(finding, Located) else []
    diffs = [f"{excerpt.title}\n{excerpt.diff}" for excerpt in excerpts]
    return "\n\n".join(filter(None, [finding.cause, *diffs, finding.traceback]))


def _legal_xml(words: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return "".join(character for character in words if character.isprintable() or character in "\n\t")
