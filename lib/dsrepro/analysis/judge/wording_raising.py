"""Words where a rank raised its error, and why."""

from dsrepro.analysis.judge.checks.raising import DEEPSPEED, ErrorReason, ExplainedError, odd_operand
from dsrepro.analysis.judge.wording_ranks import DOING, innermost_of
from dsrepro.contract.failure import (
    META_DEVICE,
    SCRIPT,
    ZERO_INIT,
    CodeOwner,
    Container,
    Holder,
    Oddity,
    Operand,
    Scene,
)
from dsrepro.system.wording import joined_by_and

_GATHER = (
    "Call the module that owns it, or use it inside deepspeed.zero.GatheredParameters. "
    "Its whole shape is its ds_shape. ZeRO-2 keeps every weight whole."
)
# Each has what such a tensor is, and what makes one.
_ODDITIES: dict[Oddity, tuple[str, str]] = {
    "inference": (
        "an inference tensor",
        "torch.inference_mode makes those, and they cannot take part in training. Use torch.no_grad there.",
    ),
    "meta": (
        "on the meta device",
        "Such a tensor has no values. Give it real ones before it is used, or build it on a real device.",
    ),
    "freed": (
        "without storage",
        "Sharding and offloading free a tensor's storage once its module is done. Use it within that call.",
    ),
    "sparse": ("sparse", "Make it dense, or use an operation that takes sparse tensors."),
    "strided": ("not contiguous", "Transposing and slicing make those. Call contiguous() on it first."),
}
# Each has what was asked in its place, and what to change.
_HOLDERS: dict[Holder, tuple[str, str]] = {
    "engine": (
        "a bare module, and only DeepSpeed's engine has that",
        "Pass the engine that deepspeed.initialize returned, and not its model or a part of that.",
    ),
    "wrapped model": ("DDP's wrapper, and only the model inside has that", "Ask the wrapper's `module`."),
    "model's config": (
        "the engine's `config`, which is DeepSpeed's and hides the model's",
        "Ask `engine.module.config`, or read it before the model is wrapped.",
    ),
}
# Each has a clause on what happened, and what to change.
_REASONS = {
    ErrorReason.NO_ENGINE: (
        "{names} was partitioned for ZeRO-3 as it was built, and no engine holds its model, so nothing "
        "gathers it",
        "Give that model to deepspeed.initialize before it is called, or build it outside zero.Init. "
        "from_pretrained uses zero.Init once a ZeRO-3 config exists.",
    ),
    ErrorReason.NOT_GATHERED: (
        "{names} is used while ZeRO-3 has it partitioned, so it is empty. ZeRO-3 gathers a weight only "
        "while its own module is called",
        _GATHER,
    ),
    ErrorReason.EMPTY_TENSOR: (
        "the error is about a tensor of size 0, which is how a weight looks while ZeRO-3 has it partitioned",
        f"Look for a weight that is used, loaded or recomputed outside a call of its own module. {_GATHER}",
    ),
    ErrorReason.OTHER_DTYPE: (
        "DeepSpeed keeps the model in {dtype}, as its config says, and {meeting}",
        "DeepSpeed casts the weights, and uses no autocast unless it is asked to. Cast that tensor to the "
        "type that the operation needs, or change the config's precision.",
    ),
    ErrorReason.OTHER_DEVICE: (
        "one operation was given tensors on different devices",
        "Move inputs to engine.device, and register a tensor that the model keeps as a buffer.",
    ),
    ErrorReason.ODD_TENSOR: ("{odd}", "{for_odd}"),
    ErrorReason.DETACHED_LOSS: (
        "the loss does not depend on any weight that trains",
        "Look for frozen weights, no_grad or detach on its way. Under reentrant checkpointing with frozen "
        "embeddings, call enable_input_require_grads() or pass use_reentrant=False.",
    ),
    ErrorReason.LATE_WEIGHT: (
        "{names} came into the model after deepspeed.initialize, so ZeRO-3 does not know it",
        "Make every weight before deepspeed.initialize, and keep a table that is rebuilt as a buffer.",
    ),
    ErrorReason.UNREDUCED: (
        "{names} got no gradient in the pass before, and DDP waits for every weight's",
        "Use each weight in every pass, freeze it, or give DDP find_unused_parameters=True.",
    ),
    ErrorReason.OTHER_PATH: (
        "this pass ran {first} where the pass before ran {last}, and ZeRO-3 fetches weights in the order "
        "that it saw before",
        "Run the same modules in every pass, as with LayerDrop off. Or make their parent one of ZeRO-3's "
        "leaf modules, or try a newer DeepSpeed.",
    ),
    ErrorReason.WRONG_OBJECT: ("{raiser} looks for `{lacking}` on {asked}", "{for_holder}"),
    ErrorReason.LACKING: (
        "{raiser} asks for `{lacking}`, which {owner} does not have",
        "{other_versions}",
    ),
    ErrorReason.REFUSED: (
        "DeepSpeed refuses the call of {entry} that {caller} makes{condition}",
        "{other_call}",
    ),
}


def of_error(scene: Scene, explained: ExplainedError | None) -> str:
    if not explained:
        return _of_scene(scene)
    clause, advice = cause_of(explained)
    return f"The cause is that {clause}. {advice} {_of_scene(scene)}"


