"""Which values does the reference take from a DeepSpeed config, and what are they if it omits them?

Each class is one section of the config, with DeepSpeed's names and defaults. `parse` checks a section against
its class, and words the first error for the config's author. Keys that a class does not declare are kept in
`model_extra`, so that recipe.py can say which of them the reference does not follow.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic import NonNegativeFloat as Amount

from dsrepro.contract.job import Config
from dsrepro.system.errors import BadInput

# pydantic puts the member of a union that it tried into an error's path, though it is no key of the config.
_UNION_MEMBERS = ("Zero", "bool", "constrained-float")


def _int_if_whole(value: Any) -> Any:
    """People write 1e3 for a count, and JSON reads that as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unwrap_list_of_one(value: Any) -> Any:
    """A scheduler takes a list with a learning rate for each parameter group, and there may be one group."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


Whole = Annotated[int, BeforeValidator(_int_if_whole)]
Count = Annotated[Whole, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Betas = Annotated[list[Fraction], Field(min_length=2, max_length=2)]
LearningRate = Annotated[
    Amount | Annotated[list[Amount], Field(min_length=2)], BeforeValidator(_unwrap_list_of_one)
]


class Section(BaseModel):
    """The base of all sections."""

    # Strict, because Hjson turns a stray `False,` or `args.lr,` into a string without complaint.
    model_config = ConfigDict(strict=True, extra="allow")


class TypeAndParams(Section):
    """`optimizer` or `scheduler`. Its `params` are parsed later, by the class for its `type`."""

    type: str
    params: dict[str, Any] = {}


class Bf16(Section):
    """`bf16`, or its other spelling `bfloat16`."""

    enabled: bool = False


class Fp16(Section):
    """`fp16`. A `loss_scale` of 0 asks for a dynamic one, which the keys after it describe."""

    enabled: bool = False
    loss_scale: Amount = 0
    initial_scale_power: Annotated[Whole, Field(ge=0, le=64)] = 16
    loss_scale_window: Annotated[Whole, Field(ge=0)] = 1000
    hysteresis: Annotated[Whole, Field(ge=0)] = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: Amount = 1


class Zero(Section):
    """`zero_optimization`. Partitioning should not change the results, so only the stage is checked."""

    stage: Literal[0, 1, 2, 3] = 0


class DataTypes(Section):
    grad_accum_dtype: str | None = None
    buffer_dtype: str | None = None


class ConfigSections(Section):
    """The top level of a config."""

    train_batch_size: Count | None = None
    train_micro_batch_size_per_gpu: Count | None = None
    gradient_accumulation_steps: Count | None = None
    gradient_clipping: float | None = None
    communication_data_type: str | None = None
    optimizer: TypeAndParams | None = None
    scheduler: TypeAndParams | None = None
    bf16: Bf16 = Bf16()
    bfloat16: Bf16 = Bf16()
    fp16: Fp16 = Fp16()
    zero_optimization: Zero | bool = Zero()
    data_types: DataTypes = DataTypes()


class Moments(Section):
    """The `params` that all optimizers with Adam's two moments share."""

    lr: Amount = 1e-3
    betas: Betas = [0.9, 0.999]
    eps: Amount = 1e-8


class Adam(Moments):
    """The `params` of Adam and AdamW. An omitted `weight_decay` depends on whose optimizer runs."""

    weight_decay: Amount | None = None
    adam_w_mode: bool = True
    torch_adam: bool = False


class LambSettings(Moments):
    weight_decay: Amount = 0
    bias_correction: bool = True
    min_coeff: Amount = 0.01
    max_coeff: Amount = 10


class MuonSettings(Moments):
    # DeepSpeed does not document the first two. They are those of Muon's own definition.
    betas: Betas = [0.9, 0.95]
    eps: Amount = 1e-10
    momentum: Fraction = 0.95
    weight_decay: Amount = 0
    muon_lr: Amount | None = None
    adam_lr: Amount | None = None
    adam_w_mode: bool = True
    # These pick between ways to compute the same thing.
    ns_method: Literal["gram", "standard"] = Field("gram", exclude=True)
    torch_adam: bool = Field(False, exclude=True)


class Sgd(Section):
    lr: Amount = 1e-3
    momentum: Amount = 0
    dampening: Amount = 0
    weight_decay: Amount = 0
    nesterov: bool = False


class Schedule(Section):
    """The `params` that all schedulers share. A `last_batch_iteration` of -1 starts from the beginning."""

    last_batch_iteration: Annotated[Whole, Field(ge=-1)] = -1


class Warmup(Schedule):
    warmup_num_steps: Amount = 1000
    warmup_type: str = "log"


class WarmupLR(Warmup):
    """With no `warmup_max_lr`, the reference warms up to the optimizer's own learning rate."""

    warmup_min_lr: LearningRate = 0
    warmup_max_lr: LearningRate | None = None


class WarmupDecayLR(Warmup):
    total_num_steps: Amount
    warmup_min_lr: LearningRate = 0
    warmup_max_lr: LearningRate = 1e-3


class WarmupCosineLR(Warmup):
    """Its ratios are shares of the optimizer's own learning rate."""

    total_num_steps: Amount
    warmup_min_ratio: Amount = 0
    cos_min_ratio: Amount = 1e-4


class LRRangeTest(Schedule):
    lr_range_test_min_lr: LearningRate = 1e-3
    lr_range_test_step_size: Count = 2000
    lr_range_test_step_rate: Amount = 1
    lr_range_test_staircase: bool = False


# The reference follows only these types. An optimizer's type is looked up in lower case.
OPTIMIZERS: dict[str, type[Section]] = {
    "adam": Adam,
    "adamw": Adam,
    "lamb": LambSettings,
    "muon": MuonSettings,
    "sgd": Sgd,
}
SCHEDULERS: dict[str, type[Section]] = {
    kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR, LRRangeTest)
}

SectionT = TypeVar("SectionT", bound=Section)


def parse(kind: type[SectionT], values: Config, prefix: str = "") -> SectionT:
    """Checks `values` against `kind`. `prefix` is the section's dotted path, for the error's message."""
    try:
        # DeepSpeed takes an empty optimizer or scheduler section for none.
        return kind.model_validate({key: value for key, value in values.items() if value != {}})
    except ValidationError as error:
        first = error.errors()[0]
        key = prefix + ".".join(str(part) for part in first["loc"] if part not in _UNION_MEMBERS)
        if first["type"] == "missing":
            raise BadInput(f"The config needs {key}.") from None
        reason = "it should be a section in braces" if first["type"] == "model_type" else first["msg"]
        raise BadInput(f"The config's {key} is {first['input']!r:.60}: {reason}.") from None
