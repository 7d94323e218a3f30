"""Runs data/scripts/finetune.py, and leaves each rank's step times, peak memory and weights' digest."""

import hashlib
import resource
import runpy
from pathlib import Path

import torch
import transformers

from turns import Turns

turns = Turns()
transformers.PrinterCallback.on_step_begin = lambda *given, **named: turns.wait()
transformers.PrinterCallback.on_step_end = lambda *given, **named: turns.hand_over("step")
model = runpy.run_path(str(Path(__file__).parents[1] / "data/scripts/finetune.py"))["model"]
digest = hashlib.sha256()
for weight in model.parameters():
    digest.update(weight.detach().flatten().view(torch.uint8).cpu().numpy().data)
turns.leave(memory=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, digest=digest.hexdigest())
