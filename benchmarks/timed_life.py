"""Loads, trains and saves under ZeRO-3, which issues the most collectives: timed_life.py MODEL FOLDER

It runs under `watch`, and times the checks from within. Between two runs, page faults would drown their cost.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
import transformers

from dsrepro.worker.probes.calls import wrap
from dsrepro.worker.recorder.journal import JournalWriter
from dsrepro.worker.watching import follower, loads, on_files, passes

REPEATS = 7
CHECKS = [
    (JournalWriter, "enter"),
    (JournalWriter, "_note"),
    (on_files.FileTaps, "_run_guarded"),
    (on_files, "fingerprints_of_weights"),
    (follower.Follower, "_read_stale"),
    (follower, "stale_among"),
    (passes, "_label_hashes"),
]
name, folder = sys.argv[1], Path(sys.argv[2])
in_checks: list[float] = []
in_judging: list[float] = []
timings: dict[str, list[tuple[float, float]]] = defaultdict(list)


def add_time(seconds: list[float], check: Callable[..., Any], *given: Any, **named: Any) -> Any:
    started = time.perf_counter()
    result = check(*given, **named)
    seconds.append(time.perf_counter() - started)
    return result


@contextmanager
def timed(what: str) -> Iterator[None]:
    in_checks.clear()
    started = time.perf_counter()
    yield
    timings[what].append((sum(in_checks), time.perf_counter() - started - sum(in_checks)))


for owner, method in CHECKS:
    assert hasattr(owner, method)
    wrap(owner, method, partial(add_time, in_checks))
wrap(loads.Loads, "judge", partial(add_time, in_judging))
deepspeed.init_distributed()
rank = torch.distributed.get_rank()

for _ in range(REPEATS):
    # from_pretrained only maps its file, so a weight is not read until it is cast.
    with timed("from_pretrained"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
for _ in range(REPEATS):
    torch.save(model.state_dict(), folder / f"rank{rank}.pt")
    with timed("torch.load and load_state_dict"):
        model.load_state_dict(torch.load(folder / f"rank{rank}.pt"))

zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "zero_optimization": zero}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
engine, *_ = deepspeed.initialize(model=model.train(), optimizer=optimizer, config=config)
torch.manual_seed(rank)
for _ in range(REPEATS):
    tokens = torch.randint(model.config.vocab_size, (1, 64), device=engine.device)
    with timed("a step"):
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    with timed("save_16bit_model"):
        engine.save_16bit_model(folder)
    with timed("save_checkpoint"):
        engine.save_checkpoint(folder, tag="last")
    with timed("load_checkpoint"):
        engine.load_checkpoint(folder)
if rank == 0:
    (folder / "timings.json").write_text(json.dumps({"timings": timings, "judging": in_judging}))
