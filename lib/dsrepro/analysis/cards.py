"""Does a predicted run fit a GPU?

Both sides of that question are ranges. A `Card` holds less than its name says, and cards of one name differ.
A run's `Need` is its predicted tensors, plus what a CPU cannot see: CUDA's context, NCCL's buffers and the
allocator's reserve. `Need.verdict_on` promises something only where the ranges do not overlap:

    card's memory:   does_not_fit   |        may_fit        |   fits
                               Need.least           Need.with_margin
"""

from dataclasses import dataclass, replace

from dsrepro.config import keys
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.cards import CARD_NAMES, MODELS, CardModel, Mention, mentions, models_called
from dsrepro.contract.memory import GIB
from dsrepro.system.errors import BadInput, unknown
from dsrepro.values.memory import Memory
from dsrepro.values.run import Run

# The margin is the reason to trust `fits`. It was set to cover the earlier of data/gpu_readings.json.
RESERVE = 0.4
"""The share of the tensors that is allowed for the allocator's reserve and for kernels' workspaces."""
MOST_FOR_SHARDED_WEIGHTS = 16 * GIB
"""No reading that set the margin is of a model with larger weights, so that part stops growing here."""
# Neither CUDA's context nor NCCL's buffers go through torch's allocator. A single rank needs no such buffers.
LEAST_CONTEXT = GIB // 4
MOST_CONTEXT = GIB
LEAST_FOR_NCCL = 500_000_000
MOST_FOR_NCCL = 1_600_000_000
# Every known card holds more than this share of its name.
_LEAST_SHARE = 0.9


@dataclass(frozen=True)
class Card:
    """A GPU's memory. Cards that are sold under one name differ, so it is a range."""

    least_gib: float
    most_gib: float
    words: str
    """How a sentence names it."""
    has_flash: bool | None = True
    """Whether it runs flash attention. None if only its size is known, and some cards of that size do not."""

    @classmethod
    def named(cls, gpu: object) -> "Card":
        """Takes what `--gpu` is given: a name such as "A100-40GB", or a size such as 40 or "40GB"."""
        if isinstance(gpu, bool) or not isinstance(gpu, str | int | float):
            raise BadInput(f"gpu is a card's name, such as 'A100-40GB', or its size, not {gpu!r:.80}.")
        text = str(gpu).strip()[:200]
        named_cards = {mention for mention, _ in mentions(text)}
        if len(named_cards) > 1:
            raise BadInput(f"gpu names {len(named_cards)} cards. Give the smallest, or ask for each in turn.")
        if named_cards:
            return cls.mentioned(named_cards.pop())
        try:
            size = float(text.upper().removesuffix("B").removesuffix("I").removesuffix("G"))
        except ValueError:
            raise BadInput(f"{unknown('gpu', text[:80], CARD_NAMES)} For any other, give its GB.") from None
        if not 0 < size < 1e6:
            raise BadInput(f"gpu must be a name or a positive number of GB, not {text!r:.80}.")
        return cls.from_gpu_gb(size)

    @classmethod
    def mentioned(cls, mention: Mention) -> "Card":
        """Takes a card that a text names. A name sold in two sizes, and given alone, stands for both."""
        family = models_called(mention.name)
        models = [model for model in family if mention.gb in (None, model.gb)]
        if models:
            least = min(model.least_gib for model in models)
            most = max(model.most_gib for model in models)
            sizes = " or ".join(str(model.gb) for model in models)
        else:
            # The table does not have this card in this size, so only the size counts.
            assert mention.gb
            by_size = cls.from_gpu_gb(mention.gb)
            least = by_size.least_gib
            most = by_size.most_gib
            sizes = str(mention.gb)
        words = f"one {mention.name} of {sizes} GB ({least:.1f} to {most:.1f} GiB)"
        return cls(least, most, words, family[0].has_flash)

    @classmethod
    def from_gpu_gb(cls, gpu_gb: float) -> "Card":
        """Takes a size. A whole number is a card's name, and a fraction can only be its exact capacity."""
        if gpu_gb != int(gpu_gb):
            return cls.of_capacity(gpu_gb)
        alike = [model for model in MODELS if model.gb == gpu_gb]
        least = min((model.least_gib for model in alike), default=_LEAST_SHARE * gpu_gb)
        most = max((model.most_gib for model in alike), default=gpu_gb)
        words = f"a card of {gpu_gb:g} GB ({least:.1f} to {most:.1f} GiB)"
        return cls(least, most, words, _surely_has_flash(alike))

    @classmethod
    def of_capacity(cls, gib: float) -> "Card":
        """Takes a size that was read from the card itself, and so is exact."""
        alike = [model for model in MODELS if model.least_gib <= gib <= model.most_gib]
        return cls(gib, gib, f"{gib:g} GiB", _surely_has_flash(alike))

    def holding(self, gib: float) -> "Card":
        """Returns this card with the exact capacity that was read from it."""
        return replace(Card.of_capacity(gib), has_flash=self.has_flash)


