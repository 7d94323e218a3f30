"""What runs when Trainer's arguments meet a DeepSpeed config?

`join` does what transformers does, without importing it. It sorts the keywords of `TrainingArguments` into
those that a run follows, leaves out or cannot follow. It fills each "auto" in the config from the argument
that is its twin, and refuses twins that differ. It then settles whose optimizer and scheduler run: a section
in the config outranks Trainer's own. `Run.joined` calls it, and the recipe is read from what comes out.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic import NonNegativeFloat as Amount

from dsrepro.config.keys import Unmirrored, assign, auto_keys, lookup
from dsrepro.config.recipe import Remarks
from dsrepro.config.sections import Count, Fraction
from dsrepro.contract.job import SIZED_BY_THE_MODEL, Config
from dsrepro.system.errors import BadInput, unknown

Arguments = dict[str, Any]
"""These are keywords of Trainer's `TrainingArguments`, with their values."""

NEWER_NAMES = {
    "activation_checkpointing": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
}
# The reference follows these values of `optim`.
OPTIMIZERS = (None, "adamw_torch", "adamw_torch_fused", "sgd")
# The reference follows these values of `lr_scheduler_type`. Each lists the `lr_scheduler_kwargs` it may have.
SCHEDULES = {
    "linear": (),
    "cosine": (),
    "cosine_with_min_lr": ("min_lr", "min_lr_rate"),
    "constant": (),
    "constant_with_warmup": (),
    "inverse_sqrt": (),
}

# These log, save, evaluate or place the work. The run's own `seed` and `device` stand for Trainer's.
LEFT_OUT = """
    batch_eval_metrics bf16_full_eval data_seed dataloader_drop_last dataloader_in_order
    dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
    dataloader_pin_memory dataloader_prefetch_factor ddp_backend ddp_timeout disable_tqdm do_eval do_predict
    do_train enable_jit_checkpoint eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start
    eval_steps eval_strategy eval_use_gather_object evaluation_strategy fp16_full_eval full_determinism
    greater_is_better hub_always_push hub_model_id hub_private_repo hub_revision hub_strategy hub_token
    ignore_data_skip include_for_metrics include_num_input_tokens_seen include_tokens_per_second label_names
    length_column_name load_best_model_at_end local_rank log_level log_level_replica log_on_each_node
    logging_dir logging_first_step logging_nan_inf_filter logging_steps logging_strategy metric_for_best_model
    no_cuda output_dir overwrite_output_dir per_device_eval_batch_size prediction_loss_only project
    push_to_hub remove_unused_columns report_to restore_callback_states_from_checkpoint run_name
    save_on_each_node save_only_model save_safetensors save_steps save_strategy save_total_limit seed
    skip_memory_metrics torch_empty_cache_steps trackio_bucket_id trackio_space_id trackio_static_space_id
    use_cache use_cpu
""".split()  # noqa: SIM905

# These change the arithmetic or the order of samples, unless they are off.
NOT_FOLLOWED = """
    accelerator_config adafactor auto_find_batch_size ddp_broadcast_buffers ddp_static_graph debug fsdp
    fsdp_config group_by_length label_smoothing_factor liger_kernel_config neftune_noise_alpha optim_args
    optim_target_modules parallelism_config resume_from_checkpoint tf32 torch_compile torch_compile_backend
    torch_compile_mode train_sampling_strategy use_liger_kernel
""".split()  # noqa: SIM905
# These values switch such an argument off. For the other arguments, any false value does.
OFF: dict[str, tuple[Any, ...]] = {
    "ddp_broadcast_buffers": (None, True),
    "train_sampling_strategy": ("random",),
}

_TOTAL = "train_batch_size"
_MICRO = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"
_BETAS = "optimizer.params.betas"
_WARMUP = "scheduler.params.warmup_num_steps"
# Each of these config keys has a twin among the arguments. transformers fills the key's "auto" from that
# twin, and refuses a config whose number differs from it.
TWINS = {
    _MICRO: "per_device_train_batch_size",
    _ACCUMULATION: "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.total_num_steps": "max_steps",
    _WARMUP: "warmup_steps",
}
# The ranks do not get these. The recipe has the batch and the precision, and `warmup_steps` has the ratio.
_NOT_SENT = {"per_device_train_batch_size", "gradient_accumulation_steps", "bf16", "fp16", "warmup_ratio"}


