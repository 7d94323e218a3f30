"""Where an error that ended a rank was raised."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dsrepro.contract.failure import MOST_NAMED, SCRIPT, CodeOwner, Container, Holder, Missing, Operand, Scene
from dsrepro.contract.journal import PASS_MARK
from dsrepro.contract.recording import Raised
from dsrepro.contract.weights import Refusal
from dsrepro.worker.measures import tensors_in, type_name
from dsrepro.worker.models import shape_of
from dsrepro.worker.probes.calls import is_wrapper
from dsrepro.worker.provenance import PACKAGES
from dsrepro.worker.recorder.stack import is_in_library, site_of
from dsrepro.worker.watching.frames import (
    FailingStatement,
    contexts_around,
    has_attribute,
    is_a,
    members_of,
    oddities_in,
    oddities_of,
)
from dsrepro.worker.watching.header import FRONT_ENDS
from dsrepro.worker.watching.loads import MOST_LISTED, slots_of
from dsrepro.worker.watching.writer import plain_names

# MERGED: (was refusals.py) Why `load_state_dict` raised an error, as far as the sizes on its two sides
# MERGED: tell.


def refusal_in(error: BaseException) -> Refusal | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = frames[-1]
    if (last.f_globals.get("__name__"), last.f_code.co_name) != (nn.Module.__module__, "load_state_dict"):
        return None
    empty, partitioned = _unequal(last.f_locals["self"], last.f_locals["state_dict"])
    if empty:
        return {"reason": "empty file", "tensors": plain_names(empty[:MOST_LISTED])}
    # If the engine itself loads whole weights into parts, the checkpoint is of another stage.
    is_engines = any(str(frame.f_globals.get("__name__")).startswith("deepspeed.runtime") for frame in frames)
    if partitioned and not is_engines:
        return {"reason": "partitioned model", "tensors": plain_names(partitioned[:MOST_LISTED])}
    return None


def _unequal(model: nn.Module, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """These are the weights that are empty in `state` alone, and those that are in the model alone."""
    empty = []
    partitioned = []
    for name, slot in slots_of(model).items():
        given = state.get(name)
        if not isinstance(given, Tensor):
            continue
        if slot.weight.numel() and not given.numel():
            empty.append(name)
        elif not slot.weight.numel() and given.shape == shape_of(slot.weight):
            partitioned.append(name)
    return empty, partitioned


# MERGED: (was scene.py) Reads from an error's frames what the rank was working on. The message is searched,
# MERGED: and is not kept.


# These only carry out an operation for their caller.
PLUMBING = ("torch.", "deepspeed.runtime.zero.linear.", "deepspeed.utils.nvtx.")
_DTYPES = {
    "float32": r"\b(?:float|Float|float32|FloatTensor)\b",
    "float16": r"\b(?:[Hh]alf|float16|HalfTensor)\b",
    "bfloat16": r"[Bb][Ff]loat16",
    "float64": r"\b(?:[Dd]ouble|float64|DoubleTensor)\b",
}
_EMPTY_SIZE = re.compile(r"Size\(\[0\]\)|\[0\]$|(?:shape|size|got|tensor \w|vec) [\[(]0,?[\])]")
_UNKNOWN_ARGUMENT = re.compile(r"([\w.]+)\(\) got an unexpected keyword argument '(\w+)'")
_UNKNOWN_IMPORT = re.compile(r"cannot import name '(\w+)'")
_UNREDUCED = re.compile(r"did not receive grad for rank \d+: ([\d ]+)")
# Under these names, each of these modules' `backward` has the loss.
_LOSS_IN = {"torch.autograd": "tensors", "deepspeed.runtime.engine": "loss"}
LONGEST_MESSAGE = 4000


def message_of(error: BaseException) -> str:
    """`str` would run the error's own code, and fetch a tensor that it holds from its device."""
    return " ".join(each for each in error.args if type(each) is str)[:LONGEST_MESSAGE]


def scene_of(error: BaseException, engines: list[Any], latest_modules: list[str]) -> Scene:
    """`engines` are those that have been built."""
    # A subclass of Tensor can otherwise run its own code for as little as its shape.
    with torch._C.DisableTorchFunction():
        return _scene_of(error, engines, latest_modules)


