"""Measures the factor that an engine puts on a backward pass, which no tap on a weight can see.

One part is on the loss. From 0.18.3 another can be in hooks on the model's outputs.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dsrepro.contract.recording import Evenness
from dsrepro.worker.measures import is_plain, tensors_in
from dsrepro.worker.transfers import Reading

# MERGED: (was scaling.py) Measures the factor that an engine puts on a backward pass, which no tap on a
# MERGED: weight can see.  One part is on the loss. From 0.18.3 another can be in hooks on the model's
# MERGED: outputs.


_KEY = "dsrepro"


class Path(NamedTuple):
    """One way from the loss to a weight."""

    factor: float
    passes_an_output: bool
    hooks: int
    """So many of the engine's hooks on it changed the gradient."""


@dataclass(eq=False)
class Crossing:
    """A gradient on its way through the engine's hooks on one output."""

    is_the_engines: bool = False
    entered: Tensor | None = None
    sizes: Reading | None = None
    """Before and after, if a hook replaced it."""
    eps: float = 0.0
    """Of the type that those were measured in."""
    was_crossed: bool = False
    factor: Reading | None = None
    """An output that is a single number is a term of the loss, and its gradient is its factor there."""


def before_engines_hooks(outputs: Any, on_gradient: Callable[[Crossing], None]) -> None:
    """A tensor's hooks run in the order in which they were added, so a script's own come after ours."""

    def enter(crossing: Crossing, gradient: Tensor | None) -> None:
        if gradient is not None:
            crossing.was_crossed, crossing.entered = True, gradient if crossing.is_the_engines else None
            if not gradient.ndim and gradient.is_floating_point():
                crossing.factor = Reading.of(gradient)
            on_gradient(crossing)

    for output, crossings in _with_crossings(outputs):
        if output.output_nr not in crossings:
            crossings[output.output_nr] = crossing = Crossing()
            output.register_hook(unserializable_hook(partial(enter, crossing)))


def after_engines_hooks(outputs: Any) -> None:
    def leave(crossing: Crossing, gradient: Tensor | None) -> None:
        entered, crossing.entered = crossing.entered, None
        if entered is not None and gradient is not None and gradient is not entered:
            crossing.sizes = Reading([_largest(entered), _largest(gradient)])
            crossing.eps = torch.finfo(entered.dtype).eps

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

    share: float
    """Its loss's weight in the step's, which is the factor that is promised apart from a loss scale."""
    is_scaled: bool
    """Whether the engine is to put the loss scale on it too."""
    seed: Reading | None = None
    crossings: list[Crossing] = field(default_factory=list)
    routes: list[tuple[Crossing, ...]] = field(default_factory=list)
    """For each way from the loss to a weight, these are the outputs that it passes."""
    factors_of_terms: list[Reading] = field(default_factory=list)
    seeds_eps: float = 0.0
    hooks_eps: float = 0.0
    """These are of the coarsest types that the factors were measured in."""

    def alias(self, loss: Tensor) -> Tensor:
        """The same loss, whose gradient is seen before any hook on the loss itself."""
        alias = loss.view_as(loss)
        alias.register_hook(self._note_seed)
        return alias

    def end(self, roots: list[Tensor]) -> None:
        """While the graph is there. Only a hook that replaced a gradient makes this walk it."""
        hooked = [each for each in self.crossings if each.sizes]
        self.factors_of_terms = [each.factor for each in self.crossings if each.factor]
        self.crossings = []
        if hooked and roots:
            self.routes = list(set(_routes(roots)))
            self.hooks_eps = max(each.eps for each in hooked)

    def has_void_term(self) -> bool:
        return any(each.number() == 0 for each in self.factors_of_terms)

    def evenness(self) -> Evenness:
        paths = self._paths()
        unlike = [
            each
            for each in paths
            if not math.isclose(each.factor, paths[0].factor, rel_tol=4 * self.hooks_eps)
        ]
        if unlike:
            # A term that reads the weights themselves is often multiplied by zero, and then does no harm.
            return "uneven" if unlike[0].passes_an_output else "doubtful"
        return "nested" if paths and paths[0].hooks > 1 else "even"

    def excess(self, loss_scale: float) -> float:
        paths = self._paths()
        seed = self.seed.number() if self.seed else 1.0
        promised = self.share * loss_scale if self.is_scaled else self.share
        excess = seed * (paths[0].factor if paths else 1.0) / promised
        eps = max(self.seeds_eps, self.hooks_eps if paths else 0.0)
        return 1.0 if not 0 < excess < math.inf or abs(excess - 1) <= 2 * eps else excess

    def _note_seed(self, gradient: Tensor) -> None:
        self.seed = Reading.of(gradient)
        self.seeds_eps = torch.finfo(gradient.dtype).eps

    def _paths(self) -> list[Path]:
        """A gradient that is zero or not finite shows no factor, so its routes are left out."""
        paths = []
        for route in self.routes:
            sizes = [each.sizes.values().tolist() for each in route if each.sizes]
            if all(0 < before < math.inf for before, _ in sizes):
                factor = math.prod(after / before for before, after in sizes)
                paths.append(Path(factor, bool(route), sum(after != before for before, after in sizes)))
        return sorted(paths, key=lambda each: (not each.passes_an_output, each.factor, -each.hooks))


