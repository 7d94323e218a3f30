"""From a paste to a run, and to a report."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from dsrepro import BadInput, check, make_reports, read
from dsrepro.experiments.triage import advice, logs, reading
from dsrepro.experiments.triage.setup import config_to_check, prepare
from dsrepro.packing import gather
from support import CONFIG, assert_self_contained, dsrepro, result_in

PASTES = Path(__file__).parent / "pastes"
AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}


def pasted(tmp_path, *parts):
    texts = [
        json.dumps(part)
        if isinstance(part, dict)
        else (PASTES / part).read_text()
        if "\n" not in part
        else part
        for part in parts
    ]
    (tmp_path / "thread.md").write_text("\n\n".join(texts))
    return tmp_path / "thread.md"


def changes_of(setup):
    return {change.setting: change.how for change in setup.changes}


def test_the_engines_dump_outranks_auto(tmp_path):
    setup = prepare(read(pasted(tmp_path, "auto.json", "engine_config_dump.log")), device="cpu")
    config = setup.run.config
    assert (config["gradient_accumulation_steps"], config["gradient_clipping"], config["bf16"]) == (
        7,
        0,
        {"enabled": True},
    )
    assert (config["train_micro_batch_size_per_gpu"], setup.run.ranks) == (2, 2)
    assert changes_of(setup)["optimizer.params.lr"] == "filled in"
    assert changes_of(setup)["The number of ranks"] == "scaled"


def test_accelerates_settings_stand_for_a_config():
    run = prepare(read(PASTES / "accelerate.txt"), device="cpu").run
    assert (run.config["zero_optimization"], run.config["gradient_accumulation_steps"]) == ({"stage": 2}, 6)
    assert run.config["gradient_clipping"] == 1


def test_a_large_set_up_is_scaled_and_what_cannot_be_tested_is_listed(tmp_path):
    config = {
        "train_batch_size": 4096,
        "train_micro_batch_size_per_gpu": 16,
        "gradient_accumulation_steps": 32,
        "fp16": {"enabled": True, "initial_scale_power": 32},
        "optimizer": {"type": "OneBitAdam"},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5000}},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "nvme", "nvme_path": "/x", "pin_memory": True},
        },
    }
    setup = prepare(read(pasted(tmp_path, config)), device="cpu", steps=8)
    assert {
        "gradient_accumulation_steps": "scaled",
        "fp16.initial_scale_power": "scaled",
        "scheduler.params.warmup_num_steps": "scaled",
        "optimizer": "not tested",
        "zero_optimization.offload_optimizer.nvme_path": "dropped",
        "zero_optimization.offload_optimizer.device": "not tested",
    }.items() <= changes_of(setup).items()
    assert check(setup.run, steps=3).verdict == "agrees"


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "NVMe offload"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel.autotp_size"),
        ({"sequence_parallel_size": 2}, "sequence_parallel_size"),
    ],
)
def test_a_setting_that_was_not_run_holds_the_verdict_back(tmp_path, setting, named):
    paste = read(pasted(tmp_path, CONFIG | setting))
    setup = prepare(paste, device="cpu")
    assert reading.doubts(paste, setup, ran_theirs=True, is_release_given=True) == f"Not tested: {named}."
    assert any("`dsrepro check` judges it" in change.why for change in setup.changes)


def test_autocast_counts_as_tested_only_once_it_is_given_back(tmp_path):
    setup = prepare(read(pasted(tmp_path, CONFIG | AUTOCAST)), device="cpu")
    assert setup.left_out == ["torch_autocast.enabled"]
    for _ in range(2):
        assert setup.to_check(setup.run).config["torch_autocast"] == AUTOCAST["torch_autocast"]
    assert setup.left_out == []
    assert [change.how for change in setup.changes if "autocast" in change.setting] == ["switched on and off"]


@pytest.mark.slow
def test_triage_reproduces_a_defect_of_autocast(tmp_path):
    # With accumulation, releases of that time have another fault at stage 2.
    zero = {"stage": 2, "reduce_bucket_size": 100_000}
    config = CONFIG | AUTOCAST | {"gradient_accumulation_steps": 1, "zero_optimization": zero}
    given = {"thread": pasted(tmp_path, config), "release": "0.17.4", "steps": 4}
    make_reports("triage", parameters=given, device="cpu", out=tmp_path)
    result = result_in(tmp_path / "triage")
    assert [finding["verdict"] for finding in result["findings"]] == ["differs", "agrees"]
    assert result["verdict"] == "reproduced"
    assert "torch_autocast changes the gradient norm" in result["headline"]
    assert "0.17.4 (the reporter's), autocast off" in json.dumps(result["comparisons"])


def test_a_strangers_paths_monitors_and_plug_ins_never_reach_deepspeed(tmp_path):
    extras = {
        "csv_monitor": {"enabled": True, "output_path": str(tmp_path)},
        "compile": {"backend": "some.module"},
        "comms_logger": {"enabled": False, "prof_ops": ["../x"], "dir": "x"},
    }
    config, notes = config_to_check(pasted(tmp_path, CONFIG | extras))
    assert config == CONFIG | {"comms_logger": {"enabled": False}}
    assert len([note for note in notes if "dropped" in note]) == 4


def test_check_takes_a_paste_and_does_not_choose_among_configs(tmp_path):
    path = pasted(tmp_path, "I use\n", CONFIG, CONFIG | {"gradient_clipping": "auto"})
    with pytest.raises(BadInput, match="on lines 4, 6"):
        check(path)
    finding = check(path, line=6, steps=2, device="cpu")
    assert (finding.verdict, finding.records[0].settings["clipping"]) == ("agrees", 1)
    assert any("gradient_clipping is filled in" in note for note in finding.notes)


@pytest.mark.parametrize(("release", "clips", "warms"), [("0.17.1", False, True), ("0.19.3", True, False)])
def test_leads_depend_on_the_release(release, clips, warms):
    paste = read(PASTES / "comments_trailing_commas.json")
    leads = " ".join(advice.leads(paste, prepare(paste, device="cpu"), release))
    assert ("gradient_clipping is omitted" in leads, "warmup_max_lr" in leads) == (clips, warms)
    assert "runs as AdamW" in leads


def test_pasted_logs_say_where_the_time_went(tmp_path):
    paste = read(pasted(tmp_path, "timers_old.log", "two_runs_one_paste.md", "pipeline.log"))
    time, *others = logs.remarks(paste)
    assert "889 ms: optimizer 57%, backward 23%, forward 14%, allreduce 7%" in time
    assert any("0.5 times the first's" in remark for remark in others)
    assert all(chart.png for chart in logs.figures(paste))


@pytest.mark.slow
def test_one_command_turns_a_thread_into_a_report(tmp_path, browser, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "our-very-own-secret")
    private = ["/home/ann", "node7.lan", "hf_" + "A1b2" * 6, "our-very-own-secret", str(tmp_path), "@someone"]
    strange = {"<script>1</script> @someone": 1, private[2]: 1, private[3]: 1, "https://node7.lan/x": 1}
    config = CONFIG | strange | {"tensorboard": {"enabled": True, "output_path": "/home/ann/tb"}}
    report = (
        "deepspeed install path .... ['/home/ann/ds']\ndeepspeed info ........ 0.18.2, unknown, unknown\n"
    )
    thread = pasted(tmp_path, config, report, "timers_old.log", "trainer_v4_tqdm.log", "screenshot_only.md")
    ran = dsrepro(
        "report",
        "triage",
        "-p",
        f"thread={thread}",
        "-p",
        "steps=4",
        "-p",
        "reproducer=false",
        "--device",
        "cpu",
        cwd=tmp_path,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr

    folder = tmp_path / "reports/triage"
    result = result_in(folder)
    assert [finding["verdict"] for finding in result["findings"]] == ["differs", "agrees"]
    assert result["verdict"] == "reproduced"
    assert "only the last micro-batch counts" in result["headline"]
    assert "DeepSpeed 0.18.2" in result["headline"]
    assert result["lists"][-1]["title"] == "Questions for the reporter"
    for file in ("report.html", "summary.md", "result.json", "executed.ipynb"):
        text = (folder / file).read_text()
        assert [word for word in private[:-1] if word in text] == []
    assert private[-1] not in (folder / "summary.md").read_text()
    assert "<script>1</script>" in assert_self_contained(browser, folder / "report.html")


def test_a_paste_with_no_config_gives_questions(tmp_path):
    ran = dsrepro("report", "triage", "-p", f"thread={PASTES / 'truncated.json'}", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    result = result_in(tmp_path / "reports/triage")
    assert result["verdict"] == "cannot_test"
    assert "line 4 is an ellipsis" in result["lists"][-1]["points"][0]
    for file in ("report.html", "executed.ipynb"):
        assert "jupyter.widget" not in (tmp_path / "reports/triage" / file).read_text()


def test_a_machine_set_up_from_a_pack_needs_no_widgets():
    assert [line for line in gather.requirements() if line.startswith(("ipywidgets", "jupyterlab"))] == []
    code = (
        "import sys; sys.modules['ipywidgets'] = None\n"
        "from dsrepro.studies.paste_box import given_or_pasted, show_paste_box\n"
        "show_paste_box(None); print(given_or_pasted('thread.md'))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "thread.md\n"


def test_what_can_decide_a_verdict_and_was_assumed_is_known(tmp_path):
    assert prepare(read(PASTES / "auto.json"), device="cpu").assumed == ["accumulation", "precision"]
    assert prepare(read(PASTES / "fenced_quoted_crlf.md"), device="cpu").assumed == []
    implied = {"train_batch_size": 32, "train_micro_batch_size_per_gpu": 4}
    assert prepare(read(pasted(tmp_path, implied)), device="cpu").assumed == ["accumulation"]
