"""How does a config for a large job become a run of a few steps on a small model?

`setup.prepare` calls both functions, with an `Adapter` whose config is already safe and has no "auto".
`scale_down` cuts the batch, the schedule and the buckets, and takes out what the reference cannot follow.
`through_trainer` follows if the reporter used Trainer, and does the same for Trainer's arguments. Each edit
is noted in the adapter, so that the report can list it.
"""

from typing import Any

from dsrepro.config.arguments import OPTIMIZERS, SCHEDULES, Arguments, implied_arguments
from dsrepro.config.keys import SEQUENCE_RANKS, TENSOR_RANKS, assign, nvme_keys
from dsrepro.config.recipe import read_recipe, with_torch_adam
from dsrepro.contract.job import SIZED_BY_THE_MODEL
from dsrepro.experiments.triage.adapt import ACCUMULATION, ASSUMED_MICRO_BATCH, MICRO, TOTAL, Adapter
from dsrepro.experiments.triage.case import Case
from dsrepro.experiments.triage.launches import TrainerRequest
from dsrepro.intake.items import flattened, printable
from dsrepro.intake.training_settings import OTHER, SPEED_SWITCHES
from dsrepro.launch.machine import devices
from dsrepro.values.run import Run

DEFAULT_WORKLOAD = "mlp"
TRAINER_WORKLOAD = "causal_lm"

_TRAINER_ENGINE = "trainer_deepspeed"
_LANGUAGE_MODELS = (TRAINER_WORKLOAD, "finetune")
_LARGEST_BATCH_FACTOR = 8
_LARGEST_BUCKET = 5e8
_LARGEST_LORA_RANK = 8
# A higher first loss scale can overflow in so many steps that a short run makes no update.
_SAFE_SCALE_POWER = 12
_WARMUP = "scheduler.params.warmup_num_steps"
_LENGTH = "scheduler.params.total_num_steps"
_CHECK_JUDGES_IT = "`dsrepro check` judges it, on a model that it acts on."


def schedule_length(steps: int) -> int:
    """Returns the length of a run's schedule, which has to outlast DeepSpeed's shortest warm-up."""
    return max(3, steps)


