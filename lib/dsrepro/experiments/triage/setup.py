"""The run that a paste describes, for `check` and for the triage notebook."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from packaging.version import Version

from dsrepro.config import keys
from dsrepro.config.arguments import OPTIMIZERS, SCHEDULES, implied_arguments
from dsrepro.config.keys import AUTOCAST, auto_keys
from dsrepro.contract.job import PLAIN_DEEPSPEED, SIZED_BY_THE_MODEL
from dsrepro.experiments.triage import choice
from dsrepro.experiments.triage.adapt import Adapter, Change, longest_warmup
from dsrepro.experiments.triage.case import Case, broken_config, case_in, case_or_assumed
from dsrepro.experiments.triage.launches import Launch, TrainerRequest
from dsrepro.intake.config_file import MAX_BYTES, parse_config
from dsrepro.intake.items import Item, printable
from dsrepro.intake.lines import STANDARD_INPUT, read_lines
from dsrepro.intake.paste import Paste, can_be_path, read, read_text
from dsrepro.intake.training_settings import OTHER, SPEED_SWITCHES
from dsrepro.launch.machine import devices
from dsrepro.system.errors import BadInput
from dsrepro.values.release_name import is_version
from dsrepro.values.run import Run

# MERGED: (was trainer_run.py) Turns a run of an adapted config into one through Trainer, with the
# MERGED: reporter's arguments.


ENGINE = "trainer_deepspeed"
DEFAULT_WORKLOAD, STAND_IN = "mlp", "causal_lm"
LARGEST_LORA_RANK = 8
_LANGUAGE_MODELS = (STAND_IN, "finetune")
_WARMUP, _LENGTH = "scheduler.params.warmup_num_steps", "scheduler.params.total_num_steps"


def through_trainer(template: Run, adapter: Adapter, request: TrainerRequest, ranks: int) -> Run:
    workload, options = _workload(template, adapter, request)
    arguments = {name: value for name, value in request.arguments.items() if value is not None}
    _schedule(arguments, adapter, request, max(3, template.steps))
    _optimizer(arguments, adapter)
    _checkpointing(arguments, adapter, workload)
    # The config was filled in from the arguments and then scaled, and Trainer wants the two equal.
    arguments |= implied_arguments(adapter.config)
    if workload in _LANGUAGE_MODELS:
        for key in SIZED_BY_THE_MODEL:
            adapter.leave_to_trainer(key)
    if keys.lookup(adapter.config, "zero_optimization.stage") == 3:
        adapter.note("zero.Init", "not tested", "the workload is built whole, and then partitioned.")
    return template.but(
        config=adapter.config,
        ranks=ranks,
        engine=ENGINE,
        workload=workload,
        options=options,
        arguments=arguments | dict(template.arguments),
    )


def _workload(template: Run, adapter: Adapter, request: TrainerRequest) -> tuple[Any, dict[str, Any]]:
    workload, options = template.workload, dict(template.options)
    if workload == DEFAULT_WORKLOAD and not options:
        # Releases before 0.19.2 round rotary buffers, so a Llama would differ whatever the config says.
        workload, options = STAND_IN, {"rotary": False}
        why = f"Trainer runs {STAND_IN}, a small language model with no rotary embeddings, and not mlp."
        adapter.note("The workload", "replaced", why)
    if request.lora_rank and workload not in _LANGUAGE_MODELS:
        adapter.leave_out("LoRA", "it is not added to the workload that was asked for.")
    elif request.lora_rank and "lora" not in options:
        options["lora"] = min(request.lora_rank, LARGEST_LORA_RANK)
        adapter.note_scaled("LoRA's rank", request.lora_rank, options["lora"], "to suit a small workload")
        adapter.note(
            "LoRA's layout",
            "replaced",
            "it is on every linear layer, with alpha twice the rank and no dropout.",
        )
    return workload, options


def _schedule(arguments: dict[str, Any], adapter: Adapter, request: TrainerRequest, steps: int) -> None:
    theirs = request.stated.get("max_steps")
    warmup = request.warmup_in(theirs or steps)
    del arguments["warmup_ratio"]
    arguments |= {"max_steps": steps, "warmup_steps": min(warmup, longest_warmup(steps))}
    if isinstance(length := keys.lookup(adapter.config, _LENGTH), int):
        adapter.change(_LENGTH, steps, "scaled", f"from {length} to {steps}, to end with the run.")
    elif theirs:
        adapter.note_scaled("max_steps", theirs, steps, "to end with the run")
    else:
        adapter.note("max_steps", "filled in", f"{steps}, the run's length, stands in for their epochs.")
    if keys.lookup(adapter.config, _WARMUP) == 0:
        adapter.change(_WARMUP, 1, "replaced", "Trainer takes no 0 here, and DeepSpeed runs 1 the same way.")
    kind, extra = arguments["lr_scheduler_type"], arguments.get("lr_scheduler_kwargs", {})
    takes = set(SCHEDULES.get(kind, ()))
    can_follow = kind in SCHEDULES and extra.keys() <= takes and len(extra) == min(1, len(takes))
    if not can_follow:
        arguments["lr_scheduler_type"] = "linear"
        arguments.pop("lr_scheduler_kwargs", None)
    if adapter.config.get("scheduler"):
        return  # None of Trainer's schedule runs.
    adapter.note_scaled("warmup_steps", warmup, arguments["warmup_steps"], "to end within the run")
    if not can_follow:
        name = "Trainer's schedule" if kind == OTHER else f"the {kind} schedule"
        adapter.leave_out(name, "the reference lacks it as given, so the linear one stands in.")


def _optimizer(arguments: dict[str, Any], adapter: Adapter) -> None:
    optim = arguments.get("optim")
    if optim not in OPTIMIZERS:
        del arguments["optim"]
    if adapter.config.get("optimizer"):
        return
    if optim not in OPTIMIZERS:
        name = "Trainer's optimizer" if optim == OTHER else f"the {optim} optimizer"
        adapter.leave_out(name, "the reference lacks it, so torch's AdamW stands in.")
    offloads = keys.lookup(adapter.config, "zero_optimization.offload_optimizer.device") == "cpu"
    if offloads and adapter.config.get("zero_force_ds_cpu_optimizer") is not False:
        why = "Trainer's own optimizer stands in for DeepSpeedCPUAdam, which accelerate would swap in."
        adapter.note("The optimizer's kernel", "not tested", why)


def _checkpointing(arguments: dict[str, Any], adapter: Adapter, workload: Any) -> None:
    if arguments["gradient_checkpointing"] and workload not in _LANGUAGE_MODELS:
        arguments["gradient_checkpointing"] = False
        adapter.note("gradient_checkpointing", "not tested", "the workload may have no switch for it.")
    extra = arguments.pop("gradient_checkpointing_kwargs", {})
    if arguments["gradient_checkpointing"] and "use_reentrant" in extra:
        arguments["gradient_checkpointing_kwargs"] = {"use_reentrant": extra["use_reentrant"]}


# MERGED: (was setup.py) The run that a paste describes, for `check` and for the triage notebook.


OLDEST_UNDER_TRAINER = Version("0.9.3")  # transformers and accelerate both refuse an older one.
USUAL_RANKS = 2
TRAINERS_SCHEDULE = (
    "The scheduler's length is left to Trainer, and a file alone does not give Trainer's own schedule. "
    "This scheduler warms up logarithmically and Trainer's linearly, so the same script without DeepSpeed "
    'has other learning rates. Give numbers for "auto" to judge the config by itself, or give a Run '
    "Trainer's arguments."
)


@dataclass
class Setup:
    """`run` is None if there is no config that can be run, and `obstacle` then says why."""

    item: Item | None = None
    run: Run | None = None
    changes: list[Change] = field(default_factory=list)
    obstacle: str | None = None
    assumed: list[str] = field(default_factory=list)
    """What can decide a verdict, and the paste does not say."""
    guessed: list[str] = field(default_factory=list)
    """The keys whose "auto" was given a default."""
    left_out: list[str] = field(default_factory=list)
    """What could change the reporter's results, and is not run."""
    warnings: list[str] = field(default_factory=list)
    """For the reporter: where their set-up does not do what it says."""
    launch: Launch | None = None
    """The command or YAML that was followed."""
    world_size: int | None = None
    """The reporter's."""
    has_autocast: bool = False
    """The paste has `torch_autocast` on, and `run` has it off."""
    assumed_config: str | None = None
    """This is as in "ZeRO-3 with offload", if the config was made from no more than what the thread names."""

    def run_on(self, release: str | None, python: str | None = None) -> Run:
        """A release too old for Trainer gets a plain loop, listed in `changes` and `left_out`."""
        if not self.run:
            raise BadInput(f"There is nothing to run. {self.obstacle}")
        run = self.run.but(release=release, python=python)
        is_too_old = run.release and is_version(run.release) and Version(run.release) < OLDEST_UNDER_TRAINER
        if not (run.abilities.trainer and is_too_old):
            return run
        if (what := f"Trainer itself on {run.release}") not in self.left_out:
            self.left_out.append(what)
            why = (
                f"today's Trainer needs DeepSpeed {OLDEST_UNDER_TRAINER}, so a plain loop follows the same "
                "arguments."
            )
            self.changes.append(Change(what, "not tested", why))
        return run.but(engine=PLAIN_DEEPSPEED)

    def to_check(self, run: Run) -> Run:
        """Gives the run its autocast back. `check` can judge that, but plain PyTorch cannot follow it."""
        if not self.has_autocast:
            return run
        if AUTOCAST in self.left_out:
            self.left_out.remove(AUTOCAST)
            why = "the first steps are compared both ways, and the loss curves have it off."
            self.changes[:] = [change for change in self.changes if change.setting != AUTOCAST]
            self.changes.append(Change(AUTOCAST, "switched on and off", why))
        return run.with_config({AUTOCAST: True})


