"""Judges Muon's matrices by how their weights change, since ZeRO orthogonalizes before the optimizer."""

from __future__ import annotations

import torch

from dsrepro.contract.recording import Step
from dsrepro.contract.units import EPS32, ratio
from dsrepro.contract.witness import Orthogonalized
from dsrepro.worker import muon
from dsrepro.worker.loop import handover
from dsrepro.worker.loop.engines.reference import Reference, clip_factor
from dsrepro.worker.measures import Tensors, total_norm
from dsrepro.worker.witness.taking_over import Handed


def follow(reference: Reference, handed: Handed, step: Step, given: Tensors, own: Tensors) -> Orthogonalized:
    """Takes the reference's step. `given` is what reached the engine's optimizer, and `own` its own."""
    loop = handed.loop
    optimizer, masters = reference.optimizer, reference.masters
    assert isinstance(optimizer, muon.Muon)
    if loop["is_given_updates"]:
        clipping = clip_factor(torch.tensor(total_norm(own)), reference.clipping)
        given |= {name: own[name] * clipping for name in loop["muon_matrices"] if name in own}
    groups = {master: group for group in optimizer.param_groups for master in group["params"]}
    names = [name for name in loop["muon_matrices"] if name in given]
    momenta = {name: optimizer.look_ahead(masters[name], given[name]) for name in names}
    decayed = {
        name: masters[name] * (1 - groups[masters[name]]["lr"] * groups[masters[name]]["weight_decay"])
        for name in names
    }
    # An update's norm is mostly rounding where its momentum lacks directions, so the engine's stands.
    limit, optimizer.update_clipping = optimizer.update_clipping, 0
    factor = float(clip_factor(torch.tensor(step["grad_norm"] or 0), limit))
    reference.update(given)
    optimizer.update_clipping = limit
    ours = {name: (decayed[name] - masters[name]) * factor for name in names}
    handed.fill(handover.UPDATED, step["step"], {name: masters[name] for name in names})
    return {
        "factor": factor,
        "gaps": {n: muon.gap(decayed[n] - masters[n], ours[n], momenta[n]) for n in names if ours[n].any()},
        "floors": {n: ratio(EPS32 * float(decayed[n].norm()), float(ours[n].norm())) for n in names},
    }
