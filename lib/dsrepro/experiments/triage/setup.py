"""Which config or run does a paste describe?

Both entry points find the paste's `Case`, make its config safe, and fill in its "auto". There they part:

    config_to_check   gives that config at its own size, for `check` and the other commands that take a file.
                      It refuses a paste that is ambiguous, since the user can choose with --line.
    prepare           scales it down to a small `Run`, for the triage notebook and for `bisect` and `sweep`.
                      It takes the first choice, and lists what it has assumed in a `Setup`.

`read_thread` reads the notebook's input, which may be a path or the pasted text itself.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from packaging.version import Version

from dsrepro.config.keys import AUTOCAST, auto_keys
from dsrepro.contract.job import PLAIN_DEEPSPEED, Config
from dsrepro.experiments.triage import choice
from dsrepro.experiments.triage.adapt import Adapter, Change
from dsrepro.experiments.triage.case import Case, case_in, case_or_assumed, why_config_is_broken
from dsrepro.experiments.triage.launches import Launch
from dsrepro.experiments.triage.small_run import scale_down, schedule_length, through_trainer
from dsrepro.intake.config_file import MAX_BYTES, parse_config
from dsrepro.intake.items import Item, printable
from dsrepro.intake.lines import STANDARD_INPUT, read_lines
from dsrepro.intake.paste import Paste, can_be_path, read, read_text
from dsrepro.system.errors import BadInput
from dsrepro.values.release_name import is_version
from dsrepro.values.run import Run

USUAL_RANKS = 2
_TRAINERS_SCHEDULE = (
    "The scheduler's length is left to Trainer, and a file alone does not give Trainer's own schedule. "
    "This scheduler warms up logarithmically and Trainer's linearly, so the same script without DeepSpeed "
    'has other learning rates. Give numbers for "auto" to judge the config by itself, or give a Run '
    "Trainer's arguments."
)

_OLDEST_UNDER_TRAINER = Version("0.9.3")  # transformers and accelerate both refuse an older DeepSpeed.
# A path is one word, starts as a path does, or ends with a suffix.
_LIKE_A_PATH = re.compile(r"\S+|(?:[/~]|\.\.?/).*|.*\.[A-Za-z]\w{0,4}")
# These marks are those of a config, of YAML, of a pinned version and of a flag.
_ONLY_IN_TEXT = re.compile(r"[{}]|: |==|\s--\w")


class TrainersScheduleNote(str):
    """Says that a file leaves its schedule to Trainer, in which case `check` may not say that it agrees."""


def config_to_check(
    path: Path,
    line: int | None = None,
    left_auto: Iterable[str] = (),
    unused: tuple[str, ...] = (),
    has_model: bool = False,
) -> tuple[Config, list[str]]:
    """Returns the file's one config, safe to run and with "auto" filled in, and notes on that.

    Nothing is scaled. The other parameters are for predicting memory: the keys in `left_auto` stay "auto",
    keys that begin as one of `unused` does get no note, and with `has_model` no batch or precision is
    guessed.
    """
    case = case_in(read(path), line)
    _refuse_unclear_case(case, path, line)
    notes = [printable(item.doubt) for item in case.configs if item.doubt]
    if case.launch and case.launch.rivals:
        rivals = f"The commands or YAML files on lines {listed_lines(case.launch.rivals)} differ"
        # The choice matters only if Trainer's arguments would fill something in.
        if case.request and not line and any(auto_keys(case.config())):
            raise BadInput(f"{path}: {rivals}. Choose one with --line.")
        notes.append(f"{rivals}, so none was used.")
        case = replace(case, launch=None)

    adapter = Adapter(case.config() if case.configs else _parse_whole_file(path))
    adapter.make_safe()
    case.fill(adapter)
    for key in left_auto:
        adapter.leave_to_trainer(key)
    if has_model:
        adapter.leave_size_to_the_model()

    notes += [str(change) for change in adapter.changes if not change.setting.startswith(unused)]
    notes += _notes_on_paste(case)
    if adapter.follows_trainers_schedule and "scheduler" not in unused:
        notes.append(TrainersScheduleNote(_TRAINERS_SCHEDULE))
    return adapter.config, notes


def _refuse_unclear_case(case: Case, path: Path, line: int | None) -> None:
    """Raises unless it is plain which config the user means."""
    if len(case.configs) > 1:
        lines = listed_lines(item.line for item in case.configs)
        raise BadInput(
            f"{path} has {len(case.configs)} different configs, on lines {lines}. Choose one with --line."
        )
    item = case.configs[0] if case.configs else None
    # The engine's dump or accelerate's settings must not stand in, unasked, for a config that is broken.
    broken = why_config_is_broken(case.paste)
    has_whole_config = item is not None and item.kind == "ds_config"
    if broken and not line and not has_whole_config:
        raise BadInput(f"{path}: {broken}")
    if case.launch and not item:
        raise BadInput(f"{path}: {case.obstacle()}")
    if item and item.doubt and not line:
        raise BadInput(
            f"{path}: {printable(item.doubt)} To check it as it is written, give --line {item.line}."
        )


def _parse_whole_file(path: Path) -> Config:
    """Reads the whole file as one config. Hjson needs no outer braces, so the scanner may have found none."""
    none_found = BadInput(f"{path}: no DeepSpeed config was found. `dsrepro read` shows what was.")
    if str(path) == STANDARD_INPUT:
        raise none_found
    file = path.expanduser()
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise none_found
    try:
        config = parse_config("\n".join(line for _, line in read_lines(path))).config
    except BadInput as error:
        raise BadInput(f"{none_found} Read as a whole, {error}") from None
    # Hjson parses much that is no config, and every config has a batch key.
    if not any(key.startswith("train_") for key in config):
        raise none_found
    return config


def _notes_on_paste(case: Case) -> list[str]:
    """Says what the paste holds beside its config, and what was made of that."""
    notes = [note for item in case.configs for note in item.repairs]
    if case.launch:
        notes += case.warnings()
        notes += printable([sentence for _, sentence in case.launch.problems])
        notes += [f"The paste does not state {what}, so that was assumed." for what in case.assumptions()]
    if case.request:
        lora = ["LoRA"] if case.request.lora_rank else []
        not_run = ["Trainer itself", *lora, *case.request.left_out]
        notes.append(f"Only the config is checked, without {', '.join(not_run)}.")
    broken = why_config_is_broken(case.paste)
    if broken and case.configs:
        notes.append(f"Another config was passed over. {broken}")
    releases = choice.releases_named(case.paste)
    if releases:
        notes.append(
            f"The paste names DeepSpeed {' and '.join(releases)}. Only --release chooses what is run."
        )
    return notes


@dataclass
class Setup:
    """The small run that stands in for the reporter's, with each way in which it may differ from theirs."""

    item: Item | None = None
    """This is the config, as it was found in the paste or assumed."""
    run: Run | None = None
    """This is None if there is no config that can be run, and `obstacle` then says why."""
    changes: list[Change] = field(default_factory=list)
    obstacle: str | None = None
    assumed: list[str] = field(default_factory=list)
    """These can decide a verdict, and the paste does not state them."""
    guessed: list[str] = field(default_factory=list)
    """These are the keys whose "auto" was given a default."""
    left_out: list[str] = field(default_factory=list)
    """These could change the reporter's results, and are not run."""
    warnings: list[str] = field(default_factory=list)
    """These tell the reporter where their set-up does not do what it says."""
    launch: Launch | None = None
    """This is the command or YAML that was followed."""
    world_size: int | None = None
    """This is the reporter's number of ranks, and not the run's."""
    has_autocast: bool = False
    """Whether the paste has `torch_autocast` on. `run` always has it off."""
    assumed_config: str | None = None
    """This is as in "ZeRO-3 with offload", if the config was made from no more than what the thread names."""

    def run_on(self, release: str | None, python: str | None = None) -> Run:
        """Returns the run on another release or interpreter.

        A release that is too old for Trainer gets a plain loop, which is added to `changes` and `left_out`.
        """
        if not self.run:
            raise BadInput(f"There is nothing to run. {self.obstacle}")
        run = self.run.but(release=release, python=python)
        is_too_old = run.release and is_version(run.release) and Version(run.release) < _OLDEST_UNDER_TRAINER
        if not (run.abilities.trainer and is_too_old):
            return run
        what = f"Trainer itself on {run.release}"
        if what not in self.left_out:
            self.left_out.append(what)
            why = (
                f"today's Trainer needs DeepSpeed {_OLDEST_UNDER_TRAINER}, so a plain loop follows the same "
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


def prepare(
    paste: Paste,
    *,
    line: int | None = None,
    ranks: int | None = None,
    kernels: bool = False,
    assume: bool = False,
    **fields: Any,
) -> Setup:
    """Scales the paste's first config, or the one on `line`, to a small run. `fields` are the run's.

    A paste that has Trainer's arguments runs through Trainer. With `kernels`, DeepSpeed's own Adam is
    compiled. With `assume`, a paste that has no config gets a plain one of the stage that it names.
    """
    # The caller's fields are checked first, so that a bad one is refused and not blamed on the paste.
    template = Run(config={"train_micro_batch_size_per_gpu": 1}, ranks=ranks or 1).but(**fields)
    case = case_or_assumed(paste, line) if assume else case_in(paste, line)
    if not case.configs:
        return Setup(obstacle=case.obstacle(), launch=case.launch)
    adapter = Adapter(case.config())
    # The set-up shares the adapter's lists, so it also has the changes that were made before an obstacle.
    setup = Setup(
        item=case.configs[0],
        changes=adapter.changes,
        guessed=adapter.guessed,
        left_out=adapter.left_out,
        warnings=case.warnings(),
        launch=case.launch,
        world_size=case.world_size,
        assumed_config=case.assumed_config,
    )
    ranks = ranks or min(case.world_size or USUAL_RANKS, USUAL_RANKS)
    if case.world_size and case.world_size != ranks:
        adapter.note("The number of ranks", "scaled", f"from {case.world_size} to {ranks}.")
    try:
        adapter.make_safe()
        case.fill(adapter, schedule_length(template.steps))
        scale_down(adapter, case, template, ranks, kernels)
        setup.has_autocast = AUTOCAST in adapter.left_out
        if case.request:
            setup.run = through_trainer(template, adapter, case.request, ranks)
            for what in case.request.left_out:
                adapter.leave_out(what, "it changes the arithmetic, and is not run.")
            setup.run = setup.run_on(template.release, template.python)
        else:
            setup.run = template.but(config=adapter.config, ranks=ranks)
            if adapter.follows_trainers_schedule:
                adapter.left_out.append("Trainer's own schedule")
    except BadInput as error:
        setup.obstacle = printable(str(error))
        return setup
    _note_sources(adapter, case)
    setup.assumed = list(dict.fromkeys([*adapter.assumed, *case.assumptions()]))
    return setup


def _note_sources(adapter: Adapter, case: Case) -> None:
    """Notes where the config and the launch came from, unless the paste simply had one of each."""
    kind = case.configs[0].kind
    if case.preset:
        adapter.note("The config", "filled in", f"it was not pasted, so {case.preset} is assumed as shipped.")
    elif case.assumed_config:
        why = f"it was not pasted, so plain {case.assumed_config} is assumed."
        adapter.note("The config", "filled in", why)
    elif kind != "ds_config":
        why = f"only its main keys were recovered, from the {kind.replace('_', ' ')}."
        adapter.note("The config", "filled in", why)
        adapter.assumed.append("the rest of the config")
    if case.launch and case.launch.rivals:
        why = f"those on lines {listed_lines(case.launch.rivals)} differ, and {case.launch} was taken."
        adapter.note("The command or YAML", "filled in", why)


def listed_lines(lines: Iterable[int]) -> str:
    """Joins line numbers for a sentence. A paste can have hundreds of items, so only the first are named."""
    return ", ".join(map(str, islice(lines, 20)))


def read_thread(thread: str) -> Paste:
    """Reads a thread from its text, or from the file that `thread` names.

    What looks like a path is taken for one, so that a mistyped name is not read as a thread.
    """
    name = thread.strip()
    if name in ("", STANDARD_INPUT):
        raise BadInput("Give the thread's text, or the path of a file that holds it.")
    refuse_link(name)
    return read(Path(name)) if _is_meant_as_path(name) else read_text(thread)


def _is_meant_as_path(text: str) -> bool:
    if not can_be_path(text):
        return False
    if os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111  (Path's can raise.)
        return True
    return bool(_LIKE_A_PATH.fullmatch(text)) and not _ONLY_IN_TEXT.search(text)


def refuse_link(text: str) -> None:
    """Raises if the text is only a link, since triage fetches nothing."""
    if re.fullmatch(r"https?://\S+", text.strip()):
        raise BadInput("A link is not fetched. Give the thread's text, or a file that holds it.")
