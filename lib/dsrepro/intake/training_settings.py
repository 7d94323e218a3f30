"""Which of Trainer's settings do we know, and what is each one's value?

A command, a YAML file and a Python call all come down to keys with text for values. `front_end_of` tells from
the keys whether Trainer runs, alone or inside LLaMA-Factory, ms-swift, axolotl or TRL. `keep_known` then
converts the known keys into an item's values. Only numbers, switches and listed words are kept, since any
other text may be private. Triage reads the tables here to fill in each front end's defaults.
"""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import yaml

from dsrepro.intake.items import Item, Problem

TRAINER = "Trainer"
LLAMA_FACTORY = "LLaMA-Factory"
SWIFT = "ms-swift"
AXOLOTL = "axolotl"
TRL = "TRL"
_REENTRANT = {"use_reentrant": True}

# The DeepSpeed configs that each front end ships, by how their paths end. ms-swift takes a bare name.
_PRESETS = {
    LLAMA_FACTORY: r"(?:^|/)examples/deepspeed/(ds_z(?:0|[23](?:_offload)?)_config\.json)$",
    SWIFT: r"^(?:default-)?(zero(?:[01]|[23](?:[_-]offload)?))$",
    AXOLOTL: r"(?:^|/)deepspeed_configs/(zero(?:[123]|3_bf16(?:_cpuoffload_(?:all|params))?)\.json)$",
    TRL: r"^(zero[123])$|(?:examples|trl)/accelerate_configs/(?:deepspeed_)?(zero[123])\.yaml$",
}
_TRAINER_KEYS = {"per_device_train_batch_size", "do_train", "save_strategy", "save_total_limit"}
# DeepSpeed-Chat, Megatron and accelerate's examples have loops of their own, and borrow Trainer's names.
_OWN_LOOP_KEYS = {
    "zero_stage",
    "deepspeed_config",
    "num_warmup_steps",
    "max_train_steps",
    "checkpointing_steps",
}

COMMAND = "launch_command"
YAML = "training_yaml"
CALL = "training_call"
SETTINGS_KINDS = (COMMAND, YAML, CALL)
A_FILE = "file"
OTHER = "other"
"""A_FILE is kept in place of a path, and OTHER in place of a word that is not listed."""
SEEMS_PARTIAL = "It names no model and no output folder, so it may be only a part."
# A whole command or file has at least one of these.
MODEL_AND_OUTPUT_KEYS = {
    "model_name_or_path",
    "model",
    "base_model",
    "model_id_or_path",
    "model_name",
    "output_dir",
}
_LONGEST_VALUE = 500
# A shell's variable or substitution: `$LR`, `${LR}`, `$1` or `$(nproc)`.
_PLACEHOLDER = re.compile(r"\$(?:\{?([A-Za-z_]\w{0,40}|[\d@*])|\()")

# These features change the arithmetic, and dsrepro never runs them. Each has the keys that turn it on.
UNSUPPORTED_FEATURES = {
    "quantization (QLoRA)": "load_in_4bit load_in_8bit q_lora use_qlora quant_bits quantization_bit gptq",
    "a variant of LoRA": "use_dora use_rslora peft_use_dora peft_use_rslora pissa_init loraplus_lr_ratio "
    "lorap_lr_ratio relora relora_steps",
    "the front end's own optimizer": "use_galore use_apollo use_badam use_adam_mini use_muon adafactor "
    "optim_args",
    "learning rates by layer": "vit_lr aligner_lr embedding_lr embedding_lr_scale lr_groups mm_projector_lr",
    "the front end's own schedule": "cosine_min_lr_ratio cosine_constant_lr_ratio lr_quadratic_warmup",
    "partly frozen weights": "unfrozen_parameters freeze_parameters freeze_parameters_ratio use_llama_pro",
    "Liger's or Unsloth's kernels": "use_liger_kernel use_liger enable_liger_kernel use_unsloth "
    "liger_fused_linear_cross_entropy liger_rms_norm cut_cross_entropy",
    "a changed loss": "label_smoothing_factor use_dft_loss enable_dft_loss use_asft_loss use_eaft_loss",
    "NEFTune": "neftune_noise_alpha",
    "pure bf16": "pure_bf16",
    "fp8": "fp8",
    "torch.compile": "torch_compile",
    "resuming from a checkpoint": "resume_from_checkpoint",
}
PARALLEL_SIZES = (
    "sequence_parallel_size",
    "sequence_parallel_degree",
    "context_parallel_size",
    "tensor_parallel_size",
    "deepspeed_autotp_size",
)
LORA_SWITCHES = ("use_peft", "use_lora", "lora_enable", "use_peft_lora")
SPEED_SWITCHES = ("tf32", "packing", "sample_packing", "group_by_length")


