"""What factor the engine really puts on a backward pass, and what the loss's own graph shows.

A hook on a weight sees its gradient with the factor already in it, so it cannot tell whether that was the
promised one: the loss scale over the accumulation. One part of the factor is put on the loss. From DeepSpeed
0.18.3 another can be in hooks on the model's outputs. So the gradient is measured on its way:

    engine.backward(alias) -> seed -> loss -> ... -> our hook, the engine's hooks, our hook -> model -> weight
                                                     `--------- one Crossing ------------'

`Scaling` multiplies these along each route to a weight. The follower records the result beside the gradient.

The `read_` functions at the end look at the operators nearest to the loss, for a last division and for the
labels and accuracy of a cross-entropy.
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

# An autograd node keeps our crossings under this key of its `metadata`, by the number of the output.
_METADATA_KEY = "dsrepro"
# The cross-entropy is looked for among so many of the operators nearest to the loss.
_NEAREST_OPERATORS = 16


@dataclass(eq=False)
class Crossing:
    """A gradient on its way through the engine's hooks on one of the model's outputs."""

    is_engine_output: bool = False
    """Whether the engine returned this output, so that we have a second hook behind any of its own."""
    was_crossed: bool = False
    incoming: Tensor | None = None
    """The gradient, kept only from our first hook to our second."""
    magnitudes: Reading | None = None
    """The gradient's largest element before and after, if a hook replaced it."""
    eps: float = 0.0
    """The precision of the type that the magnitudes were measured in."""
    factor_in_loss: Reading | None = None
    """An output that is a single number is a term of the loss, and its gradient is its factor there."""


_Route = tuple[Crossing, ...]
"""The outputs that a gradient passes on one way from the loss to a weight."""


class _MeasuredRoute(NamedTuple):
    factor: float
    passes_an_output: bool
    scaling_hooks: int
    """How many of the engine's hooks on the route changed the gradient."""


