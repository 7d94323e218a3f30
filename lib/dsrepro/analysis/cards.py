"""Whether a predicted run fits a GPU: what the card really holds, and what it needs beside the tensors."""

from dataclasses import dataclass

from dsrepro.config import keys
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.memory import GIB
from dsrepro.values.memory import Memory
from dsrepro.values.run import Run

# The margin is the reason to trust `fits`. It is set so that it covers all of data/gpu_readings.json.
RESERVE = 0.4
"""The share of the tensors that the allocator's reserve and kernels' workspaces add."""
CONTEXT = 2 * GIB
"""CUDA's context and NCCL's buffers."""
MOST_FOR_SHARDED_WEIGHTS = 16 * GIB
"""No reading is of a model with larger weights, so this part of the margin stops growing here."""

# By the GB in a card's name, the least GiB that public out-of-memory messages give for such a card, and a
# bound on the most. Error correction and the driver take the difference.
_GIB_BY_NAME = {
    16: (14.56, 16.0),  # The least is a T4's.
    24: (21.96, 24.0),  # The least is an L4's.
    32: (31.36, 32.0),
    40: (39.38, 39.6),
    48: (44.34, 48.0),  # The least is an L40S's or an A40's.
    80: (79.1, 79.7),
    96: (94.97, 96.0),
    141: (139.72, 140.4),
    180: (178.35, 179.1),
}
# Every card above holds more than this share of its name.
_LEAST_SHARE = 0.9


@dataclass(frozen=True)
class Card:
    """A GPU's memory. Cards that are sold under one name differ, so it is a range."""

    least_gib: float
    most_gib: float
    words: str

    @classmethod
    def of_capacity(cls, gib: float) -> "Card":
        """For a size that was read from the card itself."""
        return cls(gib, gib, f"{gib:g} GiB")

    @classmethod
    def from_gpu_gb(cls, gpu_gb: float) -> "Card":
        """A whole number is a card's name. No card is named by a fraction, so that is its capacity."""
        if gpu_gb != int(gpu_gb):
            return cls.of_capacity(gpu_gb)
        least, most = _GIB_BY_NAME.get(int(gpu_gb), (_LEAST_SHARE * gpu_gb, gpu_gb))
        return cls(least, most, f"a card of {gpu_gb:g} GB ({least:.1f} to {most:.1f} GiB)")


@dataclass(frozen=True)
class Need:
    """What a run asks of a card, in bytes."""

    tensors: int
    """Rank 0's peak, which is the least that the run needs."""
    more_on_others: int = 0
    sharded_weights: int = 0
    """The whole model's weights, if each rank keeps only a part of them."""

    @property
    def with_margin(self) -> int:
        # With sharded weights, real GPUs read higher by about one more copy of the model. A script may load
        # it whole before it is partitioned, and the allocator keeps the blocks of layers that were gathered.
        copy_of_weights = min(self.sharded_weights, MOST_FOR_SHARDED_WEIGHTS)
        with_reserve = (self.tensors + self.more_on_others) * (1 + RESERVE)
        return int(with_reserve + CONTEXT + copy_of_weights)

    def verdict_on(self, card: Card) -> str:
        """`fits` must hold for the smallest card of that name, and `does_not_fit` for the roomiest."""
        if self.tensors > card.most_gib * GIB:
            return "does_not_fit"
        if self.with_margin > card.least_gib * GIB:
            return "may_fit"
        return "fits"


def need_of(memory: Memory, run: Run) -> Need:
    return Need(memory.device_peak, more_on_the_last_rank(memory, run), _sharded_weights(memory, run))


def more_on_the_last_rank(memory: Memory, run: Run) -> int:
    """At most. ZeRO-2 makes room for all of a rank's gradients at the first, early on the last rank."""
    if _zero_stage(run) != 2 or run.ranks == 1:
        return 0
    gradients = _in_working_precision(memory.kinds("step")["master weights"], run)
    still_to_come = gradients - memory.kinds("backward")["gradients"]
    return max(0, int(memory.phases["device_peak"]["backward"]) + still_to_come - memory.device_peak)


def _sharded_weights(memory: Memory, run: Run) -> int:
    if _zero_stage(run) != 3 and not run.abilities.shards_weights:
        return 0
    # Nothing is gathered during the optimizer's step, so the rank then holds its own part alone.
    on_device = memory.kinds("step", "device")
    on_host = memory.kinds("step", "host")
    weights = on_device["weights"] + on_host["weights"]
    # FSDP2 keeps its part only as master weights.
    master_weights = on_device["master weights"] + on_host["master weights"]
    return run.ranks * max(weights, _in_working_precision(master_weights, run))


def _zero_stage(run: Run) -> int:
    if not run.abilities.deepspeed:
        return 0
    return keys.lookup(run.full_config(), "zero_optimization.stage") or 0


def _in_working_precision(fp32_bytes: int, run: Run) -> int:
    recipe = read_recipe(run.full_config(), run.ranks)[0]
    return fp32_bytes if recipe.precision == "fp32" else fp32_bytes // 2
