"""Where the error that ended a rank was raised, and what the rank was working on.

The watcher calls `describe` from `sys.excepthook`, and writes the `raised` line that it returns. That line
says whose code raised. Its `ErrorState` has the names, types and shapes of what the failing statement used,
and the state of the engine. The analysis looks for a cause in those, and `contract/failure.py` explains each
key.

The error's message may hold a path or a sample, so it is searched here and is not kept. Objects are looked at
through `frames.py`, so that none of the script's code runs again.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dsrepro.contract.failure import (
    MOST_NAMED,
    SCRIPT,
    CodeOwner,
    ContainerState,
    ErrorState,
    MeantObject,
    Missing,
    Operand,
)
from dsrepro.contract.journal import PASS_MARK
from dsrepro.contract.recording import Raised
from dsrepro.contract.weights import Refusal
from dsrepro.worker.measures import dtype_name, tensors_in
from dsrepro.worker.models import shape_of
from dsrepro.worker.probes.calls import is_deepspeed_engine
from dsrepro.worker.provenance import PACKAGES
from dsrepro.worker.recorder.stack import is_in_library, module_name_of, site_of
from dsrepro.worker.watching.frames import (
    FailingStatement,
    Member,
    contexts_around,
    function_name_of,
    has_attribute,
    is_a,
    members_of,
    oddities_in,
    oddities_of,
)
from dsrepro.worker.watching.header import FRONT_ENDS
from dsrepro.worker.watching.loads import MOST_LISTED, slots_of
from dsrepro.worker.watching.writer import plain_name, plain_names

if TYPE_CHECKING:
    from dsrepro.contract.job import Config

# These modules only carry out an operation for their caller, so an error in them is put on that caller.
_PLUMBING = ("torch.", "deepspeed.runtime.zero.linear.", "deepspeed.utils.nvtx.")
# An error under one of these functions came while an engine was in use, and not while one was built.
_TRAINING_FUNCTIONS = (
    "forward",
    "backward",
    "step",
    "train_batch",
    "load_checkpoint",
    "save_checkpoint",
    "save_16bit_model",
)
# The `backward` of each of these modules has the loss in a variable of this name.
_LOSS_VARIABLE = {"torch.autograd": "tensors", "deepspeed.runtime.engine": "loss"}

# These are searched for in the messages of torch and of Python.
_LONGEST_MESSAGE = 4000
_DTYPE_WORDS = {
    "float32": r"\b(?:float|Float|float32|FloatTensor)\b",
    "float16": r"\b(?:[Hh]alf|float16|HalfTensor)\b",
    "bfloat16": r"[Bb][Ff]loat16",
    "float64": r"\b(?:[Dd]ouble|float64|DoubleTensor)\b",
}
_EMPTY_SIZE = re.compile(r"Size\(\[0\]\)|\[0\]$|(?:shape|size|got|tensor \w|vec) [\[(]0,?[\])]")
_UNKNOWN_ARGUMENT = re.compile(r"([\w.]+)\(\) got an unexpected keyword argument '(\w+)'")
_UNKNOWN_IMPORT = re.compile(r"cannot import name '(\w+)'")
_UNREDUCED = re.compile(r"did not receive grad for rank \d+: ([\d ]+)")


class _Call(NamedTuple):
    """One entry of a traceback."""

    module: str
    function: str
    line: int


def describe(
    error: BaseException, engines: list[Any], latest_modules: list[str], config: Config | None
) -> Raised:
    """`engines` are all that have been built. `config` is the latest that DeepSpeed got, in plain values."""
    calls = [
        _Call(module_name_of(frame), frame.f_code.co_name, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    responsible = [call for call in calls if not f"{call.module}.".startswith(("dsrepro.", *_PLUMBING))]
    raiser = responsible[-1] if responsible else _Call(module="", function="", line=0)
    is_in_deepspeed = raiser.module.startswith("deepspeed.")
    raised: Raised = {
        "row": "raised",
        "error": plain_name(type(error).__name__),
        "place": f"{raiser.module}, line {raiser.line}, in {raiser.function}" if is_in_deepspeed else "",
        "raised_in": "script",
    }

    if is_in_deepspeed and raiser.function == "update_scale":
        raised["raised_in"] = "loss_scaler"
    elif isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        raised["raised_in"] = "memory"
    elif type(error).__name__.startswith("Dist") or "gloo" in _message_of(error)[:300].lower():
        raised["raised_in"] = "collective"
    elif is_in_deepspeed:
        # Until an engine stands, an error may as well be the machine's, such as a missing compiler.
        raised["raised_in"] = "initialize" if _is_starting_up(calls, engines) else "engine"
    elif any(call.module.startswith("deepspeed.") for call in calls):
        raised["raised_in"] = "model"

    versions = {package: _version_of(package) for package in (*PACKAGES, *FRONT_ENDS)}
    packages = {package: version for package, version in versions.items() if version}
    raised["set_up"] = {"packages": packages, "config": config}
    # The objects in the frames may be half built, and the error is worth more than its details.
    with suppress(Exception):
        raised["scene"] = scene_of(error, engines, latest_modules)
    with suppress(Exception):
        if refusal := _load_refusal(error):
            raised["refusal"] = refusal
    return raised


def _is_starting_up(calls: list[_Call], engines: list[Any]) -> bool:
    # A plain `loss.backward()` runs DeepSpeed's hooks too.
    drivers = ("deepspeed.", "torch.autograd")
    if any(call.module.startswith(drivers) and call.function in _TRAINING_FUNCTIONS for call in calls):
        return False
    return not engines or any(call.module == "deepspeed" and call.function == "initialize" for call in calls)


def _message_of(error: BaseException) -> str:
    """`str` would run the error's own code, and fetch a tensor that it holds from its device."""
    return " ".join(argument for argument in error.args if type(argument) is str)[:_LONGEST_MESSAGE]


