"""The recorder changes nothing, and the judge says what it could and could not see."""

import pytest
import torch

from cases import DEFECTS
from dsrepro import check, train
from dsrepro.analysis.judge.assessment import departures
from dsrepro.contract.grid import Blocks, Grid, lean_resolution
from dsrepro.contract.job import ENGINES
from dsrepro.contract.recording import NO_GRADIENT, unpack
from dsrepro.worker.recorder.sketches import sketch, sketch_of_all
from dsrepro.worker.recorder.terms import MicroGradient, terms_of
from support import BASE, awkward, stage

slow = pytest.mark.slow
TAGGER = BASE.with_config({"gradient_clipping": 0.5}, workload="tagger", options={"dropout": 0.1})


def watch_bits(training):
    import zlib

    def checksums():
        state = {"weight": training.engine.weights(), **training.engine.moments()}
        return {
            f"{kind} of {name}": zlib.crc32(tensor.numpy().tobytes())
            for kind, tensors in state.items()
            for name, tensor in tensors.items()
        }

    training.watch = checksums


SAME_BITS = {
    **{engine: TAGGER.but(engine=engine) for engine in ENGINES},
    "ZeRO-3": TAGGER.with_config({"zero_optimization.stage": 3}, precision="bf16"),
    "fp16": TAGGER.but(precision="fp16"),
    "pipeline": stage(1, pipeline_stages=2),
    "experts": BASE.but(workload="moe", options={"ep_size": 2}),
}
QUICK = ("deepspeed", "pytorch", "ZeRO-3")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else slow) for n in SAME_BITS])
def test_a_recorded_run_ends_on_the_same_bits(name):
    run = SAME_BITS[name].but(hooks=[watch_bits])
    recorded, bare = train(run.but(replay=run.steps)), train(run)
    assert recorded.finished, recorded.traceback
    assert len(recorded.raw[0]["recording"]["steps"]) == run.steps
    assert bare.watched.filter(like="exp_avg of").size
    assert recorded.watched.equals(bare.watched)
    assert list(recorded.steps.loss) == list(bare.steps.loss)
    assert not departures(recorded)


@pytest.mark.parametrize(
    ("case", "thread"),
    [
        ("4932, 0.19.2", "4932"),
        ("8224, 0.19.2", "8224"),
        ("7807, 0.19.2", "7807"),
        pytest.param("8171, 0.19.3", "8171", marks=slow),
        pytest.param("8441, 0.19.2", "8441", marks=slow),
    ],
)
@pytest.mark.slow
def test_a_defect_of_real_training_has_its_cause_and_is_gone_from_the_installed_release(case, thread):
    run, ((kind, words),) = DEFECTS[case].run, DEFECTS[case].causes.items()
    finding = check(run)
    assert (finding.verdict, finding.origin) == ("differs", "deepspeed"), finding.summary
    (cause,) = finding.causes
    assert (cause.kind, cause.shown_both_ways) == (kind, True)
    assert words in cause.what
    assert cause.sentence.endswith(f"/{thread} upstream.")
    assert check(run.but(release=None)).verdict == "agrees"


def test_zero_clips_muons_update():
    finding = check(DEFECTS["8439, 0.20.3"].run.but(release=None))
    assert [(cause.kind, cause.shown_both_ways) for cause in finding.causes] == [("clipping", True)]


def groups_past_the_workload(training):
    import deepspeed

    initialize = deepspeed.initialize

    def with_groups(args, model, optimizer, parameters, **named):
        groups = [{"params": parameters[:2], "lr": 1e-3}, {"params": parameters[2:], "lr": 1e-4}]
        return initialize(args, model, optimizer, groups, **named)

    deepspeed.initialize = with_groups
    yield


@pytest.mark.parametrize(
    "run",
    [
        awkward("uncopyable"),
        awkward("holds_its_criterion"),
        awkward("partly_scripted", weights=True),
        awkward("second_pass", stage(0, ranks=1)),
        awkward("weight_penalty"),
        BASE.but(hooks=[groups_past_the_workload]),
    ],
    ids=["a lock", "its criterion", "TorchScript", "a second pass", "a penalty", "a hook's groups"],
)
def test_what_a_copy_of_the_model_could_not_stand_for_is_judged(run):
    finding = check(run)
    assert finding.summary.startswith("Loss, gradient and update match"), finding.summary


def never_reduce(training):
    training.engine.module.allreduce_gradients = lambda: None


def test_without_a_second_model_the_rest_is_still_judged():
    run = awkward("shared_over_ranks", stage(0))
    finding = check(run)
    assert finding.verdict == "agrees"
    assert "the forward pass was not judged" in finding.summary.partition(". ")[0]
    assert check(run.but(hooks=[never_reduce]), causes=False).verdict == "differs"


