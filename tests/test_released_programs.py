"""Programs and copies of notebooks that were written against the first release keep working.

These use only what that release's manual showed. Neither they nor the notebooks in `released` are to be
changed to suit a later version. A copy of a notebook is given the upgrade step of CHANGELOG.md.
"""

import dataclasses
import json
import math
from pathlib import Path

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from dsrepro import (
    Arms,
    BadInput,
    Finding,
    Record,
    Run,
    Study,
    Workload,
    bisect,
    check,
    check_each,
    compare_seeds,
    control,
    doctor,
    make_reports,
    measure_noise,
    mirror_early_step,
    new_notebook,
    plots,
    read,
    releases_between,
    reported,
    shrink,
    stored,
    sweep,
    time_steps,
    train,
)
from dsrepro.downloads import resnet_weights
from dsrepro.forms import funsd, generated_forms
from dsrepro.images import pack
from dsrepro.system.errors import PlainError
from support import dsrepro, result_in

RELEASED = Path(__file__).parent / "released"
CONFIG = {
    "train_batch_size": 8,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.0, "torch_adam": True}},
    "zero_optimization": {"stage": 2},
}
RUN = Run(config=CONFIG, ranks=2, steps=3, device="cpu")
REFERENCE = RUN.but(engine="pytorch")
PNG = b"\x89PNG"


def regression(width=8):
    x = torch.randn(32, width)
    data = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
    return Workload(
        model=torch.nn.Linear(width, 1),
        train=data,
        evaluation=data,
        test=data,
        loss=lambda outputs, targets: torch.nn.functional.mse_loss(outputs.float(), targets),
        accuracy=None,
        fill_layer=None,
    )


def look_around(training):
    training.sampler = dataclasses.replace(training.sampler)
    yield
    engine = training.engine
    training.watch = lambda: {
        "rank": training.rank,
        "ranks": training.job.ranks,
        "on_cpu": training.device.type == "cpu",
        "inputs": training.model.in_features,
        "weights": engine.weights()["weight"].numel(),
        "moments": len(engine.moments()),
        "lr": engine.optimizer.param_groups[0]["lr"],
        "stage": engine.module.zero_optimization_stage(),
    }


def drop_a_micro_batch(training):
    training.before_backward = lambda loss, batch: loss * (batch.micro != 1 or batch.step < 2)


def test_a_run_with_every_field_gives_its_record(tmp_path, monkeypatch):
    monkeypatch.setenv("DSREPRO_CACHE", str(tmp_path))
    run = Run(
        config=CONFIG,
        workload=regression,
        options={"width": 4},
        engine="deepspeed",
        release=None,
        python=None,
        ranks=2,
        pipeline_stages=1,
        device="cpu",
        precision="fp32",
        steps=24,
        epochs=1,
        eval_every=2,
        seed=3,
        hooks=[look_around],
        replay=0,
        reference_hooks=[],
        noise=0,
        count=True,
        resume_at=None,
        time_limit=300,
    ).with_config({"zero_optimization.stage": 1, "train_batch_size": None})
    record = train(run)
    assert isinstance(record, Record)
    assert (record.status, record.finished, record.error, record.traceback) == ("finished", True, None, None)
    assert record.steps[["step", "epoch", "lr"]].values.tolist() == [[n, n / 4, 1e-3] for n in (1, 2, 3, 4)]
    measured = ["loss", "rank0_loss", "grad_norm", "forward_ms", "backward_ms", "optimizer_ms", "step_ms"]
    assert (record.steps[measured] > 0).all(axis=None)
    assert ("allreduce_ms" in record.steps, record.steps["skipped"].any()) == (True, False)
    assert record.evaluations.query("split == 'evaluation'")["step"].tolist()[-2:] == [2, 4]
    assert record.final("loss") == pytest.approx(record.final(metric="loss", split="test"))
    assert math.isnan(record.final("accuracy"))
    seen = {
        "rank": 1,
        "ranks": 2,
        "on_cpu": 1,
        "inputs": 4,
        "weights": 4,
        "moments": 2,
        "lr": 1e-3,
        "stage": 1,
    }
    assert record.watched.loc[1, 4].to_dict() == seen
    assert {"rank", "step", "phase", "operator", "collective", "dtype", "calls", "bytes"} <= {*record.counts}
    assert record.counts.query("collective")["calls"].sum() > 0
    assert (record.settings["steps per epoch"], record.provenance["torch"]) == (4, torch.__version__)
    assert record.peak_memory > 1e6
    assert "CPU" in record.notes[0]
    (file,) = tmp_path.glob("runs/*.json")
    assert stored(file)[0].steps["loss"].tolist() == record.steps["loss"].tolist()
    with pytest.raises(BadInput, match="engine"):
        run.but(engine="abacus")