def scene_of(error: BaseException, engines: list[Any], latest_modules: list[str]) -> ErrorState:
    """What the rank was working on as it raised. `latest_modules` ran since its last collective."""
    # A subclass of Tensor can otherwise run its own code for as little as its shape.
    with torch._C.DisableTorchFunction():
        return _read_scene(error, engines, latest_modules)


def _read_scene(error: BaseException, engines: list[Any], latest_modules: list[str]) -> ErrorState:
    stack = _Traceback(error)
    frames = stack.frames
    statements = stack.failing_statements()
    site = site_of(frames[::-1], dict(stack.places))
    message = _message_of(error)
    is_refusal = stack.raiser == len(frames) - 1 and statements[0].is_refusal

    running = [owner for owner in map(_self_of, frames) if is_a(owner, nn.Module)]
    modules = [module for module in running if _is_part_of_model(module)]
    running_engines = [module for module in running if id(module) in map(id, engines)]
    engine: Any = next(iter(running_engines or engines), None)
    # An engine that is still being built partitions its model too.
    has_engine = bool(engines) or any(map(is_deepspeed_engine, running))

    in_engines = _members_of_engines(engines)
    members = (members_of(modules[0]) if modules else {}) | in_engines
    names = {identity: plain_name(member.name) for identity, member in members.items() if member.name}
    weights = [member.value for member in members.values() if is_a(member.value, Tensor)]
    return {
        "calls": list(site.calls),
        "activity": site.activity,
        "raiser": _owner_of_frame(frames[stack.raiser]),
        "entry": _owner_of_frame(frames[stack.entry]),
        "caller": _owner_of_frame(stack.caller_of_entry()),
        "module": _label_of(modules[-1], names) if modules else "",
        "is_held": bool(modules) and id(modules[-1]) in in_engines,
        "operands": _operands(statements, names),
        "stage": None if engine is None else int(engine.zero_optimization_stage()),
        "dtype": "" if engine is None else _dtype_of(engine),
        "has_partitioned_weights": any(map(_is_partitioned, weights)),
        "shown_dtypes": [name for name, pattern in _DTYPE_WORDS.items() if re.search(pattern, message)],
        "shows_empty_size": bool(_EMPTY_SIZE.search(message)),
        "shows_device": "device" in message,
        "shows_time_out": bool(re.search(r"(?i)timed? ?out", message)),
        "missing": _missing_name(error, message, frames, engines),
        "refused_by": statements[0].attributes()[:MOST_NAMED] if is_refusal else None,
        "has_detached_loss": _has_detached_loss(frames),
        "late_weights": [] if engine is None else _late_weights(engine),
        "unreduced_weights": _unreduced_weights(running, message),
        "latest_modules": [_plain_module_name(name) for name in latest_modules if name],
        "shown_oddities": oddities_in(message),
        "of_torch": _optimizer_method(frames[stack.raiser + 1 :]),
        "containers": _containers([statements[0], statements[-1]], _arguments_of(frames[stack.entry])),
        "contexts": contexts_around(stack.places),
        "is_born_partitioned": not has_engine and any(map(_is_zero_3_weight, weights)),
    }


