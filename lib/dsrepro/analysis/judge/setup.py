"""What was a recorded run asked to do? The checks hold the run against this.

`setup_of` gives the same `RecordedSetup` for both kinds of recording, and `JoinedRun` calls it. For our own
loop it is simple: the header has the recipe, and the witness kept its own learning rates. For a watched
script it is pieced together from the DeepSpeed config, the parameter groups that the script made, and what
the ranks saw. Whatever cannot be followed is listed, so that it is left unjudged and not called a fault.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dsrepro.config.keys import DROPPED, beyond_reference, lookup, unknown_keys
from dsrepro.config.recipe import AboutOptimizer, Remarks, read_recipe
from dsrepro.config.schedules import learning_rate
from dsrepro.config.traps import Defaults
from dsrepro.contract.arithmetic import EPS, TORCH_NAMES, OptimizerSettings
from dsrepro.contract.job import Config, Recipe
from dsrepro.contract.recording import NO_GROUP, Header, Loop, Script, Settings, TorchOptimizer
from dsrepro.contract.witness import ParameterGroup, WitnessResult
from dsrepro.system.errors import BadInput
from dsrepro.values.recording import Recording

# Under DeepSpeed, optimizers with these words in their names change what reaches them, and not only what they
# do with it.
_OWN_REDUCTION = ("muon", "onebit", "zeroone")
_PRECISIONS = {name: precision for precision, name in TORCH_NAMES.items()}


@dataclass
class RecordedSetup:
    """What the checks should expect of a run, and what about it they cannot judge."""

    recipe: Recipe
    """For a watched script, its accumulation is the most micro-batches that a step had."""
    ranks: int
    """So many ranks, or whole pipelines, share each batch."""

    # These say how the update can be judged.
    has_formula: bool
    """Whether the optimizer is Adam or SGD, whose update `contract/arithmetic.py` writes out."""
    follows_recipe: bool = False
    """Whether the recipe alone says what the optimizer should do."""
    torch_optimizer: TorchOptimizer | None = None
    """Where there is no formula, this class of torch's may say what the update should be."""
    is_fitted: bool = False
    """Whether the update is instead fitted to the gradients, by `checks/descent.py`."""

    # These say what each update should use.
    follows_schedule: bool = False
    """Whether a script's config has a schedule that we know. Otherwise its rates are taken as they are."""
    group_of: dict[str, int] = field(default_factory=dict)
    """For each tensor, this is its place in a step's `groups`."""
    groups: dict[int, list[ParameterGroup]] = field(default_factory=dict)
    """By step, these are the learning rates and settings that the update should use."""
    first_rates: dict[int, float] = field(default_factory=dict)
    """By step, this is the first group's learning rate, where the config's schedule gives it."""
    schedule_places: dict[int, int] = field(default_factory=dict)
    """By step, this is how many updates the schedule has behind it."""
    muon_matrices: list[str] = field(default_factory=list)
    is_given_updates: bool = False
    """Whether Muon's matrices reach the optimizer orthogonalized, as under ZeRO, and hide their gradient."""

    # These are phrases for the verdict, on what limits it.
    remarks: Remarks = field(default_factory=Remarks)
    unjudgeable: list[str] = field(default_factory=list)
    """The settings that are beyond the reference. Under any of these, no step can be judged."""
    unfollowed: list[str] = field(default_factory=list)
    """The optimizers and schedulers that we cannot follow. The rest of a step is still judged."""
    doubtful_keys: list[str] = field(default_factory=list)
    """The reference does not know these config keys, and the release is too old to say whether it does."""


class _GroupSource(NamedTuple):
    """Where to look up the settings of a tensor's parameter group, as it runs and as it was asked for."""

    rank: int
    """The first rank of the tensor's pipeline stage."""
    live_group: int
    """Its group in the running optimizer."""
    asked_group: int
    """Its group among those that the script made, or `NO_GROUP`."""


def setup_of(recording: Recording) -> RecordedSetup:
    """Works out what a recording's run was asked to do. Every rank must have written its header."""
    header = recording.headers[0]
    if header["script"]:
        return _setup_of_script(recording, header["script"])
    assert header["loop"] and recording.witnessed
    return _setup_of_loop(recording, header["loop"], recording.witnessed)


