"""Says where a thread is in a user's terms: the script's own functions, and the libraries' public ones."""

from __future__ import annotations

import inspect
import sys
from pathlib import PurePath
from types import CodeType, FrameType

from dsrepro.contract.journal import MOST_CALLS, Activity, Site

# These may be checkouts or other releases, which lie outside site-packages.
_LIBRARIES = {
    "torch",
    "deepspeed",
    "transformers",
    "accelerate",
    "peft",
    "trl",
    "lightning",
    "pytorch_lightning",
}
_ENGINES = ("deepspeed.runtime", "deepspeed.moe", "torch.nn.parallel", "torch.distributed.fsdp")
_SHOWN_OF_TORCH = ("torch.distributed", "torch.utils.data", "torch.serialization", "torch._tensor")
_WRAPPERS = {"wrapper", "wrapped_fn", "log_wrapper", "inner", "decorate_context", "apply"}
# A decorator's inner function takes any arguments, whatever its name is.
_PASSES_ON = inspect.CO_NESTED | inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
# The outermost of these that a library is in says what a thread is doing.
_ACTIVITIES: dict[Activity, str] = {
    "joining": "init_process_group",
    "building": "jit_load",
    "leaving": "destroy_process_group",
    "loading": "load_checkpoint load_state load_state_dict from_pretrained",
    "saving": "save_checkpoint _save_checkpoint save_16bit_model save_pretrained save_model save_state "
    "get_state_dict _zero3_consolidated_16bit_state_dict",
    "generating": "generate",
    "evaluating": "evaluate predict eval_batch _run_evaluate",
    "update": "_take_model_step clip_grad_norm_",
    "backward": "backward",
    "forward": "_call_impl",
}
_ACTIVITY_OF = {name: activity for activity, names in _ACTIVITIES.items() for name in names.split()}


def frames_from(innermost: FrameType | None) -> list[FrameType]:
    frames = []
    while innermost is not None:
        frames.append(innermost)
        innermost = innermost.f_back
    return frames


def is_in_library(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _LIBRARIES or "-packages" in frame.f_code.co_filename


def site_of(frames: list[FrameType], lines: dict[FrameType, int] | None = None) -> Site:
    """`frames` begin with the innermost. `lines` are a traceback's, whose frames have run on since."""
    calls: list[str] = []
    activities: list[Activity] = []
    is_engines = False
    follows_script = False
    innermost = None
    for frame in reversed(frames):
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        code = frame.f_code
        if package == "dsrepro" or package in sys.stdlib_module_names:
            continue
        if not is_in_library(frame):
            calls.append(name_of_place(frame, lines[frame] if lines else frame.f_lineno))
            follows_script = True
            innermost = None
            continue
        is_engines |= module.startswith(_ENGINES)
        # Other packages have such names too, as jinja2 has `generate`.
        activity = _ACTIVITY_OF.get(code.co_name) if package in _LIBRARIES else None
        activities += [activity] if activity else []
        # Of a library's functions, the first and the last are shown, and those that say what it is doing.
        name = _public_name(module, code)
        if name and (follows_script or activity):
            calls.append(name)
            follows_script = False
            innermost = None
        elif name:
            innermost = name
    calls += [innermost] if innermost else []
    return Site(tuple(call[:120] for call in calls[-MOST_CALLS:]), _activity(activities), is_engines)


def name_of_place(frame: FrameType, line: int) -> str:
    code = frame.f_code
    if is_in_library(frame):
        return _name_in_library(str(frame.f_globals.get("__name__")), code)
    return f"{code.co_name} ({PurePath(code.co_filename).name}, line {line})"


def _public_name(module: str, code: CodeType) -> str | None:
    is_plumbing = module.startswith(("torch.", "deepspeed.comm.")) and not module.startswith(_SHOWN_OF_TORCH)
    is_wrapper = code.co_name in _WRAPPERS or code.co_flags & _PASSES_ON == _PASSES_ON
    # A model's `forward` says which layer it is, and an engine's says nothing.
    is_engines_forward = code.co_name == "forward" and module.startswith(("torch.", "deepspeed."))
    if is_plumbing or is_wrapper or is_engines_forward or not code.co_name[0].isalpha():
        return None
    return _name_in_library(module, code)


def _name_in_library(module: str, code: CodeType) -> str:
    """A method is known by its class. A function such as `copy_` needs the name of its module."""
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    package = "torch.distributed" if module.startswith("torch.distributed") else module.partition(".")[0]
    return f"{package if '.' in name or module.startswith('torch.') else module}.{name}"


def _activity(outermost_first: list[Activity]) -> Activity:
    """accelerate steps the engine inside its own `backward`, and an evaluation may generate."""
    for telling in ("building", "update", "generating"):
        if telling in outermost_first:
            return telling
    return outermost_first[0] if outermost_first else "script"
