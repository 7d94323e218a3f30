"""Where did a rank of a watched command raise its error, and why?

A recording holds no error message. It holds a `ErrorState`: the stack frames at the error, the module that
was running, and the names, types and shapes of the tensors in the failing statement. `checks/raising.py`
tries to find a known reason in it. This file words the scene, the reason and what to change, for
`analysis/watching/verdict.py`.
"""

from dsrepro.analysis.judge.checks.raising import DEEPSPEED, ErrorReason, ExplainedError, odd_operand
from dsrepro.analysis.judge.wording_ranks import DOING, innermost_calls
from dsrepro.contract.failure import (
    META_DEVICE,
    SCRIPT,
    ZERO_INIT,
    CodeOwner,
    ContainerState,
    ErrorState,
    MeantObject,
    Oddity,
    Operand,
)
from dsrepro.system.wording import joined_by_and

_GATHER = (
    "Call the module that owns it, or use it inside deepspeed.zero.GatheredParameters. "
    "Its whole shape is its ds_shape. ZeRO-2 keeps every weight whole."
)
# For each way in which a tensor can be unusual: what to call it, and advice on what makes it so.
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
# For each object that has the missing attribute: what was asked in its place, and what to change.
_HOLDERS: dict[MeantObject, tuple[str, str]] = {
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
# For each reason: a clause on what happened, and what to change. `cause_of` fills in the braces.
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


def describe_error(scene: ErrorState, explained: ExplainedError | None) -> str:
    """Gives the cause and its remedy if they are known, and then where the error was raised."""
    if not explained:
        return _describe_scene(scene)
    clause, advice = cause_of(explained)
    return f"The cause is that {clause}. {advice} {_describe_scene(scene)}"


def cause_of(explained: ExplainedError) -> tuple[str, str]:
    """Returns a clause on why the error was raised, and sentences on what to change."""
    scene = explained.scene
    names = list(explained.names) or [""]
    listed = joined_by_and(names)
    missing = scene["missing"]
    fields = {
        "names": listed,
        "first": names[0],
        "last": names[-1],
        "dtype": scene["dtype"],
        "meeting": f"that meets a tensor in {listed}" if listed else "an operation does not take that type",
        "raiser": _name_code(scene["raiser"]),
        "entry": scene["entry"]["name"],
        "caller": _name_code(scene["caller"]),
        "condition": f", because of {listed}" if listed else "",
        "lacking": missing["name"] if missing else "",
        "owner": _name_code(missing["owner"]) if missing else "",
        "other_versions": _advice_on_versions(scene),
        "other_call": _advice_on_refused_call(scene),
    }
    if odd := odd_operand(scene):
        fields["odd"], fields["for_odd"] = _explain_odd_tensor(scene, *odd)
    if missing and "held_by" in missing:
        fields["asked"], fields["for_holder"] = _HOLDERS[missing["held_by"]]
    clause, advice = _REASONS[explained.reason]
    return clause.format(**fields), advice.format(**fields)


def _explain_odd_tensor(scene: ErrorState, operand: Operand, oddity: Oddity) -> tuple[str, str]:
    """Returns a clause on what is unusual about the tensor, and advice. ZeRO-3 may have made it so."""
    what, advice = _ODDITIES[oddity]
    clause = f"the tensor `{operand['name']}` is {what}"
    contexts = [context["name"] for context in scene.get("contexts", [])]
    if oddity == "inference" and operand.get("is_gathered") and "torch.inference_mode" not in contexts:
        clause += ": ZeRO-3 gathered it in an earlier pass under inference mode, and has kept it since"
    if oddity == "meta" and (scene.get("is_born_partitioned") or ZERO_INIT in contexts):
        built_under = f"both {META_DEVICE} and zero.Init" if META_DEVICE in contexts else "zero.Init"
        clause += f", in a model that is built under {built_under}"
        advice = (
            "zero.Init needs tensors with values, and transformers uses it for every model once a ZeRO-3 "
            "config exists. Build a model on the meta device before that, or not at all."
        )
    return clause, advice


def _advice_on_refused_call(scene: ErrorState) -> str:
    package = scene["caller"]["package"]
    if package != SCRIPT:
        return f"Change the setting that the error's message names, or try a newer {package}."
    if scene["stage"] is None:
        # With no engine yet, the call is one such as `initialize`, which cannot be left out.
        return "Change the setting that the error's message names."
    return "Leave that call out, or change the setting that the error's message names."


def _advice_on_versions(scene: ErrorState) -> str:
    """An attribute or argument that is missing most often means that two packages do not fit together."""
    if not scene["missing"]:
        return ""
    asker = scene["raiser"]["package"]
    owner = scene["missing"]["owner"]["package"]
    if asker == SCRIPT:
        return f"Leave that out, or use the version of {owner} that the script was written for."
    # A wrapper may only hand on what yet another package has asked of it.
    caller = scene["caller"]["package"]
    packages = dict.fromkeys(package for package in (asker, caller, owner) if package != SCRIPT)
    return (
        f"Unless the script handed {asker} the wrong object, the versions of {joined_by_and(list(packages))} "
        f"do not fit together. Try a newer {asker} first."
    )


def _describe_scene(scene: ErrorState) -> str:
    """Says where the rank was and what it was working on, whatever the cause."""
    places = [
        DOING.get(scene["activity"]),
        f"in the module {scene['module']}" if scene["module"] else None,
        innermost_calls(scene["calls"]),
    ]
    sentences = [f"It was {', '.join(filter(None, places))}."]
    if scene.get("of_torch"):
        sentences.append(f"It failed in torch's {scene['of_torch']}.")
    elif scene["raiser"]["package"] not in (SCRIPT, DEEPSPEED):
        sentences.append(f"It failed in {_name_code(scene['raiser'])}.")

    if scene["operands"]:
        shows_device = len({operand["device"] for operand in scene["operands"]}) > 1
        operands = [_describe_operand(operand, shows_device) for operand in scene["operands"]]
        sentences.append(f"The failing statement has {joined_by_and(operands)}.")
    containers = [_describe_container(container, scene) for container in scene.get("containers", [])]
    if containers:
        sentences.append(f"The statement looks into {joined_by_and(containers)}.")

    contexts = []
    for context in scene.get("contexts", []):
        opened_in = f", opened in {context['opened_in']}" if context["opened_in"] else ""
        contexts.append(f"{context['name']}{opened_in}")
    if contexts:
        sentences.append(f"It ran under {', and under '.join(contexts)}.")
    if scene.get("is_born_partitioned"):
        sentences.append("Its model was built under zero.Init, and had no engine yet.")
    return " ".join(sentences)


def _describe_operand(operand: Operand, shows_device: bool) -> str:
    size = "x".join(map(str, operand["shape"])) or "one number"
    facts = [operand["dtype"], "partitioned" if operand["is_partitioned"] else size]
    oddities = operand.get("oddities", [])
    for oddity in oddities:
        # Many tensors are not contiguous, so that is said only where it is the cause.
        if oddity != "strided":
            what, _ = _ODDITIES[oddity]
            facts.append(what)
    if shows_device and "meta" not in oddities:
        facts.append(f"on {operand['device']}")
    return f"{operand['name']} ({', '.join(facts)})"


def _describe_container(container: ContainerState, scene: ErrorState) -> str:
    facts = container["kind"]
    if container["length"] is not None:
        facts = f"a {facts} of {container['length']}"
    if container["is_handed_in"] and scene["caller"]["package"] != scene["entry"]["package"]:
        facts += f", which {_name_code(scene['caller'])} gave to {scene['entry']['name']}"
    return f"{container['name']} ({facts})"


def _name_code(code: CodeOwner) -> str:
    if code["package"] == SCRIPT:
        return "the script"
    return f"{code['name']} of {code['package']} {code['version']}".strip()