@dataclass(frozen=True)
class FrontEnd:
    """A program that wraps Trainer: how to recognize it, and the names and defaults that are its own."""

    program: str = "(?!)"
    """This matches its command, module or script. The default matches nothing."""
    distinctive_keys: tuple[str, ...] = ()
    """No other front end has these keys."""
    names: dict[str, str] = field(default_factory=dict)
    """Each of its keys has a common name. `method` is full or LoRA, and `task` is SFT, DPO and so on."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """These are its defaults that differ from Trainer's, by common name."""


FRONT_ENDS = {
    LLAMA_FACTORY: FrontEnd(
        program=r"llamafactory|^lmf\b|train_bash\.py",
        distinctive_keys=("finetuning_type", "cutoff_len", "lora_target", "plot_loss"),
        names={"finetuning_type": "method", "stage": "task"},
        defaults={
            "method": "lora",
            "lora_rank": 8,
            "gradient_checkpointing": True,
            "gradient_checkpointing_kwargs": _REENTRANT,
        },
    ),
    SWIFT: FrontEnd(
        program=r"^swift |swift[/.]cli[/.]",
        distinctive_keys=("train_type", "tuner_type", "sft_type", "rlhf_type", "split_dataset_ratio"),
        names={
            "train_type": "method",
            "tuner_type": "method",
            "sft_type": "method",
            "rlhf_type": "task",
            "batch_size": "per_device_train_batch_size",
            "torch_dtype": "dtype",
            "dtype": "dtype",
        },
        defaults={
            "method": "lora",
            "lora_rank": 8,
            "per_device_train_batch_size": 1,
            "weight_decay": 0.1,
            "adam_beta2": 0.95,
            "lr_scheduler_type": "cosine",
            "gradient_checkpointing": True,
        },
    ),
    AXOLOTL: FrontEnd(
        program=r"^axolotl[ .]|axolotl/cli/",
        distinctive_keys=(
            "sequence_len",
            "sample_packing",
            "val_set_size",
            "lora_target_linear",
            "dataset_prepared_path",
        ),
        names={
            "micro_batch_size": "per_device_train_batch_size",
            "batch_size": "batch_per_rank",
            "num_epochs": "num_train_epochs",
            "optimizer": "optim",
            "lr_scheduler": "lr_scheduler_type",
            "adapter": "method",
            "rl": "task",
            "bfloat16": "bf16",
        },
        defaults={"per_device_train_batch_size": 1, "lr_scheduler_type": "cosine", "warmup_ratio": 0.03},
    ),
    TRL: FrontEnd(
        program=r"^trl[ .]|trl/scripts/",
        distinctive_keys=(
            "use_peft",
            "dataset_text_field",
            "dataset_train_split",
            "dataset_mixer",
            "assistant_only_loss",
        ),
        defaults={"learning_rate": 2e-5, "gradient_checkpointing": True, "lora_rank": 16},
    ),
    TRAINER: FrontEnd(),
}


