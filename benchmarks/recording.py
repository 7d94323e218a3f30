"""What ordinary recording adds to a step, against a bare loop over the same engine, model and batches."""

import time
from typing import Any

from scipy import stats

from cases import BASE
from dsrepro import train
from measuring import Results

PAIRS, WARM_UP = 150, 5


def alternate_with_a_bare_loop(training: Any) -> None:
    """After each recorded step, takes one with the plain calls. Both times include fetching the batch."""
    engine, ended = training.engine, [time.perf_counter()]

    def bare_step() -> dict[str, float]:
        started = time.perf_counter()
        inputs, targets = training.fetch(training.workload.train, training.batch.samples)
        if hasattr(engine, "module"):
            type(engine.module).backward(
                engine.module, training.workload.loss(engine.module(inputs), targets)
            )
            type(engine.module).step(engine.module)
        else:
            training.workload.loss(training.model(inputs), targets).backward()
            for name, master in engine.masters.items():
                master.grad = engine.parameters[name].grad
            engine.optimizer.step()
            engine.optimizer.zero_grad()
            training.model.zero_grad()
        recorded, ended[0] = started - ended[0], time.perf_counter()
        return {"recorded": recorded, "bare": ended[0] - started}

    training.watch = bare_step


def overhead() -> Results:
    keys: dict[str, Any] = {"train_micro_batch_size_per_gpu": 12, "gradient_accumulation_steps": 1}
    keys |= {"optimizer": {"type": "SGD", "params": {"lr": 1e-3, "momentum": 0.9}}}
    run = BASE.with_config(
        keys, workload="resnet", ranks=1, steps=PAIRS + WARM_UP, hooks=[alternate_with_a_bare_loop]
    )
    arms = {f"ZeRO-{stage}": run.with_config({"zero_optimization.stage": stage}) for stage in (0, 2)}
    for name, arm in (arms | {"PyTorch": run.but(engine="pytorch")}).items():
        times = train(arm).watched.iloc[WARM_UP:]
        added = 100 * (times["recorded"] / times["bare"] - 1)
        low, high = stats.quantile_test(added.to_numpy()).confidence_interval(0.95)
        bare = 1000 * times["bare"].median()
        line = f"{name}: {added.median():+.1f}% ({low:+.1f} to {high:+.1f}) of {bare:.0f} ms (3%)"
        yield added.median() < 3, line