class Followed(BaseModel):
    """The arguments that a run follows, with the defaults of transformers 5."""

    model_config = ConfigDict(strict=True)

    per_device_train_batch_size: Count = 8
    gradient_accumulation_steps: Count = 1
    max_steps: Count
    bf16: bool = False
    fp16: bool = False
    max_grad_norm: Amount = 1.0
    average_tokens_across_devices: bool = True
    optim: str | None = None
    """None leaves the choice of AdamW's kernel to Trainer."""
    learning_rate: Amount = 5e-5
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: Amount = 1e-8
    weight_decay: Amount = 0.0
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, Amount] | None = None
    warmup_steps: Amount = 0
    """A value under 1 is a share of `max_steps`."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0
    gradient_checkpointing: bool = False
    gradient_checkpointing_kwargs: dict[str, Any] | None = None
    ddp_find_unused_parameters: bool | None = None
    ddp_bucket_cap_mb: Count | None = None


@dataclass
class TrainerConfig:
    """A config and Trainer's arguments, once each has been filled in from the other."""

    config: Config
    """This has no "auto". Trainer's own optimizer is written into it, where that is the one that runs."""
    arguments: Arguments = field(default_factory=dict)
    """The ranks get these, with every default. They have `optim` only where Trainer's own optimizer runs."""
    remarks: Remarks = field(default_factory=Remarks)
    blanks: list[str] = field(default_factory=list)
    """These keys were "auto"."""

    def for_deepspeed(self, under_trainer: bool) -> Config:
        """Returns the config for the ranks. Trainer gets its "auto" back, to fill in by itself."""
        config = copy.deepcopy(self.config)
        if "optim" in self.arguments:
            del config["optimizer"]
        for key in self.blanks:
            # Only the ranks have the model, so they fill in the sizes that depend on it under any engine.
            if under_trainer or key in SIZED_BY_THE_MODEL:
                assign(config, key, "auto")
        return config


def join(
    config: Config, given: Arguments, ranks: int, steps: int | None, trainer_alone: bool
) -> TrainerConfig:
    """Joins a config with the `given` arguments, and changes neither.

    `steps` is None where only the ranks know it. With `trainer_alone`, Trainer runs without DeepSpeed, and so
    uses its own clipping, optimizer and scheduler.
    """
    joined = TrainerConfig(copy.deepcopy(config), blanks=list(auto_keys(config)))
    config = joined.config
    remarks = joined.remarks
    has_length = "max_steps" in (given | implied_arguments(config))
    given = _keep_followed(given, remarks, has_length)
    arguments = _complete_arguments(config, given, ranks, steps)
    _fill_config(config, arguments, ranks)
    if trainer_alone:
        _drop_deepspeeds_settings(config, arguments, remarks)
    remarks.caveats += _overruled_arguments(config, given, arguments)
    joined.arguments = arguments.model_dump(exclude=_NOT_SENT)

    # An optimizer or a scheduler in the config takes the place of Trainer's own.
    if config.get("optimizer"):
        del joined.arguments["optim"]
    else:
        config["optimizer"] = _trainers_optimizer(arguments, remarks)
    if config.get("scheduler"):
        joined.arguments |= {"lr_scheduler_type": "constant", "lr_scheduler_kwargs": None}
    else:
        _check_schedule(arguments, remarks)
    return joined


def implied_arguments(config: Config) -> Arguments:
    """Returns the arguments that the config's own numbers stand for."""
    # Two keys are twins of `learning_rate`. Going backwards lets the optimizer's outrank the scheduler's.
    pairs = [(name, lookup(config, key)) for key, name in reversed(TWINS.items())]
    betas = lookup(config, _BETAS)
    if isinstance(betas, list):
        pairs += zip(("adam_beta1", "adam_beta2"), betas, strict=False)
    return {name: value for name, value in pairs if isinstance(value, int | float)}


def follow_config_changes(given: Mapping[str, Any], before: Config, after: Config) -> Arguments:
    """Returns `given`, with the new value of each argument whose twin in the config has changed."""
    old = implied_arguments(before)
    new = implied_arguments(after)
    changed = {name: value for name, value in new.items() if name in given and value != old.get(name)}
    return {**given, **changed}