# Whose code failed.


class _Traceback:
    """An error's stack frames from the outside in, without ours and the standard library's. For example:

    train.py        main               the caller
    deepspeed       engine.backward    the entry, through which the raiser's package was entered
    deepspeed       reduce_gradients   the raiser, which is the innermost frame that is not plumbing
    torch           all_reduce         plumbing
    """

    def __init__(self, error: BaseException) -> None:
        places = traceback.walk_tb(error.__traceback__)
        self.places = [(frame, line) for frame, line in places if not _is_passed_over(frame)]
        self.frames = [frame for frame, _ in self.places]
        # These two are indices into the frames.
        self.raiser = max(
            (index for index, frame in enumerate(self.frames) if not _is_plumbing(frame)), default=0
        )
        self.entry = self._find_entry()

    def _find_entry(self) -> int:
        entry = self.raiser
        for index in reversed(range(self.raiser)):
            if _is_plumbing(self.frames[index]):
                continue
            if _package_of(self.frames[index]) != _package_of(self.frames[self.raiser]):
                break
            entry = index
        return entry

    def caller_of_entry(self) -> FrameType:
        callers = reversed(self.frames[: self.entry])
        return next((frame for frame in callers if not _is_plumbing(frame)), self.frames[0])

    def failing_statements(self) -> list[FailingStatement]:
        """The failing operation is made of the raiser's statement and all that torch ran for it."""
        # If that called a layer, it begins in the layer. What a module was handed is not what it failed on.
        forwards = [index for index, frame in enumerate(self.frames) if _is_forward(frame)]
        first = max([self.raiser, *forwards])
        return [FailingStatement(frame, line) for frame, line in self.places[first:]]


def _is_passed_over(frame: FrameType) -> bool:
    package = module_name_of(frame).partition(".")[0]
    return package == "dsrepro" or package in sys.stdlib_module_names


def _is_plumbing(frame: FrameType) -> bool:
    return f"{module_name_of(frame)}.".startswith(_PLUMBING)


def _is_forward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "forward" and is_a(_self_of(frame), nn.Module)


def _self_of(frame: FrameType) -> Any:
    return frame.f_locals.get("self")


def _arguments_of(frame: FrameType) -> list[Any]:
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [frame.f_locals.get(name) for name in names]


def _package_of(frame: FrameType) -> str:
    return module_name_of(frame).partition(".")[0] if is_in_library(frame) else SCRIPT


def _owner_of_frame(frame: FrameType) -> CodeOwner:
    return _code_owner(_package_of(frame), function_name_of(frame).strip("<>"))


def _code_owner(package: str, name: str) -> CodeOwner:
    # A module that was loaded from a file may have its path for a name.
    return {
        "package": plain_name(package) if package else package,
        "version": _version_of(package),
        "name": plain_name(name),
    }


def _version_of(package: str) -> str:
    version = _namespace_of(sys.modules.get(package)).get("__version__")
    # transformers keeps it among the objects of its lazy module.
    if version is None and package == "transformers":
        version = getattr(sys.modules.get(package), "__version__", None)
    # What follows a plus may name a build machine's branch.
    public = re.match(r"[\w.]{0,30}", version) if is_a(version, str) else None
    return public.group() if public else ""


def _namespace_of(module: object) -> dict[str, Any]:
    """Any ordinary lookup makes a lazy module load itself."""
    return object.__getattribute__(module, "__dict__") if is_a(module, ModuleType) else {}


def _optimizer_method(frames: list[FrameType]) -> str:
    """Names the method of torch.optim among these frames. Other code of torch's is known by its tensors."""
    for frame in frames:
        if module_name_of(frame).startswith("torch.optim.") and _self_of(frame) is not None:
            return plain_name(f"{type(_self_of(frame)).__name__}.{frame.f_code.co_name}")
    return ""


# The model and the engine.