def _scene_of(error: BaseException, engines: list[Any], latest_modules: list[str]) -> Scene:
    places = [place for place in traceback.walk_tb(error.__traceback__) if not _is_passed_over(place[0])]
    frames = [frame for frame, _ in places]
    # The failing operation is made of the raiser's statement and all that torch ran for it.
    raiser = max((number for number, frame in enumerate(frames) if not _is_plumbing(frame)), default=0)
    running = [owner for owner in map(_owner, frames) if is_a(owner, nn.Module)]
    modules = [module for module in running if _is_of_the_model(module)]
    running_engines = [module for module in running if id(module) in map(id, engines)]
    engine: Any = next(iter(running_engines or engines), None)
    held = {key: member for each in reversed(engines) for key, member in members_of(each.module).items()}
    members = (members_of(modules[0]) if modules else {}) | held
    names = {key: plain_names([name])[0] for key, (name, _) in members.items() if name}
    weights = [member for _, member in members.values() if is_a(member, Tensor)]
    # What a module was handed by its callers is not what it failed on.
    first = max([raiser, *(number for number, frame in enumerate(frames) if _is_forward(frame))])
    statements = [FailingStatement(*place) for place in places[first:]]
    entry = _entry_to(frames, raiser)
    site = site_of(frames[::-1], dict(places))
    message = message_of(error)
    is_refusal = raiser == len(frames) - 1 and statements[0].is_refusal
    # An engine that is still being built partitions its model too.
    has_engine = bool(engines) or any(map(is_wrapper, running))
    return {
        "calls": list(site.calls),
        "activity": site.activity,
        "raiser": _code_of(frames[raiser]),
        "entry": _code_of(frames[entry]),
        "caller": _code_of(
            next((each for each in frames[:entry][::-1] if not _is_plumbing(each)), frames[0])
        ),
        "module": _label(modules[-1], names) if modules else "",
        "is_held": bool(modules) and id(modules[-1]) in held,
        "operands": _operands(statements, names),
        "stage": None if engine is None else int(engine.zero_optimization_stage()),
        "dtype": "" if engine is None else _dtype_of(engine),
        "has_partitioned_weights": any(map(_is_partitioned, weights)),
        "shown_dtypes": [name for name, pattern in _DTYPES.items() if re.search(pattern, message)],
        "shows_empty_size": bool(_EMPTY_SIZE.search(message)),
        "shows_device": "device" in message,
        "shows_time_out": bool(re.search(r"(?i)timed? ?out", message)),
        "missing": _missing(error, message, frames, engines),
        "refused_by": statements[0].attributes()[:MOST_NAMED] if is_refusal else None,
        "has_detached_loss": _has_detached_loss(frames),
        "late_weights": [] if engine is None else _late_weights(engine),
        "unreduced_weights": _unreduced_weights(running, message),
        "latest_modules": [_plain_module(name) for name in latest_modules if name],
        "shown_oddities": oddities_in(message),
        "of_torch": _method_of_torch(frames[raiser + 1 :]),
        "containers": _containers([statements[0], statements[-1]], _arguments_of(frames[entry])),
        "contexts": contexts_around(places),
        "is_born_partitioned": not has_engine and any(map(_is_zeros, weights)),
    }


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_passed_over(frame: FrameType) -> bool:
    package = _module_of(frame).partition(".")[0]
    return package == "dsrepro" or package in sys.stdlib_module_names


def _is_plumbing(frame: FrameType) -> bool:
    return f"{_module_of(frame)}.".startswith(PLUMBING)


def _owner(frame: FrameType) -> Any:
    return frame.f_locals.get("self")


def _is_of_the_model(module: nn.Module) -> bool:
    """One that fails as it is built may have no members yet."""
    is_around_it = is_wrapper(module) or is_a(module, DistributedDataParallel)
    return not is_around_it and "_modules" in vars(module)


def _is_forward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "forward" and is_a(_owner(frame), nn.Module)


def _package_of(frame: FrameType) -> str:
    return _module_of(frame).partition(".")[0] if is_in_library(frame) else SCRIPT


def _entry_to(frames: list[FrameType], raiser: int) -> int:
    """This is the outermost of the frames that lead up to the raiser's within its own package."""
    entry = raiser
    for number in reversed(range(raiser)):
        if _is_plumbing(frames[number]):
            continue
        if _package_of(frames[number]) != _package_of(frames[raiser]):
            break
        entry = number
    return entry


def version_of(package: str) -> str:
    version = _names_of(sys.modules.get(package)).get("__version__")
    # transformers keeps it among the objects of its lazy module.
    if version is None and package == "transformers":
        version = getattr(sys.modules.get(package), "__version__", None)
    # What follows the plus may name a build machine's branch.
    public = re.match(r"[\w.]{0,30}", version) if is_a(version, str) else None
    return public[0] if public else ""


def _names_of(module: object) -> dict[str, Any]:
    """Any ordinary lookup makes a lazy module load itself."""
    return object.__getattribute__(module, "__dict__") if is_a(module, ModuleType) else {}


def _code(package: str, name: str) -> CodeOwner:
    # A module that was loaded from a file may have its path for a name.
    return {
        "package": package and plain_names([package])[0],
        "version": version_of(package),
        "name": plain_names([name])[0],
    }