def _keep_followed(given: Arguments, remarks: Remarks, has_length: bool) -> Arguments:
    """Returns the arguments that are followed. Each of the others is remarked on or refused."""
    given = {NEWER_NAMES.get(name, name): value for name, value in given.items()}
    if "deepspeed" in given:
        raise BadInput("Give DeepSpeed's config as the run's config, and not as the argument deepspeed.")
    if given.get("max_steps") == -1:  # This is Trainer's way to say that it is not given.
        del given["max_steps"]
        has_length = False
    if "num_train_epochs" in given and not has_length:
        raise BadInput("Give the argument max_steps, as num_train_epochs depends on the workload's size.")
    left_out = {*LEFT_OUT, "num_train_epochs"}
    for name, value in given.items():
        if name in NOT_FOLLOWED:
            if _is_switched_on(name, value):
                remarks.unmirrored.append(Unmirrored(name))
        elif name not in left_out and name not in Followed.model_fields:
            raise unknown("argument of Trainer:", name, Followed.model_fields)
    unused = sorted(left_out & given.keys())
    if unused:
        remarks.notes.append(f"Left out of the arguments, as the run decides these: {', '.join(unused)}.")
    return {name: value for name, value in given.items() if name in Followed.model_fields}


def _is_switched_on(name: str, value: Any) -> bool:
    if name in OFF:
        return value not in OFF[name]
    return bool(value)


def _complete_arguments(config: Config, given: Arguments, ranks: int, steps: int | None) -> Followed:
    """Takes each argument from `given`, else from its twin in the config, else from Trainer's defaults."""
    values = implied_arguments(config)
    # A count of steps outranks a ratio, so one that the config only implies has to make way.
    if given.get("warmup_ratio"):
        values.pop("warmup_steps", None)
    values |= given
    values.setdefault("max_steps", steps)
    if not values["max_steps"]:
        raise BadInput("With epochs, give the argument max_steps, which is the length of Trainer's schedule.")
    _derive_from_total_batch(values, config.get(_TOTAL), ranks)
    arguments = _validate(values, given)
    if steps and steps > arguments.max_steps:
        raise BadInput(
            f"Trainer stops after max_steps, {arguments.max_steps}, and the run has {steps} steps. "
            f"Give the run steps={arguments.max_steps} or fewer."
        )
    arguments.warmup_steps = count_warmup_steps(
        arguments.warmup_steps, arguments.warmup_ratio, arguments.max_steps
    )
    return arguments


