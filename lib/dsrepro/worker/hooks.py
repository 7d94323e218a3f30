"""With which changes to a run is a suspected cause tested?

A cause is shown both ways. Its mirror makes the reference do what the engine is suspected of, so that the
two agree. Its remedy undoes the fault in the engine, so that the difference goes. `analysis/causes` picks
these hooks. The last two here serve `experiments/switching.py`, and change only how a run rounds.

A hook is given the rank's `Training`. If it yields, the part before `yield` runs before the engine is built.
Its source is sent to the ranks and shown in reports, so each stands by itself. The caller imports this file
and has no torch, so a hook imports what it needs inside itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

Hook = Callable[[Any], Any]


# Mirrors, which run in the witness. A few that take a value also serve as remedies, given the right one.


def take_early_step(training: Any) -> None:
    """Takes an optimizer step on zero gradients before training, as some releases do while they start."""
    training.engine.step_on_zero_gradients()


def mirror_early_step(training: Any) -> None:
    """If the engine took an optimizer step on zero gradients while it started, so does the reference."""
    if training.judged_settings["optimizer steps before training"]:
        training.engine.step_on_zero_gradients()


def take_the_engines_buffers(training: Any) -> None:
    """Starts from the buffers that the engine began with, and not from those that the model's code gives."""
    training.take_judged_buffers()


def round_buffers(training: Any) -> Iterator[None]:
    """Casts the buffers to 16 bits along with the weights, as DeepSpeed does through 0.19.1."""
    for buffer in training.model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.to(training.dtype)
    yield


def read_samples(read: dict[int, list[list[int]]]) -> Hook:
    """Makes a hook that reads the given samples. For a step, they are listed by rank and then micro-batch."""

    def read_the_engines_samples(training: Any) -> None:
        usual_samples = training.engine.samples
        accumulation = training.job.recipe.accumulation

        def samples(step: int, micro: int, rank: int) -> list[int]:
            if step in read:
                return read[step][rank * accumulation + micro]
            return usual_samples(step, micro, rank)

        training.engine.samples = samples

    return read_the_engines_samples


def in_mode(is_training: bool) -> Hook:
    """Makes a hook that puts the model in training mode or in evaluation mode."""

    def set_mode(training: Any) -> None:
        training.model.train(is_training)
        training.engine.own_model().train(is_training)

    return set_mode


def weighing_losses(weights: list[list[float]], steps: list[int]) -> Hook:
    """Makes a hook that multiplies each loss by `weights[rank][micro]`, in the given steps."""

    def weigh_losses(training: Any) -> None:
        before_backward = training.before_backward

        def weighed(loss: Any, batch: Any) -> Any:
            weight = weights[batch.rank][batch.micro] if batch.step in steps else 1
            return before_backward(loss, batch) * weight

        training.before_backward = weighed

    return weigh_losses


def leave_later_passes_undivided(training: Any) -> None:
    """Undoes the division by the accumulation for each pass through the model after a micro-batch's first."""
    from dsrepro.worker.measures import tensors_in

    begin = training.begin
    accumulation = training.job.recipe.accumulation
    is_first_pass = True

    def begin_afresh(batch: Any) -> None:
        nonlocal is_first_pass
        is_first_pass = True
        begin(batch)

    def after_a_pass(model: Any, inputs: Any, outputs: Any) -> None:
        nonlocal is_first_pass
        for output in tensors_in(outputs):
            if not is_first_pass and output.requires_grad:
                output.register_hook(lambda gradient: gradient * accumulation)
        is_first_pass = False

    training.begin = begin_afresh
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
    """Makes a hook that sets a step's learning rates: one for each parameter group, or one for all."""

    def set_learning_rates(training: Any) -> None:
        from itertools import cycle

        before_backward = training.before_backward

        # This runs after the scheduler has set the step's rates, and before the update uses them.
        def set_for_the_step(loss: Any, batch: Any) -> Any:
            for group, lr in zip(training.engine.optimizer.param_groups, cycle(by_step.get(batch.step, []))):
                group["lr"] = lr
            return before_backward(loss, batch)

        training.before_backward = set_for_the_step

    return set_learning_rates


def update_unused_parameters(training: Any) -> None:
    """Gives an unused parameter a zero gradient in place of none, so that the optimizer steps it too."""
    before_backward = training.before_backward
    parameters = training.engine.parameters.values()

    def touching_every_parameter(loss: Any, batch: Any) -> Any:
        return before_backward(loss, batch) + sum((0 * parameter).sum() for parameter in parameters)

    training.before_backward = touching_every_parameter


