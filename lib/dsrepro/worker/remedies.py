"""Hooks that undo a fault in the engine. The caller imports this, and has no torch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dsrepro.worker.mirrors import Hook


def forget_steps_before_training(training: Any) -> None:
    """Puts the optimizer and the master weights back to where plain PyTorch starts."""
    engine = training.engine
    for state in engine.optimizer.state.values():
        for key, value in state.items():
            state[key] = value.zero_() if hasattr(value, "zero_") else 0
    in_model = engine.module_weights()
    for shard in engine.shards():
        if shard.name in in_model:
            shard.within(shard.holder).copy_(in_model[shard.name].flatten()[shard.start :][: shard.length])


def restore_sampler(training: Any) -> None:
    from dsrepro.worker.loop.sampler import Sampler

    job, recipe = training.job, training.job.recipe
    sampler = Sampler(
        len(training.workload.train), job.ranks, recipe.micro_batch, recipe.accumulation, job.seed
    )
    training.engine.samples = sampler.samples


def keep_buffers(training: Any) -> Iterator[None]:
    from torch.nn.modules.batchnorm import _BatchNorm

    modules = [module for module in training.model.modules() if not isinstance(module, _BatchNorm)]
    kept = [
        (each, name, buffer.clone()) for each in modules for name, buffer in each.named_buffers(recurse=False)
    ]
    yield
    for module, name, buffer in kept:
        setattr(module, name, buffer.to(training.device))


def build_buffers_again(training: Any) -> None:
    """Without zero.Init."""
    from dsrepro.worker.loop.training import make_workload
    from dsrepro.worker.one_process import built_for_one_process

    with built_for_one_process():
        plain = dict(make_workload(training.job, training.device).model.named_buffers())
    for name, buffer in training.model.named_buffers():
        buffer.data = plain[name].to(buffer.device)


def scaling_gradients(factors: dict[str, float], steps: list[int]) -> Hook:
    def scale_gradients(training: Any) -> None:
        for name, factor in factors.items():
            training.engine.parameters[name].register_hook(
                lambda gradient, factor=factor: gradient * (factor if training.batch.step in steps else 1)
            )

    return scale_gradients


def return_copies(training: Any) -> None:
    """No copy is computed from another, and the gradient is the same in exact arithmetic."""
    import torch
    from torch.utils._pytree import tree_map_only

    def copied(model: Any, inputs: Any, outputs: Any) -> Any:
        return tree_map_only(torch.Tensor, torch.clone, outputs)

    training.model.register_forward_hook(copied)


def clear_gradients(training: Any) -> None:
    train_step = training.engine.train_step

    def cleared(batches: Any) -> Any:
        for parameter in training.model.parameters():
            parameter.grad = None
        return train_step(batches)

    training.engine.train_step = cleared


def restore_optimizer_settings(training: Any) -> None:
    engine, train_step = training.engine, training.engine.train_step
    asked = {key: value for key, value in training.job.recipe.optimizer_settings.items() if key != "lr"}
    skipped: list[int] = []

    def restored(batches: Any) -> Any:
        for group in engine.optimizer.param_groups:
            group.update(asked)
        for state in engine.optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"] * 0 + batches[0][0].step - 1 - sum(skipped)
        outcome = train_step(batches)
        skipped.append(outcome.skipped)
        return outcome

    engine.train_step = restored
