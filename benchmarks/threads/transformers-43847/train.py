"""Trains a tiny Llama from its config, in a loop of its own."""

import argparse

import deepspeed
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, set_seed
from transformers.integrations import HfDeepSpeedConfig

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, default=3)
options = parser.parse_args()

config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 100_000},
}
deepspeed.init_distributed("gloo")
rank = torch.distributed.get_rank()
kept_alive = HfDeepSpeedConfig(config)
set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=64, use_cache=False, **sizes))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
embedding = model.model.embed_tokens.weight
with deepspeed.zero.GatheredParameters(embedding):
    spread = embedding.float().std().item()

generator = torch.Generator().manual_seed(rank)
norms = []
for _ in range(6):
    tokens = (torch.randint(64, (4, 1), generator=generator) + torch.arange(16)) % 64
    loss = engine(input_ids=tokens, labels=tokens).loss
    engine.backward(loss)
    engine.step()
    norms.append(float(engine.get_global_grad_norm()))
if rank == 0:
    print(f"RESULT embedding's deviation {spread:.3f}, first norm {norms[0]:.3f}, last loss {loss:.3f}")