def _is_part_of_model(module: nn.Module) -> bool:
    is_around_model = is_deepspeed_engine(module) or is_a(module, DistributedDataParallel)
    # A module that fails while it is built may have no members yet.
    return not is_around_model and "_modules" in vars(module)


def _members_of_engines(engines: list[Any]) -> dict[int, Member]:
    """What several engines share keeps the name that it has in the first."""
    members: dict[int, Member] = {}
    for engine in reversed(engines):
        members |= members_of(engine.module)
    return members


def _label_of(module: nn.Module, names: dict[int, str]) -> str:
    class_name = plain_name(type(module).__name__)
    return f"{names[id(module)]} ({class_name})" if names.get(id(module)) else class_name


def _plain_module_name(name: str) -> str:
    """The journal puts a mark before an outermost module's name, which `plain_name` would not let through."""
    mark = PASS_MARK if name.startswith(PASS_MARK) else ""
    return mark + plain_name(name.removeprefix(PASS_MARK))


def _dtype_of(engine: Any) -> str:
    if engine.fp16_enabled():
        return "float16"
    # The first releases have no bf16.
    return "bfloat16" if getattr(engine, "bfloat16_enabled", lambda: False)() else "float32"


def _is_zero_3_weight(tensor: Tensor) -> bool:
    return "ds_id" in vars(tensor)


def _is_partitioned(tensor: Tensor) -> bool:
    return bool(tensor.numel() < vars(tensor).get("ds_numel", 0))


def _late_weights(engine: Any) -> list[str]:
    """The weights in a ZeRO-3 engine's model that it never partitioned, as they were added too late."""
    if engine.zero_optimization_stage() != 3:
        return []
    members = members_of(engine.module).values()
    late = [name for name, value in members if is_a(value, Tensor) and not _is_zero_3_weight(value)]
    return plain_names(late[:MOST_NAMED])


def _unreduced_weights(running: list[nn.Module], message: str) -> list[str]:
    """The weights whose gradient DDP waited for in vain. Its message numbers them in the model's order."""
    match = _UNREDUCED.search(message)
    wrapper = next((module for module in running if is_a(module, DistributedDataParallel)), None)
    if not match or wrapper is None:
        return []
    reduced = [
        name
        for name, weight in members_of(wrapper.module).values()
        if is_a(weight, Tensor) and weight.requires_grad and name not in wrapper.parameters_to_ignore
    ]
    numbers = map(int, match.group(1).split()[:MOST_NAMED])
    return plain_names(reduced[number] for number in numbers if number < len(reduced))


def _has_detached_loss(frames: list[FrameType]) -> bool:
    for frame in reversed(frames):
        variable = _LOSS_VARIABLE.get(module_name_of(frame))
        if variable and frame.f_code.co_name == "backward":
            return any(not loss.requires_grad for loss in tensors_in(frame.f_locals.get(variable)))
    return False


# What the failing statements used.


def _operands(statements: list[FailingStatement], names: dict[int, str]) -> list[Operand]:
    operands: dict[int, Operand] = {}
    for statement in statements:
        for variable, tensor in statement.tensors():
            if _has_plain_shape(tensor):
                name = names.get(id(tensor)) or plain_name(variable)
                operands.setdefault(id(tensor), _describe_operand(name, tensor))
    return list(operands.values())[:MOST_NAMED]


def _has_plain_shape(tensor: Tensor) -> bool:
    """A nested tensor and a lazy weight have no shape, and one that is being compiled has symbols in it."""
    if tensor.is_nested or type(tensor) in (nn.UninitializedParameter, nn.UninitializedBuffer):
        return False
    return all(type(length) is int for length in tensor.shape)


def _describe_operand(name: str, tensor: Tensor) -> Operand:
    return {
        "name": name,
        "dtype": dtype_name(tensor),
        "device": str(tensor.device),
        "shape": list(tensor.shape),
        "is_weight": isinstance(tensor, nn.Parameter),
        "is_partitioned": _is_partitioned(tensor),
        "is_gathered": _is_zero_3_weight(tensor) and not _is_partitioned(tensor),
        "oddities": oddities_of(tensor),
    }


