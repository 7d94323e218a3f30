"""An audit's findings as JUnit XML, which CI services show test by test."""

from collections.abc import Mapping
from datetime import datetime, timezone
from xml.etree import ElementTree

from dsrepro.values.finding import Finding
from dsrepro.values.located import Located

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