def before_engines_hooks(outputs: Any, on_gradient: Callable[[Crossing], None]) -> None:
    """Hooks the outputs as the model returns them. Hooks run in the order in which they were added."""

    def enter(crossing: Crossing, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        crossing.was_crossed = True
        crossing.incoming = gradient if crossing.is_engine_output else None
        if not gradient.ndim and gradient.is_floating_point():
            crossing.factor_in_loss = Reading.of(gradient)
        on_gradient(crossing)

    for output, crossings in _outputs_with_crossings(outputs):
        if output.output_nr not in crossings:
            crossing = Crossing()
            crossings[output.output_nr] = crossing
            output.register_hook(unserializable_hook(partial(enter, crossing)))


def after_engines_hooks(outputs: Any) -> None:
    """Hooks the outputs again as the engine returns them. A hook that the script adds comes later."""

    def leave(crossing: Crossing, gradient: Tensor | None) -> None:
        incoming = crossing.incoming
        crossing.incoming = None
        if incoming is not None and gradient is not None and gradient is not incoming:
            crossing.magnitudes = Reading([_largest(incoming), _largest(gradient)])
            crossing.eps = torch.finfo(incoming.dtype).eps

    for output, crossings in _outputs_with_crossings(outputs):
        crossing = crossings.get(output.output_nr)
        if crossing and not crossing.is_engine_output:
            crossing.is_engine_output = True
            output.register_hook(unserializable_hook(partial(leave, crossing)))


def _outputs_with_crossings(outputs: Any) -> Iterator[tuple[Tensor, dict[int, Crossing]]]:
    """The crossings are kept on the graph's own nodes, so that they are freed with it."""
    for output in tensors_in(outputs):
        node: Any = output.grad_fn
        if node and is_plain(output):
            yield output, node.metadata.setdefault(_METADATA_KEY, {})


def _largest(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradient.detach(), math.inf)


@dataclass
class Scaling:
    """The factors on one backward pass. They may be asked for only once the step has ended."""

    share: float
    """The weight of this pass's loss in the step's. Apart from a loss scale, this is the promised factor."""
    applies_loss_scale: bool
    """Whether the engine is to put the loss scale on it too, as `engine.backward` does."""
    seed: Reading | None = None
    """The gradient that arrived at the loss, which is the factor that the engine put on the loss."""
    crossings: list[Crossing] = field(default_factory=list)
    routes: list[_Route] = field(default_factory=list)
    factors_of_terms: list[Reading] = field(default_factory=list)
    # These are the precisions of the coarsest types that the factors were measured in.
    seed_eps: float = 0.0
    hooks_eps: float = 0.0

    def alias(self, loss: Tensor) -> Tensor:
        """A view of the loss to hand to the engine. Its gradient is seen before the loss's hooks."""
        alias = loss.view_as(loss)
        alias.register_hook(self._note_seed)
        return alias

    def _note_seed(self, gradient: Tensor) -> None:
        self.seed = Reading.of(gradient)
        self.seed_eps = torch.finfo(gradient.dtype).eps

    def end(self, roots: list[Tensor]) -> None:
        """Finds the routes while the graph is still there. It is walked if a hook replaced a gradient."""
        replaced = [crossing for crossing in self.crossings if crossing.magnitudes]
        self.factors_of_terms = [
            crossing.factor_in_loss for crossing in self.crossings if crossing.factor_in_loss
        ]
        self.crossings = []
        if replaced and roots:
            self.routes = list(set(_routes_to_weights(roots)))
            self.hooks_eps = max(crossing.eps for crossing in replaced)

    def excess(self, loss_scale: float) -> float:
        """The measured factor over the promised one. It is 1 within rounding, and where it cannot be told."""
        routes = self._measure_routes()
        on_loss = self.seed.number() if self.seed else 1.0
        in_hooks = routes[0].factor if routes else 1.0
        promised = self.share * loss_scale if self.applies_loss_scale else self.share
        excess = on_loss * in_hooks / promised
        eps = max(self.seed_eps, self.hooks_eps if routes else 0.0)
        if not 0 < excess < math.inf or abs(excess - 1) <= 2 * eps:
            return 1.0
        return excess

    def evenness(self) -> Evenness:
        """Whether the engine's hooks gave every part of the loss the same factor, and only once."""
        routes = self._measure_routes()
        if not routes:
            return "even"
        first = routes[0]
        for route in routes:
            if not math.isclose(route.factor, first.factor, rel_tol=4 * self.hooks_eps):
                # A term that reads the weights themselves is often multiplied by zero, and then does no harm.
                return "uneven" if route.passes_an_output else "doubtful"
        return "nested" if first.scaling_hooks > 1 else "even"

    def has_void_term(self) -> bool:
        """Whether a single number that the model gave, such as an auxiliary loss, was multiplied by zero."""
        return any(factor.number() == 0 for factor in self.factors_of_terms)

    def _measure_routes(self) -> list[_MeasuredRoute]:
        """Those that pass an output come first, and the very first stands for the whole pass."""
        measured = []
        for route in self.routes:
            magnitudes = [crossing.magnitudes.values().tolist() for crossing in route if crossing.magnitudes]
            # A gradient that is zero or not finite shows no factor, so its routes are left out.
            if all(0 < before < math.inf for before, _ in magnitudes):
                factor = math.prod(after / before for before, after in magnitudes)
                scaling_hooks = sum(after != before for before, after in magnitudes)
                measured.append(_MeasuredRoute(factor, bool(route), scaling_hooks))
        return sorted(
            measured, key=lambda route: (not route.passes_an_output, route.factor, -route.scaling_hooks)
        )


def _routes_to_weights(roots: list[Tensor]) -> Iterator[_Route]:
    # Outputs whose gradient no hook replaced are all alike. One stands for all, so that few routes differ.
    unchanged = Crossing()
    to_visit: list[tuple[Any, int, _Route]] = [(root.grad_fn, root.output_nr, ()) for root in roots]
    visited = set()
    while to_visit:
        state = to_visit.pop()
        node, output_number, route = state
        if node is None or state in visited:
            continue
        visited.add(state)
        if crossing := node.metadata.get(_METADATA_KEY, {}).get(output_number):
            if not crossing.was_crossed:
                continue
            if crossing.magnitudes:
                route = (*route, crossing)
            elif not route:
                route = (unchanged,)
        if hasattr(node, "variable"):  # This is a leaf's AccumulateGrad.
            yield route
        to_visit += [(following, number, route) for following, number in node.next_functions]


class Scores(NamedTuple):
    """The values of a reading that `read_scores` made."""

    hits: float
    """How many labels were the likeliest class."""
    labels: float
    """How many labels were not ignored."""
    cross_entropy: float = 0.0
    """The sum over those labels, if it was asked for."""


def read_scores(loss: Tensor, with_cross_entropy: bool) -> Reading | None:
    """Reads the `Scores` of the cross-entropy that the loss was made from, if there is one."""
    node = _nearest_nll_loss(loss)
    log_probabilities = _saved_tensor(node, "self")
    labels = _saved_tensor(node, "target")
    if log_probabilities is None or labels is None or log_probabilities.ndim < 2:
        return None
    # torch gives a negative `ignore_index` back without its sign, as a number too large for the labels' type.
    ignore_index = min(node._saved_ignore_index, torch.iinfo(labels.dtype).max)
    counted = (labels >= 0) & (labels != ignore_index)
    hits = (log_probabilities.max(1).indices == labels) & counted
    sums = [hits.sum(), counted.sum()]
    if with_cross_entropy:
        at_labels = log_probabilities.gather(1, labels.long().where(counted, 0).unsqueeze(1)).squeeze(1)
        sums.append(-at_labels.float().where(counted, 0).sum())
    return Reading(sums)


def read_labels(loss: Tensor) -> Reading | None:
    """Reads the labels of that cross-entropy, if it has one for each row."""
    labels = _saved_tensor(_nearest_nll_loss(loss), "target")
    return Reading([labels]) if labels is not None and labels.ndim == 1 else None


def read_divisor(loss: Tensor) -> Reading | None:
    """Reads the number that the loss was last divided by, as in `loss / accumulation`."""
    node = loss.grad_fn
    divisor = _saved_tensor(node, "other") if node and node.name() == "DivBackward0" else None
    return Reading.of(divisor) if divisor is not None and divisor.numel() == 1 else None


def _nearest_nll_loss(loss: Tensor) -> Any:
    """A cross-entropy is a log-softmax and an NLL loss, whose node has saved the labels."""
    to_visit = deque([loss.grad_fn])
    for _ in range(_NEAREST_OPERATORS):
        node = to_visit.popleft() if to_visit else None
        if not node:
            continue
        if node.name().startswith("NllLoss"):
            return node
        to_visit.extend(following for following, _ in node.next_functions)
    return None


def _saved_tensor(node: Any, name: str) -> Tensor | None:
    # Reading a tensor that a hook has packed away would run a checkpoint or a transfer again.
    raw = getattr(node, f"_raw_saved_{name}", None)
    if getattr(raw, "unpack_hook", True) is not None:
        return None
    try:
        saved = getattr(node, f"_saved_{name}")
    except RuntimeError:  # It was freed or overwritten, which the script's own backward pass will say.
        return None
    return saved.detach() if isinstance(saved, Tensor) and is_plain(saved) else None