def config_to_check(
    path: Path,
    line: int | None = None,
    left_auto: Iterable[str] = (),
    unused: tuple[str, ...] = (),
    has_model: bool = False,
) -> tuple[dict[str, Any], list[str]]:
    """The file's one config, safe to run and with "auto" filled in, and notes on that. Nothing is scaled.

    There is no note on keys that begin as one of `unused` does.
    """
    paste = read(path)
    case = case_in(paste, line)
    items = case.configs
    if len(items) > 1:
        raise BadInput(
            f"{path} has {len(items)} different configs, on lines {_listed(item.line for item in items)}. "
            "Choose one with --line."
        )
    # A whole config next to a broken one may be the wrong one of the two.
    if (broken := broken_config(paste)) and not line and not (items and items[0].kind == "ds_config"):
        raise BadInput(f"{path}: {broken}")
    if case.launch and not items:
        raise BadInput(f"{path}: {case.obstacle()}")
    notes = [printable(item.doubt) for item in items if item.doubt]
    if notes and not line:
        raise BadInput(f"{path}: {notes[0]} To check it as it is written, give --line {items[0].line}.")
    if case.launch and case.launch.rivals:
        rivals = f"The commands or YAML files on lines {_listed(case.launch.rivals)} differ"
        if case.request and not line and any(auto_keys(case.config())):
            raise BadInput(f"{path}: {rivals}. Choose one with --line.")
        notes.append(f"{rivals}, so none was used.")
        case = replace(case, launch=None)
    adapter = Adapter(case.config() if items else _whole_file(path))
    adapter.make_safe()
    case.fill(adapter)
    for key in left_auto:
        adapter.leave_to_trainer(key)
    if has_model:
        adapter.leave_size_to_the_model()
    notes += [str(change) for change in adapter.changes if not change.setting.startswith(unused)]
    notes += [note for item in items for note in item.repairs]
    if case.launch:
        notes += [
            *case.warnings(),
            *printable([item.problem[1] for item in case.launch.items if item.problem]),
        ]
        notes += [f"The paste does not state {what}, so that was assumed." for what in case.assumptions()]
    if case.request:
        notes.append(f"Only the config is checked, without {', '.join(_beyond_the_config(case.request))}.")
    if broken and items:
        notes.append(f"Another config was passed over. {broken}")
    if named := choice.releases_named(paste):
        notes.append(f"The paste names DeepSpeed {' and '.join(named)}. Only --release chooses what is run.")
    if adapter.follows_trainers_schedule and "scheduler" not in unused:
        notes.append(TRAINERS_SCHEDULE)
    return adapter.config, notes


