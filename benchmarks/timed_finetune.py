"""Runs data/scripts/finetune.py, and leaves each rank's step times, peak memory and weights' digest.

It takes its steps in turn with another run, so that the machine's drift slows both alike.
"""

import hashlib
import json
import os
import resource
import runpy
import time
from pathlib import Path
from typing import Any

import torch
import transformers

RANK = os.environ["RANK"]
own_pipe = os.open(f"{os.environ['OWN']}.turn{RANK}", os.O_RDWR)
other_pipe = os.open(f"{os.environ['OTHER']}.turn{RANK}", os.O_RDWR)
starts: list[float] = []
seconds: list[float] = []


def wait_for_the_turn(*given: Any, **named: Any) -> None:
    os.read(own_pipe, 1)
    starts.append(time.perf_counter())


def hand_the_turn_over(*given: Any, **named: Any) -> None:
    seconds.append(time.perf_counter() - starts[-1])
    os.write(other_pipe, b".")


transformers.PrinterCallback.on_step_begin = wait_for_the_turn
transformers.PrinterCallback.on_step_end = hand_the_turn_over
model = runpy.run_path(str(Path(__file__).parents[1] / "data/scripts/finetune.py"))["model"]
digest = hashlib.sha256()
for weight in model.parameters():
    digest.update(weight.detach().flatten().view(torch.uint8).cpu().numpy().data)
facts = {
    "seconds": seconds,
    "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    "digest": digest.hexdigest(),
}
Path(f"{os.environ['OWN']}.facts{RANK}").write_text(json.dumps(facts))