@pytest.mark.parametrize("is_killed", [False, True], ids=["an allocation fails", "it is killed"])
def test_a_second_model_that_runs_out_of_memory_leaves_the_rest_to_be_judged(is_killed):
    run = awkward("too_large_for_one_process", stage(0), is_killed=is_killed)
    finding = check(run)
    assert finding.verdict == "agrees", finding.summary
    assert "the forward pass was not judged" in finding.summary.partition(". ")[0]
    forward = next(each for each in finding.checks if each.name == "forward")
    assert (forward.result, "memory" in forward.scope) == ("not_run", True)
    assert not finding.records[0].ran_out
    assert check(run.but(hooks=[never_reduce]), causes=False).verdict == "differs"


def clip_harder(training):
    training.engine.clipping = 0.01


def test_reference_hooks_are_never_dropped_with_the_second_model():
    run = awkward("too_large_for_one_process", stage(0)).but(reference_hooks=[clip_harder])
    assert check(run, causes=False).verdict == "cannot_test"


def test_a_result_that_depends_on_the_split_says_so():
    ragged = check(BASE.but(workload="tagger", options={"ragged": True}))
    assert ragged.verdict == "agrees"
    assert "depends on how the batch is split" in ragged.summary
    assert "split" not in check(TAGGER).summary


def nudge_the_frozen(training):
    frozen = next(p for p in training.model.parameters() if not p.requires_grad)
    training.before_backward = lambda loss, batch: (batch.step == 3 and frozen.data.mul_(1.001), loss)[1]


def test_a_frozen_weight_must_stay_frozen():
    record = train(
        BASE.but(workload="traits", options={"trait": "frozen"}, hooks=[nudge_the_frozen], replay=4)
    )
    assert min(row.step for row in departures(record) if row.quantity == "frozen weights") == 3


def witness_two_steps_and_drop_a_late_micro_batch(training):
    from dsrepro.worker.loop import recorded

    recorded.WITNESSED_ELEMENTS = 0
    clear = training.model.zero_grad
    training.before_backward = lambda loss, batch: (batch.step == 4 and batch.micro == 1 and clear()) or loss


def test_a_fault_after_the_witnessed_steps_is_caught_by_the_taps():
    run = stage(0, hooks=[witness_two_steps_and_drop_a_late_micro_batch], replay=4)
    assert {row.step for row in departures(train(run))} == {4}
    assert "forward pass in the 2 that a second model repeated" in check(run.but(steps=3, replay=3)).summary


@pytest.mark.parametrize("widest_row", [511, 8191])
@pytest.mark.parametrize("size", [5, 1000, 300_001])
def test_every_element_counts_in_a_sketch_and_those_of_stretches_add_up(size, widest_row):
    values, blocks, edge = torch.randn(size), Blocks.of(size, 32, widest_row), size // 3
    whole, norm = sketch(values, 0, blocks).split([blocks.count, 1])
    parts = sketch(values[:edge], 0, blocks) + sketch(values[edge:], edge, blocks)
    assert (parts[:-1] - whole).norm() < 2**-23 * norm
    assert float(norm) == pytest.approx(float(values.norm()), rel=0.02)
    for element in (0, size // 2, size - 1):
        changed = values.index_add(0, torch.tensor([element]), torch.ones(1))
        assert float((sketch(changed, 0, blocks)[:-1] - whole).norm()) == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_gradients_that_are_read_together_give_what_each_gives_by_itself(dtype):
    shapes = [(), (7,), (7,), (40, 130), (130, 40), (40, 130), (300, 300), (300, 300)]
    gradients = {f"tensor{number}": torch.randn(shape).to(dtype) for number, shape in enumerate(shapes)}
    grid = Grid(
        {name: each.numel() for name, each in gradients.items()} | {"unused": 3}, lean_resolution(300, 1)
    )
    expected = sketch_of_all(gradients, grid)
    largest = max(float(each.abs().max()) for each in gradients.values())
    together = MicroGradient(grid, rank=0, micro=0)
    for name, gradient in gradients.items():
        together.add(name, gradient)
        gradient.zero_()  # An engine may reuse the memory before the backward pass ends.
    together.finish()
    (term,) = terms_of([together], most=1)
    assert unpack(term["sketch"]) == pytest.approx(expected, abs=1e-4)
    assert (unpack(term["norms"]) == NO_GRADIENT).tolist() == [False] * len(shapes) + [True]
    assert term["largest"] == (largest if dtype == torch.float16 else 0)