def optimize_flat_shards(training: Any) -> None:
    """Gives the reference's optimizer the engine's flat shards in place of tensors.

    LAMB takes a norm of each tensor that it is given, so that changes its update.
    """
    import torch

    reference = training.engine
    optimizer = reference.optimizer
    segments_by_shard: dict[Any, list[Any]] = {}
    for segment in training.judged_layout:
        shard = (segment["stage"], segment["rank"], segment["holder"])
        segments_by_shard.setdefault(shard, []).append(segment)

    def views(segments: Any, key: str) -> Any:
        """Gives each segment's elements of the weights, of the gradient or of one moment."""
        for segment in segments:
            master = reference.masters[segment["name"]]
            tensors = {"weight": master, "gradient": master.grad, **optimizer.state[master]}
            yield tensors[key].view(-1)[segment["start"] :][: segment["length"]]

    def step_shard(segments: Any, earlier_steps: int) -> None:
        """Steps a flat copy with an optimizer of its own, and writes the result back into the tensors."""
        flat = {key: torch.cat([*views(segments, key)]) for key in ("weight", "exp_avg", "exp_avg_sq")}
        flat["weight"].grad = torch.cat([*views(segments, "gradient")])
        shard_optimizer = type(optimizer)([optimizer.param_groups[0] | {"params": [flat["weight"]]}])
        shard_optimizer.state[flat["weight"]] = flat | {"step": earlier_steps}
        shard_optimizer.step()
        lengths = [segment["length"] for segment in segments]
        for key, stepped in flat.items():
            for view, values in zip(views(segments, key), stepped.split(lengths), strict=True):
                view.copy_(values)

    def step() -> None:
        for master in reference.masters.values():
            state = optimizer.state[master]
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(master), exp_avg_sq=torch.zeros_like(master))
            state["step"] += 1
        for segments in segments_by_shard.values():
            step_shard(segments, earlier_steps=state["step"] - 1)  # Every tensor has the same count.

    optimizer.step = step


def clip_after_orthogonalizing(training: Any) -> None:
    """Clips Muon's orthogonalized update in place of the gradient."""
    reference = training.engine
    reference.optimizer.update_clipping = reference.clipping
    reference.clipping = 0


def leave_out_muon(training: Any) -> None:
    """Moves Muon's matrices along their plain gradient, with no momentum and no orthogonalization."""
    training.engine.optimizer.direction = lambda weight, beta: weight.grad


def orthogonalize_partly_averaged(training: Any) -> None:
    """Has each rank orthogonalize a matrix of which only its own segment has been averaged.

    Outside that segment a rank still has its share of the mean, which is its own gradient.
    """
    from dsrepro.worker.plain_optimizers import orthogonalized

    reference = training.engine
    usual_direction = reference.optimizer.direction
    usual_gradient = reference.gradient
    take_unnoted = reference.take_gradients
    name_by_master = {master: name for name, master in reference.masters.items()}
    gradient_by_rank: dict[int, Any] = {}
    momenta: dict[tuple[str, int], Any] = {}

    def keeping_each_ranks_gradient(batches: Any, scale: float) -> Any:
        # The witness must not note these extra passes, so its observers are taken off meanwhile.
        on_outputs = training.on_outputs
        take_gradients = reference.take_gradients
        training.on_outputs = lambda outputs: None
        reference.take_gradients = take_unnoted
        with reference.buffers.preserved():
            for micro_batches in batches:
                gradient_by_rank[micro_batches[0].rank] = usual_gradient([micro_batches], scale)
        training.on_outputs = on_outputs
        reference.take_gradients = take_gradients
        training.losses.clear()
        return usual_gradient(batches, scale)

    def direction_by_segment(weight: Any, beta: float) -> Any:
        direction = usual_direction(weight, beta).contiguous()
        name = name_by_master[weight]
        for segment in training.judged_layout:
            if segment["name"] != name:
                continue
            rank = segment["rank"]
            elements = slice(segment["start"], segment["start"] + segment["length"])
            seen_by_rank = gradient_by_rank[rank][name] / len(gradient_by_rank)
            seen_by_rank.view(-1)[elements] = weight.grad.view(-1)[elements]
            momenta[name, rank] = beta * momenta.get((name, rank), 0) + (1 - beta) * seen_by_rank
            nesterov = seen_by_rank.lerp(momenta[name, rank], beta)
            direction.view(-1)[elements] = orthogonalized(nesterov).flatten()[elements]
        return direction

    reference.gradient = keeping_each_ranks_gradient
    reference.optimizer.direction = direction_by_segment


# Remedies, which run in the engine's ranks.


def forget_steps_before_training(training: Any) -> None:
    """Puts the optimizer and the master weights back to where plain PyTorch starts."""
    engine = training.engine
    for state in engine.optimizer.state.values():
        for key, value in state.items():
            state[key] = value.zero_() if hasattr(value, "zero_") else 0
    model_weights = engine.module_weights()
    for shard in engine.shards():
        if shard.name in model_weights:
            initial = model_weights[shard.name].flatten()[shard.start :][: shard.length]
            shard.within(shard.holder).copy_(initial)