def precision_of(*torch_names: str) -> str:
    """Returns the coarsest of these types by our name for it, such as "bf16" for "bfloat16"."""
    precisions = [_PRECISIONS.get(name, "fp32") for name in torch_names]
    return max(["fp32", *precisions], key=EPS.__getitem__)


def _setup_of_loop(recording: Recording, loop: Loop, witnessed: WitnessResult) -> RecordedSetup:
    recipe = replace(Recipe(**loop["recipe"]), clipping=witnessed["clipping"])
    # When the reference is the engine, one process stands for every rank. Only its terms show them all.
    first_terms = [term for row in recording.steps[1] if row["detail"] for term in row["detail"]["terms"]]
    ranks = {header["data_rank"] for header in recording.headers} | {term["rank"] for term in first_terms}
    setup = RecordedSetup(
        recipe,
        ranks=len(ranks),
        has_formula=recording.headers[0]["has_formula"],
        follows_recipe=loop["follows_recipe"],
        group_of=witnessed["group_of"],
        groups={number: step["groups"] for number, step in enumerate(witnessed["steps"], 1)},
        muon_matrices=loop["muon_matrices"],
        is_given_updates=loop["is_given_updates"],
    )

    # A line's own count starts again when the run is resumed in new processes, and the schedule must not.
    updates = 0
    for number, rows in recording.steps.items():
        setup.schedule_places[number] = updates
        if not rows[0]["skipped"]:
            updates += 1

    if not setup.groups and setup.follows_recipe and setup.has_formula:
        # The witness could not be built, so only the config can say what the optimizer should do.
        settings = {key: value for key, value in recipe.optimizer_settings.items() if key != "lr"}
        settings["decoupled"] = recipe.optimizer == "AdamW"
        for number, place in setup.schedule_places.items():
            setup.groups[number] = [{"lr": learning_rate(recipe, place), "settings": settings}]
    return setup


def _setup_of_script(recording: Recording, script: Script) -> RecordedSetup:
    header = recording.headers[0]
    ranks = len({rank_header["data_rank"] for rank_header in recording.headers})
    details = [row["detail"] for rows in recording.steps.values() for row in rows if row["detail"]]
    gradient_precision = precision_of(*(detail["gradient_type"] for detail in details))
    clipping_limits = [passes["clipping"] for by_rank in recording.passes.values() for passes in by_rank]
    clipping = clipping_limits[0] if clipping_limits else 0.0

    # Start from what any script shows. Under DeepSpeed, its config then gives the whole recipe.
    plain_recipe, _ = read_recipe({"train_micro_batch_size_per_gpu": 1, "gradient_clipping": clipping}, ranks)
    setup = RecordedSetup(replace(plain_recipe, precision=gradient_precision), ranks, header["has_formula"])
    knows_optimizer = False
    if header["engine"] == "deepspeed":
        try:
            knows_optimizer = _read_config(setup, script, clipping)
        except BadInput as error:
            setup.unjudgeable.append(f"this config ({str(error).rstrip('.')})")
    if len(set(clipping_limits)) > 1:
        setup.unjudgeable.append("a clipping limit that changes from step to step")
    _choose_update_check(setup, header)

    # The units of rounding must allow for what really ran, which may be more or coarser than the config says.
    accumulation = max((term["micros"][-1] + 1 for detail in details for term in detail["terms"]), default=1)
    coarsest = max(setup.recipe.communication_precision, gradient_precision, key=EPS.__getitem__)
    setup.recipe = replace(setup.recipe, accumulation=accumulation, communication_precision=coarsest)

    setup.follows_recipe = knows_optimizer and not script["asked"]
    setup.schedule_places = _schedule_places(recording, setup.recipe)
    if not setup.unjudgeable:
        _fill_in_groups(setup, recording, knows_optimizer)
    return setup


