"""Trains under ZeRO-3, and saves in shards on every rank, as a script for accelerate would."""

import argparse
import json
import time
from pathlib import Path

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--name-main-process", action="store_true")
options = parser.parse_args()
CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 10_000,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, use_cache=False, **sizes))
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=CONFIG)
is_main = engine.global_rank == 0
torch.manual_seed(1 + engine.global_rank)
for _ in range(4):
    tokens = torch.randint(64, (2, 8))
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()


def save_on_main(content, path):
    if is_main:
        torch.save(content, path)


state = engine._zero3_consolidated_16bit_state_dict()
# With a large model, rank 0 has begun to write before the others have cleared the folder.
while not is_main and not list(Path("saved").glob("*-00001-of-*")):
    time.sleep(0.01)
model.save_pretrained(
    "saved",
    is_main_process=is_main or not options.name_main_process,
    state_dict=state,
    save_function=save_on_main,
    safe_serialization=False,
    max_shard_size="20KB",
)
torch.distributed.barrier()
if is_main:
    shards = set(json.loads(Path("saved/pytorch_model.bin.index.json").read_text())["weight_map"].values())
    there = [name for name in shards if Path("saved", name).exists()]
    print(f"RESULT {len(there)} of {len(shards)} shards are in the folder")