def _routes(roots: list[Tensor]) -> Iterator[tuple[Crossing, ...]]:
    """Outputs whose gradient no hook replaced are alike, so one stands for all, and few routes differ."""
    todo: list[tuple[Any, int, tuple[Crossing, ...]]] = [(each.grad_fn, each.output_nr, ()) for each in roots]
    unchanged = Crossing()
    done = set()
    while todo:
        state = todo.pop()
        node, number, route = state
        if node is None or state in done:
            continue
        done.add(state)
        crossing = node.metadata.get(_KEY, {}).get(number)
        if crossing and not crossing.was_crossed:
            continue
        if crossing:
            route = (*route, crossing) if crossing.sizes else route or (unchanged,)
        if hasattr(node, "variable"):
            yield route
        todo += [(following, place, route) for following, place in node.next_functions]


def _largest(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradient.detach(), math.inf)


# MERGED: (was losses.py) What a loss's own graph shows: a last division, and how many labels a cross-
# MERGED: entropy got right.


# The cross-entropy is looked for among so many of the operators nearest to the loss.
NEAREST = 16


def divisor_of(loss: Tensor) -> Reading | None:
    node = loss.grad_fn
    divisor = _saved(node, "other") if node and node.name() == "DivBackward0" else None
    return Reading.of(divisor) if divisor is not None and divisor.numel() == 1 else None


def labels_of(loss: Tensor) -> Reading | None:
    labels = _saved(_nearest_likelihood(loss), "target")
    return Reading([labels]) if labels is not None and labels.ndim == 1 else None


def scores_of(loss: Tensor, with_cross_entropy: bool) -> Reading | None:
    """These are the labels that are the likeliest class, all labels, and if asked their cross-entropy."""
    node = _nearest_likelihood(loss)
    log_chances = _saved(node, "self")
    labels = _saved(node, "target")
    if log_chances is None or labels is None or log_chances.ndim < 2:
        return None
    # An ignored label is no class, so it is never hit. torch gives its number back without a sign.
    counted = (labels >= 0) & (labels != min(node._saved_ignore_index, torch.iinfo(labels.dtype).max))
    hits = (log_chances.max(1).indices == labels) & counted
    sums = [hits.sum(), counted.sum()]
    if with_cross_entropy:
        of_labels = log_chances.gather(1, labels.long().where(counted, 0).unsqueeze(1)).squeeze(1)
        sums.append(-of_labels.float().where(counted, 0).sum())
    return Reading(sums)


def _nearest_likelihood(loss: Tensor) -> Any:
    todo = deque([loss.grad_fn])
    for _ in range(NEAREST):
        node = todo.popleft() if todo else None
        if node and node.name().startswith("NllLoss"):
            return node
        todo += [following for following, _ in node.next_functions] if node else []
    return None


def _saved(node: Any, name: str) -> Tensor | None:
    """Not one that is packed away, as reading that would run a checkpoint or a transfer again."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", True) is not None:
        return None
    try:
        saved = getattr(node, f"_saved_{name}")
    except RuntimeError:  # It was freed or overwritten, which the script's own backward pass will say.
        return None
    return saved.detach() if isinstance(saved, Tensor) and is_plain(saved) else None