def front_end_of(keys: Collection[str], program: str = "") -> str | None:
    """Returns the front end's name, or None where nothing shows that Trainer runs.

    `program` is the command or script that was launched. A YAML file has none.
    """
    for name, front_end in FRONT_ENDS.items():
        if re.search(front_end.program, program):
            return name
    if _OWN_LOOP_KEYS.intersection(keys):
        return None
    has_trainers_flags = bool(_TRAINER_KEYS.intersection(keys))
    if not has_trainers_flags and "base_model" in keys and "micro_batch_size" in keys and not program:
        return AXOLOTL
    for name, front_end in FRONT_ENDS.items():
        # Scripts of people's own borrow these keys too, and not the defaults that go with them.
        can_tell = not program or (name == LLAMA_FACTORY and "finetuning_type" in keys)
        if can_tell and any(key in keys for key in front_end.distinctive_keys):
            return name
    return TRAINER if has_trainers_flags else None


def preset_named(path: str, front_end: str) -> str | None:
    """Returns the name of the config that the front end ships under this path, if it ships one."""
    match = re.search(_PRESETS[front_end], path) if front_end in _PRESETS else None
    return match[match.lastindex or 0].replace("-", "_") if match else None


def keep_known(item: Item, given: dict[str, str], front_end: str) -> None:
    """Adds the known settings to the item, under the names that the paste uses.

    A value that is not plain is left out, and gives the item a problem.
    """
    names = FRONT_ENDS[front_end].names
    for key, text in given.items():
        is_known = key in names or key in _COMMON_KEYS
        if not is_known or text.lower() in ("", "none", "null", "~"):
            continue
        if key == "deepspeed":
            item.values[key] = preset_named(text, front_end) or A_FILE
            continue
        common_name = names.get(key, key)
        value = converted(item, key, text, _CONVERTERS[common_name])
        if value is not None:
            item.values[key] = value
    if item.values.get("deepspeed") == A_FILE:
        item.notes.append("The DeepSpeed config that it points to is not opened.")


def converted(item: Item, key: str, text: str, convert: Callable[[str], Any]) -> Any:
    """Returns the converted value. If the text is not a plain one, gives the item a problem instead."""
    name = placeholder_in(text)
    if not name:
        try:
            return convert(text)
        except ValueError:
            pass
    what = f"{name}, whose value the paste does not give" if name else "not a plain value of its type"
    add_problem(item, "unresolved_expression", f"{key} is {what}. Ask for the value.")
    return None


def placeholder_in(text: str) -> str | None:
    """Returns the first variable or substitution of a shell in the text, as it should be shown."""
    match = _PLACEHOLDER.search(text)
    return f"${match[1] or '(...)'}" if match else None


def add_problem(item: Item, code: str, sentence: str) -> None:
    """Gives the item its problem. If it already has one, a few more are kept as notes."""
    if not item.problem:
        item.problem = Problem(code, f"In {describe_item(item)}, {sentence}")
    elif len(item.notes) < 8:
        item.notes.append(f"Also, {sentence}")


def describe_item(item: Item) -> str:
    """Names the item in a sentence, as in "the command at line 3"."""
    names = {COMMAND: "command", YAML: "YAML", CALL: "call"}
    return f"the {names[item.kind]} at line {item.line}"


def plain_yaml(text: str) -> Any:
    """Loads one YAML value, or raises a ValueError. Aliases are refused: they can multiply without end."""
    try:
        if len(text) > _LONGEST_VALUE or any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise ValueError(text)
        return yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError):
        raise ValueError(text) from None


def _number(text: str) -> float:
    """Also reads `5e-5`, which YAML takes for a word and every front end for a number."""
    value = float(text)
    if not (math.isfinite(value) and abs(value) < 1e12):
        raise ValueError(text)
    return value


def count(text: str) -> int:
    """Reads a whole number, even one that is written as `1e3`."""
    value = _number(text)
    if not value.is_integer():
        raise ValueError(text)
    return int(value)


def _count_or_share(text: str) -> float:
    return _number(text) if _number(text) < 1 else count(text)


def is_switch_word(text: str) -> bool:
    return text.lower() in ("true", "t", "yes", "y", "1", "on", "false", "f", "no", "n", "0", "off")