def _containers(statements: list[FailingStatement], handed_in: list[Any]) -> list[ContainerState]:
    containers: dict[str, ContainerState] = {}
    kinds: tuple[Any, ...] = (dict, list, tuple)
    for statement in statements:
        for variable, value in statement.looked_into():
            kind = next((kind for kind in kinds if is_a(value, kind)), None)
            if kind or value is None:
                containers[variable] = {
                    "name": plain_name(variable),
                    "kind": kind.__name__ if kind else "None",
                    # `len` would run a subclass's own method.
                    "length": kind.__len__(value) if kind else None,
                    "is_handed_in": bool(kind) and any(value is argument for argument in handed_in),
                }
    return list(containers.values())[:MOST_NAMED]


# Names that were asked for and do not exist, as when two packages' versions do not fit.


def _missing_name(
    error: BaseException, message: str, frames: list[FrameType], engines: list[Any]
) -> Missing | None:
    if isinstance(error, AttributeError) and error.name and error.obj is not None:
        return _missing_attribute(error.name, error.obj, frames, engines)
    if isinstance(error, ImportError) and error.name:
        match = _UNKNOWN_IMPORT.match(message)
        if match:
            package = error.name.partition(".")[0]
            return {"name": plain_name(match.group(1)), "owner": _code_owner(package, error.name)}
    if isinstance(error, TypeError):
        match = _UNKNOWN_ARGUMENT.match(message)
        if match:
            function, keyword = match.groups()
            return {"name": plain_name(keyword), "owner": _code_owner(_package_defining(function), function)}
    return None


def _missing_attribute(name: str, asked: Any, frames: list[FrameType], engines: list[Any]) -> Missing | None:
    # A name that no code spells out was made of data, as in `getattr(config, word)`, and is not ours to keep.
    codes = [frame.f_code for frame in frames]
    if not any(name in code.co_names or name in code.co_consts for code in codes):
        return None
    if is_a(asked, ModuleType):
        module_name = str(_namespace_of(asked).get("__name__"))
        owner_name = module_name
    else:
        asked_class = asked if is_a(asked, type) else type(asked)
        module_name = asked_class.__module__
        owner_name = asked_class.__name__
    package = module_name.partition(".")[0]
    missing: Missing = {"name": plain_name(name), "owner": _code_owner(package, owner_name)}
    if holder := _holder_of(name, asked, engines):
        missing["held_by"] = holder
    return missing


def _holder_of(name: str, asked: object, engines: list[Any]) -> MeantObject | None:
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


def _package_defining(function: str) -> str:
    """A message has only a function's qualified name. Its package is known if just one defines that name."""
    outermost = function.partition(".")[0]
    packages = set()
    for name, module in list(sys.modules.items()):
        member = _namespace_of(module).get(outermost)
        is_code = is_a(member, type) or is_a(member, FunctionType)
        if is_code and member.__module__ == name:
            packages.add(name.partition(".")[0])
    return packages.pop() if len(packages) == 1 else SCRIPT


# A `load_state_dict` that raised.


def _load_refusal(error: BaseException) -> Refusal | None:
    """Why `load_state_dict` raised this error, as far as the sizes on its two sides tell."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    innermost = frames[-1]
    if module_name_of(innermost) != nn.Module.__module__ or innermost.f_code.co_name != "load_state_dict":
        return None
    empty, partitioned = _empty_on_one_side(innermost.f_locals["self"], innermost.f_locals["state_dict"])
    if empty:
        return {"reason": "empty file", "tensors": plain_names(empty[:MOST_LISTED])}
    # If the engine itself loads whole weights into shards, the checkpoint is of another stage.
    is_by_engine = any(module_name_of(frame).startswith("deepspeed.runtime") for frame in frames)
    if partitioned and not is_by_engine:
        return {"reason": "partitioned model", "tensors": plain_names(partitioned[:MOST_LISTED])}
    return None


def _empty_on_one_side(model: nn.Module, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Names the weights that are empty only in `state`, and those that are empty only in the model."""
    empty_in_state = []
    empty_in_model = []
    for name, slot in slots_of(model).items():
        in_state = state.get(name)
        if not isinstance(in_state, Tensor):
            continue
        if slot.weight.numel() and not in_state.numel():
            empty_in_state.append(name)
        elif not slot.weight.numel() and in_state.shape == shape_of(slot.weight):
            empty_in_model.append(name)
    return empty_in_state, empty_in_model