@pytest.mark.slow
def test_arms_are_compared_drawn_and_concluded(capsys):
    study = Study(issue=1, title="DDP and ZeRO")
    study.needs(gpus=0, gpu_gb=0, memory_gb=0.1, disk_gb=0.001)
    arms = study.experiment("Free", train({"DDP": RUN.but(engine="ddp"), "ZeRO": RUN}, seeds=range(2)))
    study.require(arms)
    assert isinstance(arms, Arms)
    assert (arms["ZeRO"].run.seed, list(arms.only("DDP").records), len(arms.all)) == (0, ["DDP"], 4)
    assert (len(arms.steps), set(arms.evaluations["arm"])) == (12, {"DDP", "ZeRO"})
    assert arms.table()["runs"].tolist() == ["2/2", "2/2"]
    losses = arms.per_seed(lambda record: record.final("loss"))
    assert losses["ZeRO"].tolist() == pytest.approx(losses["DDP"].tolist(), rel=1e-4)

    compared = compare_seeds(
        arms, "DDP", "ZeRO", lambda record: record.final("loss"), name="loss", margin=0.01
    )
    assert study.finding(compared, question="Alike?").question == "Alike?"
    assert (compared.verdict, compared.interval) == ("agrees", pytest.approx((0, 0, 0), abs=1e-3))
    noise = measure_noise(arms["DDP"], reruns=1)
    assert (noise.band() < 1e-4).tolist() == [True] * 3

    table = pd.DataFrame({"a": ["agrees"], "b": ["differs"]})
    charts = [
        plots.loss(arms, noise=noise),
        plots.accuracy(arms),
        plots.intervals({"ZeRO": compared}, label="gap", caption="Gaps.", reported=0.1),
        plots.gaps({"ZeRO": noise.band() + 1e-6}, band=noise.band(), label="gap", caption="Gaps."),
        plots.lines(arms.steps, x="step", y="lr", xlabel="step", ylabel="rate", caption="Rates."),
        plots.bars({"one": 1, "none": None}, label="calls", caption="Calls."),
        plots.phases(pd.DataFrame({"forward": [1.0], "backward": [2.0]}), caption="Phases."),
        plots.grid(table, caption="Verdicts.", labels=table),
        plots.setups(table, verdicts=["agrees"], caption="Set-ups."),
        plots.Chart(figure=Figure(), caption="Ours."),
    ]
    assert [chart.png[:4] for chart in charts] == [PNG] * len(charts)
    study.finding(Finding("By hand?", "inconclusive", "Unknown.", records=arms.all))
    study.attach(name="notes.md", text="Text.", about="Notes.")
    first_screen = {"next_action": "None.", "figure": charts[0], "table": arms.table()}
    study.conclude("not_reproduced", "They agree.", **first_screen, limits=["Tiny."], lists={"Ask": ["Why?"]})
    assert "They agree." in capsys.readouterr().out
    with pytest.raises(PlainError, match="needs"):
        study.needs(memory_gb=1e6)


@pytest.mark.slow
def test_a_fault_is_found_explained_and_shrunk():
    faulty = RUN.but(hooks=[drop_a_micro_batch])
    found = check_each({"sound": RUN, "faulty": faulty}, causes=False)
    assert {name: each.verdict for name, each in found.items()} == {"sound": "agrees", "faulty": "differs"}
    assert control(RUN).verdict == "agrees"
    assert check(CONFIG, causes=False, steps=3, device="cpu", resume_at=1).verdict == "agrees"

    finding = check(faulty)
    assert (finding.verdict, finding.first_step, finding.interval) == ("differs", 2, None)
    assert all([finding.question, finding.summary, finding.notes, finding.records[0].finished])
    (cause,), divergence = finding.causes, finding.divergence
    assert (bool(cause.kind), cause.upstream, "micro-batch" in cause.what) == (True, None, True)
    assert (cause.shown_both_ways, "micro-batch" in finding.cause) == (True, True)
    assert (divergence.step, divergence.quantity, divergence.ranks_agree) == (2, "reduced gradient", True)
    assert divergence.tensor in divergence.units.index
    assert plots.divergence(finding).png[:4] == PNG
    assert check(faulty, causes=False, reference_hooks=[cause.mirror, mirror_early_step]).verdict == "agrees"

    reproducer = Study(None, "A fault").reproducer(shrink(finding, cause=cause, good=None))
    assert (reproducer.script, reproducer.good, reproducer.run.steps) == (None, None, 2)
    assert "drop_a_micro_batch" in reproducer.summary


@pytest.mark.slow
def test_releases_are_searched():
    releases = releases_between("0.17.1", last="0.17.2", repo=None)
    assert releases == ["0.17.1", "0.17.2"]
    found = bisect(RUN, good="0.17.1", bad="0.17.2", judge=lambda record: len(record.steps), repo=None)
    assert (found.verdict, found.good, found.bad, found.skipped) == ("agrees", None, None, [])
    swept = sweep(RUN, ["0.18.2", None], judge="verdict")
    assert (swept.verdict, len(swept.changes)) == ("differs", 1)
    assert list(swept.answers.values()) == ["differs", "agrees"]
    assert swept.table["answer"].tolist() == ["differs", "agrees"]


