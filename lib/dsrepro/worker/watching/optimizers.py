"""Several optimizers in plain PyTorch: whose weights a backward pass reaches, and who follows each."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from dsrepro.worker.watching.follower import Follower
from dsrepro.worker.watching.passes import BackwardPass, PassFollower


class Others:
    """The followers of the optimizers after the first."""

    def __init__(self) -> None:
        self.count = 0
        """This includes those whose model has been freed."""
        self.passes: dict[Follower, PassFollower] = {}
        """Each has its own, which sees no module, so that its steps do not end the first one's tracing."""
        self._called: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._reached: list[weakref.ref[Follower]] = []
        self._spent: weakref.WeakKeyDictionary[BackwardPass, weakref.ref[Follower]] = (
            weakref.WeakKeyDictionary()
        )
        """These passes reached one optimizer's weights, and another optimizer has taken its step on them."""

    def add(self, follower: Follower, passes: PassFollower) -> None:
        self.count += 1
        self.passes[follower] = passes

    def remove(self, follower: Follower) -> None:
        self.passes.pop(follower, None)

    def note_called(self, modules: list[nn.Module]) -> None:
        """A generator is called before the backward pass of its critic, and reached only by a later one."""
        self._called.update(dict.fromkeys(modules))

    def modules_of(self, optimizer: Any, sharded: Mapping[int, Any]) -> list[nn.Module]:
        return [
            module
            for module in self._called
            if holds_any(optimizer, [sharded.get(id(each), each) for each in module.parameters()])
        ]

    def before_backward(self, reached: list[Follower], passes: PassFollower) -> None:
        """`passes` are those that see the modules."""
        if not self.count:
            return
        passes.peaks.is_recomputing = bool(reached)
        for follower in reached:
            if follower in self.passes:
                self.passes[follower].scaled = passes.scaled
            if self._holds_spent_pass(follower, reached):
                # The script may have cleared the gradients without zero_grad.
                follower.zeroed_by_script()
                follower.note("keeps_others_gradient")
        self._reached = list(map(weakref.ref, reached))

    def after_update(self, updated: Follower) -> None:
        reached = [each() for each in self._reached]
        for follower in reached if updated in reached else ():
            if follower and follower.step and follower.step.backwards:
                self._spent[follower.step.backwards[-1]] = weakref.ref(updated)

    def _holds_spent_pass(self, follower: Follower, reached: list[Follower]) -> bool:
        """If the new pass reaches both optimizers too, one of them merely accumulates for longer."""
        backwards = follower.step.backwards if follower.step else []
        user = self._spent.get(backwards[-1]) if backwards else None
        return user is not None and user() not in reached


def weights_of(owner: Any) -> list[Tensor]:
    """`owner` is an optimizer or a module."""
    if isinstance(owner, nn.Module):
        return list(owner.parameters())
    return [weight for group in owner.param_groups for weight in group["params"]]


def holds_any(owner: Any, weights: Iterable[Tensor]) -> bool:
    return not set(map(id, weights_of(owner))).isdisjoint(map(id, weights))


def trained_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    weights = {id(each): each for module in modules for each in module.parameters() if each.requires_grad}
    return list(weights.values())


def reached_from(roots: list[Tensor], called: list[nn.Module]) -> list[Tensor]:
    """These are the leaves of the graph. `called` are the modules that ran since the last backward pass."""
    leaves = []
    hides_leaves = False
    todo: list[Any] = [root.grad_fn for root in roots]
    done = set()
    while todo:
        node = todo.pop()
        if node is None or node in done:
            continue
        done.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        # A function that is written in Python may run a backward pass of its own, as checkpointing does.
        hides_leaves |= isinstance(node, BackwardCFunction)
        todo += [following for following, _ in node.next_functions]
    return [*leaves, *trained_in(called)] if hides_leaves else leaves
