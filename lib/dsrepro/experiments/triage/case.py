"""Which config ran with which command, and what does the paste leave open about that?

`case_in` pairs a config from choice.py with a launch from launches.py. Where the launch only names a file
that its front end ships, our copy of that file stands in. The `Case` that comes out fills in the config's
"auto", lists what had to be assumed, and warns where the config overrules what Trainer was asked for.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dsrepro.config.arguments import TWINS
from dsrepro.config.keys import auto_keys, lookup
from dsrepro.contract.job import Config
from dsrepro.experiments.triage import choice
from dsrepro.experiments.triage.adapt import ACCUMULATION, MICRO, TOTAL, Adapter, ByKey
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


class _Shape(NamedTuple):
    """What one of DeepSpeed's schedulers does after its warm-up."""

    trainers_twin: str
    """This `lr_scheduler_type` has the same shape."""
    words: str


_SHAPES = {
    "WarmupLR": _Shape("constant_with_warmup", "stays constant"),
    "WarmupDecayLR": _Shape("linear", "decays linearly"),
    "WarmupCosineLR": _Shape("cosine", "decays as a cosine"),
}
_REMOVE_SCHEDULER = "Remove the scheduler section."
_BROKEN_COMMAND = (
    "A comment or a missing backslash breaks your command in two, so a shell never passes the flags after "
    "it. Remove the comment, or add the backslash."
)
# These keys can decide a verdict. Each has its name in `TrainerRequest.unsure`.
_DECISIVE_KEYS = {ACCUMULATION: "accumulation", "bf16.enabled": "precision", "fp16.enabled": "precision"}
# An item has this problem if it only points to a config file.
_POINTS_TO_A_FILE = "missing_referenced_file"


@dataclass
class Case:
    """A paste's config, with the launch that it is taken to have run under."""

    paste: Paste
    launch: Launch | None
    configs: list[Item]
    """The first is the one that runs. If there are none, `obstacle` says why."""
    preset: str | None = None
    """This names the shipped file that stands in, where no config was pasted."""
    assumed_config: str | None = None
    """This describes the config, if it was made from no more than what the thread names."""

    @cached_property
    def world_size(self) -> int | None:
        """The config's batch keys may imply the reporter's number of ranks, and that outranks the command."""
        implied = self.configs[0].implied.get("data_parallel_size")
        launched = self.launch.get("world_size") if self.launch else None
        return implied or launched or choice.world_size(self.paste, self.configs[0])

    @cached_property
    def request(self) -> TrainerRequest | None:
        """This is None unless the launch uses Trainer."""
        return request_of(self.launch, self.world_size) if self.launch else None

    def config(self) -> Config:
        """Returns a new copy of the config, as it was pasted."""
        item = self.configs[0]
        config = choice.as_config(item)
        stated = self.request.stated if self.request else {}
        # Trainer's --bf16 and --fp16 outrank accelerate's mixed_precision.
        if item.kind == "accelerate_yaml" and (stated.get("bf16") or stated.get("fp16")):
            config |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
        return config

    def fill(self, adapter: Adapter, steps: int | None = None) -> None:
        """Fills in the adapter's "auto". `steps` stands in for a length that the paste gives in epochs."""
        stated = self._stated_values(steps)
        if not self.request:
            adapter.fill_auto(stated)
            return
        defaults = self.request.by_config_key(stated_only=False, steps=steps)
        if steps:
            defaults.setdefault("scheduler.params.total_num_steps", steps)
        adapter.add_implied_auto(stated, defaults)
        took_default = adapter.fill_auto(stated, defaults, f"{self.request.front_end}'s default")
        # A front end's default counts as known, unless the request doubts that it is what ran.
        for key in took_default:
            what = _DECISIVE_KEYS.get(key)
            if what in self.request.unsure:
                adapter.assumed.append(what)
                adapter.guessed.append(key)

    def _stated_values(self, steps: int | None) -> ByKey:
        """Gathers what the paste says of the config's keys. Each source here outranks those before it."""
        values = _values_named_in_thread(self.paste) if self.assumed_config else {}
        values |= choice.resolved_values(self.paste)
        if self.launch and self.launch.get("accelerate"):
            flags = choice.by_config_key(_accelerate_settings(self.paste, self.launch))
            values |= {key: value for key, value in flags.items() if value != "auto"}
        if self.request:
            values |= self.request.by_config_key(stated_only=True, steps=steps)
        # The engine prints its dump once all is filled in, so the dump has what really ran.
        return values | choice.resolved_values(self.paste, ("engine_config_dump",))

    def warnings(self) -> list[str]:
        """Tells the reporter where their set-up does not do what it says."""
        config = self.config()
        warnings = list(_replaced_schedule(config, self.request))
        if self.request and self.configs[0].kind == "ds_config":
            warnings += _ignored_arguments(config, self.request)
        if self.request:
            warnings += _contradictions(config, self.request, self.world_size)
        if self.launch and self.launch.is_broken_in_two:
            warnings.append(_BROKEN_COMMAND)
        return printable(warnings)

    def assumptions(self) -> Iterator[str]:
        """Yields what was assumed. Each phrase ends the sentence "The paste does not state"."""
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
            if any(code == "syntax" for code, _ in self.launch.problems):
                yield "all of the command"
            return
        config = self.config()
        if self.launch.item.kind == CALL:
            yield "the rest of the script"
        if self.launch.lacks_its_yaml:
            yield "the YAML that the command names"
        if self.launch.is_broken_in_two or self.launch.problems:
            yield "some of Trainer's arguments"
        # A thread may hold the config of one run beside the command of another.
        stage = lookup(config, "zero_optimization.stage") or 0
        names_another_stage = self.launch.preset and stage_of(self.launch.preset) != stage
        is_linked = self.launch.may_use_deepspeed or self.configs[0].kind != "ds_config"
        contradicts = any(_contradictions(config, self.request, self.world_size))
        if not self.assumed_config and (names_another_stage or contradicts or not is_linked):
            yield "that this config ran with these arguments"

    def obstacle(self) -> str:
        """Says why there is no config."""
        broken = why_config_is_broken(self.paste)
        if broken:
            return broken
        launch = self.launch
        if launch and launch.lacks_its_yaml and not launch.get("deepspeed"):
            return f"The settings of {launch} are in a file, which is not opened. Ask for that file."
        if launch and (launch.get("deepspeed") or launch.accelerate_flags.get("config")):
            return f"The config of {launch} is a file, which is not opened. Ask for that file."
        return "No DeepSpeed config was found."