@pytest.mark.slow
def test_steps_are_timed():
    timing = time_steps(
        {"one": REFERENCE, "other": REFERENCE.but(seed=1)}, pairs=10, launches=2, together=True
    )
    assert timing.steps["arm"].value_counts().to_dict() == {"one": 10, "other": 10}
    low, ratio, high = timing.compare(baseline="one", arm="other").interval
    assert 0 <= low <= ratio <= high
    assert plots.timing(timing).png[:4] == PNG


def test_what_needs_no_training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(CONFIG))
    assert [(item.kind, item.values) for item in read("config.json").items] == [("ds_config", CONFIG)]
    assert reported(5175)["versions"]["good"] == "0.12.5"
    assert new_notebook(7) == Path("notebooks/7_investigation.ipynb")
    assert "missing" not in set(doctor()["state"])
    for number in range(24):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), (number, 0, 0)).save(f"photos/{number % 2}/{number}.png")
    assert pack("photos", size=16).exists()
    assert (funsd(generated_forms()) / "training_data/annotations").is_dir()
    with pytest.raises(BadInput, match="resnet18"):
        resnet_weights("resnet19")


@pytest.mark.slow
def test_the_commands_answer_in_json(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    flags = [
        "--line",
        1,
        "--ranks",
        2,
        "--pipeline-stages",
        1,
        "--workload",
        "mlp",
        "--device",
        "cpu",
        "--json",
    ]
    ran = dsrepro("check", "config.json", "--release", "0.18.2", *flags, cwd=tmp_path)
    answer = json.loads(ran.stdout)
    assert (ran.returncode, answer["format"], answer["verdict"], answer["first_step"]) == (1, 1, "differs", 1)
    assert {"summary", "cause", "notes", "provenance"} <= answer.keys()
    assert {"step", "quantity", "tensor", "ranks_agree"} <= answer["divergence"].keys()
    assert {"kind", "what", "shown_both_ways", "upstream"} <= answer["causes"][0].keys()
    (item,) = json.loads(dsrepro("read", "--json", stdin=json.dumps(CONFIG)).stdout)["items"]
    assert (item["kind"], item["line"], item["values"]) == ("ds_config", 1, CONFIG)
    assert json.loads(dsrepro("cache", "list", "runs", "--json").stdout)["entries"][0]["kind"] == "runs"


def copy_of(released, name, folder):
    (folder / "notebooks").mkdir()
    text = (RELEASED / released).read_text()
    text = text.replace("dsrepro.triage", "dsrepro.experiments.triage")
    text = text.replace("dsrepro.errors", "dsrepro.system.errors")
    (folder / "notebooks" / name).write_text(text)


@pytest.mark.slow
def test_a_copy_of_the_released_template_gives_its_report(tmp_path, monkeypatch):
    copy_of("template.ipynb", "7_mine.ipynb", tmp_path)
    flags = ["-p", "steps=6", "-p", "ranks=2", "-p", "zero_stage=1", "--profile", "quick", "--device", "cpu"]
    ran = dsrepro("report", 7, *flags, "--out", "out", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    result = result_in(tmp_path / "out/7_mine")
    assert (result["verdict"], [each["verdict"] for each in result["findings"]]) == (
        "not_reproduced",
        ["agrees"],
    )
    assert [row[0] for row in result["table"]["rows"]] == ["PyTorch", "DeepSpeed"]

    monkeypatch.chdir(tmp_path)
    made = make_reports(
        7, parameters={"steps": 6, "zero_stage": 1}, profile="quick", device="cpu", out="again"
    )
    assert made[["notebook", "verdict"]].values.tolist() == [["7_mine", "not_reproduced"]]
    assert made["page"][0].samefile("again/7_mine/report.html")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "verdict", "findings"),
    [
        (json.dumps(CONFIG | {"fp16": {"enabled": False}}), "reproduced", ["differs", "agrees"]),
        ("It does not converge.", "cannot_test", []),
    ],
    ids=["a config", "no config"],
)
def test_a_copy_of_the_released_triage_gives_its_report(tmp_path, config, verdict, findings):
    copy_of("triage.ipynb", "my_triage.ipynb", tmp_path)
    (tmp_path / "thread.md").write_text(f"{config}\n\ndeepspeed info ........ 0.18.2, unknown, unknown\n")
    values = ["thread=thread.md", "steps=4", "reproducer=false", "issue=7", "workload=mlp", "ranks=2"]
    flags = [word for value in values for word in ("-p", value)]
    ran = dsrepro("report", "my_triage", *flags, "--device", "cpu", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    result = result_in(tmp_path / "reports/my_triage")
    assert (result["verdict"], [each["verdict"] for each in result["findings"]]) == (verdict, findings)
    assert result["lists"][-1]["title"] == "Questions for the reporter"
