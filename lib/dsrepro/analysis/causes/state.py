"""Is the difference in the state that a run starts or resumes from, or in what its forward pass is given?

Nothing is fitted here. The ranks recorded their weights, samples, buffers and mode, so each suspect follows
from which quantity departs. `explain.py` tries these first, as they come before the gradient in a step.
"""

from collections.abc import Iterator

from dsrepro.analysis.causes.suspect import Remedies, Suspect, with_hook
from dsrepro.analysis.judge.assessment import assess, departing, departures
from dsrepro.analysis.judge.measurement import UPDATE
from dsrepro.values.mirrors import Resumed
from dsrepro.values.record import Record
from dsrepro.worker import hooks

INITIAL = frozenset({"initial weights", "initial optimizer state"})
# Some releases of DeepSpeed take this step to make the optimizer allocate its state.
EARLY_STEP = "the optimizer takes one step on zero gradients while the engine starts"
COUNTED_EARLY_STEP = f"{EARLY_STEP}, so its step count begins at 2"
UNINTERRUPTED: Remedies = {"an uninterrupted run": lambda run: run.but(resume_at=None)}


def suspects(record: Record) -> Iterator[Suspect]:
    """Yields suspects in the order in which a run meets them."""
    yield from _early_step_suspects(record)
    yield from _resume_suspects(record)
    yield from _sample_suspects(record)
    yield from _buffer_suspects(record)
    yield from _mode_suspects(record)


def _early_step_suspects(record: Record) -> Iterator[Suspect]:
    # If the optimizer counted the step, later updates can be off too, through Adam's bias correction.
    was_counted = record.settings["optimizer steps before training"] == 1
    symptoms = INITIAL | UPDATE if was_counted else INITIAL
    is_mirrored = hooks.mirror_early_step in record.run.reference_hooks
    if not is_mirrored and departing(record) & symptoms:
        yield Suspect(
            "early step",
            COUNTED_EARLY_STEP if was_counted else EARLY_STEP,
            INITIAL | UPDATE,
            hooks.take_early_step,
            {"clearing that step": with_hook(hooks.forget_steps_before_training)},
            read_back=was_counted,
        )


def _resume_suspects(record: Record) -> Iterator[Suspect]:
    rows = {row.quantity: row for row in departures(record)}
    if "restored weights" in rows:
        quantities = frozenset({"restored weights"})
        what = "resuming makes the fp32 master weights anew from the rounded ones"
        yield Suspect("resumed weights", what, quantities, Resumed.ROUNDS_WEIGHTS, UNINTERRUPTED)
        what = "resuming does not restore the weights"
        yield Suspect("resumed weights", what, quantities, Resumed.LOSES_WEIGHTS, UNINTERRUPTED)
    if "restored optimizer state" in rows and rows["restored optimizer state"].engine == 0:
        quantities = UPDATE | {"restored optimizer state"}
        what = "resuming loses the optimizer's moments"
        with_count = f"{what} and count of steps"
        yield Suspect(
            "resumed optimizer", with_count, quantities, Resumed.LOSES_MOMENTS_AND_COUNT, UNINTERRUPTED
        )
        yield Suspect("resumed optimizer", what, quantities, Resumed.LOSES_MOMENTS, UNINTERRUPTED)


def _sample_suspects(record: Record) -> Iterator[Suspect]:
    assert record.job
    # A step's list has rank 0's micro-batches, then rank 1's, and so on.
    read_by_step = {row.step: row.samples or [] for row in departures(record) if row.quantity == "batch"}
    if not read_by_step:
        return
    accumulation = record.job.recipe.accumulation
    first_step, *later_steps = read_by_step.values()
    on_rank_0 = first_step[:accumulation]
    if record.job.ranks > 1 and first_step == on_rank_0 * record.job.ranks:
        what = "every rank reads the same samples"
    elif later_steps and all(step == first_step for step in later_steps):
        what = "every step reads the same samples"
    elif accumulation > 1 and on_rank_0 == first_step[:1] * accumulation:
        what = "every micro-batch of a step holds the same samples"
    else:
        what = "the ranks read other samples than the sampler's"
    remedies = {"giving each rank its own share": with_hook(hooks.restore_sampler)}
    yield Suspect("samples", what, frozenset({"batch"}), hooks.read_samples(read_by_step), remedies)


def _buffer_suspects(record: Record) -> Iterator[Suspect]:
    if spoilt := [row for row in departures(record) if row.quantity == "initial buffers"]:
        run = assess(record).run
        under_zero_init = run and run.header["born_partitioned"]
        what = f"the buffer {spoilt[0].tensor} gets other values than the model's own code gives"
        if under_zero_init:
            what = f"under zero.Init, {what}"
        yield Suspect(
            "initial buffers",
            what,
            frozenset({"initial buffers"}),
            hooks.take_the_engines_buffers,
            {"building the buffers again in plain PyTorch": with_hook(hooks.build_buffers_again)},
            tags=frozenset({"zero_init"} if under_zero_init else ()),
        )
    # Through 0.19.1, DeepSpeed casts the buffers to 16 bits with the weights.
    if rounded := [row for row in departures(record) if row.quantity == "buffer precision"]:
        yield Suspect(
            "buffer precision",
            f"buffers are rounded to {rounded[0].dtype}, which the config does not ask for",
            frozenset({"buffer precision"}),
            hooks.round_buffers,
            {"giving the buffers back their own values": with_hook(hooks.keep_buffers)},
        )


def _mode_suspects(record: Record) -> Iterator[Suspect]:
    if any(row.quantity == "loss" and not row.training for row in departures(record)):
        yield Suspect(
            "evaluation mode",
            "the model is in evaluation mode",
            frozenset({"loss"}),
            hooks.in_mode(is_training=False),
            {"model.train()": with_hook(hooks.in_mode(is_training=True))},
        )
