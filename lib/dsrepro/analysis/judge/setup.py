"""What a recorded run was asked to do. Our loop and its witness say so, and a script's config shows it."""

from dataclasses import dataclass, field, replace
from typing import Any

from dsrepro.config.keys import DROPPED, beyond_reference, lookup, unknown_keys
from dsrepro.config.recipe import NO_OPTIMIZER, Remarks, read_recipe
from dsrepro.config.schedules import learning_rate
from dsrepro.config.traps import Defaults
from dsrepro.contract.arithmetic import EPS, TORCH_NAMES
from dsrepro.contract.job import Recipe
from dsrepro.contract.recording import NO_GROUP, Header, Loop, Script, Settings, TorchOptimizer
from dsrepro.contract.witness import ParameterGroup, WitnessResult
from dsrepro.system.errors import BadInput
from dsrepro.values.recording import Recording

# These optimizers change what reaches them, and not only what they do with it.
_OWN_REDUCTION = ("muon", "onebit", "zeroone")
_PRECISIONS = {name: precision for precision, name in TORCH_NAMES.items()}


@dataclass
class RecordedSetup:
    recipe: Recipe
    """Its accumulation is the most micro-batches that a step had."""
    ranks: int
    """So many ranks, or whole pipelines, share each batch."""
    has_formula: bool
    follows_recipe: bool = False
    """Whether the recipe alone says what the optimizer should do."""
    torch_optimizer: TorchOptimizer | None = None
    """Where there is no formula, this class may say what the update should be."""
    is_fitted: bool = False
    """Or the update may be fitted to the gradients."""
    follows_schedule: bool = False
    """Whether a script's config has a schedule that we know. Otherwise its rates are taken as they are."""
    group_of: dict[str, int] = field(default_factory=dict)
    groups: dict[int, list[ParameterGroup]] = field(default_factory=dict)
    """By step, this is what the update should use."""
    first_rates: dict[int, float] = field(default_factory=dict)
    """By step, this is the first group's learning rate, where the config's schedule gives it."""
    schedule_places: dict[int, int] = field(default_factory=dict)
    """By step, this is how many updates the schedule has behind it."""
    muon_matrices: list[str] = field(default_factory=list)
    is_given_updates: bool = False
    remarks: Remarks = field(default_factory=Remarks)
    beyond: list[str] = field(default_factory=list)
    """Under these settings no step can be judged."""
    unfollowed: list[str] = field(default_factory=list)
    """These leave the update unjudged, and the rest to be judged."""
    doubtful_keys: list[str] = field(default_factory=list)
    """The reference does not know these, and the release is too old to say whether it does."""


def setup_of(recording: Recording) -> RecordedSetup:
    header = recording.headers[0]
    if header["script"]:
        return _of_script(recording, header["script"])
    assert header["loop"] and recording.witnessed
    return _of_loop(recording, header["loop"], recording.witnessed)


def precision_of(*torch_names: str) -> str:
    """This gives the coarsest."""
    return max(["fp32", *(_PRECISIONS.get(name, "fp32") for name in torch_names)], key=EPS.__getitem__)


def _of_loop(recording: Recording, loop: Loop, witnessed: WitnessResult) -> RecordedSetup:
    recipe = replace(Recipe(**loop["recipe"]), clipping=witnessed["clipping"])
    terms = [term for row in recording.steps[1] if row["detail"] for term in row["detail"]["terms"]]
    # The reference is one process that stands for every rank.
    ranks = {each["data_rank"] for each in recording.headers} | {term["rank"] for term in terms}
    setup = RecordedSetup(recipe, len(ranks), recording.headers[0]["has_formula"], loop["follows_recipe"])
    setup.group_of = witnessed["group_of"]
    setup.muon_matrices = loop["muon_matrices"]
    setup.is_given_updates = loop["is_given_updates"]
    # A line's own count starts again when the run is resumed in new processes, and the schedule must not.
    updates = 0
    for number, rows in recording.steps.items():
        setup.schedule_places[number] = updates
        updates += not rows[0]["skipped"]
    setup.groups = {number: each["groups"] for number, each in enumerate(witnessed["steps"], 1)}
    if not setup.groups and setup.follows_recipe and setup.has_formula:
        # With no second model, only the config can say what the optimizer should do.
        settings = {key: value for key, value in recipe.optimizer_settings.items() if key != "lr"}
        settings["decoupled"] = recipe.optimizer == "AdamW"
        for number, place in setup.schedule_places.items():
            setup.groups[number] = [{"lr": learning_rate(recipe, place), "settings": settings}]
    return setup


