"""Hooks that make the second model do as a faulty engine does. The caller imports this, and has no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

# MERGED: (was mirrors.py) Hooks that make the second model do as a faulty engine does. The caller imports
# MERGED: this, and has no torch.


Hook = Callable[[Any], Any]


def take_early_step(training: Any) -> None:
    training.engine.step_on_zero_gradients()


def mirror_early_step(training: Any) -> None:
    """If the engine took an optimizer step on zero gradients while it started, so does the reference."""
    if training.judged_settings["optimizer steps before training"]:
        training.engine.step_on_zero_gradients()


def take_the_engines_buffers(training: Any) -> None:
    training.take_judged_buffers()


def round_buffers(training: Any) -> Iterator[None]:
    for buffer in training.model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.to(training.dtype)
    yield


def read_samples(read: dict[int, list[list[int]]]) -> Hook:
    def read_the_engines_samples(training: Any) -> None:
        own, accumulation = training.engine.samples, training.job.recipe.accumulation
        training.engine.samples = lambda step, micro, rank: (
            read[step][rank * accumulation + micro] if step in read else own(step, micro, rank)
        )

    return read_the_engines_samples


def in_mode(is_training: bool) -> Hook:
    def set_mode(training: Any) -> None:
        training.model.train(is_training)
        training.engine.own_model().train(is_training)

    return set_mode


def weighing_losses(weights: list[list[float]], steps: list[int]) -> Hook:
    def weigh_losses(training: Any) -> None:
        earlier = training.before_backward

        def weighed(loss: Any, batch: Any) -> Any:
            return earlier(loss, batch) * (weights[batch.rank][batch.micro] if batch.step in steps else 1)

        training.before_backward = weighed

    return weigh_losses


def leave_later_passes_undivided(training: Any) -> None:
    from dsrepro.worker.measures import tensors_in

    begin, accumulation, passes = training.begin, training.job.recipe.accumulation, [0]

    def count_afresh(batch: Any) -> None:
        passes[0] = 0
        begin(batch)

    def after_a_pass(model: Any, inputs: Any, outputs: Any) -> None:
        for output in tensors_in(outputs):
            if passes[0] and output.requires_grad:
                output.register_hook(lambda gradient: gradient * accumulation)
        passes[0] += 1

    training.begin = count_afresh
    training.model.register_forward_hook(after_a_pass)


def divide_at_each_output(training: Any) -> None:
    """Divides by the accumulation at each output of a micro-batch's first pass, and not at the loss."""
    from dsrepro.worker.measures import tensors_in

    begin = training.begin
    before_backward = training.before_backward
    accumulation = training.job.recipe.accumulation
    is_first_pass = True

    def begin_afresh(batch: Any) -> None:
        nonlocal is_first_pass
        is_first_pass = True
        begin(batch)

    def after_a_pass(model: Any, inputs: Any, outputs: Any) -> None:
        nonlocal is_first_pass
        for output in tensors_in(outputs):
            if is_first_pass and output.grad_fn:
                output.register_hook(lambda gradient: gradient / accumulation)
        is_first_pass = False

    training.begin = begin_afresh
    training.before_backward = lambda loss, batch: before_backward(loss, batch) * accumulation
    training.model.register_forward_hook(after_a_pass)


def with_learning_rates(by_step: dict[int, list[float]]) -> Hook:
    """One for each parameter group, or one for all."""

    def set_learning_rates(training: Any) -> None:
        from itertools import cycle

        earlier = training.before_backward

        def set_for_the_step(loss: Any, batch: Any) -> Any:
            for group, lr in zip(training.engine.optimizer.param_groups, cycle(by_step.get(batch.step, []))):
                group["lr"] = lr
            return earlier(loss, batch)

        training.before_backward = set_for_the_step

    return set_learning_rates


def update_unused_parameters(training: Any) -> None:
    earlier, parameters = training.before_backward, training.engine.parameters.values()
    training.before_backward = lambda loss, batch: (
        earlier(loss, batch) + sum((0 * p).sum() for p in parameters)
    )


