"""Which optimizer a backward pass is for, when a plain PyTorch script has several, as a GAN does.

The watcher walks the loss's graph with `weights_reached`, and hands the pass to the follower of each
optimizer that holds one of those weights. The first optimizer's follower is the watcher's own.
`OtherOptimizers` keeps the rest, and notices a gradient that is left over from another's backward pass.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from dsrepro.worker.watching.follower import Follower
from dsrepro.worker.watching.passes import BackwardPass, PassFollower


class OtherOptimizers:
    """The followers of the optimizers after the first."""

    def __init__(self) -> None:
        self.count = 0
        """How many have been added, with those whose model has been freed since."""
        self.followers: dict[Follower, PassFollower] = {}
        """Each has a `PassFollower` that sees no module, so its steps do not end the first one's tracing."""
        self._called: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._last_reached: list[weakref.ref[Follower]] = []
        self._stepped_on_by: weakref.WeakKeyDictionary[BackwardPass, weakref.ref[Follower]] = (
            weakref.WeakKeyDictionary()
        )
        """For a pass that is still in one optimizer's gradient, the other that has taken its step on it."""

    def add(self, follower: Follower, passes: PassFollower) -> None:
        self.count += 1
        self.followers[follower] = passes

    def remove(self, follower: Follower) -> None:
        self.followers.pop(follower, None)

    def note_called(self, modules: list[nn.Module]) -> None:
        """A generator is called before its critic's backward pass, and is only reached by a later one."""
        self._called.update(dict.fromkeys(modules))

    def modules_of(self, optimizer: Any, sharded: Mapping[int, Any]) -> list[nn.Module]:
        """The modules that have been called so far, and that have a weight in this optimizer."""
        modules = []
        for module in self._called:
            weights = [sharded.get(id(weight), weight) for weight in module.parameters()]
            if holds_any(optimizer, weights):
                modules.append(module)
        return modules

    def before_backward(self, reached: list[Follower], passes: PassFollower) -> None:
        """Prepares the followers that a backward pass will reach. `passes` is what sees the modules."""
        if not self.count:
            return
        passes.peaks.is_recomputing = bool(reached)
        for follower in reached:
            if follower in self.followers:
                self.followers[follower].scaled_loss = passes.scaled_loss
            if self._has_leftover_gradient(follower, reached):
                # The script may have cleared the gradients without `zero_grad`. If so, this empties the
                # step, and the note is not taken.
                follower.note_zero_grad()
                follower.note_action("keeps_others_gradient")
        self._last_reached = list(map(weakref.ref, reached))

    def after_update(self, updated: Follower) -> None:
        """Remembers that the last backward pass was for `updated`, in each other follower that it reached."""
        reached = [reference() for reference in self._last_reached]
        if updated not in reached:
            return
        for follower in reached:
            if follower and follower.step and follower.step.backwards:
                self._stepped_on_by[follower.step.backwards[-1]] = weakref.ref(updated)

    def _has_leftover_gradient(self, follower: Follower, reached: list[Follower]) -> bool:
        if not (follower.step and follower.step.backwards):
            return False
        other = self._stepped_on_by.get(follower.step.backwards[-1])
        # If the new pass reaches both optimizers again, one of them merely accumulates for longer.
        return other is not None and other() not in reached


def weights_reached(roots: list[Tensor], called: list[nn.Module]) -> list[Tensor]:
    """The leaves of the graph under `roots`. `called` are the modules run since the last backward pass."""
    leaves = []
    may_hide_leaves = False
    to_visit: list[Any] = [root.grad_fn for root in roots]
    visited = set()
    while to_visit:
        node = to_visit.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        if hasattr(node, "variable"):  # This is a leaf's AccumulateGrad.
            leaves.append(node.variable)
        # A function that is written in Python may run a backward pass of its own, as checkpointing does.
        may_hide_leaves |= isinstance(node, BackwardCFunction)
        to_visit += [following for following, _ in node.next_functions]
    return [*leaves, *trainable_weights(called)] if may_hide_leaves else leaves


def weights_of(owner: Any) -> list[Tensor]:
    """All weights of an optimizer or of a module."""
    if isinstance(owner, nn.Module):
        return list(owner.parameters())
    return [weight for group in owner.param_groups for weight in group["params"]]


def holds_any(owner: Any, weights: Iterable[Tensor]) -> bool:
    """Whether an optimizer or a module has any of these very tensors."""
    return not set(map(id, weights_of(owner))).isdisjoint(map(id, weights))


def trainable_weights(modules: Iterable[nn.Module]) -> list[Tensor]:
    """A weight that several of the modules share is listed once."""
    weights: dict[int, Tensor] = {}
    for module in modules:
        weights |= {id(weight): weight for weight in module.parameters() if weight.requires_grad}
    return list(weights.values())
