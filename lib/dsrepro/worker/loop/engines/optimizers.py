"""The parameter groups, optimizer and scheduler that a run asks for, in its config or in its workload."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dsrepro.contract.job import Recipe
from dsrepro.system.errors import BadInput
from dsrepro.worker import plain_optimizers
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.loop.training import Training
from dsrepro.worker.models import named_parameters
from dsrepro.worker.plain_optimizers import Lamb

Group = dict[str, Any]


def make_optimizer(recipe: Recipe, weights: Iterable[Tensor] | Iterable[Group]) -> Optimizer:
    kind = Lamb if recipe.optimizer == "Lamb" else getattr(torch.optim, recipe.optimizer)
    return kind(weights, **recipe.optimizer_settings)


def parameter_groups(training: Training, trained: Mapping[str, Tensor]) -> list[Group]:
    """Cut down to the `trained` parameters. As in DeepSpeed, a group that is left empty is dropped."""
    if training.asked_groups is not None:
        groups = [
            {key: value for key, value in asked.items() if key != "names"}
            | {"params": [trained[name] for name in asked["names"] if name in trained]}
            for asked in training.asked_groups
        ]
    elif training.workload.parameter_groups:
        groups = _of_the_workload(training, trained)
    else:
        groups = [{"params": list(trained.values())}]
    return [group for group in groups if group["params"]]


def optimizer_for(training: Training, groups: list[Group]) -> Optimizer:
    """The workload's own overrides the config's, as `deepspeed.initialize` documents."""
    recipe = training.job.recipe
    if not training.workload.optimizer:
        if recipe.optimizer == "Muon":
            return plain_optimizers.Muon(as_the_config_splits(training, groups), **recipe.optimizer_settings)
        return make_optimizer(recipe, groups)
    if recipe.optimizer == "Muon":
        raise BadInput("The config asks for Muon and the workload has an optimizer of its own. Remove one.")
    optimizer = training.workload.optimizer(groups)
    if not isinstance(optimizer, Optimizer):
        raise BadInput(f"A workload's optimizer must give a torch optimizer, not {type(optimizer).__name__}.")
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise CannotJudge(f"This {type(optimizer).__name__} has no learning rate to follow. Give it one.")
    return optimizer


def as_the_config_splits(training: Training, groups: list[Group]) -> list[Group]:
    """The groups that the config's optimizer ends up with."""
    if training.job.recipe.optimizer == "Muon":
        return plain_optimizers.split_groups(groups, named_parameters(training.model))
    return groups


def own_scheduler(training: Training, optimizer: Optimizer) -> Any:
    """The workload's, if it has one."""
    if not training.workload.scheduler:
        return None
    scheduler = training.workload.scheduler(optimizer)
    if not hasattr(scheduler, "step") or isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise BadInput(
            "A workload's scheduler must give a torch scheduler whose step() needs no argument, not "
            f"{type(scheduler).__name__}."
        )
    return scheduler


def check_schedule(training: Training, groups: int) -> None:
    recipe = training.job.recipe
    if recipe.scheduler and training.workload.scheduler:
        raise BadInput(
            f"The config has the scheduler {recipe.scheduler} and the workload has its own. DeepSpeed's "
            "releases differ over which one runs, so remove one."
        )
    for key, rates in recipe.scheduler_settings.items():
        if isinstance(rates, list) and len(rates) != groups:
            raise BadInput(
                f"The config's scheduler.params.{key} lists {len(rates)} learning rates, and the number of "
                f"parameter groups is {groups}. Give Workload(parameter_groups=...) one group for each."
            )


def move_to_masters(optimizer: Optimizer, masters: Mapping[Tensor, Tensor]) -> None:
    """An optimizer is made over the model's parameters, which is all that a user's function knows."""
    for group in optimizer.param_groups:
        group["params"] = [masters[parameter] for parameter in group["params"] if parameter in masters]
    for parameter in [each for each in optimizer.state if each in masters]:
        state = optimizer.state.pop(parameter)  # Adagrad makes its sums at once.
        optimizer.state[masters[parameter]] = {
            key: value.float() if isinstance(value, Tensor) else value for key, value in state.items()
        }


def _of_the_workload(training: Training, trained: Mapping[str, Tensor]) -> list[Group]:
    assert training.workload.parameter_groups
    given = training.workload.parameter_groups(training.model)
    if not isinstance(given, list | tuple) or not all(isinstance(g, dict) and "params" in g for g in given):
        raise BadInput('A workload\'s parameter_groups must give a list of dicts, each with "params".')
    groups, wanted, known = [], set(trained.values()), set(named_parameters(training.model).values())
    for group in given:
        members = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        members = [each[-1] if isinstance(each, tuple) else each for each in members]  # With their names.
        if not all(isinstance(member, Tensor) and member in known for member in members):
            raise BadInput('The "params" of a workload\'s parameter groups must be parameters of its model.')
        groups.append(group | {"params": [member for member in members if member in wanted]})
    times = Counter(member for group in groups for member in group["params"])
    for name, parameter in trained.items():
        if times[parameter] != 1:
            raise BadInput(
                f"{name} is in the workload's parameter groups {times[parameter]} times. Put each parameter "
                "in one group, or freeze it with requires_grad_(False)."
            )
    return groups