def _boolean(text: str) -> bool:
    if not is_switch_word(text):
        raise ValueError(text)
    return text.lower() in ("true", "t", "yes", "y", "1", "on")


def _is_on(text: str) -> bool:
    """Any path or number turns such a setting on, but "false" with a remark after it must not."""
    if re.match(r"(?i:false|no|off|none|null)[^\w/-]", text, re.ASCII):
        raise ValueError(text)
    return text.lower() not in ("false", "no", "off", "0", "0.0", "[]", "{}")


def _listed_word(*parts: str) -> Callable[[str], str]:
    """Makes a converter that keeps a word which matches one of the parts, and gives OTHER for the rest."""
    pattern = re.compile("|".join(parts))

    def convert(text: str) -> str:
        if not re.fullmatch(r"[\w.-]+", text):
            raise ValueError(text)
        return text.lower() if pattern.fullmatch(text.lower()) else OTHER

    return convert


def _mapping(**converters: Callable[[str], Any]) -> Callable[[str], dict[str, Any]]:
    """Makes a converter for a dict with these keys. Any other key is kept only as OTHER."""

    def convert(text: str) -> dict[str, Any]:
        given = plain_yaml(text)
        if not isinstance(given, dict):
            raise ValueError(text)
        known = {key: converters[key](str(value)) for key, value in given.items() if key in converters}
        return known if len(known) == len(given) else known | {OTHER: True}

    return convert


# Each known setting, by its common name, has a function that converts its text or raises a ValueError.
_CONVERTERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("per_device_train_batch_size", "gradient_accumulation_steps", "batch_per_rank"), count),
    **dict.fromkeys(("max_steps", "lora_rank", "lora_r", "bits", *PARALLEL_SIZES), count),
    **dict.fromkeys(("learning_rate", "weight_decay", "max_grad_norm", "warmup_ratio"), _number),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon", "num_train_epochs"), _number),
    **dict.fromkeys(("lora_alpha", "lora_dropout"), _number),
    **dict.fromkeys(("fp16", "average_tokens_across_devices", *LORA_SWITCHES), _boolean),
    **dict.fromkeys(("gradient_checkpointing", "disable_gradient_checkpointing", "fsdp"), _is_on),
    **dict.fromkeys((*" ".join(UNSUPPORTED_FEATURES.values()).split(), *SPEED_SWITCHES), _is_on),
    **dict.fromkeys(("quant_bits", "quantization_bit"), count),
    "bf16": lambda text: "auto" if text.lower() == "auto" else _boolean(text),
    "use_reentrant_gc": _boolean,
    "warmup_steps": _count_or_share,
    "gradient_checkpointing_kwargs": _mapping(use_reentrant=_boolean),
    "lr_scheduler_kwargs": _mapping(min_lr=_number, min_lr_rate=_number),
    "lr_scheduler_type": _listed_word(
        "linear|polynomial|inverse_sqrt|constant(_with_warmup)?|reduce_lr_on_plateau|warmup_stable_decay",
        "cosine(_with_restarts|(_warmup)?_with_min_lr)?|one_cycle|rex",
    ),
    "optim": _listed_word(
        "(paged_|galore_|schedule_free_)?(adamw|adafactor|adagrad|ademamix|lion|muon|rmsprop|sgd)"
        "(_(torch|hf|apex|bnb|fused|xla|4bit|8bit|32bit)){0,3}"
    ),
    "method": _listed_word("full|freeze|oft|boft|vera|ia3|(q|ada|long)?lora"),
    "task": _listed_word("pt|sft|rm|reward|ppo|dpo|ipo|kto|orpo|simpo|cpo|grpo|gkd|rloo"),
    "dtype": _listed_word("auto|bfloat16|float16|float32|bf16|fp16|fp32"),
}
# The four that are left out are only common names for a front end's own keys.
_COMMON_KEYS = {*_CONVERTERS, "deepspeed"} - {"method", "task", "dtype", "batch_per_rank"}
KEYS = _COMMON_KEYS | {key for front_end in FRONT_ENDS.values() for key in front_end.names}
