"""Measures the factor that an engine puts on a backward pass, which no tap on a weight can see.

One part is on the loss. From 0.18.3 another can be in hooks on the model's outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dsrepro.contract.recording import Evenness
from dsrepro.worker.measures import is_plain, tensors_in

_KEY = "dsrepro"


class Path(NamedTuple):
    """One way from the loss to a weight."""

    factor: float
    passes_an_output: bool
    hooks: int
    """So many of the engine's hooks on it changed the gradient."""


@dataclass
class Crossing:
    """A gradient on its way through the engine's hooks on one output."""

    is_the_engines: bool = False
    entered: Tensor | None = None
    sizes: tuple[Tensor, Tensor] | None = None
    """Before and after, if a hook replaced it."""
    was_crossed: bool = False


def before_engines_hooks(outputs: Any, on_gradient: Callable[[Crossing], None]) -> None:
    """A tensor's hooks run in the order in which they were added, so a script's own come after ours."""

    def enter(crossing: Crossing, gradient: Tensor | None) -> None:
        if gradient is not None:
            crossing.was_crossed, crossing.entered = True, gradient if crossing.is_the_engines else None
            on_gradient(crossing)

    for output, crossings in _with_crossings(outputs):
        if output.output_nr not in crossings:
            crossings[output.output_nr] = crossing = Crossing()
            output.register_hook(unserializable_hook(partial(enter, crossing)))


def after_engines_hooks(outputs: Any) -> None:
    def leave(crossing: Crossing, gradient: Tensor | None) -> None:
        entered, crossing.entered = crossing.entered, None
        if entered is not None and gradient is not None and gradient is not entered:
            crossing.sizes = _largest(entered), _largest(gradient)

    for output, crossings in _with_crossings(outputs):
        if (crossing := crossings.get(output.output_nr)) and not crossing.is_the_engines:
            crossing.is_the_engines = True
            output.register_hook(unserializable_hook(partial(leave, crossing)))


def _with_crossings(outputs: Any) -> Iterator[tuple[Tensor, dict[int, Crossing]]]:
    """They are kept on the graph's own nodes, and go with it."""
    for output in tensors_in(outputs):
        node: Any = output.grad_fn
        if node and is_plain(output):
            yield output, node.metadata.setdefault(_KEY, {})


@dataclass
class Scaling:
    """Of one backward pass."""

    promised: float
    """The factor on what the script handed over."""
    seed: Tensor | None = None
    crossings: list[Crossing] = field(default_factory=list)
    through_outputs: float = 1.0
    evenness: Evenness = "even"
    eps: float = 0.0
    """Of the coarsest type that a factor was measured in."""

    def alias(self, loss: Tensor) -> Tensor:
        """The same loss, whose gradient is seen before any hook on the loss itself."""
        alias = loss.view_as(loss)
        alias.register_hook(lambda gradient: setattr(self, "seed", gradient.detach()))
        return alias

    def end(self, roots: list[Tensor]) -> None:
        """While the graph is there. Only a hook that replaced a gradient makes this walk it, or wait."""
        hooked = [each.sizes[0] for each in self.crossings if each.sizes]
        self.crossings = []
        paths = sorted(
            _paths(roots if hooked else []), key=lambda each: (not each.passes_an_output, each.factor)
        )
        if not paths:
            return
        self.eps = max(torch.finfo(each.dtype).eps for each in hooked)
        self.through_outputs = paths[0].factor
        unlike = [
            each for each in paths if not math.isclose(each.factor, paths[0].factor, rel_tol=4 * self.eps)
        ]
        if unlike:
            # A term that reads the weights themselves is often multiplied by zero, and then does no harm.
            self.evenness = "uneven" if unlike[0].passes_an_output else "doubtful"
        elif paths[0].hooks > 1:
            self.evenness = "nested"

    def excess(self) -> float:
        seed, eps = 1.0, self.eps
        if self.seed is not None:
            seed, eps = float(self.seed), max(eps, torch.finfo(self.seed.dtype).eps)
        excess = seed * self.through_outputs / self.promised
        return 1.0 if not 0 < excess < math.inf or abs(excess - 1) <= 2 * eps else excess


def _paths(roots: list[Tensor]) -> Iterator[Path]:
    todo: list[tuple[Any, int, Path]] = [
        (each.grad_fn, each.output_nr, Path(1.0, False, 0)) for each in roots
    ]
    done = set()
    while todo:
        state = todo.pop()
        node, number, path = state
        if node is None or state in done:
            continue
        done.add(state)
        crossing = node.metadata.get(_KEY, {}).get(number)
        if crossing:
            before, after = map(float, crossing.sizes or (1, 1))
            if not crossing.was_crossed or not 0 < before < math.inf:
                continue
            path = Path(path.factor * after / before, True, path.hooks + (after != before))
        if hasattr(node, "variable"):
            yield path
        todo += [(following, place, path) for following, place in node.next_functions]


def _largest(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradient.detach(), math.inf)