def _of_script(recording: Recording, script: Script) -> RecordedSetup:
    header = recording.headers[0]
    limits = [each["clipping"] for ranks in recording.passes.values() for each in ranks] or [0.0]
    details = [row["detail"] for rows in recording.steps.values() for row in rows if row["detail"]]
    in_use = precision_of(*(each["gradient_type"] for each in details))
    ranks = len({each["data_rank"] for each in recording.headers})

    plain = read_recipe({"train_micro_batch_size_per_gpu": 1, "gradient_clipping": limits[0]}, ranks)[0]
    setup = RecordedSetup(replace(plain, precision=in_use), ranks, header["has_formula"])
    knows_optimizer = False
    if header["engine"] == "deepspeed":
        try:
            knows_optimizer = _read_config(setup, recording, script, limits[0])
        except BadInput as error:
            setup.beyond.append(f"this config ({str(error).rstrip('.')})")
    if len(set(limits)) > 1:
        setup.beyond.append("a clipping limit that changes from step to step")
    _choose_update_check(setup, header)

    accumulation = max((term["micros"][-1] + 1 for each in details for term in each["terms"]), default=1)
    coarsest = max(setup.recipe.communication_precision, in_use, key=EPS.__getitem__)
    setup.recipe = replace(setup.recipe, accumulation=accumulation, communication_precision=coarsest)
    setup.follows_recipe = knows_optimizer and not script["asked"]
    setup.schedule_places = _schedule_places(recording, setup.recipe)
    if not setup.beyond:
        _expect_groups(setup, recording, knows_optimizer)
    return setup


def _read_config(setup: RecordedSetup, recording: Recording, script: Script, clipping: float) -> bool:
    """Puts DeepSpeed's config into `setup`, and says whether it defines the optimizer."""
    unused = {*DROPPED, "torch_autocast"}
    unused |= set() if script["optimizer_of_config"] else {"optimizer"}
    unused |= set() if script["scheduler_of_config"] else {"scheduler"}
    config = {key: value for key, value in script["config"].items() if key not in unused}
    setup.recipe, setup.remarks = read_recipe(config, setup.ranks, Defaults(clipping))
    setup.beyond = beyond_reference(config)
    others = [each for each in setup.remarks.unmirrored if each not in setup.beyond]
    setup.beyond += [f"the config key {key}" for key in unknown_keys(config) if key in script["known_keys"]]
    setup.doubtful_keys = [] if script["known_keys"] else unknown_keys(config)
    setup.unfollowed = [each for each in others if each.startswith("scheduler")]
    setup.follows_schedule = "scheduler" in config and not setup.unfollowed
    if lookup(script["config"], "torch_autocast.enabled"):
        _allow_for_autocast(setup, script["config"])
    if "optimizer" not in config:
        setup.remarks.notes = [each for each in setup.remarks.notes if each != NO_OPTIMIZER]
        setup.remarks.caveats = [each for each in setup.remarks.caveats if "WarmupDecayLR" not in each]
        return False
    is_varied = any(each.startswith("optimizer") for each in others)
    return setup.recipe.optimizer in ("Adam", "AdamW", "SGD") and not is_varied


def _allow_for_autocast(setup: RecordedSetup, config: dict[str, Any]) -> None:
    """Autocast acts before the taps. After them, DeepSpeed only sends some gradients in its type."""
    dtype = str(lookup(config, "torch_autocast.dtype"))
    if "bf" in dtype:
        setup.recipe = replace(setup.recipe, communication_precision="bf16")
    elif lookup(config, "zero_optimization.stage") and "16" in dtype:
        setup.recipe = replace(setup.recipe, communication_precision="fp16")
    else:
        setup.beyond.append("torch_autocast in fp16 without ZeRO, or with no dtype")