def case_in(paste: Paste, line: int | None) -> Case:
    """Pairs a config with a launch. `line` is where the config, command or YAML file to take starts."""
    line_is_launch = any(item.line == line and item.kind in SETTINGS_KINDS for item in paste.items)
    line_is_config = any(item.line == line for item in paste.of_kind(*choice.CONFIG_KINDS))
    launch = chosen_launch(paste, line if line_is_launch else None)
    config_line = None if line_is_launch and not line_is_config else line
    configs = choice.config_items(paste, config_line)
    # A pasted config stands as it is. Only accelerate's settings give way to what the launch names.
    is_settled = bool(configs) and (line_is_config or configs[0].kind != "accelerate_yaml")
    if not launch or is_settled:
        return Case(paste, launch, configs)
    return _case_from_launch(paste, launch, configs)


def _case_from_launch(paste: Paste, launch: Launch, accelerate_files: list[Item]) -> Case:
    """Takes the config from the launch, where the paste has at most accelerate's settings."""
    if why_config_is_broken(paste) and not accelerate_files:
        return Case(paste, launch, [])  # They pasted a config of their own, so no shipped one stands in.
    shipped = launch.preset_item()
    if shipped:
        return Case(paste, launch, [shipped], preset=f"{launch.front_end}'s {launch.preset}")
    if launch.get("deepspeed"):
        return Case(paste, launch, [])  # The launch names a file that we do not have.
    if len(accelerate_files) > 1 or not launch.accelerate_flags:
        return Case(paste, launch, accelerate_files)
    settings = _accelerate_settings(paste, launch)
    name = None if accelerate_files else launch.accelerate_flags.get("config")
    preset = f"TRL's {name}.yaml" if name not in (None, A_FILE) else None
    return Case(paste, launch, [settings] if is_deepspeed_setup(settings) else [], preset=preset)


def case_or_assumed(paste: Paste, line: int | None) -> Case:
    """As `case_in`, but where no config was pasted, a plain one of the stage that is named stands in."""
    case = case_in(paste, line)
    named = paste.named_setup
    stage = named.stage
    # Their own config, even if it is broken, is a better start than ours, so it is asked for.
    has_broken_config = any(code != _POINTS_TO_A_FILE for code, _ in _config_problems(paste))
    if case.configs or stage is None or has_broken_config:
        return case
    offloads = named.offloads and stage > 0
    item = Item("ds_config", named.stage_lines[stage], plain_config(stage, offloads))
    described = f"ZeRO-{stage} with offload" if offloads else f"ZeRO-{stage}"
    return Case(paste, case.launch, [item], assumed_config=described)


def why_config_is_broken(paste: Paste) -> str | None:
    """Says what is wrong with the first config that could not be read, if there is one."""
    has_whole_config = bool(paste.of_kind("ds_config"))
    for code, sentence in _config_problems(paste):
        # A pointer to a file is no obstacle once that file is pasted too.
        if not (has_whole_config and code == _POINTS_TO_A_FILE):
            return printable(sentence)
    return None


def _config_problems(paste: Paste) -> list[tuple[str, str]]:
    return [item.problem for item in paste.items if item.kind in choice.CONFIG_KINDS and item.problem]


def _values_named_in_thread(paste: Paste) -> ByKey:
    """Returns the precision and the accumulation that the thread's sentences name."""
    named = paste.named_setup
    values: ByKey = {}
    if named.precision:
        values |= {f"{name}.enabled": name == named.precision for name in ("bf16", "fp16")}
    if named.accumulation:
        values[ACCUMULATION] = named.accumulation
    return values