def _code_of(frame: FrameType) -> CodeOwner:
    name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name).rpartition("<locals>.")[2]
    return _code(_package_of(frame), name.strip("<>"))


def _label(module: nn.Module, names: dict[int, str]) -> str:
    kind = plain_names([type(module).__name__])[0]
    return f"{names[id(module)]} ({kind})" if names.get(id(module)) else kind


def _plain_module(name: str) -> str:
    mark = PASS_MARK if name.startswith(PASS_MARK) else ""
    return mark + plain_names([name.removeprefix(PASS_MARK)])[0]


def _is_zeros(tensor: Tensor) -> bool:
    return "ds_id" in vars(tensor)


def _is_partitioned(tensor: Tensor) -> bool:
    return bool(tensor.numel() < vars(tensor).get("ds_numel", 0))


def _has_plain_shape(tensor: Tensor) -> bool:
    """A nested tensor and a lazy weight have none, and one that is being compiled has symbols."""
    if tensor.is_nested or type(tensor) in (nn.UninitializedParameter, nn.UninitializedBuffer):
        return False
    return all(type(length) is int for length in tensor.shape)


def _operands(statements: list[FailingStatement], names: dict[int, str]) -> list[Operand]:
    operands: dict[int, Operand] = {}
    for variable, tensor in (each for statement in statements for each in statement.tensors()):
        if not _has_plain_shape(tensor):
            continue
        operand: Operand = {
            "name": names.get(id(tensor)) or plain_names([variable])[0],
            "dtype": type_name(tensor),
            "device": str(tensor.device),
            "shape": list(tensor.shape),
            "is_weight": isinstance(tensor, nn.Parameter),
            "is_partitioned": _is_partitioned(tensor),
            "is_gathered": _is_zeros(tensor) and not _is_partitioned(tensor),
            "oddities": oddities_of(tensor),
        }
        operands.setdefault(id(tensor), operand)
    return list(operands.values())[:MOST_NAMED]


def _arguments_of(frame: FrameType) -> list[Any]:
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [frame.f_locals.get(name) for name in names]


def _method_of_torch(frames: list[FrameType]) -> str:
    """Other code of torch's is named by the module or the tensors that it works on."""
    for frame in frames:
        if _module_of(frame).startswith("torch.optim.") and _owner(frame) is not None:
            return plain_names([f"{type(_owner(frame)).__name__}.{frame.f_code.co_name}"])[0]
    return ""


def _containers(statements: list[FailingStatement], handed_in: list[Any]) -> list[Container]:
    containers: dict[str, Container] = {}
    for variable, value in (each for statement in statements for each in statement.looked_into()):
        kinds: tuple[Any, ...] = (dict, list, tuple)
        kind = next((each for each in kinds if is_a(value, each)), None)
        if kind or value is None:
            containers[variable] = {
                "name": plain_names([variable])[0],
                "kind": kind.__name__ if kind else "None",
                "length": kind.__len__(value) if kind else None,
                "is_handed_in": bool(kind) and any(value is each for each in handed_in),
            }
    return list(containers.values())[:MOST_NAMED]


def _dtype_of(engine: Any) -> str:
    if engine.fp16_enabled():
        return "float16"
    # The first releases have no bf16.
    return "bfloat16" if getattr(engine, "bfloat16_enabled", bool)() else "float32"


def _missing(
    error: BaseException, message: str, frames: list[FrameType], engines: list[Any]
) -> Missing | None:
    """Python says what was asked of what, for an attribute and for an import."""
    if isinstance(error, AttributeError) and error.name and error.obj is not None:
        # A name that no code spells out was made of data, as in `getattr(config, word)`.
        codes = [frame.f_code for frame in frames]
        if not any(error.name in code.co_names or error.name in code.co_consts for code in codes):
            return None
        if is_a(error.obj, ModuleType):
            home = name = str(_names_of(error.obj).get("__name__"))
        else:
            kind = error.obj if is_a(error.obj, type) else type(error.obj)
            home = kind.__module__
            name = kind.__name__
        missing: Missing = {
            "name": plain_names([error.name])[0],
            "owner": _code(home.partition(".")[0], name),
        }
        holder = _holder_of(error.name, error.obj, engines)
        if holder:
            missing["held_by"] = holder
        return missing
    if isinstance(error, ImportError) and error.name and (found := _UNKNOWN_IMPORT.match(message)):
        return {"name": plain_names([found[1]])[0], "owner": _code(error.name.partition(".")[0], error.name)}
    if isinstance(error, TypeError) and (found := _UNKNOWN_ARGUMENT.match(message)):
        return {"name": plain_names([found[2]])[0], "owner": _code(_home_of(found[1]), found[1])}
    return None


