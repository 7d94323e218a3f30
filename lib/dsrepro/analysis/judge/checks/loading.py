"""The check `loading`, as far as it goes: does our own loop resume with the state that it saved?"""

from collections.abc import Iterator

import numpy as np

from dsrepro.analysis.judge.checks.update import state_against
from dsrepro.analysis.judge.joined import Joined, JoinedStep
from dsrepro.analysis.judge.measurement import Measurement, exact
from dsrepro.contract.units import ratio, rounded_to
from dsrepro.values.mirrors import Mirror, Resumed


def restored(
    run: Joined, step: JoinedStep, last: JoinedStep, first: JoinedStep, mirrors: list[Mirror]
) -> Iterator[Measurement]:
    """`last` is the step before the checkpoint."""
    saved = dict(last.after.picks)
    if Resumed.ROUNDS_WEIGHTS in mirrors:
        saved["weight"] = rounded_to(run.setup.recipe.precision, saved["weight"])
    if Resumed.LOSES_WEIGHTS in mirrors:
        saved["weight"] = first.before.picks["weight"]
    if Resumed.LOSES_MOMENTS in mirrors or Resumed.LOSES_MOMENTS_AND_COUNT in mirrors:
        saved = {"weight": saved["weight"]}
    found = dict.fromkeys(saved, np.zeros_like(saved["weight"])) | step.before.picks
    yield from state_against(run, step.number, "restored", found, saved)

    scale = last.details[0]["next_loss_scale"]
    error = abs(step.loss_scale / scale - 1)
    yield Measurement(
        step.number, "restored loss scale", ratio(error, 0), error, engine=step.loss_scale, reference=scale
    )

    # A checkpoint holds the first rank's buffers, so only those are judged.
    is_kept: dict[str, bool] = {}
    for header, earlier, now in zip(run.recording.headers, last.after.ranks, step.before.ranks, strict=True):
        for name in header["loop"]["saved_buffers"] if header["loop"] else []:
            is_kept.setdefault(name, now["buffers"].get(name) == earlier["buffers"].get(name))
    if is_kept:
        lost = next((name for name in is_kept if not is_kept[name]), "")
        yield exact(step.number, "restored buffers", bool(lost), tensor=lost)
