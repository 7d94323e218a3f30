"""A pytest plugin that makes each test a step of a visit, so that tests can be spread over several jobs.

`visit.py` loads it with `-p`. `_Chooser` leaves out the tests that the logbook has settled, and `_Reporter`
writes each test's state into the logbook as it changes.
"""

import time
from pathlib import Path

import pytest

from dsrepro.packing.logbook import Logbook, LogbookEntry, StepState

# A running test has this detail until its fixtures are made, and keeps it if it is then found too slow.
_SETTING_UP = "Its fixtures were being made."


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--logbook", type=Path, help="The folder of a visit's results.")


def pytest_configure(config: pytest.Config) -> None:
    book = Logbook(config.getoption("logbook"))
    config.pluginmanager.register(_Chooser(book))
    # With xdist, the workers collect the tests, and their reports all come to the main process.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Reporter(book))


class _Chooser:
    def __init__(self, book: Logbook) -> None:
        self._book = book

    # This comes after `-m` has chosen, and after xdist has added each test's group to its id.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        entries = self._book.entries()
        # A file's tests share their fixtures, so each of the others would use up as much time again.
        slow_files = {
            _file_of(entry.step)
            for entry in entries.values()
            if entry.state == StepState.TOO_SLOW and entry.detail == _SETTING_UP
        }
        chosen = []
        for item in items:
            step = _step_name(item.nodeid)
            if step in entries and not entries[step].is_open:
                continue
            if _file_of(step) in slow_files:
                self._book.note(
                    LogbookEntry(step, StepState.TOO_SLOW, "The fixtures of its file took too long.")
                )
                continue
            if step not in entries:
                self._book.note(LogbookEntry(step, StepState.WAITING))
            chosen.append(item)
        # Building a kernel takes as long as dozens of other tests, so those that do go last.
        items[:] = sorted(chosen, key=lambda item: bool(item.get_closest_marker("kernels")))


class _Reporter:
    def __init__(self, book: Logbook) -> None:
        self._book = book
        self._started: dict[str, float] = {}

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._started[nodeid] = time.monotonic()
        self._book.note(LogbookEntry(_step_name(nodeid), StepState.RUNNING, _SETTING_UP))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        step = _step_name(report.nodeid)
        now = time.monotonic()
        seconds = now - self._started.get(report.nodeid, now)
        if report.failed:
            # pytest prints failures when it ends, which a job that is killed never does.
            print(f"\n{step} failed:\n{report.longreprtext}\n{report.capstderr}", flush=True)
            crash = getattr(report.longrepr, "reprcrash", None)
            message = crash.message if crash else report.longreprtext
            self._book.note(LogbookEntry(step, StepState.FAILED, message, seconds))
        elif report.skipped:
            # pytest describes a skip as (file, line, reason).
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            self._book.note(LogbookEntry(step, StepState.SKIPPED, reason.removeprefix("Skipped: "), seconds))
        elif report.when == "setup":
            self._book.note(LogbookEntry(step, StepState.RUNNING))
        elif report.when == "call":
            self._book.note(LogbookEntry(step, StepState.PASSED, "", seconds))


def _step_name(nodeid: str) -> str:
    """Drops the `@group` that xdist adds, so that a test has one name however it is run."""
    # An @ within the brackets belongs to a parameter.
    has_group = nodeid.rfind("@") > nodeid.rfind("]")
    return nodeid.rpartition("@")[0] if has_group else nodeid


def _file_of(step: str) -> str:
    return step.partition("::")[0]
