"""Hooks that make the second model do as a faulty engine does. The caller imports this, and has no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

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
    from dsrepro.worker.muon import orthogonalized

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
