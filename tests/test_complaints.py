"""Triage starts from what the reporter complains of, and from the errors that they pasted."""

import json

import pytest

from dsrepro import read, train
from dsrepro.experiments import complaints, pasted_runs
from dsrepro.experiments.triage.complaint import complaint_in, remarks_on_watchdog, run_for
from dsrepro.experiments.triage.setup import prepare
from dsrepro.intake.failures import error_words
from support import dsrepro, result_in

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
    "zero_optimization": {"stage": 3},
}
TRAINER_COMMAND = "torchrun train.py --deepspeed ds.json --per_device_train_batch_size 2 --output_dir out"
TRACEBACK = """Traceback (most recent call last):
  File "train.py", line 9, in <module>
    engine.backward(loss)
RuntimeError: The size of tensor a (0) must match the size of tensor b (64)"""
OF_CUDA = TRACEBACK.partition("RuntimeError")[0] + "RuntimeError: CUDA error: an illegal memory access"


def watchdog(rank=0, number=77, operation="_ALLGATHER_BASE", elements=64):
    return (
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:616] [Rank {rank}] "
        "Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum={number}, OpType={operation}, NumelIn={elements}, NumelOut=128, Timeout(ms)=600000)"
    )


def logged(*losses):
    return "\n".join(str({"loss": loss, "epoch": index / 10}) for index, loss in enumerate(losses))


def thread(tmp_path, title, *blocks):
    fenced = [f"```\n{block}\n```" for block in (json.dumps(CONFIG), *blocks)]
    (tmp_path / "thread.md").write_text("\n\n".join([title, *fenced]))
    return tmp_path / "thread.md"


@pytest.mark.parametrize(
    ("title", "blocks", "complaint"),
    [
        ("[BUG] Training hangs after the first epoch", [], "hang"),
        ("多卡训练卡住", [], "hang"),
        ("Please have a look at this", [watchdog()], "hang"),
        ("Please have a look at this", [TRACEBACK], "crash"),
        ("Cannot resume my run", [TRACEBACK], "crash"),
        ("Error when computing the loss", [TRACEBACK], "crash"),
        ("loss.backward() under ZeRO-3", [TRACEBACK], "crash"),
        ("An illegal memory access in step 2", [TRACEBACK], "crash"),
        ("ZeRO-3 does not work with my model", [], "crash"),
        ("KeyError with offload", [], "crash"),
        ("It raises CheckpointError under ZeRO-3", [], "crash"),
        ("The loss is higher with MeanSquaredError", [], "loss"),
        ("Training fails to converge", [], "loss"),
        ("A large rounding error with ZeRO-2", [], "loss"),
        ("The loss jumps after resuming", [], "checkpoint"),
        ("The loss is NaN in bf16", [], "nan"),
        ("ZeRO-3 takes more memory than ZeRO-2", [], "memory"),
        ("The new release is slower", [], "speed"),
        ("On two GPUs the model learns much more slowly", [], "loss"),
        ("Slow convergence with ZeRO-2", [], "loss"),
        ("Offload trains the model wrongly\n\nIts weights change slowly.", [], "loss"),
        ("ZeRO-3 saves only part of the model", [], "checkpoint"),
        ("My loss is 0", [logged(7.2, 0.0, 0.0)], "nan"),
        ("My loss is 0", [logged(7.2, 0.001, 0.0, 0.0)], "loss"),
        ("My loss is 0", [logged(0.0, 0.0, 0.0)], "loss"),
        ("The loss is stuck at 6.9", [], "loss"),
        ("Another loss with gradient checkpointing", [], "loss"),
        ("Another accuracy once my script freezes the encoder", [], "loss"),
        ("Please have a look at this", ["# This line of code hangs and is slow"], "loss"),
    ],
)
def test_the_complaint_is_read_from_sentences_and_errors(tmp_path, title, blocks, complaint):
    assert complaint_in(read(thread(tmp_path, title, *blocks))) == complaint


