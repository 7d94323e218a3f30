"""Puts together the config and the launch that a paste speaks of, and says what stays open."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dsrepro.config.arguments import TWINS
from dsrepro.config.keys import BATCH_KEYS, auto_keys, lookup
from dsrepro.experiments.triage import choice
from dsrepro.experiments.triage.adapt import Adapter
from dsrepro.experiments.triage.launches import (
    Launch,
    TrainerRequest,
    chosen_launch,
    plain_config,
    request_of,
    stage_of,
)
from dsrepro.intake.accelerate_settings import is_deepspeed_setup
from dsrepro.intake.items import Item, printable
from dsrepro.intake.paste import Paste
from dsrepro.intake.training_settings import A_FILE, CALL, OTHER, SETTINGS_KINDS

# MERGED: (was overrides.py) Warns where a config overrules what Trainer was asked for.


# Each of DeepSpeed's schedulers, with the schedule of Trainer's that has its shape after the warm-up.
_SHAPES = {
    "WarmupLR": ("constant_with_warmup", "stays constant"),
    "WarmupDecayLR": ("linear", "decays linearly"),
    "WarmupCosineLR": ("cosine", "decays as a cosine"),
}
_REMEDY = "Remove the scheduler section."


def replaced_schedule(config: dict[str, Any], request: TrainerRequest | None) -> str | None:
    """transformers builds no schedule of its own once the config has that section, and does not say so."""
    kind = lookup(config, "scheduler.type")
    if not isinstance(kind, str) or not (request or any(auto_keys(config["scheduler"]))):
        return None
    if kind in _SHAPES:
        twin, shape = _SHAPES[kind]
        warmup = lookup(config, "scheduler.params.warmup_num_steps")
        asks_warmup = not request or request.warmup_in(10**6) > 2
        warms_up = asks_warmup if warmup == "auto" else not (isinstance(warmup, int | float) and warmup <= 2)
        is_linear = lookup(config, "scheduler.params.warmup_type") == "linear"
        if warms_up:
            shape = f"warms up {'linearly' if is_linear else 'logarithmically'}, then {shape}"
        runs = f"{kind} runs instead, which {shape}."
    else:
        runs = f"{kind if kind in ('OneCycle', 'LRRangeTest') else 'That one'} runs instead."
    if not request:
        replaces = "If you use Trainer, the config's scheduler silently replaces its lr_scheduler_type."
        return f"{replaces} {runs} {_REMEDY}"
    asked = request.arguments["lr_scheduler_type"]
    has_warmup = request.warmup_in(10**6) > 2 and asked != "constant"
    if kind in _SHAPES and twin.startswith(asked) and warms_up == has_warmup and (is_linear or not warms_up):
        return None
    schedule = "Trainer's schedule" if asked == OTHER else f"Trainer's {asked} schedule"
    with_warmup = " and its linear warm-up" if has_warmup else ""
    return f"The config's scheduler silently replaces {schedule}{with_warmup}. {runs} {_REMEDY}"


def ignored_arguments(config: dict[str, Any], request: TrainerRequest) -> Iterator[str]:
    if config.get("gradient_clipping") is None and (norm := request.arguments["max_grad_norm"]):
        yield (
            f"Trainer's max_grad_norm of {norm:g} is ignored, because the config omits gradient_clipping. "
            'Add "gradient_clipping": "auto" to the config.'
        )
    optim = request.stated.get("optim")
    if config.get("optimizer") and optim not in (None, OTHER, "adamw_torch", "adamw_torch_fused", "adamw_hf"):
        yield f"The config's optimizer silently replaces Trainer's {optim}. Remove the optimizer section."


def contradictions(config: dict[str, Any], request: TrainerRequest, world_size: int | None) -> Iterator[str]:
    total = config.get("train_batch_size")
    factors = [request.stated.get(TWINS[key]) or 0 for key in BATCH_KEYS[1:]]
    if type(total) is int and (product := math.prod(factors) * (world_size or 0)) not in (0, total):
        yield (
            f"The config's train_batch_size is {total}, but Trainer's arguments on {world_size} GPUs make it "
            f'{product}. Make them equal, or write "auto" in the config.'
        )
    for key, asked in request.by_config_key(stated_only=True).items():
        theirs = lookup(config, key)
        is_no_warmup = key.endswith("warmup_num_steps") and (theirs, asked) == (0, 1)
        if key in TWINS and isinstance(theirs, int | float) and theirs != asked and not is_no_warmup:
            yield (
                f"The config's {key} is {theirs}, but Trainer's {TWINS[key]} is {asked}. The config's value "
                'is used here. Make them equal, or write "auto" in the config.'
            )


# MERGED: (was case.py) Puts together the config and the launch that a paste speaks of, and says what stays
# MERGED: open.


_WHAT_DECIDES = {
    "gradient_accumulation_steps": "accumulation",
    "bf16.enabled": "precision",
    "fp16.enabled": "precision",
}
_BROKEN_COMMAND = (
    "A comment or a missing backslash breaks your command in two, so a shell never passes the flags after "
    "it. Remove the comment, or add the backslash."
)


@dataclass
class Case:
    paste: Paste
    launch: Launch | None
    configs: list[Item]
    """The first is the one that runs."""
    preset: str | None = None
    """The shipped file that stands in, where no config was pasted."""
    assumed_config: str | None = None
    """This describes the config, if it was made from no more than what the thread names."""

    @cached_property
    def world_size(self) -> int | None:
        implied = self.configs[0].implied.get("data_parallel_size")
        launched = self.launch.get("world_size") if self.launch else None
        return implied or launched or choice.world_size(self.paste, self.configs[0])

    @cached_property
    def request(self) -> TrainerRequest | None:
        return request_of(self.launch, self.world_size) if self.launch else None

    def config(self) -> dict[str, Any]:
        """A new copy, as it was pasted."""
        item = self.configs[0]
        config = choice.as_config(item)
        stated = self.request.stated if self.request else {}
        # Trainer's --bf16 and --fp16 outrank accelerate's mixed_precision.
        if item.kind == "accelerate_yaml" and (stated.get("bf16") or stated.get("fp16")):
            config |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
        return config

    def fill(self, adapter: Adapter, steps: int | None = None) -> None:
        """In order of rank: the engine's dump, Trainer's arguments, accelerate's settings, defaults."""
        pasted = choice.resolved_values(self.paste)
        if self.assumed_config:
            pasted = _named_values(self.paste) | pasted
        dumped = choice.resolved_values(self.paste, ("engine_config_dump",))
        if self.launch and self.launch.get("accelerate"):
            flags = choice.by_config_key(_accelerates(self.paste, self.launch))
            pasted |= {key: value for key, value in flags.items() if value != "auto"}
            pasted |= dumped
        if not self.request:
            adapter.fill_auto(pasted)
            return
        stated = self.request.by_config_key(stated_only=True, steps=steps)
        resolved = pasted | stated | dumped
        defaults = self.request.by_config_key(stated_only=False, steps=steps)
        if steps:
            defaults.setdefault("scheduler.params.total_num_steps", steps)
        adapter.add_blanks(resolved, defaults)
        taken = adapter.fill_auto(resolved, defaults, f"{self.request.front_end}'s default")
        for key in taken:
            if (what := _WHAT_DECIDES.get(key)) in self.request.unsure:
                adapter.assumed.append(what)
                adapter.guessed.append(key)

    def warnings(self) -> list[str]:
        config = self.config()
        found = [replaced_schedule(config, self.request)]
        if self.request and self.configs[0].kind == "ds_config":
            found += ignored_arguments(config, self.request)
        if self.request:
            found += contradictions(config, self.request, self.world_size)
        if self.launch and self.launch.is_broken_in_two:
            found.append(_BROKEN_COMMAND)
        return printable([warning for warning in found if warning])

    def assumptions(self) -> Iterator[str]:
        """Each ends the sentence "The paste does not state"."""
        if self.preset:
            yield f"the contents of {self.preset}"
        if self.assumed_config:
            yield "the rest of the config"
        if self.configs and self.configs[0].doubt:
            yield "that the config is unchanged by a function that is not pasted"
        if not self.launch:
            return
        if self.launch.rivals:
            yield "which command or YAML ran"
        if not self.request:
            # The flags that were lost may be the ones that show Trainer.
            if any(item.problem and item.problem[0] == "syntax" for item in self.launch.items):
                yield "all of the command"
            return
        config = self.config()
        if self.launch.item.kind == CALL:
            yield "the rest of the script"
        if self.launch.lacks_its_yaml:
            yield "the YAML that the command names"
        if self.launch.is_broken_in_two or any(item.problem for item in self.launch.items):
            yield "some of Trainer's arguments"
        stage = lookup(config, "zero_optimization.stage") or 0
        names_another = self.launch.preset and stage_of(self.launch.preset) != stage
        is_linked = self.launch.may_use_deepspeed or self.configs[0].kind != "ds_config"
        contradicts = any(contradictions(config, self.request, self.world_size))
        if not self.assumed_config and (names_another or contradicts or not is_linked):
            yield "that this config ran with these arguments"

    def obstacle(self) -> str:
        """Why there is no config."""
        if broken := broken_config(self.paste):
            return broken
        launch = self.launch
        if launch and launch.lacks_its_yaml and not launch.get("deepspeed"):
            return f"The settings of {launch} are in a file, which is not opened. Ask for that file."
        if launch and (launch.get("deepspeed") or (launch.get("accelerate") or {}).get("config")):
            return f"The config of {launch} is a file, which is not opened. Ask for that file."
        return "No DeepSpeed config was found."


