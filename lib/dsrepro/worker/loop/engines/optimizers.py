"""Which parameter groups, optimizer and scheduler does a run ask for?

They can come from the DeepSpeed config or from the workload's own functions. The engines all build them
here, so that they agree on which one wins, and refuse the same mistakes in the same words.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dsrepro.system.errors import BadInput
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.loop.training import Training
from dsrepro.worker.models import named_parameters
from dsrepro.worker.plain_optimizers import Group, Lamb, Muon, split_for_muon


def parameter_groups(training: Training, trained: Mapping[str, Tensor]) -> list[Group]:
    """Gives the run's groups, cut down to the `trained` parameters. As in DeepSpeed, empty ones go."""
    if training.asked_groups is not None:
        groups = [_group_from_names(asked, trained) for asked in training.asked_groups]
    elif training.workload.parameter_groups:
        groups = _workloads_groups(training, trained)
    else:
        groups = [{"params": list(trained.values())}]
    return [group for group in groups if group["params"]]


def _group_from_names(asked: Group, trained: Mapping[str, Tensor]) -> Group:
    settings = {key: value for key, value in asked.items() if key != "names"}
    return settings | {"params": [trained[name] for name in asked["names"] if name in trained]}


def _workloads_groups(training: Training, trained: Mapping[str, Tensor]) -> list[Group]:
    """Calls the workload's function, and checks that each trained parameter is in exactly one group."""
    assert training.workload.parameter_groups
    given = training.workload.parameter_groups(training.model)
    if not isinstance(given, list | tuple) or not all(isinstance(g, dict) and "params" in g for g in given):
        raise BadInput('A workload\'s parameter_groups must give a list of dicts, each with "params".')

    wanted = set(trained.values())
    in_model = set(named_parameters(training.model).values())
    groups = []
    for group in given:
        members = _members_of(group)
        if not all(isinstance(member, Tensor) and member in in_model for member in members):
            raise BadInput('The "params" of a workload\'s parameter groups must be parameters of its model.')
        groups.append(group | {"params": [member for member in members if member in wanted]})

    times_listed = Counter(member for group in groups for member in group["params"])
    for name, parameter in trained.items():
        if times_listed[parameter] != 1:
            raise BadInput(
                f"{name} is in the workload's parameter groups {times_listed[parameter]} times. Put each "
                "parameter in one group, or freeze it with requires_grad_(False)."
            )
    return groups


def _members_of(group: Group) -> list[Any]:
    """torch takes one tensor, several, or the pairs of name and tensor from `named_parameters`."""
    if isinstance(group["params"], Tensor):
        return [group["params"]]
    return [member[-1] if isinstance(member, tuple) else member for member in group["params"]]


def make_optimizer(training: Training, groups: list[Group]) -> Optimizer:
    """The workload's own optimizer overrides the config's, as `deepspeed.initialize` documents."""
    recipe = training.job.recipe
    if not training.workload.optimizer:
        return _make_configs_optimizer(training, groups)
    if recipe.optimizer == "Muon":
        raise BadInput("The config asks for Muon and the workload has an optimizer of its own. Remove one.")
    optimizer = training.workload.optimizer(groups)
    if not isinstance(optimizer, Optimizer):
        raise BadInput(f"A workload's optimizer must give a torch optimizer, not {type(optimizer).__name__}.")
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise CannotJudge(f"This {type(optimizer).__name__} has no learning rate to follow. Give it one.")
    return optimizer


def _make_configs_optimizer(training: Training, groups: list[Group]) -> Optimizer:
    recipe = training.job.recipe
    if recipe.optimizer == "Muon":
        return Muon(groups_of_configs_optimizer(training, groups), **recipe.optimizer_settings)
    if recipe.optimizer == "Lamb":
        return Lamb(groups, **recipe.optimizer_settings)
    return getattr(torch.optim, recipe.optimizer)(groups, **recipe.optimizer_settings)


def groups_of_configs_optimizer(training: Training, groups: list[Group]) -> list[Group]:
    """Gives the groups that the config's optimizer ends up with. Only Muon changes them."""
    if training.job.recipe.optimizer == "Muon":
        return split_for_muon(groups, named_parameters(training.model))
    return groups


def move_to_masters(optimizer: Optimizer, masters: Mapping[Tensor, Tensor]) -> None:
    """Points an optimizer at the master weights.

    It is first made over the model's parameters, since those are all that a user's function knows.
    """
    for group in optimizer.param_groups:
        group["params"] = [masters[parameter] for parameter in group["params"] if parameter in masters]
    # Some optimizers have state before their first step, as Adagrad has its sums.
    with_state = [parameter for parameter in optimizer.state if parameter in masters]
    for parameter in with_state:
        state = optimizer.state.pop(parameter)
        optimizer.state[masters[parameter]] = {
            key: value.float() if isinstance(value, Tensor) else value for key, value in state.items()
        }


def make_workloads_scheduler(training: Training, optimizer: Optimizer) -> Any:
    """Gives None if the workload has no scheduler of its own."""
    if not training.workload.scheduler:
        return None
    scheduler = training.workload.scheduler(optimizer)
    if not hasattr(scheduler, "step") or isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise BadInput(
            "A workload's scheduler must give a torch scheduler whose step() needs no argument, not "
            f"{type(scheduler).__name__}."
        )
    return scheduler


def check_schedule(training: Training, group_count: int) -> None:
    """Refuses two schedulers at once, and a list of learning rates that does not match the groups."""
    recipe = training.job.recipe
    if recipe.scheduler and training.workload.scheduler:
        raise BadInput(
            f"The config has the scheduler {recipe.scheduler} and the workload has its own. DeepSpeed's "
            "releases differ over which one runs, so remove one."
        )
    for key, rates in recipe.scheduler_settings.items():
        if isinstance(rates, list) and len(rates) != group_count:
            raise BadInput(
                f"The config's scheduler.params.{key} lists {len(rates)} learning rates, and the number of "
                f"parameter groups is {group_count}. Give Workload(parameter_groups=...) one group for each."
            )