def _read_config(setup: RecordedSetup, script: Script, clipping: float) -> bool:
    """Puts DeepSpeed's config into `setup`, and returns whether it defines an optimizer that we know."""
    config = _sections_in_effect(script)
    # What an omitted `gradient_clipping` means depends on the release, so the engine's own limit is used.
    setup.recipe, setup.remarks = read_recipe(config, setup.ranks, Defaults(clipping))
    setup.unjudgeable = [str(setting) for setting in beyond_reference(config)]
    unmirrored = setup.remarks.unmirrored

    # A key that this release knows and we do not may change the arithmetic.
    setup.unjudgeable += [
        f"the config key {key}" for key in unknown_keys(config) if key in script["known_keys"]
    ]
    setup.doubtful_keys = [] if script["known_keys"] else unknown_keys(config)

    setup.unfollowed = [str(setting) for setting in unmirrored if setting.section == "scheduler"]
    setup.follows_schedule = "scheduler" in config and not setup.unfollowed
    if lookup(script["config"], "torch_autocast.enabled"):
        _allow_for_autocast(setup, script["config"])

    if "optimizer" not in config:
        # The script brought its own, so the remarks on the optimizer that our loop would make do not apply.
        remarks = setup.remarks
        remarks.notes = [note for note in remarks.notes if not isinstance(note, AboutOptimizer)]
        remarks.caveats = [caveat for caveat in remarks.caveats if not isinstance(caveat, AboutOptimizer)]
        return False
    has_unknown_settings = any(setting.section == "optimizer" for setting in unmirrored)
    return setup.recipe.optimizer in ("Adam", "AdamW", "SGD") and not has_unknown_settings


def _sections_in_effect(script: Script) -> Config:
    """Returns the config without what the script has overridden, or what is not read into a recipe."""
    left_out = {*DROPPED, "torch_autocast"}
    if not script["optimizer_of_config"]:
        left_out.add("optimizer")
    if not script["scheduler_of_config"]:
        left_out.add("scheduler")
    return {key: value for key, value in script["config"].items() if key not in left_out}


def _allow_for_autocast(setup: RecordedSetup, config: Config) -> None:
    """Autocast acts before the recorder sees a gradient. After it, DeepSpeed only sends some in its type."""
    dtype = str(lookup(config, "torch_autocast.dtype"))
    if "bf" in dtype:
        setup.recipe = replace(setup.recipe, communication_precision="bf16")
    elif lookup(config, "zero_optimization.stage") and "16" in dtype:
        setup.recipe = replace(setup.recipe, communication_precision="fp16")
    else:
        setup.unjudgeable.append("torch_autocast in fp16 without ZeRO, or with no dtype")


def _choose_update_check(setup: RecordedSetup, header: Header) -> None:
    """Notes in `setup` how this optimizer's update is judged, or why it cannot be."""
    name = str(header["settings"].get("optimizer"))
    if header["engine"] == "deepspeed" and any(word in name.lower() for word in _OWN_REDUCTION):
        setup.unjudgeable.append(f"the optimizer {name}")
    elif not (header["has_formula"] or header.get("torch_optimizer") or header.get("is_fitted")):
        setup.unfollowed.append(f"the update of the optimizer {name}")
    elif header["master_type"] == "float16":
        setup.unfollowed.append("an update in fp16 without master weights")
        setup.has_formula = False
    else:
        setup.torch_optimizer = header.get("torch_optimizer")
        setup.is_fitted = header.get("is_fitted", False)


def _schedule_places(recording: Recording, recipe: Recipe) -> dict[int, int]:
    """Returns, by step, how many updates the schedule should have behind it, where that can be known."""
    configured_start = recipe.scheduler_settings.get("last_batch_iteration", -1)
    overruled = {*recording.steps_with("steps_scheduler"), *recording.steps_with("sets_learning_rate")}
    places = {}
    offset = 0
    for number, (row, *_) in recording.steps.items():
        # Once the script has moved the scheduler or set a rate itself, the config no longer says what is due.
        if row["updates"] is None or number in overruled:
            break
        was_loaded = row["detail"] and row["detail"]["was_loaded"]
        if not was_loaded:
            places[number] = row["updates"] + offset
        elif number in recording.passes:
            # We do not know what the checkpoint held, so this step has no place. Later steps count on from
            # where the scheduler stood before this update.
            position, _ = recording.passes[number][0]["schedule_positions"]
            if position is not None:
                offset = position - configured_start - row["updates"]
    return places


