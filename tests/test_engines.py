"""The pipeline and Trainer engines, LAMB, and counts."""

import math

import pytest
import torch

from dsrepro import BadInput, check, time_steps, train
from dsrepro.forms import funsd, generated_forms
from dsrepro.worker.plain_optimizers import Lamb
from support import BASE, PLAIN, stage

PIPELINE = stage(0, pipeline_stages=2, workload="llama", steps=2)
BF16_OPTIMIZER = {"zero_optimization.stage": 1, "data_types.grad_accum_dtype": "fp32", "bf16.enabled": True}
LAMB = {"optimizer": {"type": "Lamb", "params": {"lr": 0.01, "weight_decay": 0.1}}}


def with_dropout():
    from dsrepro.workloads.mlp import mlp

    workload = mlp()
    workload.model.insert(1, torch.nn.Dropout(0.3)).insert(5, torch.nn.Dropout(0.3))
    return workload


@pytest.mark.parametrize(
    "run",
    [
        PIPELINE,
        PIPELINE.with_config(BF16_OPTIMIZER, ranks=4),
        PIPELINE.but(workload=with_dropout, ranks=4),
        BASE.but(engine="trainer", ranks=1),
        BASE.but(engine="trainer_deepspeed", precision="bf16"),
        stage(0).with_config(LAMB),
        BASE.with_config(LAMB).with_config(
            {"optimizer.params.min_coeff": 1.0, "optimizer.params.max_coeff": 1.0}
        ),
    ],
    ids=[
        "pipeline",
        "two bf16 pipelines",
        "dropout in stages",
        "trainer",
        "trainer over ZeRO",
        "lamb",
        "lamb, no ratio",
    ],
)
def test_agrees_with_the_reference(run):
    finding = check(run)
    assert finding.verdict == "agrees", finding.summary


def test_lamb_differs_once_its_state_is_partitioned():
    finding = check(BASE.with_config(LAMB))
    assert (finding.verdict, "the update" in finding.summary) == ("differs", True)


def test_lambs_first_step_is_the_weights_norm_along_the_gradients_sign():
    weight = torch.tensor([3.0, -4.0])
    weight.grad = torch.tensor([0.5, -2.0])
    Lamb([weight], lr=0.1, bias_correction=False).step()
    assert weight.tolist() == pytest.approx([3 - 0.5 / math.sqrt(2), -4 + 0.5 / math.sqrt(2)])


def test_a_pipeline_trains_and_scores_as_one_process_does():
    arms = train({"pipeline": PIPELINE, "plain": PIPELINE.but(engine="pytorch")})
    one, other = arms.all
    assert one.settings["initial weights"] == other.settings["initial weights"]
    assert one.steps["grad_norm"].tolist() == pytest.approx(other.steps["grad_norm"].tolist(), rel=1e-4)
    assert one.final("loss") == pytest.approx(other.final("loss"), rel=1e-4)


def test_a_model_that_cannot_be_split_is_refused():
    with pytest.raises(BadInput, match="Sequential"):
        train(PIPELINE.but(workload="transformer"))
    with pytest.raises(BadInput, match="multiple of 2 pipeline stages"):
        PIPELINE.but(ranks=3)


def test_counts_are_exact():
    record = train(stage(0, count=True, steps=2))
    step = record.counts.query("rank == 0 and step == 2").set_index(["phase", "operator"])
    weights = 32 * 64 + 64 + 64 * 64 + 64 + 64 * 10 + 10
    assert step.loc[("forward", "addmm"), "calls"].sum() == 3 * 4, "three layers, four micro-batches"
    assert step.loc[("allreduce", "allreduce_"), "bytes"].sum() == 4 * weights
    assert not train(PLAIN.but(count=True, steps=2)).counts["collective"].any()


def test_arms_can_be_timed_apart():
    timing = time_steps({"a": PLAIN, "b": PLAIN.but(seed=1)}, pairs=8, together=False)
    assert timing.steps.groupby("arm")["launch"].nunique().tolist() == [8, 8]


def test_entity_f1_needs_the_whole_entity():
    from types import SimpleNamespace

    from dsrepro.workloads.layoutlm import TAGS, entity_f1

    true = [TAGS.index(tag) for tag in ("B-question", "I-question", "B-answer", "O")]
    guessed = [TAGS.index(tag) for tag in ("B-question", "O", "B-answer", "B-header", "B-header")]
    logits = torch.nn.functional.one_hot(torch.tensor([guessed]), len(TAGS))
    assert entity_f1(SimpleNamespace(logits=logits), torch.tensor([[*true, -100]])) == (2, 5)


def test_an_archive_in_funsds_layout_gives_the_same_forms(tmp_path):
    import shutil

    from dsrepro.system import files

    shutil.copytree(generated_forms(), tmp_path / "packed/dataset")
    archive = shutil.make_archive(tmp_path / "dataset", "zip", tmp_path / "packed")
    assert files.hash_of_path(funsd(archive)) == files.hash_of_path(generated_forms())
    (tmp_path / "cut.zip").write_bytes((tmp_path / "dataset.zip").read_bytes()[:999])
    with pytest.raises(BadInput, match="not a whole zip"):
        funsd(tmp_path / "cut.zip")