def _surely_has_flash(models: list[CardModel]) -> bool | None:
    return True if all(model.has_flash for model in models) else None


@dataclass(frozen=True)
class Need:
    """What a run asks of a card, in bytes."""

    tensors: int
    """This is the peak of the highest rank."""
    reserved: int = 0
    """This is what torch's caching allocator comes to hold for them, on a card with room to spare."""
    sharded_weights: int = 0
    """These are the whole model's weights, if each rank keeps only a part of them."""
    ranks: int = 1
    doubtful: int = 0
    """This many of `tensors` are there only if attention falls back, which depends on releases."""

    @property
    def least(self) -> int:
        """No card with less can run it. The reserve is left out, as torch gives it back when it must."""
        return self.tensors - self.doubtful + self.least_outside

    @property
    def least_outside(self) -> int:
        """The least that is held outside torch's allocator."""
        return LEAST_CONTEXT + (LEAST_FOR_NCCL if self.ranks > 1 else 0)

    @property
    def most_outside(self) -> int:
        """The most that is held outside torch's allocator."""
        return MOST_CONTEXT + (MOST_FOR_NCCL if self.ranks > 1 else 0)

    @property
    def with_margin(self) -> int:
        """A card with this much is expected to run it."""
        # With sharded weights, real GPUs read higher by about one more copy of the model. A script may load
        # it whole before it is partitioned, and the allocator keeps the blocks of layers that were gathered.
        copy_of_weights = min(self.sharded_weights, MOST_FOR_SHARDED_WEIGHTS)
        allowed = int(self.tensors * (1 + RESERVE)) + copy_of_weights
        # `reserved` was worked out for one stream and one length of batch, so it may only raise the margin.
        return max(allowed, self.reserved) + self.most_outside

    def verdict_on(self, card: Card) -> str:
        """`fits` must hold for the smallest card of that name, and `does_not_fit` for the roomiest."""
        if self.least > card.most_gib * GIB:
            return "does_not_fit"
        if self.with_margin > card.least_gib * GIB:
            return "may_fit"
        return "fits"


def need_of(memories: list[Memory], run: Run) -> Need:
    """Adds up what a run needs. `memories` are those of the ranks that can be the highest."""
    return Need(
        tensors=max(memory.device_peak for memory in memories),
        reserved=max(memory.reserved or 0 for memory in memories),
        sharded_weights=_sharded_weights(memories[0], run),
        ranks=run.ranks if run.abilities.distributed else 1,
    )


def zero_stage(run: Run) -> int:
    """Returns the config's ZeRO stage, or 0 if the engine is not DeepSpeed."""
    if not run.abilities.deepspeed:
        return 0
    return keys.lookup(run.full_config(), "zero_optimization.stage") or 0


def _sharded_weights(memory: Memory, run: Run) -> int:
    """Returns the bytes of the whole model's weights if they are sharded, and 0 if they are not."""
    if zero_stage(run) != 3 and not run.abilities.shards_weights:
        return 0
    # Nothing is gathered during the optimizer's step, so the rank then holds its own part alone.
    on_device = memory.kinds("step", "device")
    on_host = memory.kinds("step", "host")
    weights = on_device["weights"] + on_host["weights"]
    # FSDP2 keeps its part only as master weights.
    master_weights = on_device["master weights"] + on_host["master weights"]
    return run.ranks * max(weights, _in_working_precision(master_weights, run))


def _in_working_precision(fp32_bytes: int, run: Run) -> int:
    recipe, _ = read_recipe(run.full_config(), run.ranks)
    return fp32_bytes if recipe.precision == "fp32" else fp32_bytes // 2
