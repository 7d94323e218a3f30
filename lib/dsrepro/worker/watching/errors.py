"""Where an error that ended a rank was raised."""

from __future__ import annotations

import traceback
from contextlib import suppress
from typing import Any

from dsrepro.contract.recording import Raised
from dsrepro.worker.provenance import PACKAGES
from dsrepro.worker.watching.header import FRONT_ENDS
from dsrepro.worker.watching.plain_values import plain_names
from dsrepro.worker.watching.refusals import refusal_in
from dsrepro.worker.watching.scene import PLUMBING, message_of, scene_of, version_of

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
