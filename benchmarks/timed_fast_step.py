"""Trains a narrow Llama of 300 tensors: timed_fast_step.py ENGINE STEPS RESULTS

Its step is nearly all the host's work, as a small model's is on a GPU. With OWN and OTHER set, it takes its
steps in turn with another run, on a GPU if there is one, and leaves their times. Otherwise it leaves its
waits for the second device.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

LAYERS = 33
VOCABULARY = 256
TOKENS = 16
ON_A_GPU = "OWN" in os.environ and torch.cuda.is_available()


def build(engine_name: str, device: torch.device) -> tuple[torch.nn.Module, Callable[[], None]]:
    """Gives the model, and the function that takes one step."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=LAYERS, **shape)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def loss_of(called: torch.nn.Module) -> torch.Tensor:
        tokens = torch.randint(VOCABULARY, (1, TOKENS)).to(device, non_blocking=True)
        return called(input_ids=tokens, labels=tokens, use_cache=False).loss

    def step_of_pytorch() -> None:
        loss_of(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    if engine_name == "PyTorch":
        return model, step_of_pytorch

    import deepspeed

    zero = {"stage": 2, "reduce_bucket_size": 1_000_000}
    config = {"train_batch_size": 1, "gradient_clipping": 1.0, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step_of_deepspeed() -> None:
        engine.backward(loss_of(engine))
        engine.step()

    return model, step_of_deepspeed


def time_in_turns(engine_name: str, steps: int) -> dict[str, object]:
    # Both runs keep to one core, so that neither has a quieter one.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    own_pipe = os.open(os.environ["OWN"], os.O_RDWR)
    other_pipe = os.open(os.environ["OTHER"], os.O_RDWR)
    model, take_step = build(engine_name, torch.device("cuda" if ON_A_GPU else "cpu"))
    seconds = []
    cpu_seconds = []
    # The first turn and the last are empty, so that no step is taken while the other run starts or ends.
    for turn in range(steps + 2):
        os.read(own_pipe, 1)
        if 0 < turn <= steps:
            began = time.perf_counter()
            cpu_began = time.process_time()
            take_step()
            if ON_A_GPU:
                torch.cuda.synchronize()
            cpu_seconds.append(time.process_time() - cpu_began)
            seconds.append(time.perf_counter() - began)
        os.write(other_pipe, b".")
    weights = torch.cat([each.detach().flatten() for each in model.parameters()])
    digest = hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()
    return {
        "seconds": seconds,
        "cpu seconds": cpu_seconds,
        "tensors": len(list(model.parameters())),
        "digest": digest,
    }


def count_waits(engine_name: str, steps: int) -> list[list[str]]:
    import second_device

    _, take_step = build(engine_name, second_device.install())
    return second_device.waits_in_each(take_step, steps)


torch.set_num_threads(1)
dist.init_process_group("nccl" if ON_A_GPU else "gloo")
measure = time_in_turns if "OWN" in os.environ else count_waits
Path(sys.argv[3]).write_text(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
