"""One optimizer step of one rank, from its first backward pass to the end of its update."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsrepro.contract.recording import MOST_TERMS, NO_GRADIENT, pack, unpack
from dsrepro.contract.units import LARGEST_NORM
from dsrepro.contract.watched import Deed, Given, Judged, Opening, Output, Quantity, Settings, Term
from dsrepro.worker.watching.passes import Pass
from dsrepro.worker.watching.reader import Reader, dense, exact_norm, floats, on_host, packed
from dsrepro.worker.watching.scaling import Scaling
from dsrepro.worker.watching.subjects import Subject

# Over so many terms in a rank, its middle micro-batches become one.
MOST_TERMS_OF_FEW_TENSORS, MOST_TERMS_OF_MANY, FEW_TENSORS = 8, 4, 64
MOST_SAMPLES = 512


@dataclass(eq=False)
class Backward:
    scaling: Scaling
    weight: float
    """Of its loss in the step's."""
    loss: Tensor | None = None
    divisor: Tensor | None = None
    hits: tuple[Tensor, Tensor] | None = None
    passes: list[Pass] = field(default_factory=list)
    sketches: list[tuple[str, Tensor]] = field(default_factory=list)
    largest: list[Tensor] = field(default_factory=list)
    dtype: torch.dtype = torch.float32
    began: float = field(default_factory=time.perf_counter)

    def add(self, reader: Reader, name: str, gradient: Tensor) -> None:
        values = dense(gradient)
        self.sketches.append((name, reader.sketch(name, values)))
        if torch.finfo(values.dtype).eps > torch.finfo(self.dtype).eps:
            self.dtype = values.dtype
        if values.dtype == torch.float16:
            self.largest += torch.aminmax(values)

    def settle(self) -> None:
        """Many small tensors on a GPU would each hold a block of its memory."""
        names, parts = [name for name, _ in self.sketches], [part for _, part in self.sketches]
        if parts and len({part.device for part in parts}) == 1:
            self.sketches = list(
                zip(names, torch.cat(parts).split([len(part) for part in parts]), strict=True)
            )


