"""What an engine does to Muon's matrices, whose update is no function of single elements."""

from collections import Counter
from collections.abc import Iterator

from dsrepro.analysis.causes.suspect import Suspect, listed, with_keys
from dsrepro.analysis.judge.assessment import assess, departing
from dsrepro.analysis.judge.measurement import GRADIENT, UPDATE
from dsrepro.values.record import Record
from dsrepro.worker import mirrors


def suspects(record: Record) -> Iterator[Suspect]:
    run = assess(record).run
    found = departing(record)
    if not run or not run.setup.muon_matrices:
        return
    limit = run.setup.recipe.clipping
    norm = record.steps["grad_norm"].max()
    if run.setup.is_given_updates and limit and found & (GRADIENT | UPDATE):
        what = (
            f"clipping at {limit:g} acts on Muon's orthogonalized update, whose norm is up to "
            f"{norm:.3g}, and not on the gradient"
        )
        yield Suspect(
            "clipping",
            what,
            GRADIENT if found & GRADIENT else UPDATE,
            mirrors.clip_after_orthogonalizing,
            {"gradient_clipping 0": with_keys({"gradient_clipping": 0.0})},
            tags=frozenset({"muon"}),
        )
    if not found & UPDATE:
        return
    segments = Counter(segment["name"] for segment in run.layout)
    if split := [name for name in run.setup.muon_matrices if segments[name] > 1]:
        what = (
            f"matrices that cross a shard's edge ({listed(split)}) are orthogonalized by each rank with only "
            "its own part of their gradient averaged"
        )
        yield Suspect(
            "sharded optimizer",
            what,
            UPDATE,
            mirrors.orthogonalize_partly_averaged,
            {"reduce_scatter false": with_keys({"zero_optimization.reduce_scatter": False})},
            tags=frozenset({"muon"}),
        )
    if not run.setup.is_given_updates:
        yield Suspect(
            "optimizer setting",
            "Muon's matrices take plain steps down the gradient, with no momentum or orthogonalization",
            UPDATE,
            mirrors.leave_out_muon,
            {"ZeRO stage 1": with_keys({"zero_optimization": {"stage": 1, "reduce_scatter": False}})},
            tags=frozenset({"muon"}),
        )