def _derive_from_total_batch(values: Arguments, total: Any, ranks: int) -> None:
    """Adds the micro-batch or the accumulation that `train_batch_size` implies, if one of them is missing."""
    micro = values.get(TWINS[_MICRO])
    accumulation = values.get(TWINS[_ACCUMULATION])
    known_factor = micro or accumulation or 1
    # A value of another type is refused later, by name.
    if type(total) is int and type(known_factor) is int:
        other_factor = TWINS[_ACCUMULATION if micro else _MICRO]
        values.setdefault(other_factor, max(1, total // (ranks * known_factor)))


def _validate(values: Arguments, given: Arguments) -> Followed:
    try:
        return Followed.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0]
        where = "The argument" if name in given else "The config's value for"
        raise BadInput(f"{where} {name} is {first['input']!r:.60}: {first['msg']}.") from None


def count_warmup_steps(warmup_steps: float, warmup_ratio: float, length: int) -> int:
    """Counts Trainer's warm-up. `warmup_steps` outranks the ratio, and under 1 it is a ratio itself."""
    if warmup_steps >= 1:
        return int(warmup_steps)
    return math.ceil((warmup_steps or warmup_ratio) * length)


def _fill_config(config: Config, arguments: Followed, ranks: int) -> None:
    """Fills each "auto" from its twin, and refuses a number that differs from its twin."""
    values = {key: getattr(arguments, name) for key, name in TWINS.items()}
    values[_WARMUP] = max(1, values[_WARMUP])  # DeepSpeed refuses 0.
    values[_BETAS] = [arguments.adam_beta1, arguments.adam_beta2]
    values[_TOTAL] = ranks * values[_MICRO] * values[_ACCUMULATION]
    for key, value in values.items():
        in_config = lookup(config, key)
        # The batch, and a precision that is on, also reach a config that does not mention them.
        is_needed = key in (_MICRO, _ACCUMULATION) or (key.endswith(".enabled") and value)
        if in_config == "auto" or (in_config is None and is_needed):
            assign(config, key, value)
        elif in_config not in (None, value):
            source = f" ({TWINS[key]})" if key in TWINS else ""
            raise BadInput(
                f"The config's {key} is {in_config!r:.60}, and Trainer's arguments make it {value}{source}. "
                'Trainer refuses that. Make them equal, or write "auto" in the config.'
            )
    # These have no twin. The sizes are removed until `TrainerConfig.for_deepspeed` hands them to the ranks.
    for key in set(auto_keys(config)):
        if key in SIZED_BY_THE_MODEL:
            assign(config, key, None)
        elif key == "scheduler.params.warmup_min_lr":
            assign(config, key, 0)


def _drop_deepspeeds_settings(config: Config, arguments: Followed, remarks: Remarks) -> None:
    """Makes the config describe what Trainer does without DeepSpeed."""
    config["gradient_clipping"] = arguments.max_grad_norm
    unused = []
    for name in ("optimizer", "scheduler"):
        section = config.pop(name, None)
        if section:
            unused.append(name)
    if unused:
        remarks.notes.append(f"Without DeepSpeed, Trainer uses its own {' and '.join(unused)}.")


def _overruled_arguments(config: Config, given: Arguments, arguments: Followed) -> Iterator[str]:
    """Yields what the same script does otherwise without DeepSpeed. transformers warns of none of these."""
    if config.get("gradient_clipping") is None and arguments.max_grad_norm:
        yield "Trainer's max_grad_norm does not reach a config that omits gradient_clipping"
    if not config.get("optimizer"):
        return
    # An argument reaches the config's optimizer only through a key that the config has.
    twins = {key: name for key, name in TWINS.items() if key.startswith("optimizer")}
    omitted = {name for key, name in twins.items() if lookup(config, key) is None} | {"optim"}
    if lookup(config, _BETAS) is None:
        omitted |= {"adam_beta1", "adam_beta2"}
    lost = sorted(omitted & given.keys())
    if lost:
        yield f"the config's optimizer does not take Trainer's {' or '.join(lost)}"
    if lookup(config, "optimizer.params.weight_decay"):
        yield "the config's optimizer also decays biases and norms, which Trainer's own spares"


def _trainers_optimizer(arguments: Followed, remarks: Remarks) -> Config:
    """Writes Trainer's own optimizer as a config's `optimizer` section, from which the recipe is read."""
    if arguments.optim not in OPTIMIZERS:
        remarks.unmirrored.append(Unmirrored("optim", arguments.optim[:40]))
    params = {"lr": arguments.learning_rate, "weight_decay": arguments.weight_decay}
    if arguments.optim == "sgd":
        return {"type": "SGD", "params": params}
    moments = {"betas": [arguments.adam_beta1, arguments.adam_beta2], "eps": arguments.adam_epsilon}
    return {"type": "AdamW", "params": params | moments | {"torch_adam": True}}


def _check_schedule(arguments: Followed, remarks: Remarks) -> None:
    """Remarks on a schedule of Trainer's that the reference cannot follow, and refuses an incomplete one."""
    kind = arguments.lr_scheduler_type
    keywords = arguments.lr_scheduler_kwargs or {}
    if kind not in SCHEDULES:
        remarks.unmirrored.append(Unmirrored("lr_scheduler_type", kind[:40]))
        return
    allowed = SCHEDULES[kind]
    unknown_keywords = sorted(keywords.keys() - set(allowed))
    if unknown_keywords:
        remarks.unmirrored += [Unmirrored(f"lr_scheduler_kwargs.{key:.40}") for key in unknown_keywords]
    elif allowed and len(keywords) != 1:
        raise BadInput(f"{kind} needs one of {' and '.join(allowed)} in lr_scheduler_kwargs.")
    elif kind == "constant" and arguments.warmup_steps:
        remarks.notes.append('Trainer\'s "constant" schedule has no warm-up, whatever warmup_steps says.')