@dataclass
class OpenStep:
    number: int
    is_judged: bool
    loss_scale: float
    opening: Opening | None = None
    backwards: list[Backward] = field(default_factory=list)
    deeds: set[Deed] = field(default_factory=set)
    clipping: float = 0.0
    grad_norm: Any = None
    caught: dict[int, tuple[int, Tensor, Tensor | None, Tensor | None, float]] = field(default_factory=dict)
    """By shard: its group, norm, sketch and picks, and the factor that the optimizer will apply."""
    groups: list[Settings] = field(default_factory=list)
    """The optimizer's, as the update begins."""
    group_numbers: dict[int, int] = field(default_factory=dict)
    """By each group's identity, since ZeRO-1 and 2 show the optimizer one group at a time."""
    backward_seconds: float = 0.0
    began_update: float = 0.0

    def catch(self, subject: Subject, reader: Reader, named: dict[str, Any]) -> None:
        """Reads the gradient as it enters the optimizer, which ZeRO calls once for each group."""
        optimizer, held = subject.optimizer, dict[int, list[int]]()
        for index, shard in enumerate(reader.shards):
            held.setdefault(id(shard.holder), []).append(index)
        # Kernels can be handed the unscaling to do.
        divisor = named.get("scale") or getattr(optimizer, "grad_scale", None) or 1.0
        factor = float(named.get("grad_scale", 1.0) / divisor)
        for position, group in enumerate(optimizer.param_groups):
            number = self.group_numbers[id(group)]
            gradients = named["grads"][position] if named.get("grads") else [p.grad for p in group["params"]]
            for holder, gradient in zip(group["params"], gradients, strict=True):
                for index in held.get(id(holder), []) if gradient is not None else []:
                    shard, whole = reader.shards[index], dense(gradient)
                    own = shard.within(whole)
                    sketch = reader.sketch(shard.name, own, shard.start) if self.is_judged else None
                    picks = reader.pick(index, whole) if self.is_judged else None
                    self.caught[index] = number, exact_norm(own), sketch, picks, factor

    def norms(self, shards: int) -> np.ndarray:
        norms = np.zeros(shards)
        found = on_host([each[1] for each in self.caught.values()])
        norms[list(self.caught)] = [
            norm[0] * each[4] for norm, each in zip(found, self.caught.values(), strict=True)
        ]
        return norms

    def losses(self) -> list[float]:
        known = [each for each in self.backwards if each.loss is not None]
        values = floats([each.loss for each in known if each.loss is not None])
        return [value * each.weight for value, each in zip(values, known, strict=True)]

    def passes(self) -> list[Pass]:
        return list(dict.fromkeys(own for each in self.backwards for own in each.passes))

    def milliseconds(self, last_ended: float | None, ended: float) -> tuple[float, float, float, float]:
        began = last_ended or min([each.began for each in self.passes()] or [self.backwards[0].began])
        seconds = (
            sum(each.seconds for each in self.passes()),
            self.backward_seconds,
            ended - self.began_update,
            ended - began,
        )
        forward, backward, update, whole = (round(1000 * each, 2) for each in seconds)
        return forward, backward, update, whole

    def judged(self, subject: Subject, reader: Reader, ranks: int, position: int | None) -> Judged:
        batches = [own.batch for own in self.passes() if own.batch and own.batch.is_data]
        evenness = {each.scaling.evenness for each in self.backwards}
        coarsest = max((each.dtype for each in self.backwards), key=lambda dtype: torch.finfo(dtype).eps)
        states = [own.random_state for own in self.passes() if own.random_state]
        return {
            "opening": self.opening,
            "terms": self._terms(reader, ranks),
            "gradient_type": str(coarsest).removeprefix("torch."),
            "given": self._given(reader) if self.caught else None,
            "groups": self.groups,
            "clipping": self.clipping,
            "after": reader.state(subject.optimizer, subject.has_formula),
            "model": reader.model(subject.parameters),
            "losses": self.losses(),
            "inputs": [each for batch in batches for each in batch.inputs()],
            "samples": _few([each for batch in batches for each in batch.samples()]),
            "batch": sum(batch.size for batch in batches),
            "input_type": batches[0].type if batches else "",
            "outputs": self._outputs(subject),
            "random_state": states[0] if states else None,
            "deeds": sorted(self.deeds),
            "divisors": floats([each.divisor for each in self.backwards if each.divisor is not None]),
            "scaling": "uneven" if "uneven" in evenness else "doubtful" if "doubtful" in evenness else "even",
            "schedule_position": position,
        }

    def _terms(self, reader: Reader, ranks: int) -> list[Term]:
        excesses, count = [each.scaling.excess() for each in self.backwards], len(self.backwards)
        most = MOST_TERMS_OF_FEW_TENSORS if len(reader.grid.sizes) <= FEW_TENSORS else MOST_TERMS_OF_MANY
        pools = [[micro] for micro in range(count)]
        if count > max(3, min(most, MOST_TERMS // ranks)) and len(set(excesses[1:-1])) == 1:
            pools[1:-1] = [list(range(1, count - 1))]
        terms: list[Term] = []
        for micros in pools:
            members = [self.backwards[micro] for micro in micros]
            sketch, norms = reader.whole_sketch([part for each in members for part in each.sketches])
            largest = sum(float(np.max(np.abs(floats(each.largest)), initial=0)) for each in members)
            of_tensors = pack([norms.get(name, NO_GRADIENT) for name in reader.grid.sizes])
            terms.append(
                {
                    "micros": micros,
                    "sketch": pack(sketch),
                    "norms": of_tensors,
                    "largest": largest,
                    "excess": excesses[micros[0]],
                }
            )
        return terms

    def _given(self, reader: Reader) -> Given:
        shards, caught = reader.shards, self.caught
        parts = [(shards[index].name, own[2] * own[4]) for index, own in caught.items() if own[2] is not None]
        picks = {index: own[3].double() * own[4] for index, own in caught.items() if own[3] is not None}
        return {
            "sketch": pack(reader.whole_sketch(parts)[0]),
            "picks": packed([picks[i] if i in picks else reader.pick(i, None) for i in range(len(shards))]),
            "norms": pack(self.norms(len(shards))),
            "groups": [caught[index][0] if index in caught else -1 for index in range(len(shards))],
        }

    def _outputs(self, subject: Subject) -> dict[str, Output]:
        made = [
            each for own in self.passes() for each in own.outputs or [] if id(each[0]) in subject.module_names
        ]
        outputs: dict[str, Output] = {}
        for (module, dtype, _, by_sample), sums in zip(
            made, on_host([each[2] for each in made]), strict=True
        ):
            if earlier := outputs.get(name := subject.name_of(module)):
                sums, by_sample = sums + unpack(earlier["sums"]), by_sample and earlier["by_sample"]
            outputs[name] = {"sums": pack(sums), "dtype": dtype, "by_sample": by_sample}
        return outputs


def without_copies(judged: Judged) -> Judged:
    """For a rank whose optimizer holds what rank 0's does."""
    opening, given = judged["opening"], judged["given"]
    return judged | {
        "opening": opening and opening | {"state": {}},
        "given": given and given | {"picks": ""},
        "after": {},
    }


def first_lost(losses: list[float], gradient_is_lost: bool, judged: Judged | None) -> Quantity | None:
    if not all(map(math.isfinite, losses)):
        return "loss"
    if gradient_is_lost:
        return "gradient"
    return "update" if judged and not np.isfinite(unpack(judged["after"]["weight"])).all() else None


def is_too_large(norm: float | None) -> bool:
    return norm is not None and not norm < LARGEST_NORM


def _few(samples: list[str]) -> list[str]:
    """The least ones, which two runs with the same samples share however they deal them out."""
    return sorted(samples)[:MOST_SAMPLES]