def prepare(
    paste: Paste,
    *,
    line: int | None = None,
    ranks: int | None = None,
    kernels: bool = False,
    trainer: bool = False,
    assume: bool = False,
    **fields: Any,
) -> Setup:
    """The first config, or the one on `line`, scaled to a small run. `fields` are the run's.

    With `trainer`, a paste that has Trainer's arguments runs through Trainer. With `assume`, one that has no
    config gets a plain one of the stage that it names.
    """
    template = Run(config={"train_micro_batch_size_per_gpu": 1}, ranks=ranks or 1).but(**fields)
    case = case_or_assumed(paste, line) if assume else case_in(paste, line)
    if not case.configs:
        return Setup(obstacle=case.obstacle(), launch=case.launch)
    adapter = Adapter(case.config())
    setup = Setup(
        case.configs[0],
        changes=adapter.changes,
        guessed=adapter.guessed,
        left_out=adapter.left_out,
        warnings=case.warnings(),
        launch=case.launch,
        world_size=case.world_size,
        assumed_config=case.assumed_config,
    )
    ranks = ranks or min(case.world_size or USUAL_RANKS, USUAL_RANKS)
    try:
        _adapt(adapter, case, template, ranks, kernels)
        setup.has_autocast = AUTOCAST in adapter.left_out
        if trainer and case.request:
            setup.run = through_trainer(template, adapter, case.request, ranks)
            for what in case.request.left_out:
                adapter.leave_out(what, "it changes the arithmetic, and is not run.")
            setup.run = setup.run_on(template.release, template.python)
        else:
            setup.run = template.but(config=adapter.config, ranks=ranks)
            if case.request:
                for what in _beyond_the_config(case.request):
                    adapter.leave_out(what, "only the config is run.")
                # Copies of the first triage notebook know nothing of `left_out`.
                adapter.assumed.append("that the config trains alike without Trainer")
            elif adapter.follows_trainers_schedule:
                adapter.left_out.append("Trainer's own schedule")
    except BadInput as error:
        setup.obstacle = printable(str(error))
        return setup
    _note_sources(adapter, case)
    setup.assumed = list(dict.fromkeys([*adapter.assumed, *case.assumptions()]))
    return setup