def _accelerate_settings(paste: Paste, launch: Launch) -> Item:
    """Returns accelerate's settings: the pasted YAML file's, as the command's flags leave them."""
    return launch.accelerate_item(choice.only_deepspeed_item(paste, "accelerate_yaml"))


def _replaced_schedule(config: Config, request: TrainerRequest | None) -> Iterator[str]:
    """transformers builds no schedule of its own once the config has that section, and does not say so."""
    kind = lookup(config, "scheduler.type")
    if not isinstance(kind, str):
        return
    # With no command, an "auto" in the scheduler is the only sign of Trainer.
    if not request and not any(auto_keys(config["scheduler"])):
        return
    warms_up = _scheduler_warms_up(config, request)
    is_linear = lookup(config, "scheduler.params.warmup_type") == "linear"
    runs_instead = _describe_scheduler(kind, warms_up=warms_up, is_linear=is_linear)
    if not request:
        replaces = "If you use Trainer, the config's scheduler silently replaces its lr_scheduler_type."
        yield f"{replaces} {runs_instead} {_REMOVE_SCHEDULER}"
        return

    asked = request.arguments["lr_scheduler_type"]
    trainer_warms_up = _asks_for_warmup(request) and asked != "constant"
    # "constant" and "constant_with_warmup" have the same shape, and Trainer's warm-up is always linear.
    has_same_shape = kind in _SHAPES and _SHAPES[kind].trainers_twin.startswith(asked)
    has_same_warmup = warms_up == trainer_warms_up and (is_linear or not warms_up)
    if has_same_shape and has_same_warmup:
        return
    schedule = "Trainer's schedule" if asked == OTHER else f"Trainer's {asked} schedule"
    with_warmup = " and its linear warm-up" if trainer_warms_up else ""
    replaces = f"The config's scheduler silently replaces {schedule}{with_warmup}."
    yield f"{replaces} {runs_instead} {_REMOVE_SCHEDULER}"


def _asks_for_warmup(request: TrainerRequest) -> bool:
    # A ratio is taken of a long run. DeepSpeed always warms up for two steps, so two count as none.
    return request.warmup_in(10**6) > 2


def _scheduler_warms_up(config: Config, request: TrainerRequest | None) -> bool:
    steps = lookup(config, "scheduler.params.warmup_num_steps")
    if steps == "auto":
        return not request or _asks_for_warmup(request)
    # An omitted length means DeepSpeed's default of 1,000 steps.
    return not (isinstance(steps, int | float) and steps <= 2)


def _describe_scheduler(kind: str, *, warms_up: bool, is_linear: bool) -> str:
    if kind not in _SHAPES:
        # Any other type is the paste's own text, which is never copied into a report.
        name = kind if kind in ("OneCycle", "LRRangeTest") else "That one"
        return f"{name} runs instead."
    shape = _SHAPES[kind].words
    if warms_up:
        shape = f"warms up {'linearly' if is_linear else 'logarithmically'}, then {shape}"
    return f"{kind} runs instead, which {shape}."


def _ignored_arguments(config: Config, request: TrainerRequest) -> Iterator[str]:
    """Warns of Trainer's clipping and optimizer, where the config keeps them from running."""
    norm = request.arguments["max_grad_norm"]
    if config.get("gradient_clipping") is None and norm:
        yield (
            f"Trainer's max_grad_norm of {norm:g} is ignored, because the config omits gradient_clipping. "
            'Add "gradient_clipping": "auto" to the config.'
        )
    optim = request.stated.get("optim")
    if config.get("optimizer") and optim not in (None, OTHER, "adamw_torch", "adamw_torch_fused", "adamw_hf"):
        yield f"The config's optimizer silently replaces Trainer's {optim}. Remove the optimizer section."


def _contradictions(config: Config, request: TrainerRequest, world_size: int | None) -> Iterator[str]:
    """Warns of each number in the config that differs from its twin among the stated arguments."""
    total = config.get(TOTAL)
    factors = [request.stated.get(TWINS[MICRO]), request.stated.get(TWINS[ACCUMULATION]), world_size]
    product = math.prod(factor or 0 for factor in factors)  # This is 0 unless all three are known.
    if type(total) is int and product not in (0, total):
        yield (
            f"The config's train_batch_size is {total}, but Trainer's arguments on {world_size} GPUs make it "
            f'{product}. Make them equal, or write "auto" in the config.'
        )
    for key, asked in request.by_config_key(stated_only=True).items():
        in_config = lookup(config, key)
        if key not in TWINS or not isinstance(in_config, int | float):
            continue
        # `by_config_key` gives 1 for no warm-up, so that is no contradiction of a 0.
        neither_warms_up = key.endswith("warmup_num_steps") and in_config == 0 and asked == 1
        if in_config != asked and not neither_warms_up:
            yield (
                f"The config's {key} is {in_config}, but Trainer's {TWINS[key]} is {asked}. The config's "
                'value is used here. Make them equal, or write "auto" in the config.'
            )
