"""The configs that stand in for one that is only named, as far as they differ from DeepSpeed's defaults."""

import re
from typing import Any

from dsrepro.config.keys import BATCH_KEYS
from dsrepro.contract.job import SIZED_BY_THE_MODEL
from dsrepro.intake.front_ends import AXOLOTL, LLAMA_FACTORY, SWIFT, TRAINER


def stage_of(preset: str) -> int:
    return int(re.findall(r"\d", preset)[0])


def plain_config(stage: int, offloads: bool) -> dict[str, Any]:
    """This is for a stage that a thread only names. It turns on as little else as it can."""
    config = preset_config(TRAINER, f"zero{stage}_offload" if offloads else f"zero{stage}")
    if stage == 3:
        # Without this ZeRO-3 saves no whole model, and nothing says that the reporter left it out.
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    return config


def preset_config(front_end: str, preset: str) -> dict[str, Any]:
    """None has an optimizer or a scheduler, though ms-swift's had both through 3.0."""
    stage = stage_of(preset)
    zero: dict[str, Any] = {"stage": stage, "overlap_comm": front_end == AXOLOTL}
    config: dict[str, Any] = dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto")
    config |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}, "zero_optimization": zero}
    # axolotl's zero2.json offloads, though its name does not say so.
    if preset.endswith(("_offload", "_offload_config.json", "_all.json")) or preset == "zero2.json":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": preset != "zero2.json"}
    if stage == 3:
        zero |= {key.partition(".")[2]: "auto" for key in SIZED_BY_THE_MODEL}
        if "offload" in preset:
            zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    elif front_end == LLAMA_FACTORY:
        zero["round_robin_gradients"] = True
    elif front_end == SWIFT:
        zero |= dict.fromkeys(("allgather_bucket_size", "reduce_bucket_size"), 200_000_000)
    if front_end == AXOLOTL:
        config["fp16"]["initial_scale_power"] = 32
        if stage == 3:
            zero["sub_group_size"] = 0
        if "bf16" in preset:
            config["bf16"]["enabled"] = True
            del config["fp16"]
        if "offload" in preset:
            config["zero_force_ds_cpu_optimizer"] = False
    return config
