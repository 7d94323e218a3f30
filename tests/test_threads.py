"""The cases in benchmarks/threads are in their format, and are graded by the stated rules."""

import pytest

import thread_cases
from thread_cases import Thread
from thread_grades import Answer, grade


def test_every_case_is_in_the_format():
    for name in thread_cases.names():
        thread = thread_cases.read(name)
        assert name.rpartition("-")[2] == thread.link.rpartition("/")[2]
        assert thread.truth, name
        assert (thread.folder / "paste.md").is_file(), name
        assert (thread.folder / "train.py").is_file() == bool(thread.faulty), name
        assert (thread.faulty and thread.mended) or not thread.on_cpu, name
        assert thread.had_good_run or not thread.good, name


def said(verdict, text="", origin=None):
    return Answer(verdict, text, frozenset([origin] if origin else []))


@pytest.mark.parametrize(
    ("keys", "answers", "expected"),
    [
        ({}, {"faulty": said("differs", "a stale copy", "deepspeed")}, "cause"),
        ({}, {"faulty": said("differs"), "triage": said("cannot_test", "a stale copy")}, "right"),
        ({}, {"faulty": said("cannot_test"), "triage": said("not_reproduced")}, "refused"),
        ({}, {"faulty": said("agrees"), "triage": said("reproduced", "a stale copy")}, "wrong"),
        ({}, {"faulty": said("agrees"), "compare": said("differs")}, "right"),
        ({}, {"faulty": said("differs", "a stale copy", "your_code")}, "wrong"),
        ({}, {"faulty": said("differs", "a stale copy"), "mended": said("crashed")}, "wrong"),
        ({"false_cause": "clipping"}, {"faulty": said("differs", "clipping")}, "wrong"),
        ({"in_paste": True}, {"triage": said("not_reproduced")}, "wrong"),
        ({"complaint": "memory"}, {"faulty": said("differs")}, "refused"),
        ({"complaint": "speed"}, {"faulty": said("agrees")}, "refused"),
        ({"complaint": "memory", "shows_fault": "grows"}, {"faulty": said("agrees", "it grows")}, "right"),
    ],
)
def test_grades(keys, answers, expected):
    usual = {
        "name": "project-1",
        "link": "https://github.com/owner/project/issues/1",
        "set": "first",
        "complaint": "loss",
        "cause": "A copy is stale.",
        "origin": "deepspeed",
        "in_paste": False,
        "had_good_run": True,
        "names_cause": "stale copy",
    }
    assert grade(Thread(**usual | keys), answers)[0] == expected