def _holder_of(name: str, asked: object, engines: list[Any]) -> Holder | None:
    """A wrapper and its model mostly go by one variable, so one is easily asked for what the other has."""
    if is_a(asked, DistributedDataParallel):
        return "wrapped model" if has_attribute(vars(asked)["_modules"]["module"], name) else None
    for engine in engines:
        model = engine.module
        if asked is vars(engine).get("config") and has_attribute(model, "config"):
            return "model's config"
        if is_a(asked, nn.Module) and id(asked) in members_of(model) and has_attribute(engine, name):
            return "engine"
    return None


def _home_of(function: str) -> str:
    """The message has only the function's qualified name. Its package is given if just one has that name."""
    outermost = function.partition(".")[0]
    homes = set()
    for name, module in list(sys.modules.items()):
        member = _names_of(module).get(outermost)
        is_code = is_a(member, type) or is_a(member, FunctionType)
        if is_code and member.__module__ == name:
            homes.add(name.partition(".")[0])
    return homes.pop() if len(homes) == 1 else SCRIPT


def _has_detached_loss(frames: list[FrameType]) -> bool:
    for frame in reversed(frames):
        variable = _LOSS_IN.get(_module_of(frame))
        if variable and frame.f_code.co_name == "backward":
            return any(not loss.requires_grad for loss in tensors_in(frame.f_locals.get(variable)))
    return False


def _late_weights(engine: Any) -> list[str]:
    if engine.zero_optimization_stage() != 3:
        return []
    members = members_of(engine.module).values()
    late = [name for name, member in members if is_a(member, Tensor) and not _is_zeros(member)]
    return plain_names(late[:MOST_NAMED])


def _unreduced_weights(running: list[nn.Module], message: str) -> list[str]:
    """DDP's message numbers the weights that it reduces, in the model's order."""
    found = _UNREDUCED.search(message)
    wrapper = next((module for module in running if is_a(module, DistributedDataParallel)), None)
    if not found or wrapper is None:
        return []
    reduced = [
        name
        for name, weight in members_of(wrapper.module).values()
        if is_a(weight, Tensor) and weight.requires_grad and name not in wrapper.parameters_to_ignore
    ]
    numbers = map(int, found[1].split()[:MOST_NAMED])
    return plain_names(reduced[number] for number in numbers if number < len(reduced))


# MERGED: (was errors.py) Where an error that ended a rank was raised.


_TRAINING = (
    "forward",
    "backward",
    "step",
    "train_batch",
    "load_checkpoint",
    "save_checkpoint",
    "save_16bit_model",
)


def describe(
    error: BaseException, engines: list[Any], latest_modules: list[str], config: dict[str, Any] | None
) -> Raised:
    """`config` is the latest that DeepSpeed was given, in plain values."""
    calls = [
        (str(frame.f_globals.get("__name__")), frame.f_code.co_name, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    own = [each for each in calls if not f"{each[0]}.".startswith(("dsrepro.", *PLUMBING))]
    module, function, line = own[-1] if own else ("", "", 0)
    raised: Raised = {
        "row": "raised",
        "error": plain_names([type(error).__name__])[0],
        "place": "",
        "raised_in": "script",
    }
    if module.startswith("deepspeed."):
        # A plain `loss.backward()` runs DeepSpeed's hooks too.
        drivers = ("deepspeed.", "torch.autograd")
        is_training = any(name.startswith(drivers) and call in _TRAINING for name, call, _ in calls)
        # Until an engine stands, an error may as well be the machine's, such as a missing compiler.
        is_starting = not engines or any(each[:2] == ("deepspeed", "initialize") for each in calls)
        raised["raised_in"] = "engine" if is_training or not is_starting else "initialize"
        raised["place"] = f"{module}, line {line}, in {function}"
    elif any(name.startswith("deepspeed.") for name, _, _ in calls):
        raised["raised_in"] = "model"
    if function == "update_scale" and module.startswith("deepspeed."):
        raised["raised_in"] = "loss_scaler"
    elif isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        raised["raised_in"] = "memory"
    elif type(error).__name__.startswith("Dist") or "gloo" in message_of(error)[:300].lower():
        raised["raised_in"] = "collective"
    versions = {name: version_of(name) for name in (*PACKAGES, *FRONT_ENDS)}
    raised["set_up"] = {"packages": {name: own for name, own in versions.items() if own}, "config": config}
    # The objects in the frames may be half built, and the error is worth more than its scene.
    with suppress(Exception):
        raised["scene"] = scene_of(error, engines, latest_modules)
    with suppress(Exception):
        refusal = refusal_in(error)
        if refusal:
            raised["refusal"] = refusal
    return raised
