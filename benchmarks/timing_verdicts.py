"""How often a timed comparison is wrong, while another process keeps a core busy."""

import os
import subprocess
import sys
import time
from collections import Counter
from typing import Any

from cases import BASE
from dsrepro import Run, time_steps, train
from measuring import Results

COMPARISONS = 20
SHORTEST_STEP_MS = 20


def five_percent_slower(training: Any) -> None:
    train_step = training.engine.train_step

    def slowed(batches: Any) -> Any:
        outcome = train_step(batches)
        marks = training.timer.take()
        spent = training.timer.milliseconds(marks)
        step = sum(spent[f"{phase}_ms"] for phase in ("forward", "backward", "optimizer")) / 1000
        training.timer._marks = marks
        with training.timer("optimizer"):
            until = time.perf_counter() + 0.05 * step
            while time.perf_counter() < until:
                pass
        return outcome

    training.engine.train_step = slowed


def wider(run: Run) -> Run:
    return run.but(options={"width": round(1.15 * run.options["width"])})


def just_long_enough(ranks: int) -> Run:
    """Short steps are the hard case, so the model grows only until a step is long enough."""
    keys = {"train_micro_batch_size_per_gpu": 256, "gradient_accumulation_steps": 1}
    run = BASE.with_config(keys, options={"width": 128}, ranks=ranks, steps=20)
    while train(run).steps["step_ms"].median() < SHORTEST_STEP_MS:
        run = wider(run)
    return run


def verdicts(ranks: int) -> Results:
    run = just_long_enough(ranks)
    itself, planted, steps = Counter[str](), Counter[str](), list[float]()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            os.sched_setaffinity(busy.pid, {max(os.sched_getaffinity(0))})
            while len(steps) < COMPARISONS:
                same = run.but(seed=len(steps))
                timing = time_steps(
                    {"run": same, "itself": same, "slowed": same.but(hooks=[five_percent_slower])}
                )
                # A shared machine changes speed. This is decided before any verdict is looked at.
                if (step := timing.steps["step_ms"].median()) < SHORTEST_STEP_MS:
                    print(f"Steps took {step:.1f} ms, so the model grows.", file=sys.stderr)
                    run = wider(run)
                    continue
                itself[timing.compare("run", "itself").verdict] += 1
                planted[timing.compare("run", "slowed").verdict] += 1
                steps.append(step)
                print(f"{len(steps)} of {COMPARISONS}: {dict(itself)}, {dict(planted)}", file=sys.stderr)
        finally:
            busy.kill()
    about = f"{ranks} rank(s), steps of {min(steps):.0f} to {max(steps):.0f} ms"
    false = itself["slower"] + itself["faster"]
    yield false <= 1, f"{about}, against itself: {dict(itself)} (at most 1 slower or faster)"
    yield planted["slower"] >= 18, f"{about}, 5% planted: {dict(planted)} (18 slower)"