def _fill_in_groups(setup: RecordedSetup, recording: Recording, knows_optimizer: bool) -> None:
    """Works out the rate and settings that each of a script's parameter groups should have in each step."""
    source_by_tensor = _group_sources(recording)
    sources = list(dict.fromkeys(source_by_tensor.values()))
    number_of_source = {source: number for number, source in enumerate(sources)}
    setup.group_of = {name: number_of_source[source] for name, source in source_by_tensor.items()}
    config_settings = dict(setup.recipe.optimizer_settings) if knows_optimizer else {}

    for step, rows in recording.steps.items():
        place = setup.schedule_places.get(step) if setup.follows_schedule else None
        groups = []
        for source in sources:
            script = recording.headers[source.rank]["script"]
            assert script
            # As in torch, a group's own settings go before the optimizer's.
            asked: OptimizerSettings = dict(config_settings)
            if source.asked_group != NO_GROUP:
                asked |= script["asked"][source.asked_group]

            scheduled_rate = None
            if place is not None and "lr" in asked:
                scheduled_rate = learning_rate(setup.recipe, place, source.live_group, asked["lr"])
            if scheduled_rate is not None and source.rank == 0 and source.live_group == 0:
                setup.first_rates[step] = scheduled_rate

            detail = rows[source.rank]["detail"]
            if detail:
                live = detail["groups"][source.live_group]
                settings = _expected_settings(live, asked, script, source.live_group)
                if knows_optimizer:
                    settings["decoupled"] = setup.recipe.optimizer == "AdamW"
                live_rate = settings.pop("lr", 0.0)
                rate = live_rate if scheduled_rate is None else scheduled_rate
                groups.append(ParameterGroup(lr=rate, settings=settings))
        if groups and len(groups) == len(sources):
            setup.groups[step] = groups


def _group_sources(recording: Recording) -> dict[str, _GroupSource]:
    """Returns, by tensor, where its group's settings can be looked up."""
    sources: dict[str, _GroupSource] = {}
    first_rank_of_stage: dict[int, int] = {}
    for rank, header in enumerate(recording.headers):
        assert header["script"]
        first_rank = first_rank_of_stage.setdefault(header["stage"], rank)
        asked_groups = dict(zip(header["sizes"], header["script"]["asked_of"], strict=True))
        details = [row["detail"] for row in recording.ranks[rank].steps.values() if row["detail"]]
        groups_by_step = [detail["given"]["groups"] for detail in details if detail["given"]]
        for index, segment in enumerate(header["segments"]):
            # A segment's group shows only in the steps in which it had a gradient.
            live_group = next((groups[index] for groups in groups_by_step if groups[index] != NO_GROUP), 0)
            name = segment["name"]
            sources.setdefault(name, _GroupSource(first_rank, live_group, asked_groups[name]))
    return sources


def _expected_settings(
    live: Settings, asked: OptimizerSettings, script: Script, live_group: int
) -> OptimizerSettings:
    """Returns a group's live settings, but with those that DeepSpeed changed as it started put back as asked.

    A script may change a setting while it trains, and that is no fault. A setting that was unlike the asked
    one as soon as the engine was built, and has stayed so, is the engine's doing.
    """
    settings: OptimizerSettings = dict(live)
    at_start = script["started"][live_group] if live_group < len(script["started"]) else {}
    # A scheduler sets these as it is built.
    set_by_scheduler = {"lr", "betas", "momentum"} if script["has_scheduler"] else set()
    for key in asked.keys() & (at_start.keys() - set_by_scheduler):
        # The recording is JSON, and so has lists for tuples.
        asked_value = list(asked[key]) if isinstance(asked[key], tuple) else asked[key]
        if asked_value != at_start[key] and at_start[key] == settings.get(key):
            settings[key] = asked_value
    return settings
