"""Which changes there are between two sources, which of them a run reached, and which must be undone."""

import ast
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsrepro.analysis.where import (
    MOST_EXPERIMENTS,
    Evidence,
    SourceFile,
    hunks_between,
    hunks_in,
    rank_hunks,
    smallest_cure,
    sources_with_hunks_undone,
    statements_in,
)
from dsrepro.launch.releases.install import install

GOOD = '''LIMIT = 1.0


def reduce(grad, ranks, average=True):
    """Sums over the ranks."""
    total = add(grad,
                ranks,
                fast=True)
    if average:
        total.div_(ranks)
    log(total)
    return total


def unused():
    return 1
'''


def hunks(*edits, good=GOOD):
    bad = good
    for old, new in edits:
        assert old in bad
        bad = bad.replace(old, new)
    return list(hunks_in("a.py", SourceFile(good), SourceFile(bad)))


def places(changes, good, bad, frames=(), mentioned=()):
    in_good, in_bad = ({("a.py", line): {1} for line in lines} for lines in (good, bad))
    evidence = Evidence(in_good, in_bad, list(frames), "reduced gradient", frozenset(mentioned))
    return [(each.places[0].line, each.places[0].function) for each in rank_hunks(changes, evidence)]


RAN = [6, 7, 8, 9, 10, 11, 12]


def test_comments_docstrings_and_layout_are_no_change():
    edits = [("Sums over", "Adds up"), ("log(total)", "log( total )  # why"), ("grad,\n        ", "grad,")]
    assert hunks(*edits, ("def unused", "\n\n# more\ndef unused")) == []


@pytest.mark.parametrize(
    ("edit", "place"),
    [
        (("div_", "mul_"), (10, "reduce")),
        (("fast=True", "fast=False"), (8, "reduce")),
        (("average=True", "average=False"), (4, "reduce")),
        (("    log(total)\n", ""), (11, "reduce")),
        (("    log(total)", "        log(total)"), (11, "reduce")),
    ],
)
def test_a_change_is_placed_at_its_own_line(edit, place):
    assert places(hunks(edit), RAN, RAN) == [place]


def test_only_what_ran_or_is_named_by_what_ran_is_kept():
    changes = hunks(("return 1", "return 2"), ("LIMIT = 1.0", "LIMIT = 2.0"), ("div_", "mul_"))
    assert places(changes, RAN, RAN) == [(10, "reduce")]
    assert places(changes, RAN, RAN, mentioned=["LIMIT"]) == [(10, "reduce"), (1, "<module>")]


def test_after_a_crash_the_line_that_raised_comes_first_and_additions_are_kept():
    changes = hunks(("    if average", "    total = None\n    if average"), ("log(total)", "log(total.data)"))
    assert places(changes, RAN, [], frames=[("a.py", 12)]) == [(12, "reduce"), (9, "reduce")]


def test_a_hunk_is_shown_between_the_lines_around_it():
    (hunk,) = hunks(("div_", "mul_"))
    assert hunk.diff().splitlines()[1:5] == [
        "  if average:",
        "-     total.div_(ranks)",
        "+     total.mul_(ranks)",
        "  log(total)",
    ]


def test_a_fix_is_shown_from_the_bad_source_to_the_good():
    (hunk,) = hunks(("div_", "mul_"))
    assert hunk.reversed().diff().splitlines()[2:4] == ["-     total.mul_(ranks)", "+     total.div_(ranks)"]


def test_one_hunk_is_undone_and_the_others_stay():
    _, second, _ = hunks(("LIMIT = 1.0", "LIMIT = 2.0\nMORE = 3"), ("div_", "mul_"), ("return 1", "return 2"))
    expected = GOOD.replace("LIMIT = 1.0", "LIMIT = 2.0\nMORE = 3").replace("return 1", "return 2")
    assert sources_with_hunks_undone([second]) == {"a.py": expected}


def test_source_that_does_not_compile_is_read_as_far_as_it_goes():
    (hunk,) = hunks(("return 1", "return (1"))
    assert [each.tokens for each in hunk.old] == [("return", "1")]


def test_undoing_every_hunk_between_two_releases_gives_the_earlier_one():
    good, bad = (install(release) / "deepspeed" for release in ("0.18.2", "0.18.3"))
    files = sources_with_hunks_undone(hunks_between(good, bad))
    assert "runtime/engine.py" in files
    assert "git_version_info_installed.py" not in files
    for file, text in files.items():
        original = Path(good, file).read_text() if Path(good, file).exists() else ""
        assert statements_in(text) == statements_in(original), file
    ast.parse(files["runtime/engine.py"])


@given(st.sets(st.integers(0, 39), min_size=1, max_size=2))
def test_the_changes_that_must_be_undone_together_are_found_among_forty(needed):
    tried, changes = [], list(range(40))

    def cures(chosen):
        tried.append(chosen)
        return needed <= set(chosen)

    assert set(smallest_cure(changes, [changes], cures)) == needed
    assert len(tried) <= MOST_EXPERIMENTS


def test_nothing_is_confirmed_if_no_experiment_cures():
    tried = []
    assert smallest_cure(range(100), [list(range(100))], lambda chosen: tried.append(chosen) or False) == []
    assert len(tried) == MOST_EXPERIMENTS
