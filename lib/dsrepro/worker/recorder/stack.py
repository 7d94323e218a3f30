"""Says where a thread is in a user's terms: the script's own functions, and the libraries' public ones.

A stack in training has dozens of frames, most of them wrappers. `site_of` keeps those that a user would
recognize, outermost first, and names what the thread is doing, such as "saving":

    main (train.py, line 80), deepspeed.DeepSpeedEngine.save_checkpoint, torch.distributed.barrier

The journal keeps that for each collective, and `watch` reports it for a rank that stalls or raises.
"""

from __future__ import annotations

import inspect
import sys
from pathlib import PurePath
from types import CodeType, FrameType

from dsrepro.contract.journal import MOST_CALLS, Activity, Site

# These are known by name, since a checkout or another release of them lies outside site-packages.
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
_ENGINE_MODULES = ("deepspeed.runtime", "deepspeed.moe", "torch.nn.parallel", "torch.distributed.fsdp")
# The rest of torch lies between the calls that a user knows, and is left out.
_SHOWN_OF_TORCH = ("torch.distributed", "torch.utils.data", "torch.serialization", "torch._tensor")
_WRAPPER_NAMES = {"wrapper", "wrapped_fn", "log_wrapper", "inner", "decorate_context", "apply"}
# A decorator's inner function takes any arguments, whatever its name is.
_DECORATOR_FLAGS = inspect.CO_NESTED | inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
# For each activity, these are the names of the libraries' functions that show it.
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
_LONGEST_CALL = 120


def site_of(frames: list[FrameType], lines: dict[FrameType, int] | None = None) -> Site:
    """Summarizes a stack whose `frames` begin with the innermost.

    For a traceback, `lines` has each frame's line at the time of the error, as the frames have run on since.
    """
    calls: list[str] = []
    activities: list[Activity] = []
    is_in_engine = False
    is_called_by_script = False
    last_library_call = None
    for frame in reversed(frames):
        module = module_name_of(frame)
        package = module.partition(".")[0]
        if package == "dsrepro" or package in sys.stdlib_module_names:
            continue
        if not is_in_library(frame):
            line = lines[frame] if lines else frame.f_lineno
            calls.append(name_of_place(frame, line))
            is_called_by_script = True
            last_library_call = None
            continue

        is_in_engine |= module.startswith(_ENGINE_MODULES)
        # Other packages have such names too, as jinja2 has `generate`.
        activity = _ACTIVITY_OF.get(frame.f_code.co_name) if package in _LIBRARIES else None
        if activity:
            activities.append(activity)

        # Of the libraries' functions, these are shown: the one that the script called, those that name an
        # activity, and the innermost.
        name = _public_name(module, frame.f_code)
        if name and (is_called_by_script or activity):
            calls.append(name)
            is_called_by_script = False
            last_library_call = None
        elif name:
            last_library_call = name

    if last_library_call:
        calls.append(last_library_call)
    shown_calls = tuple(call[:_LONGEST_CALL] for call in calls[-MOST_CALLS:])
    return Site(shown_calls, _main_activity(activities), is_in_engine)


def frames_from(innermost: FrameType | None) -> list[FrameType]:
    """Lists a frame and all its callers, from the inside out."""
    frames = []
    frame = innermost
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def is_in_library(frame: FrameType) -> bool:
    """Says whether the frame's code is that of a training library or of any installed package."""
    package = module_name_of(frame).partition(".")[0]
    return package in _LIBRARIES or "-packages" in frame.f_code.co_filename


def name_of_place(frame: FrameType, line: int) -> str:
    """Names a library's function by its package, and a script's by its file and line, but with no path."""
    code = frame.f_code
    if is_in_library(frame):
        return _name_in_library(module_name_of(frame), code)
    return f"{code.co_name} ({PurePath(code.co_filename).name}, line {line})"


def module_name_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _public_name(module: str, code: CodeType) -> str | None:
    """Names a library's function, unless it is one that would tell a user nothing."""
    is_plumbing = module.startswith(("torch.", "deepspeed.comm.")) and not module.startswith(_SHOWN_OF_TORCH)
    is_wrapper = code.co_name in _WRAPPER_NAMES or (code.co_flags & _DECORATOR_FLAGS) == _DECORATOR_FLAGS
    # A model's `forward` says which layer it is, and an engine's says nothing.
    is_engines_forward = code.co_name == "forward" and module.startswith(("torch.", "deepspeed."))
    # Private functions begin with `_`, and lambdas and comprehensions with `<`.
    if is_plumbing or is_wrapper or is_engines_forward or not code.co_name[0].isalpha():
        return None
    return _name_in_library(module, code)


def _name_in_library(module: str, code: CodeType) -> str:
    # Python 3.10 has no `co_qualname`, and so gives no class.
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    package = "torch.distributed" if module.startswith("torch.distributed") else module.partition(".")[0]
    # A method is known by its class, and a function of torch's by its name. Any other needs its module.
    if "." in name or module.startswith("torch."):
        return f"{package}.{name}"
    return f"{module}.{name}"


def _main_activity(outermost_first: list[Activity]) -> Activity:
    """The outermost activity counts, but for three that say more than whatever they are inside.

    For example, accelerate steps the engine inside its own `backward`, and an evaluation may generate.
    """
    for activity in ("building", "update", "generating"):
        if activity in outermost_first:
            return activity
    return outermost_first[0] if outermost_first else "script"