@pytest.mark.parametrize(
    ("title", "way"),
    [
        ("The loss jumps after resuming", "checkpoint"),
        ("zero_to_fp32.py writes zeros", "fp32 export"),
        ("The file from save_16bit_model gives rubbish", "16-bit export"),
    ],
)
def test_the_way_of_saving_that_is_named_is_run(tmp_path, title, way):
    paste = read(thread(tmp_path, title))
    run = run_for(complaint_in(paste), paste, prepare(paste, device="cpu").run)
    assert (run.resume_from, run.resume_at) == (way, 2)


@pytest.mark.parametrize(
    ("title", "blocks", "words"),
    [
        ("The loss jumps after resuming", [], ""),
        ("The file from save_16bit_model is missing", [], "stage3_gather_16bit_weights_on_model_save"),
        ("The loss jumps after resuming", [TRAINER_COMMAND], "own saving and resuming were not run"),
    ],
)
def test_our_loop_does_not_clear_another_way_of_saving(tmp_path, title, blocks, words):
    paste = read(thread(tmp_path, title, *blocks))
    said = complaints._unlike_their_saving(
        paste, run_for("checkpoint", paste, prepare(paste, device="cpu").run)
    )
    assert words in said
    assert bool(said) == bool(words)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (watchdog(rank=1), "in one all_gather"),
        (watchdog(rank=1, operation="ALLREDUCE"), "they ran different code"),
        (watchdog(rank=1, elements=1), "they ran different code"),
        (watchdog(rank=1, number=78), "some had issued more than others"),
    ],
)
def test_the_watchdogs_lines_tell_the_ranks_apart(tmp_path, other, words):
    (remark,) = remarks_on_watchdog(read(thread(tmp_path, "It hangs", f"{watchdog()}\n{other}")))
    assert "ended 2 ranks" in remark
    assert words in remark


def test_a_missing_attribute_is_told_from_another_by_its_name():
    theirs = error_words("'DeepSpeedZeroOptimizer' object has no attribute 'train'")
    assert theirs == error_words("'AdamW' object has no attribute 'train'")
    assert theirs.isdisjoint(error_words("'DeepSpeedZeroOptimizer' object has no attribute 'ipg_index'"))


@pytest.mark.slow
@pytest.mark.long
def test_a_habit_that_brings_the_pasted_error_on_is_found_and_so_is_what_removes_it(tmp_path):
    config = CONFIG | {"gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}
    error = "AssertionError: no_sync context manager is incompatible with gradient partitioning logic"
    (tmp_path / "thread.md").write_text(f"It crashes\n\n```\n{json.dumps(config)}\n```\n\n{error}")
    paste = read(tmp_path / "thread.md")
    met = pasted_runs.find_their_error(train(prepare(paste, device="cpu", steps=3).run), paste)
    assert met.habit == "no_sync() between updates"
    assert pasted_runs.cures(met, paste) == ["no accumulation", "ZeRO stage 1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("title", "blocks", "verdict", "words"),
    [
        # The thread names no release, so ours may not be theirs.
        ("It hangs when one GPU has no image", [watchdog()], "partly_reproduced", "one rank skips a module"),
        ("It crashes in the backward pass", [OF_CUDA], "cannot_test", "does not meet the reporter's error"),
    ],
)
def test_a_complaint_is_answered_by_its_own_experiment(tmp_path, title, blocks, verdict, words):
    path = thread(tmp_path, title, *blocks)
    ran = dsrepro("report", "triage", "-p", f"thread={path}", "--device", "cpu", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    result = result_in(tmp_path / "reports/triage")
    assert (result["verdict"], words in result["headline"]) == (verdict, True), result["headline"]
    assert "stands in for the reporter's" in result["headline"]


@pytest.mark.slow
@pytest.mark.long
def test_an_error_that_only_a_habit_brings_on_is_partly_reproduced(tmp_path):
    path = thread(tmp_path, "It crashes in the backward pass", TRACEBACK)
    dsrepro("report", "triage", "-p", f"thread={path}", "--device", "cpu", cwd=tmp_path)
    result = result_in(tmp_path / "reports/triage")
    assert result["verdict"] == "partly_reproduced"
    assert "given two backward passes for one forward pass" in result["headline"]
    assert "The paste does not show that the reporter's script has that" in result["headline"]