def _adapt(adapter: Adapter, case: Case, template: Run, ranks: int, kernels: bool) -> None:
    if case.world_size and case.world_size != ranks:
        adapter.note("The number of ranks", "scaled", f"from {case.world_size} to {ranks}.")
    adapter.make_safe()
    case.fill(adapter, max(3, template.steps))
    adapter.scale_batch(case.world_size, ranks)
    adapter.scale_to(template.steps)
    adapter.remove_untestable(ranks)
    adapter.choose_kernels(own=kernels)
    if template.device == "cpu" or len(devices.gpus()) * devices.ranks_per_gpu() < ranks:
        adapter.note_cpu_limits()
    for key in SPEED_SWITCHES:
        if case.launch and case.launch.stated.get(key):
            adapter.note(key, "not tested", "the workload runs without it.")


def _note_sources(adapter: Adapter, case: Case) -> None:
    kind = case.configs[0].kind
    if case.preset:
        adapter.note("The config", "filled in", f"it was not pasted, so {case.preset} is assumed as shipped.")
    elif case.assumed_config:
        adapter.note(
            "The config", "filled in", f"it was not pasted, so plain {case.assumed_config} is assumed."
        )
    elif kind != "ds_config":
        why = f"only its main keys were recovered, from the {kind.replace('_', ' ')}."
        adapter.note("The config", "filled in", why)
        adapter.assumed.append("the rest of the config")
    if case.launch and case.launch.rivals:
        why = f"those on lines {_listed(case.launch.rivals)} differ, and {case.launch} was taken."
        adapter.note("The command or YAML", "filled in", why)


def _beyond_the_config(request: TrainerRequest) -> list[str]:
    lora = ["LoRA"] if request.lora_rank else []
    return ["Trainer itself", *lora, *request.left_out]


def _listed(lines: Iterable[int]) -> str:
    return ", ".join(map(str, islice(lines, 20)))


def _whole_file(path: Path) -> dict[str, Any]:
    """Hjson needs no outer braces."""
    none_found = BadInput(f"{path}: no DeepSpeed config was found. `dsrepro read` shows what was.")
    if (
        str(path) == STANDARD_INPUT
        or not path.expanduser().is_file()
        or path.expanduser().stat().st_size > MAX_BYTES
    ):
        raise none_found
    try:
        config = parse_config("\n".join(line for _, line in read_lines(path))).config
    except BadInput as error:
        raise BadInput(f"{none_found} Read as a whole, {error}") from None
    if not any(key.startswith("train_") for key in config):
        raise none_found
    return config


# MERGED: (was thread.py) `read_thread`: takes a file's path or the pasted text itself.


_ONLY_IN_TEXT = re.compile(r"[{}]|: |==|\s--\w")
_LIKE_A_PATH = re.compile(r"\S+|(?:[/~]|\.\.?/).*|.*\.[A-Za-z]\w{0,4}")


def read_thread(thread: str) -> Paste:
    """What looks like a path is taken for one, so that a mistyped name is not read as a thread."""
    name = thread.strip()
    if name in ("", STANDARD_INPUT):
        raise BadInput("Give the thread's text, or the path of a file that holds it.")
    refuse_link(name)
    if can_be_path(name):
        exists = os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111  (Path's can raise.)
        if exists or (_LIKE_A_PATH.fullmatch(name) and not _ONLY_IN_TEXT.search(name)):
            return read(Path(name))
    return read_text(thread)


def refuse_link(text: str) -> None:
    if re.fullmatch(r"https?://\S+", text.strip()):
        raise BadInput("A link is not fetched. Give the thread's text, or a file that holds it.")