def _of_scene(scene: Scene) -> str:
    """This says where it was, whatever the cause."""
    places = [DOING.get(scene["activity"]), scene["module"] and f"in the module {scene['module']}"]
    said = f"It was {', '.join(filter(None, [*places, innermost_of(scene['calls'])]))}."
    if scene.get("of_torch"):
        said += f" It failed in torch's {scene['of_torch']}."
    elif scene["raiser"]["package"] not in (SCRIPT, DEEPSPEED):
        said += f" It failed in {_of_code(scene['raiser'])}."
    if scene["operands"]:
        shows_devices = len({each["device"] for each in scene["operands"]}) > 1
        operands = [_of_operand(each, shows_devices) for each in scene["operands"]]
        said += f" The failing statement has {joined_by_and(operands)}."
    containers = [_of_container(each, scene) for each in scene.get("containers", [])]
    if containers:
        said += f" The statement looks into {joined_by_and(containers)}."
    contexts = [
        f"{each['name']}, opened in {each['opened_in']}" if each["opened_in"] else each["name"]
        for each in scene.get("contexts", [])
    ]
    if contexts:
        said += f" It ran under {', and under '.join(contexts)}."
    if scene.get("is_born_partitioned"):
        said += " Its model was built under zero.Init, and had no engine yet."
    return said


def _of_container(container: Container, scene: Scene) -> str:
    facts = container["kind"]
    if container["length"] is not None:
        facts = f"a {facts} of {container['length']}"
    if container["is_handed_in"] and scene["caller"]["package"] != scene["entry"]["package"]:
        facts += f", which {_of_code(scene['caller'])} gave to {scene['entry']['name']}"
    return f"{container['name']} ({facts})"


def _of_odd_tensor(scene: Scene) -> dict[str, str]:
    """This says what is unusual about it, and who made it so as far as the scene shows that."""
    found = odd_operand(scene)
    if not found:
        return {}
    operand, oddity = found
    what, advice = _ODDITIES[oddity]
    clause = f"the tensor `{operand['name']}` is {what}"
    contexts = [each["name"] for each in scene.get("contexts", [])]
    if oddity == "inference" and operand.get("is_gathered") and "torch.inference_mode" not in contexts:
        clause += ": ZeRO-3 gathered it in an earlier pass under inference mode, and has kept it since"
    if oddity == "meta" and (scene.get("is_born_partitioned") or ZERO_INIT in contexts):
        both = f"both {META_DEVICE} and zero.Init" if META_DEVICE in contexts else "zero.Init"
        clause += f", in a model that is built under {both}"
        advice = (
            "zero.Init needs tensors with values, and transformers uses it for every model once a ZeRO-3 "
            "config exists. Build a model on the meta device before that, or not at all."
        )
    return {"odd": clause, "for_odd": advice}


def cause_of(explained: ExplainedError) -> tuple[str, str]:
    """This gives a clause on why it was raised, and what to change."""
    scene = explained.scene
    names = list(explained.names) or [""]
    listed = joined_by_and(names)
    missing = scene["missing"]
    caller = scene["caller"]
    other_call = "Leave that call out, or change the setting that the error's message names."
    if scene["stage"] is None:
        # With no engine yet, the call is one such as `initialize`, which cannot be left out.
        other_call = "Change the setting that the error's message names."
    if caller["package"] != SCRIPT:
        other_call = f"Change the setting that the error's message names, or try a newer {caller['package']}."
    fields = {
        "names": listed,
        "first": names[0],
        "last": names[-1],
        "dtype": scene["dtype"],
        "meeting": f"that meets a tensor in {listed}" if listed else "an operation does not take that type",
        "raiser": _of_code(scene["raiser"]),
        "entry": scene["entry"]["name"],
        "caller": _of_code(caller),
        "condition": f", because of {listed}" if listed else "",
        "lacking": missing["name"] if missing else "",
        "owner": _of_code(missing["owner"]) if missing else "",
        "other_versions": _other_versions(scene),
        "other_call": other_call,
        **_of_odd_tensor(scene),
    }
    if missing and "held_by" in missing:
        fields["asked"], fields["for_holder"] = _HOLDERS[missing["held_by"]]
    clause, advice = _REASONS[explained.reason]
    return clause.format(**fields), advice.format(**fields)


def _other_versions(scene: Scene) -> str:
    if not scene["missing"]:
        return ""
    asker = scene["raiser"]["package"]
    owner = scene["missing"]["owner"]["package"]
    if asker == SCRIPT:
        return f"Leave that out, or use the version of {owner} that the script was written for."
    # A wrapper may only hand on what yet another package has asked of it.
    caller = scene["caller"]["package"]
    packages = dict.fromkeys(each for each in (asker, caller, owner) if each != SCRIPT)
    return (
        f"Unless the script handed {asker} the wrong object, the versions of {joined_by_and(list(packages))} "
        f"do not fit together. Try a newer {asker} first."
    )


def _of_code(code: CodeOwner) -> str:
    if code["package"] == SCRIPT:
        return "the script"
    return f"{code['name']} of {code['package']} {code['version']}".strip()


def _of_operand(operand: Operand, shows_device: bool) -> str:
    size = "x".join(map(str, operand["shape"])) or "one number"
    facts = [operand["dtype"], "partitioned" if operand["is_partitioned"] else size]
    # Many tensors are not contiguous, so that is said only where it is the cause.
    facts += [_ODDITIES[oddity][0] for oddity in operand.get("oddities", []) if oddity != "strided"]
    if shows_device and "meta" not in operand.get("oddities", []):
        facts.append(f"on {operand['device']}")
    return f"{operand['name']} ({', '.join(facts)})"
