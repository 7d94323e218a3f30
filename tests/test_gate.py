"""`check --base`, the audit with a base, and a bisect's commit, on edited copies of a real DeepSpeed."""

import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from dsrepro import BadInput, Finding, bisect, check, check_each
from dsrepro.experiments.audit.groups import junit
from dsrepro.launch.releases.install import install
from support import BASE, CONFIG, dsrepro, result_in, stage

RELEASE = "0.20.3"
SETUP = f"""
from setuptools import find_namespace_packages, setup
setup(name="deepspeed", version="{RELEASE}", packages=find_namespace_packages(include=["deepspeed*"]))
"""
ENGINE, ZERO = "runtime/engine.py", "runtime/zero/stage_1_and_2.py"
AVERAGE = "tensor_to_allreduce.mul_(self.gradient_predivide_factor() / dp_world_size)"
NO_AVERAGE = (ENGINE, AVERAGE, "tensor_to_allreduce.mul_(self.gradient_predivide_factor())")
STEP = '        see_memory_usage("In step before checking overflow")\n'
HARMLESS = [
    (ENGINE, "tensor_to_allreduce", "summed"),
    (ZERO, "import torch\n", "import torch  # A new comment.\n"),
]


def checkout(folder, *edits):
    """Gives the line of the last edit."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(install(RELEASE) / "deepspeed", folder / "deepspeed", ignore=ignore, dirs_exist_ok=True)
    (folder / "setup.py").write_text(SETUP)
    line = None
    for file, old, new in edits:
        path = folder / "deepspeed" / file
        text = path.read_text()
        line = text[: text.index(old)].count("\n") + 1
        path.write_text(text.replace(old, new))
    return line


@pytest.fixture(scope="module")
def unaveraged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unaveraged")
    return folder, checkout(folder, (ZERO, "partition_id", "own_partition"), NO_AVERAGE)


@pytest.mark.slow
@pytest.mark.xdist_group("unaveraged")
def test_a_head_that_breaks_the_control_fails_the_gate_at_its_line(unaveraged, tmp_path):
    folder, line = unaveraged
    (tmp_path / "ds.json").write_text(json.dumps(CONFIG))
    flags = ["check", tmp_path / "ds.json", "--release", folder, "--steps", 3, "--device", "cpu"]
    assert dsrepro(*flags).returncode == 3
    ran = dsrepro(*flags, "--base", RELEASE, "--json")
    found = json.loads(ran.stdout)
    assert (ran.returncode, found["verdict"], found["origin"]) == (1, "differs", "deepspeed")
    assert found["where"][0] == {"file": ENGINE, "line": line, "function": "allreduce_bucket"}
    assert f"Undoing the one at {ENGINE}:{line}" in found["summary"]
    assert [row.split()[0] for row in found["excerpts"][0]["diff"].splitlines() if "mul_" in row][:2] == [
        "-",
        "+",
    ]


@pytest.mark.slow
@pytest.mark.xdist_group("unaveraged")
@pytest.mark.long
def test_the_audit_with_a_base_exits_1_and_writes_the_hunk_into_junit(unaveraged, tmp_path):
    given = {"release": unaveraged[0], "base": RELEASE, "stages": 0, "precisions": "fp32", "rank_counts": 2}
    flags = [word for name, value in (given | {"steps": 4}).items() for word in ("-p", f"{name}={value}")]
    ran = dsrepro("report", "release_audit", *flags, "--device", "cpu", "--out", tmp_path, "--exit-code")
    assert ran.returncode == 1, ran.stderr
    result = result_in(tmp_path / "release_audit")
    assert result["label"] == "Worse than the base"
    assert "fails even stage 0" in result["headline"]
    seen_in, where = result["table"]["rows"][0][1:]
    assert (seen_in, where) == (
        "the simplest training: stage 0; fp32",
        f"{ENGINE}:{unaveraged[1]} (allreduce_bucket)",
    )
    summary = (tmp_path / "release_audit/summary.md").read_text()
    assert AVERAGE in summary
    assert "Was every pair judged? **Not settled.**" in summary
    assert "Does the simplest set-up train as plain PyTorch would? **No.**" in summary
    suite = ElementTree.parse(tmp_path / "release_audit/junit.xml").getroot()
    assert any(AVERAGE in (each.text or "") for each in suite.iter("failure"))


@pytest.mark.slow
def test_comments_and_a_new_name_raise_no_alarm_even_where_the_base_has_a_defect(tmp_path):
    checkout(tmp_path, *HARMLESS)
    found = check(stage(2, release=tmp_path), base=RELEASE)
    assert (found.verdict, found.where) == ("agrees", [])
    assert "Neither calls nor memory rise" in found.summary
    early_step = stage(0, release=tmp_path, precision="bf16")
    assert check(early_step, causes=False).verdict == "differs"
    shared = check_each({"": early_step}, base=RELEASE)[""]
    assert shared.verdict == "agrees"
    assert "share a fault" in shared.summary


@pytest.mark.slow
def test_more_calls_and_more_memory_fail_the_gate(tmp_path):
    waste = (
        "        self.kept = [each.clone() for each in self.bit16_groups_flat * 4]\n"
        "        for _ in range(3000):\n"
        "            self.get_lr()\n"
    )
    line = checkout(tmp_path, (ZERO, STEP, waste + STEP))
    found = check(stage(2, release=tmp_path), base=RELEASE)
    assert found.verdict == "differs"
    assert "Python and C calls" in found.summary
    assert f"made at deepspeed/{ZERO}:{line}" in found.summary


@pytest.mark.slow
def test_a_bisect_names_the_commit_and_the_line_of_a_crash(tmp_path):
    def commit(subject):
        for words in (["add", "."], ["commit", "--quiet", "--date=2026-01-02", "-m", subject]):
            subprocess.run(
                ["git", "-c", "user.name=t", "-c", "user.email=t@t", *words], cwd=tmp_path, check=True
            )

    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    checkout(tmp_path)
    commit("Start")
    line = checkout(tmp_path, *HARMLESS, (ZERO, STEP, "        del self.optimizer\n" + STEP))
    commit("Free <the> optimizer (#123)")
    found = bisect(BASE, "HEAD~1", "HEAD", repo=tmp_path)
    assert (found.commit.subject, found.commit.link) == (
        "Free <the> optimizer (#123)",
        "https://github.com/deepspeedai/DeepSpeed/pull/123",
    )
    assert found.summary.startswith(f"It comes with commit {found.bad} of {found.commit.date}")
    assert (found.where[0].file, found.where[0].line) == (ZERO, line)
    assert "Free &lt;the&gt; optimizer" in found._repr_html_()


def test_a_published_defect_is_new_against_a_good_base_and_not_against_one_that_has_it():
    found = check_each({"": BASE.but(release="0.18.2")}, base="0.18.3", causes=False)[""]
    assert (found.verdict, found.summary[:17]) == ("differs", "New since 0.18.3.")
    assert check_each({"": BASE.but(release="0.18.2")}, base="0.18.1", causes=False)[""].verdict == "agrees"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"base": "no/such/folder"}, "neither a version"),
        ({"base": RELEASE, "engine": "ddp"}, "uses DeepSpeed"),
    ],
)
def test_a_base_that_makes_no_sense_is_refused(fields, words):
    with pytest.raises(BadInput, match=words):
        check(BASE, **fields)


def test_junit_counts_each_verdict_and_holds_any_text():
    verdicts = ["agrees", "differs", "crashed", "cannot_test", "inconclusive"]
    findings = {f"<{each}>": Finding("?", each, 'a "b" & \x1b[0m</failure>') for each in verdicts}
    suite = ElementTree.fromstring(junit("audit", findings))
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["5", "2", "0", "2"]
    assert {"name", "time", "timestamp", "hostname"} <= suite.attrib.keys()
    assert [case.attrib.keys() for case in suite] == [{"classname", "name", "time"}] * 5
    assert [failure.get("type") for failure in suite.iter("failure")] == ["differs", "crashed"]
    assert [case.get("name") for case in suite if case.find("failure") is not None] == [
        "<differs>",
        "<crashed>",
    ]
    assert suite.find("testcase/failure").get("message") == 'a "b" & [0m</failure>'


@pytest.mark.slow
def test_a_head_that_leaves_the_weights_in_fp32_fails_the_gate_at_its_line(tmp_path):
    casts = "p.dtype in CASTABLE_DTYPES and p.dtype != param_dtype"
    line = checkout(tmp_path, (ENGINE, casts, casts.replace("!=", "==")))
    found = check(stage(2, release=tmp_path, precision="bf16", workload="tagger"), base=RELEASE)
    assert found.verdict == "differs"
    assert "asks for bf16, and the weights are kept in fp32" in found.summary
    assert (found.where[0].file, found.where[0].line) == (ENGINE, line)


def test_the_documented_workflow_needs_nothing_that_a_fork_lacks():
    manual = (Path(__file__).parents[1] / "docs/gate.md").read_text()
    workflow = manual.partition("```yaml")[2].partition("```")[0]
    assert "on: pull_request\n" in workflow
    assert [context for context in ("vars.", "secrets.") if context in workflow] == []