def case_in(paste: Paste, line: int | None) -> Case:
    """`line` is that of a config, a command or a YAML file."""
    is_launch = any(item.line == line and item.kind in SETTINGS_KINDS for item in paste.items)
    is_config = any(item.line == line for item in paste.of_kind(*choice.CONFIG_KINDS))
    launch = chosen_launch(paste, line if is_launch else None)
    configs = choice.config_items(paste, None if is_launch and not is_config else line)
    if not launch or (configs and (is_config or configs[0].kind != "accelerate_yaml")):
        return Case(paste, launch, configs)
    if broken_config(paste) and not configs:
        return Case(paste, launch, [])  # They pasted a config of their own, so no shipped one stands in.
    if shipped := launch.preset_item():
        return Case(paste, launch, [shipped], f"{launch.front_end}'s {launch.preset}")
    if launch.get("deepspeed"):
        return Case(paste, launch, [])
    if len(configs) > 1 or not launch.get("accelerate"):
        return Case(paste, launch, configs)
    item = _accelerates(paste, launch)
    name = None if configs else launch.get("accelerate").get("config")
    preset = f"TRL's {name}.yaml" if name not in (None, A_FILE) else None
    return Case(paste, launch, [item] if is_deepspeed_setup(item) else [], preset)


def case_or_assumed(paste: Paste, line: int | None) -> Case:
    """Where no config was pasted, a plain one of the stage that the thread names stands in."""
    case = case_in(paste, line)
    named = paste.named_setup
    stage = named.stage
    problems = {item.problem[0] for item in paste.items if item.kind in choice.CONFIG_KINDS and item.problem}
    # Their own config, even if it is broken, is a better start than ours, so it is asked for.
    if case.configs or stage is None or problems - {"missing_referenced_file"}:
        return case
    offloads = named.offloads and stage > 0
    item = Item("ds_config", named.stage_lines[stage], plain_config(stage, offloads))
    described = f"ZeRO-{stage} with offload" if offloads else f"ZeRO-{stage}"
    return Case(paste, case.launch, [item], assumed_config=described)


def _named_values(paste: Paste) -> dict[str, Any]:
    """These are the precision and the accumulation that the thread names, by config key."""
    named = paste.named_setup
    values: dict[str, Any] = {}
    if named.precision:
        values |= {f"{name}.enabled": name == named.precision for name in ("bf16", "fp16")}
    if named.accumulation:
        values["gradient_accumulation_steps"] = named.accumulation
    return values


def broken_config(paste: Paste) -> str | None:
    problems = [item.problem for item in paste.items if item.kind in choice.CONFIG_KINDS and item.problem]
    # A pointer to a file is no obstacle once that file is pasted too.
    whole = bool(paste.of_kind("ds_config"))
    return next(
        (printable(why) for code, why in problems if not (whole and code == "missing_referenced_file")), None
    )


def _accelerates(paste: Paste, launch: Launch) -> Item:
    pasted = [item for item in paste.items if item.kind == "accelerate_yaml" and item.values]
    pasted = [item for item in pasted if item.values.get("distributed_type") in (None, "DEEPSPEED")]
    return launch.accelerate_item(pasted[0] if len(pasted) == 1 else None)
