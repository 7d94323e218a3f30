"""Explanations for the state that a run starts or resumes from, and for what its forward pass is given."""

from collections.abc import Iterator

from dsrepro.analysis.causes.suspect import Remedies, Suspect, with_hook
from dsrepro.analysis.judge.assessment import assess, departing, departures
from dsrepro.analysis.judge.measurement import UPDATE
from dsrepro.values.mirrors import Resumed
from dsrepro.values.record import Record
from dsrepro.worker import hooks

INITIAL = frozenset({"initial weights", "initial optimizer state"})
EARLY_STEP = "the optimizer takes one step on zero gradients while the engine starts"
COUNTED_EARLY_STEP = f"{EARLY_STEP}, so its step count begins at 2"
UNINTERRUPTED: Remedies = {"an uninterrupted run": lambda run: run.but(resume_at=None)}


def suspects(record: Record) -> Iterator[Suspect]:
    found = departing(record)
    counted = record.settings["optimizer steps before training"] == 1
    if hooks.mirror_early_step not in record.run.reference_hooks and found & (
        INITIAL | UPDATE if counted else INITIAL
    ):
        yield Suspect(
            "early step",
            COUNTED_EARLY_STEP if counted else EARLY_STEP,
            INITIAL | UPDATE,
            hooks.take_early_step,
            {"clearing that step": with_hook(hooks.forget_steps_before_training)},
            read_back=counted,
        )
    yield from _resuming(record)
    yield from _forward(record)


def _resuming(record: Record) -> Iterator[Suspect]:
    rows = {row.quantity: row for row in departures(record)}
    remedy = UNINTERRUPTED
    if "restored weights" in rows:
        restored = frozenset({"restored weights"})
        what = "resuming makes the fp32 master weights anew from the rounded ones"
        yield Suspect("resumed weights", what, restored, Resumed.ROUNDS_WEIGHTS, remedy)
        what = "resuming does not restore the weights"
        yield Suspect("resumed weights", what, restored, Resumed.LOSES_WEIGHTS, remedy)
    if "restored optimizer state" in rows and rows["restored optimizer state"].engine == 0:
        restored = UPDATE | {"restored optimizer state"}
        what = "resuming loses the optimizer's moments"
        yield Suspect(
            "resumed optimizer",
            f"{what} and count of steps",
            restored,
            Resumed.LOSES_MOMENTS_AND_COUNT,
            remedy,
        )
        yield Suspect("resumed optimizer", what, restored, Resumed.LOSES_MOMENTS, remedy)


def _forward(record: Record) -> Iterator[Suspect]:
    assert record.job
    batches = [row for row in departures(record) if row.quantity == "batch"]
    if batches:
        accumulation = record.job.recipe.accumulation
        read = {row.step: row.samples or [] for row in batches}
        first, *later = read.values()
        what = "the ranks read other samples than the sampler's"
        if record.job.ranks > 1 and first == first[:accumulation] * record.job.ranks:
            what = "every rank reads the same samples"
        elif later and all(each == first for each in later):
            what = "every step reads the same samples"
        elif accumulation > 1 and first[:accumulation] == first[:1] * accumulation:
            what = "every micro-batch of a step holds the same samples"
        remedy = {"giving each rank its own share": with_hook(hooks.restore_sampler)}
        yield Suspect("samples", what, frozenset({"batch"}), hooks.read_samples(read), remedy)
    if spoilt := [row for row in departures(record) if row.quantity == "initial buffers"]:
        run = assess(record).run
        under_init = run and run.header["born_partitioned"]
        what = f"the buffer {spoilt[0].tensor} gets other values than the model's own code gives"
        what = f"under zero.Init, {what}" if under_init else what
        remedy = {"building the buffers again in plain PyTorch": with_hook(hooks.build_buffers_again)}
        quantities, tags = frozenset({"initial buffers"}), frozenset({"zero_init"} if under_init else ())
        yield Suspect("initial buffers", what, quantities, hooks.take_the_engines_buffers, remedy, tags=tags)
    if rounded := [row for row in departures(record) if row.quantity == "buffer precision"]:
        what = f"buffers are rounded to {rounded[0].dtype}, which the config does not ask for"
        remedy = {"giving the buffers back their own values": with_hook(hooks.keep_buffers)}
        quantities = frozenset({"buffer precision"})
        yield Suspect("buffer precision", what, quantities, hooks.round_buffers, remedy)
    if any(row.quantity == "loss" and not row.training for row in departures(record)):
        remedy = {"model.train()": with_hook(hooks.in_mode(True))}
        yield Suspect(
            "evaluation mode",
            "the model is in evaluation mode",
            frozenset({"loss"}),
            hooks.in_mode(False),
            remedy,
        )
