"""Bisecting and sweeping."""

import json
import shutil
import subprocess

import pytest

from dsrepro import BadInput, bisect, check, releases_between, sweep
from dsrepro.analysis.search import Criterion, ReleaseAnswer, bisect_over, sweep_over
from dsrepro.launch.releases.checkout import InstalledRelease
from dsrepro.launch.releases.install import install
from support import BASE, CONFIG, dsrepro, stage


def over(marks, search=bisect_over):
    """Searches made-up answers, one letter a release: good, bad or none."""
    asked = []

    def read(release):
        asked.append(release)
        return ReleaseAnswer(release, {"g": "agrees", "b": "differs", "-": None}[marks[int(release[4:])]], "")

    judge = Criterion(
        "?",
        lambda releases: map(read, releases),
        lambda one, good, bad: one.answer == bad.answer,
        lambda one, other: one.answer != other.answer,
    )
    return search([f"0.0.{index}" for index in range(len(marks))], judge), asked


def test_bisect_asks_both_ends_and_then_halves():
    found, asked = over("g" * 21 + "b" * 12)
    assert (found.verdict, found.good, found.bad, found.skipped) == ("differs", "0.0.20", "0.0.21", [])
    assert (asked[:2], len(asked)) == (["0.0.0", "0.0.32"], 7)


@pytest.mark.parametrize(("marks", "verdict"), [("gbbg", "agrees"), ("ggb-", "cannot_test")])
def test_ends_that_do_not_differ_stop_the_search(marks, verdict):
    found, asked = over(marks)
    assert (found.verdict, found.good, found.bad, len(asked)) == (verdict, None, None, 2)


def test_skips_leave_a_range_only_when_they_are_at_the_change():
    found, _ = over("gg--bb")
    assert (found.verdict, found.good, found.bad, found.skipped) == (
        "inconclusive",
        "0.0.1",
        "0.0.4",
        ["0.0.2", "0.0.3"],
    )
    assert "a range and not a pair" in found.summary
    assert over("gg--ggb")[0].verdict == "differs"


def test_a_sweep_shows_a_bug_that_comes_back():
    found, _ = over("gb-gb", sweep_over)
    assert found.changes == [("0.0.0", "0.0.1"), ("0.0.1", "0.0.3"), ("0.0.3", "0.0.4")]
    assert found.skipped == ["0.0.2"]


@pytest.mark.slow
def test_the_command_finds_a_real_fix_with_good_as_the_newer_end(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    ran = dsrepro("bisect", "config.json", "--good", "0.18.3", "--bad", "0.18.1", "--json", cwd=tmp_path)
    answer = json.loads(ran.stdout)
    assert (ran.returncode, answer["format"], answer["good"], answer["bad"], answer["skipped"]) == (
        0,
        1,
        "0.18.3",
        "0.18.2",
        [],
    )
    (excerpt,) = answer["excerpts"]
    assert excerpt["title"].index("the bad 0.18.2 (-)") < excerpt["title"].index("the good 0.18.3 (+)")
    removed = [row[1:].strip() for row in excerpt["diff"].splitlines() if row.startswith("-")]
    older = (install("0.18.2") / "deepspeed/runtime/zero/stage_1_and_2.py").read_text()
    assert removed and all(row in older for row in removed)


@pytest.mark.slow
def test_swapped_ends_are_named():
    assert "Swap" in bisect(BASE, good="0.18.2", bad="0.18.3").summary


def crash_in_two_ways(training):
    import deepspeed

    if deepspeed.__version__ != "0.18.3":
        raise RuntimeError("the fault" if deepspeed.__version__ == "0.18.1" else "something else")


def test_another_crash_is_not_taken_for_the_bad_ends():
    found = bisect(BASE.but(hooks=[crash_in_two_ways]), good="0.18.3", bad="0.18.1", where=False)
    assert (found.verdict, found.good, found.bad) == ("inconclusive", "0.18.3", "0.18.1")
    assert found.skipped == ["0.18.2"]


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.run(
        ["git", "-C", folder, *identity, *arguments], capture_output=True, text=True, check=True
    ).stdout


SETUP = """
from setuptools import find_packages, setup
setup(name="deepspeed", version="0.4.0", packages=find_packages(), package_data={"": ["*.tr"]})
"""
SCALING = "scaled_loss = prescaled_loss / self.gradient_accumulation_steps()"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A small real release in five commits. The third is broken, and the fourth adds a pass over the loss."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(
        install("0.4.0") / "deepspeed", folder / "deepspeed", ignore=shutil.ignore_patterns("__pycache__")
    )
    (folder / "setup.py").write_text(SETUP)
    engine = folder / "deepspeed/runtime/engine.py"
    original = engine.read_text()
    assert SCALING in original
    faulty = original.replace(SCALING, f"{SCALING} * 2")
    git(folder, "init", "--quiet")
    for number, source in enumerate([original, original + "\n", "broken(", faulty, faulty + "\n"]):
        engine.write_text(source)
        git(folder, "add", ".")
        git(folder, "commit", "--quiet", "-m", str(number))
    engine.write_text(original + "# not committed\n")
    return folder, [commit[:10] for commit in git(folder, "rev-list", "--reverse", "HEAD").split()]


def test_commits_are_ordered_by_ancestry_and_other_sources_by_version(clone):
    folder, commits = clone
    first = InstalledRelease(f"{folder}@{commits[0]}", folder / "deepspeed")
    last = InstalledRelease(f"{folder}@{commits[-1]}", folder / "deepspeed")
    assert first.is_older_than(last)
    assert not last.is_older_than(first)
    assert last.is_older_than(InstalledRelease("0.18.2", install("0.18.2") / "deepspeed"))
    same_version = InstalledRelease("0.4.0", install("0.4.0") / "deepspeed")
    assert not last.is_older_than(same_version)
    assert not same_version.is_older_than(last)


@pytest.mark.slow
def test_bisect_over_commits_skips_a_broken_one_and_leaves_the_clone_alone(clone):
    folder, commits = clone

    def state():
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}

    before = state()
    run = stage(0, steps=2)

    def multiplications(record):
        return record.counts.query("operator == 'mul' and step == 3")["calls"].sum()

    found = bisect(run, "HEAD~4", "HEAD", repo=folder, judge=multiplications)
    assert (found.verdict, found.good, found.bad, found.skipped) == (
        "inconclusive",
        commits[1],
        commits[3],
        [commits[2]],
    )
    assert check(run, release=folder).verdict == "agrees", "the work tree has the uncommitted repair"
    assert state() == before


def test_ends_that_are_not_commits_are_refused(clone):
    with pytest.raises(BadInput, match="'--help' is not a commit"):
        releases_between("HEAD", "--help", repo=clone[0])
    with pytest.raises(BadInput, match="two releases or more"):
        sweep(BASE, "0.18.2")


def slow_on_0_4_0(training):
    import time

    import deepspeed

    if deepspeed.__version__ == "0.4.0":
        training.model.register_forward_pre_hook(lambda *_: time.sleep(0.05))


@pytest.mark.slow
def test_a_timing_ratio_can_be_the_judge():
    run = stage(0, ranks=1, hooks=[slow_on_0_4_0]).with_config({"gradient_accumulation_steps": 1})
    found = sweep(run, ["0.3.15", "0.4.0"], judge="time")
    assert found.changes == [("0.3.15", "0.4.0")]
    assert found.answers["0.4.0"] > found.answers["0.3.15"] == 1