def _longest_warmup(steps: int) -> int:
    return max(2, steps // 4)


def scale_down(adapter: Adapter, case: Case, template: Run, ranks: int, kernels: bool) -> None:
    """Fits the config to the `template` run on `ranks` ranks. With `kernels`, DeepSpeed's own Adam runs."""
    _scale_batch(adapter, case.world_size, ranks)
    _cap_lengths_and_sizes(adapter, template.steps)
    _remove_untestable(adapter, ranks)
    _allow_untested_optimizer(adapter)
    _choose_adam_kernel(adapter, kernels)
    runs_on_cpu = template.device == "cpu" or len(devices.gpus()) * devices.ranks_per_gpu() < ranks
    if runs_on_cpu and adapter.get("deterministic_mode"):
        adapter.change("deterministic_mode", None, "not tested", "DeepSpeed has it only on CUDA.")
    for key in SPEED_SWITCHES:
        if case.launch and case.launch.stated.get(key):
            adapter.note(key, "not tested", "the workload runs without it.")


def _scale_batch(adapter: Adapter, their_ranks: int | None, ranks: int) -> None:
    """Leaves a small micro-batch and accumulation, and no total, which would fit only one number of ranks."""
    config = adapter.config
    if not adapter.has_batch_size:
        why = f"no batch is given, so {ASSUMED_MICRO_BATCH} is assumed."
        adapter.change(MICRO, ASSUMED_MICRO_BATCH, "filled in", why)
    total = config.get(TOTAL)
    micro = config.get(MICRO)
    accumulation = config.get(ACCUMULATION)
    given = [value for value in (total, micro, accumulation) if value is not None]
    if any(type(value) is not int or value < 1 for value in given):
        return  # The run refuses these by name.

    if total:
        # Without their number of ranks, the rest of the total may be ranks as well as accumulation.
        if micro and not accumulation and not their_ranks and total > micro:
            adapter.assumed.append("accumulation")
        missing_factor = max(1, total // (their_ranks or ranks) // (micro or accumulation or 1))
        if not micro:
            micro = missing_factor
        elif not accumulation:
            accumulation = missing_factor
        del config[TOTAL]
    for key, value in ((MICRO, micro), (ACCUMULATION, accumulation or 1)):
        config[key] = value
        _cap(adapter, key, _LARGEST_BATCH_FACTOR, "to suit a small workload")
    if total:
        our_total = config[MICRO] * config[ACCUMULATION] * ranks
        factors = f"as micro-batch {config[MICRO]} x accumulation {config[ACCUMULATION]} x ranks {ranks}"
        adapter.note_scaled(TOTAL, total, our_total, factors)


def _cap_lengths_and_sizes(adapter: Adapter, steps: int) -> None:
    _cap(adapter, _WARMUP, _longest_warmup(steps), "to end within the run")
    _cap(adapter, _LENGTH, schedule_length(steps), "to end with the run")
    if adapter.get("fp16.enabled") is True:
        _cap(adapter, "fp16.initial_scale_power", _SAFE_SCALE_POWER, "so that steps are not all skipped")
    for key in flattened(adapter.config):
        if key.endswith("bucket_size"):
            _cap(adapter, key, int(_LARGEST_BUCKET), "to fit in memory")


def _cap(adapter: Adapter, key: str, largest: int, why: str) -> None:
    value = adapter.get(key)
    if isinstance(value, int | float) and value > largest:
        adapter.change(key, largest, "scaled", f"from {value} to {largest}, {why}.")


def _remove_untestable(adapter: Adapter, ranks: int) -> None:
    """Takes out what plain PyTorch cannot follow, so that the rest of the config can still be judged."""
    on_nvme = nvme_keys(adapter.config)
    if on_nvme:
        adapter.left_out.append("NVMe offload")
    for key in on_nvme:
        adapter.change(key, "cpu", "not tested", f"offload to the CPU stands in. {_CHECK_JUDGES_IT}")
    for setting in read_recipe(adapter.config, ranks).remarks.unmirrored:
        key = setting.key
        adapter.left_out.append(printable(str(setting)))
        if key == "optimizer":
            adapter.change(
                key, {"type": "AdamW"}, "not tested", "the reference lacks it, so AdamW stands in."
            )
        elif key in (TENSOR_RANKS, SEQUENCE_RANKS):
            adapter.change(key, None, "not tested", f"it is left out. {_CHECK_JUDGES_IT}")
        else:
            why = f"plain PyTorch has nothing like {setting}, so it is left out."
            adapter.change(key, None, "not tested", why)


def _allow_untested_optimizer(adapter: Adapter) -> None:
    is_untested = str(adapter.get("optimizer.type")).lower() in ("sgd", "lamb")
    stage = adapter.get("zero_optimization.stage")
    if is_untested and stage and not adapter.get("zero_allow_untested_optimizer"):
        adapter.change(
            "zero_allow_untested_optimizer", True, "filled in", "ZeRO needs it for this optimizer."
        )


def _choose_adam_kernel(adapter: Adapter, use_deepspeeds: bool) -> None:
    """Chooses between DeepSpeed's Adam and torch's, unless the config does."""
    config_with_torch_adam = with_torch_adam(adapter.config)
    if not config_with_torch_adam:
        return
    if use_deepspeeds:
        assign(adapter.config, "optimizer.params.torch_adam", False)
    else:
        adapter.config = config_with_torch_adam
        why = "torch's Adam stands in for DeepSpeed's kernel, which `--profile full` compiles."
        adapter.note("The optimizer's kernel", "not tested", why)


def through_trainer(template: Run, adapter: Adapter, request: TrainerRequest, ranks: int) -> Run:
    """Returns a run of the scaled config through Trainer, with the reporter's arguments."""
    workload, options = _choose_workload(template, adapter, request)
    is_language_model = workload in _LANGUAGE_MODELS
    arguments = {name: value for name, value in request.arguments.items() if value is not None}
    _fit_schedule(arguments, adapter, request, schedule_length(template.steps))
    _fit_optimizer(arguments, adapter)
    _fit_checkpointing(arguments, adapter, is_language_model)
    # The config was filled in from the arguments and then scaled, and Trainer wants the two equal.
    arguments |= implied_arguments(adapter.config)
    # Trainer derives these sizes from the model's hidden size, which only a language model has.
    if is_language_model:
        for key in SIZED_BY_THE_MODEL:
            adapter.leave_to_trainer(key)
    if adapter.get("zero_optimization.stage") == 3:
        adapter.note("zero.Init", "not tested", "the workload is built whole, and then partitioned.")
    return template.but(
        config=adapter.config,
        ranks=ranks,
        engine=_TRAINER_ENGINE,
        workload=workload,
        options=options,
        arguments=arguments | dict(template.arguments),
    )


def _choose_workload(template: Run, adapter: Adapter, request: TrainerRequest) -> tuple[Any, dict[str, Any]]:
    """Returns the workload and its options: a small language model, unless the caller has chosen another."""
    workload = template.workload
    options = dict(template.options)
    if workload == DEFAULT_WORKLOAD and not options:
        workload = TRAINER_WORKLOAD
        # Releases before 0.19.2 round rotary buffers, so a Llama would differ whatever the config says.
        options = {"rotary": False}
        why = f"Trainer runs {workload}, a small language model with no rotary embeddings, and not mlp."
        adapter.note("The workload", "replaced", why)
    if request.lora_rank and workload not in _LANGUAGE_MODELS:
        adapter.leave_out("LoRA", "it is not added to the workload that was asked for.")
    elif request.lora_rank and "lora" not in options:
        options["lora"] = min(request.lora_rank, _LARGEST_LORA_RANK)
        adapter.note_scaled("LoRA's rank", request.lora_rank, options["lora"], "to suit a small workload")
        why = "it is on every linear layer, with alpha twice the rank and no dropout."
        adapter.note("LoRA's layout", "replaced", why)
    return workload, options


def _fit_schedule(arguments: Arguments, adapter: Adapter, request: TrainerRequest, steps: int) -> None:
    """Makes the schedule, whether it is Trainer's or the config's, end with the run."""
    their_length = request.stated.get("max_steps")
    their_warmup = request.warmup_in(their_length or steps)
    del arguments["warmup_ratio"]
    arguments["max_steps"] = steps
    arguments["warmup_steps"] = min(their_warmup, _longest_warmup(steps))

    length_in_config = adapter.get(_LENGTH)
    if isinstance(length_in_config, int):
        adapter.change(_LENGTH, steps, "scaled", f"from {length_in_config} to {steps}, to end with the run.")
    elif their_length:
        adapter.note_scaled("max_steps", their_length, steps, "to end with the run")
    else:
        adapter.note("max_steps", "filled in", f"{steps}, the run's length, stands in for their epochs.")
    if adapter.get(_WARMUP) == 0:
        adapter.change(_WARMUP, 1, "replaced", "Trainer takes no 0 here, and DeepSpeed runs 1 the same way.")

    kind = arguments["lr_scheduler_type"]
    can_follow = _reference_has_schedule(kind, arguments.get("lr_scheduler_kwargs", {}))
    if not can_follow:
        arguments["lr_scheduler_type"] = "linear"
        arguments.pop("lr_scheduler_kwargs", None)
    if adapter.get("scheduler"):
        return  # None of Trainer's schedule runs, so the changes to it need no note.
    adapter.note_scaled("warmup_steps", their_warmup, arguments["warmup_steps"], "to end within the run")
    if not can_follow:
        name = "Trainer's schedule" if kind == OTHER else f"the {kind} schedule"
        adapter.leave_out(name, "the reference lacks it as given, so the linear one stands in.")


def _reference_has_schedule(kind: str, keywords: Arguments) -> bool:
    if kind not in SCHEDULES:
        return False
    # A schedule that takes keywords needs exactly one of them.
    allowed = set(SCHEDULES[kind])
    return keywords.keys() <= allowed and len(keywords) == min(1, len(allowed))


def _fit_optimizer(arguments: Arguments, adapter: Adapter) -> None:
    optim = arguments.get("optim")
    can_follow = optim in OPTIMIZERS
    if not can_follow:
        del arguments["optim"]
    if adapter.get("optimizer"):
        return  # The config's optimizer runs, and not Trainer's.
    if not can_follow:
        name = "Trainer's optimizer" if optim == OTHER else f"the {optim} optimizer"
        adapter.leave_out(name, "the reference lacks it, so torch's AdamW stands in.")
    offloads = adapter.get("zero_optimization.offload_optimizer.device") == "cpu"
    if offloads and adapter.get("zero_force_ds_cpu_optimizer") is not False:
        why = "Trainer's own optimizer stands in for DeepSpeedCPUAdam, which accelerate would swap in."
        adapter.note("The optimizer's kernel", "not tested", why)


def _fit_checkpointing(arguments: Arguments, adapter: Adapter, is_language_model: bool) -> None:
    if arguments["gradient_checkpointing"] and not is_language_model:
        arguments["gradient_checkpointing"] = False
        adapter.note("gradient_checkpointing", "not tested", "the workload may have no switch for it.")
    # Of the pasted keywords for checkpointing, only `use_reentrant` is passed on.
    keywords = arguments.pop("gradient_checkpointing_kwargs", {})
    if arguments["gradient_checkpointing"] and "use_reentrant" in keywords:
        arguments["gradient_checkpointing_kwargs"] = {"use_reentrant": keywords["use_reentrant"]}