def _choose_update_check(setup: RecordedSetup, header: Header) -> None:
    name = str(header["settings"].get("optimizer"))
    if header["engine"] == "deepspeed" and any(word in name.lower() for word in _OWN_REDUCTION):
        setup.beyond.append(f"the optimizer {name}")
    elif not (header["has_formula"] or header.get("torch_optimizer") or header.get("is_fitted")):
        setup.unfollowed.append(f"the update of the optimizer {name}")
    elif header["master_type"] == "float16":
        setup.unfollowed.append("an update in fp16 without master weights")
        setup.has_formula = False
    else:
        setup.torch_optimizer = header.get("torch_optimizer")
        setup.is_fitted = header.get("is_fitted", False)


def _schedule_places(recording: Recording, recipe: Recipe) -> dict[int, int]:
    """What a checkpoint held is not known, so the step after loading one has no place.

    Nor has any once the script has moved the scheduler or set a rate itself.
    """
    resumed_from = recipe.scheduler_settings.get("last_batch_iteration", -1)
    places = {}
    offset = 0
    overruled = {*recording.steps_with("steps_scheduler"), *recording.steps_with("sets_learning_rate")}
    for number, (row, *_) in recording.steps.items():
        if row["updates"] is None or number in overruled:
            break
        if not (row["detail"] and row["detail"]["was_loaded"]):
            places[number] = row["updates"] + offset
        elif number in recording.passes and recording.passes[number][0]["schedule_positions"][0] is not None:
            position = recording.passes[number][0]["schedule_positions"][0] or 0
            offset = position - resumed_from - row["updates"]
    return places


def _expect_groups(setup: RecordedSetup, recording: Recording, knows_optimizer: bool) -> None:
    sources = _sources_of_groups(recording)
    numbers = {source: number for number, source in enumerate(dict.fromkeys(sources.values()))}
    setup.group_of = {name: numbers[source] for name, source in sources.items()}
    of_config = dict(setup.recipe.optimizer_settings) if knows_optimizer else {}
    for step, rows in recording.steps.items():
        place = setup.schedule_places.get(step) if setup.follows_schedule else None
        groups = []
        for rank, live, asked in numbers:
            script = recording.headers[rank]["script"]
            detail = rows[rank]["detail"]
            assert script
            wanted: dict[str, Any] = of_config | (script["asked"][asked] if asked != NO_GROUP else {})
            rate = None
            if place is not None and "lr" in wanted:
                rate = learning_rate(setup.recipe, place, live, wanted["lr"])
            if rate is not None and (rank, live) == (0, 0):
                setup.first_rates[step] = rate
            if detail:
                settings = _as_asked(detail["groups"][live], wanted, script, live)
                settings |= {"decoupled": setup.recipe.optimizer == "AdamW"} if knows_optimizer else {}
                applied = settings.pop("lr", 0.0)
                groups.append(ParameterGroup(lr=applied if rate is None else rate, settings=settings))
        if groups and len(groups) == len(numbers):
            setup.groups[step] = groups


def _sources_of_groups(recording: Recording) -> dict[str, tuple[int, int, int]]:
    """Each tensor has a rank that stands for its stage, a group in the optimizer, and one in the script."""
    sources: dict[str, tuple[int, int, int]] = {}
    first_of_stage: dict[int, int] = {}
    for rank, header in enumerate(recording.headers):
        assert header["script"]
        first = first_of_stage.setdefault(header["stage"], rank)
        asked_of = dict(zip(header["sizes"], header["script"]["asked_of"], strict=True))
        details = [row["detail"] for row in recording.ranks[rank].steps.values() if row["detail"]]
        caught = [each["given"]["groups"] for each in details if each["given"]]
        for index, segment in enumerate(header["segments"]):
            live = next((groups[index] for groups in caught if groups[index] != NO_GROUP), 0)
            sources.setdefault(segment["name"], (first, live, asked_of[segment["name"]]))
    return sources


def _as_asked(live: Settings, wanted: dict[str, Any], script: Script, number: int) -> dict[str, Any]:
    """A setting is the live one, which a script may change, unless DeepSpeed changed it while it started."""
    settings: dict[str, Any] = dict(live)
    started = script["started"][number] if number < len(script["started"]) else {}
    # A scheduler sets these as it is built.
    schedulers_own = {"lr", "betas", "momentum"} if script["has_scheduler"] else set()
    for key in wanted.keys() & started.keys() - schedulers_own:
        value = list(wanted[key]) if isinstance(wanted[key], tuple) else wanted[key]
        if value != started[key] == settings.get(key):
            settings[key] = value
    return settings