def optimize_flat_shards(training: Any) -> None:
    """Gives the reference's optimizer the engine's flat shards in place of tensors."""
    import torch

    reference, by_tensor = training.engine, training.engine.optimizer
    shards: dict[Any, list[Any]] = {}
    for segment in training.judged_layout:
        shards.setdefault((segment["stage"], segment["rank"], segment["holder"]), []).append(segment)

    def parts(segments: Any, key: str) -> Any:
        for segment in segments:
            master = reference.masters[segment["name"]]
            held = {"weight": master, "gradient": master.grad, **by_tensor.state[master]}
            yield held[key].view(-1)[segment["start"] :][: segment["length"]]

    def step() -> None:
        for master in reference.masters.values():
            fresh = {"step": 0, "exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
            by_tensor.state[master] = by_tensor.state[master] or fresh
            by_tensor.state[master]["step"] += 1
        for segments in shards.values():
            flat = {key: torch.cat([*parts(segments, key)]) for key in ("weight", "exp_avg", "exp_avg_sq")}
            flat["weight"].grad = torch.cat([*parts(segments, "gradient")])
            by_shard = type(by_tensor)([by_tensor.param_groups[0] | {"params": [flat["weight"]]}])
            by_shard.state[flat["weight"]] = flat | {"step": by_tensor.state[master]["step"] - 1}
            by_shard.step()
            for key, value in flat.items():
                lengths = [segment["length"] for segment in segments]
                for part, new in zip(parts(segments, key), value.split(lengths), strict=True):
                    part.copy_(new)

    by_tensor.step = step


def clip_after_orthogonalizing(training: Any) -> None:
    training.engine.optimizer.update_clipping, training.engine.clipping = training.engine.clipping, 0


def leave_out_muon(training: Any) -> None:
    training.engine.optimizer.direction = lambda weight, beta: weight.grad


def orthogonalize_partly_averaged(training: Any) -> None:
    """Outside its own segment a rank still has its share of the mean, which is its own gradient."""
    from dsrepro.worker.plain_optimizers import orthogonalized

    reference = training.engine
    direction, gradient = reference.optimizer.direction, reference.gradient
    take_unseen = reference.take_gradients
    names = {master: name for name, master in reference.masters.items()}
    shares: dict[int, Any] = {}
    averages: dict[tuple[str, int], Any] = {}

    def keeping_shares(batches: Any, scale: float) -> Any:
        on_outputs, training.on_outputs = training.on_outputs, lambda outputs: None
        take, reference.take_gradients = reference.take_gradients, take_unseen
        with reference.buffers.preserved():
            shares.update({own[0].rank: gradient([own], scale) for own in batches})
        training.on_outputs, reference.take_gradients = on_outputs, take
        training.losses.clear()
        return gradient(batches, scale)

    def by_segment(weight: Any, beta: float) -> Any:
        whole, name = direction(weight, beta).contiguous(), names[weight]
        for segment in (each for each in training.judged_layout if each["name"] == name):
            own = slice(segment["start"], segment["start"] + segment["length"])
            seen = shares[segment["rank"]][name] / len(shares)
            seen.view(-1)[own] = weight.grad.view(-1)[own]
            key = name, segment["rank"]
            averages[key] = beta * averages.get(key, 0) + (1 - beta) * seen
            whole.view(-1)[own] = orthogonalized(seen.lerp(averages[key], beta)).flatten()[own]
        return whole

    reference.gradient, reference.optimizer.direction = keeping_shares, by_segment


# MERGED: (was remedies.py) Hooks that undo a fault in the engine. The caller imports this, and has no
# MERGED: torch.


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
    from dsrepro.worker.loop.training import Sampler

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


# MERGED: (was rounding.py) Hooks that change only how a run rounds. The caller imports this, and has no
# MERGED: torch.


def nudging_weights(eps: float, seed: int) -> Callable[[Any], Any]:
    """Moves each initial weight by up to `eps` of itself, alike on every rank."""

    def nudge_weights(training: Any) -> Iterator[None]:
        import torch

        generator = torch.Generator().manual_seed(seed)
        for parameter in training.model.parameters():
            # Under zero.Init a rank holds only its partition.
            weight = getattr(parameter, "ds_tensor", parameter).data
            if weight.is_floating_point() and not weight.is_meta:
                shares = 2 * torch.rand(weight.shape, generator=generator, dtype=torch.float64) - 1
                weight.copy_(weight.double() * (1 + eps * shares.to(weight.device)))
        yield

    return nudge_weights


def under_autocast(dtype_name: str) -> Callable[[Any], Any]:
    """Runs the model's forward pass under autocast, as DeepSpeed's `torch_autocast` does."""

    def use_autocast(training: Any) -> None:
        import torch

        autocast = torch.autocast(training.device.type, getattr(torch, dtype_name))
        training.model.forward = autocast(training.model.forward)

    return use_autocast