def restore_sampler(training: Any) -> None:
    """Gives each rank its own share of the samples, whatever a front end or another hook has set."""
    from dsrepro.worker.loop.rank_state import Sampler

    job = training.job
    size = len(training.workload.train)
    sampler = Sampler(size, job.ranks, job.recipe.micro_batch, job.recipe.accumulation, job.seed)
    training.engine.samples = sampler.samples


def keep_buffers(training: Any) -> Iterator[None]:
    """Gives the buffers back the type and the values that they had before the engine was built."""
    from torch.nn.modules.batchnorm import _BatchNorm

    kept = []
    for module in training.model.modules():
        # torch refuses fp32 running statistics beside 16-bit weights.
        if not isinstance(module, _BatchNorm):
            kept += [(module, name, buffer.clone()) for name, buffer in module.named_buffers(recurse=False)]
    yield
    for module, name, buffer in kept:
        setattr(module, name, buffer.to(training.device))


def build_buffers_again(training: Any) -> None:
    """Takes the buffers from a second copy of the model, which is built without zero.Init."""
    from dsrepro.worker.loop.training import make_workload
    from dsrepro.worker.one_process import built_for_one_process

    with built_for_one_process():
        plain_buffers = dict(make_workload(training.job, training.device).model.named_buffers())
    for name, buffer in training.model.named_buffers():
        buffer.data = plain_buffers[name].to(buffer.device)


def scaling_gradients(factors: dict[str, float], steps: list[int]) -> Hook:
    """Makes a hook that multiplies each named parameter's gradient by its factor, in the given steps."""

    def scale_gradients(training: Any) -> None:
        for name, factor in factors.items():
            training.engine.parameters[name].register_hook(
                lambda gradient, factor=factor: gradient * (factor if training.batch.step in steps else 1)
            )

    return scale_gradients


def return_copies(training: Any) -> None:
    """Makes the model return a copy of each output.

    No copy is computed from another, and the gradient is the same in exact arithmetic.
    """
    import torch
    from torch.utils._pytree import tree_map_only

    def copied(model: Any, inputs: Any, outputs: Any) -> Any:
        return tree_map_only(torch.Tensor, torch.clone, outputs)

    training.model.register_forward_hook(copied)


def clear_gradients(training: Any) -> None:
    """Drops whatever gradients are left on the model before each step."""
    train_step = training.engine.train_step

    def clear_and_step(batches: Any) -> Any:
        for parameter in training.model.parameters():
            parameter.grad = None
        return train_step(batches)

    training.engine.train_step = clear_and_step


def restore_optimizer_settings(training: Any) -> None:
    """Before each step, gives the optimizer the config's settings and the true count of updates."""
    engine = training.engine
    train_step = engine.train_step
    settings = {key: value for key, value in training.job.recipe.optimizer_settings.items() if key != "lr"}
    skipped_steps = 0

    def restore_and_step(batches: Any) -> Any:
        nonlocal skipped_steps
        for group in engine.optimizer.param_groups:
            group.update(settings)
        updates_so_far = batches[0][0].step - 1 - skipped_steps
        for state in engine.optimizer.state.values():
            if "step" in state:
                # Multiplying by 0 keeps the count's type, which may be a tensor or a number.
                state["step"] = state["step"] * 0 + updates_so_far
        outcome = train_step(batches)
        skipped_steps += outcome.skipped
        return outcome

    engine.train_step = restore_and_step


# Hooks that change only how a run rounds.


def nudging_weights(eps: float, seed: int) -> Hook:
    """Makes a hook that moves each initial weight by up to `eps` of itself, alike on every rank."""

    def nudge_weights(training: Any) -> Iterator[None]:
        import torch

        generator = torch.Generator().manual_seed(seed)
        for parameter in training.model.parameters():
            # Under zero.Init a rank holds only its partition.
            weight = getattr(parameter, "ds_tensor", parameter).data
            if weight.is_floating_point() and not weight.is_meta:
                nudges = 2 * torch.rand(weight.shape, generator=generator, dtype=torch.float64) - 1
                weight.copy_(weight.double() * (1 + eps * nudges.to(weight.device)))
        yield

    return nudge_weights


def under_autocast(dtype_name: str) -> Hook:
    """Makes a hook that runs the forward pass under autocast, as DeepSpeed's `torch_autocast` does."""

    def use_autocast(training: Any) -> None:
        import torch

        autocast = torch.autocast(training.device.type, getattr(torch, dtype_name))
        training.model.forward = autocast(training.model.forward)

    return use_autocast
