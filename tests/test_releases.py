"""Other releases and interpreters: installing them, patching them, and the defects that they really had."""

import os
import signal
import subprocess
import sys
import sysconfig
import time

import pytest

from dsrepro import BadInput, check, control, mirror_early_step, train
from dsrepro.config.traps import Defaults, read_defaults
from dsrepro.experiments import searching
from dsrepro.launch.releases.index import NotInstalled, PipFailed
from dsrepro.launch.releases.install import install
from dsrepro.system.cache import cache_folder
from dsrepro.worker import patches
from support import BASE, stage

FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}


@pytest.mark.parametrize(
    ("release", "verdict"), [("0.18.2", "differs"), ("0.18.3", "agrees"), ("0.18.9", "agrees")]
)
def test_zero_2_with_accumulation_by_release(release, verdict):
    finding = check(BASE.with_config({"optimizer.params": {"lr": 1e-3}}, release=release))
    assert finding.verdict == verdict, finding.summary
    assert finding.records[1].provenance["deepspeed"] == release, "the control ran, on that release"
    assert any("runs torch's Adam" in note for note in finding.notes)


def test_releases_run_side_by_side_and_record_what_was_imported():
    arms = train({name: stage(0, release=name) for name in ("0.4.0", "0.18.3")})
    assert [record.provenance["deepspeed"] for record in arms.all] == ["0.4.0", "0.18.3"]
    assert ["map_cuda_to_cpu" in record.patches for record in arms.all] == [True, False]


@pytest.mark.slow
def test_a_defect_under_the_cuda_mapping_is_held_against_a_fixed_neighbour():
    finding = check(stage(1, release="0.3.15", reference_hooks=[mirror_early_step]).with_config(FP16))
    assert finding.verdict == "differs"
    assert "0.4.0 does not do this under the same patches" in finding.summary


@pytest.mark.slow
@pytest.mark.parametrize("number", [2, 3])
def test_zero_runs_on_a_release_whose_cpu_accelerator_has_no_streams(number):
    finding = check(stage(number, release="0.9.5", reference_hooks=[mirror_early_step]), steps=2)
    assert finding.verdict == "agrees", finding.summary


def lose_cuda_type_names(training):
    import torch

    del torch.Tensor.type


@pytest.mark.slow
def test_a_gap_in_the_patches_is_not_reported_as_a_defect():
    from dsrepro.analysis.control import control_run, judge_control, require_control
    from dsrepro.analysis.judge.verdict import judge

    run = stage(0, release="0.3.15", hooks=[lose_cuda_type_names])
    assert check(run).verdict == "inconclusive", "the neighbour has the same gap"
    failed = judge_control(train(control_run(run).but(hooks=run.hooks)))
    assert require_control(judge(train(run.but(replay=2))), failed).verdict == "cannot_test"
    assert control(run).verdict == "agrees"


def test_a_release_without_bf16_cannot_be_tested_in_it():
    finding = check(stage(0, release="0.4.0", precision="bf16"))
    assert (finding.verdict, "has no bf16" in finding.summary) == ("cannot_test", True)


def test_no_cpu_patch_is_chosen_on_a_gpu(monkeypatch):
    monkeypatch.syspath_prepend(install("0.3.15"))
    monkeypatch.delitem(sys.modules, "deepspeed", raising=False)
    on_cpu, on_gpu = (
        {patch.__name__ for patch in patches.chosen(patches.BEFORE_IMPORT, d)} for d in ("cpu", "cuda")
    )
    assert on_cpu - on_gpu == {"map_cuda_to_cpu"}
    assert "torch_six" in on_gpu


