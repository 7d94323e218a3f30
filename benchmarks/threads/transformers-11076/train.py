"""Fine-tunes a small language model whose weights suit bf16's range."""

import argparse

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--precision", default="fp16")
options = parser.parse_args()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.c_fc = nn.Linear(32, 64)
        self.c_proj = nn.Linear(64, 32)

    def forward(self, hidden):
        return hidden + self.c_proj(nn.functional.gelu(self.c_fc(self.norm(hidden))))


deepspeed.init_distributed("gloo")
# A GPU has fp16, which DeepSpeed does not grant to each CPU.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(64, 32), Block(), Block(), nn.LayerNorm(32), nn.Linear(32, 64))
# Pretraining in bf16 has left large weights in the last block.
with torch.no_grad():
    model[2].c_fc.weight *= 500
    model[2].c_proj.weight *= 500
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 1.0,
    "fp16": {"enabled": options.precision == "fp16"},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

losses = []
for _ in range(6):
    tokens = torch.randint(64, (2, 64))
    loss = nn.functional.cross_entropy(engine(tokens).flatten(0, 1).float(), (tokens.flatten() + 1) % 64)
    engine.backward(loss)
    engine.step()
    losses.append(round(loss.item(), 3))
print(f"RESULT losses {losses}, {engine.skipped_steps} steps skipped")