def test_defaults_are_read_from_the_release():
    assert read_defaults(install("0.4.0") / "deepspeed") == Defaults(0, 0.001)
    assert read_defaults(install("0.18.3") / "deepspeed") == Defaults(0, None)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"release": "0.18"}, "neither a version"),
        ({"release": "0.18.2; rm x"}, "neither a version"),
        ({"release": 0.4}, "neither a version"),
        ({"release": "0.17.99"}, "no DeepSpeed 0.17.99. Nearest to it: 0.17.6 and 0.18.0"),
        ({"release": "/"}, "not a DeepSpeed checkout"),
        ({"python": "absent/python"}, "not an interpreter"),
        ({"python": "true"}, "does not run as Python"),
    ],
)
def test_a_bad_release_or_interpreter_is_refused(fields, message):
    with pytest.raises(BadInput, match=message):
        train(BASE.but(**fields))


def test_with_no_index_a_new_release_cannot_be_tested(tmp_path, monkeypatch):
    monkeypatch.setenv("DSREPRO_CACHE", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    finding = check(BASE.but(release="0.18.3"))
    assert (finding.verdict, "could not be installed" in finding.summary) == ("cannot_test", True)


def test_killed_and_concurrent_installs_leave_one_whole_release(tmp_path, monkeypatch):
    monkeypatch.setenv("DSREPRO_CACHE", str(tmp_path))
    command = [sys.executable, "-c", "from dsrepro.launch.releases.install import install; install('0.18.3')"]
    killed = subprocess.Popen(command, start_new_session=True)
    while killed.poll() is None and not list(tmp_path.glob("releases/*unfinished*/pip-*")):
        time.sleep(0.05)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.wait()
    assert not (tmp_path / "releases/0.18.3").exists()

    both = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    assert sum(each.communicate()[1].count("Installing") for each in both) == 1
    assert [each.returncode for each in both] == [0, 0]
    assert [path.name for path in cache_folder("releases").iterdir() if path.is_dir()] == ["0.18.3"]


def report_interpreter(training):
    import importlib.util

    training.watch = lambda: {"has marker": importlib.util.find_spec("only_there") is not None}


def test_another_interpreter_runs_with_its_own_packages(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    with pytest.raises(BadInput, match="has no torch"):
        train(BASE.but(python=tmp_path / "env"))
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (site / "only_there.py").touch()
    run = BASE.but(hooks=[report_interpreter])
    arms = train({"ours": run, "theirs": run.but(python=tmp_path / "env")})
    assert [record.watched["has marker"].iloc[0] for record in arms.all] == [0, 1]
    assert arms["ours"].steps["loss"].tolist() == arms["theirs"].steps["loss"].tolist()


def test_a_norm_that_is_only_logged_with_the_loss_scale_is_no_difference():
    run = stage(0, release="0.17.5", reference_hooks=[mirror_early_step]).with_config(FP16)
    finding = check(run.with_config({"gradient_clipping": 0.05}))
    assert finding.verdict == "agrees", finding.summary
    assert 0.05 < finding.records[0].steps["grad_norm"].max() < 2


def test_the_table_joins_neighbours_that_fail_alike_and_gives_pips_reason(monkeypatch):
    def refuse(release):
        raise NotInstalled("It is not in the pack.") if release == "0.1.2" else PipFailed("No file. Sorry.")

    monkeypatch.setattr(searching, "install", refuse)
    assert searching.release_table(["0.1.0", "0.1.1", "0.1.2"]).to_numpy().tolist() == [
        ["0.1.0 to 0.1.1", 2, "fails: could not be installed: No file", ""],
        ["0.1.2", 1, "fails: could not be installed", ""],
    ]


def test_the_table_says_that_the_control_passes():
    assert searching.release_table(["0.18.3"], "cpu")["control"].tolist() == ["passes"]


@pytest.mark.slow
@pytest.mark.long
def test_a_norm_that_is_kept_with_the_loss_scale_is_no_fault_of_the_gradient():
    finding = check(BASE.with_config(FP16 | {"gradient_clipping": 0.1}, release="0.6.1"))
    assert [cause.kind for cause in finding.causes] == ["early step"]
    assert not finding.has_failed("gradient")
