"""Samples from a policy under ZeRO-3 and trains on the samples, as a GRPO trainer does."""

import argparse

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--ds3-gather-for-generation", choices=["true", "false"], default="true")
parser.add_argument("--pass-flag-on", action="store_true")
options = parser.parse_args()
WIDTH = 768
# The limits are as small beside this model as the defaults are beside one of 26 billion weights.
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 1.0,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 1_000_000,
        "stage3_prefetch_bucket_size": 10_000,
        "stage3_max_live_parameters": 500_000,
        "stage3_max_reuse_distance": 500_000,
        "stage3_param_persistence_threshold": 0,
    },
}


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(24))

    def forward(self, hidden, is_whole=False):
        for layer in self.layers:
            # A whole model needs none of ZeRO's hooks, so they are passed by.
            change = layer.forward(hidden) if is_whole else layer(hidden)
            hidden = hidden + 0.1 * torch.tanh(change)
            gathered.append(sum(each.numel() * each.element_size() for each in self.parameters()))
        return hidden


@torch.no_grad()
def generate(prompts, gathers=True):
    with deepspeed.zero.GatheredParameters(list(policy.parameters()), enabled=gathers):
        logits = policy.forward(prompts, is_whole=True) if gathers else engine(prompts)
    return torch.multinomial(logits.softmax(-1), 1).squeeze(1)


gathered = []
torch.manual_seed(0)
policy = Policy()
whole = sum(each.numel() * each.element_size() for each in policy.parameters())
optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-4)
engine, *_ = deepspeed.initialize(model=policy, optimizer=optimizer, config=CONFIG)
torch.manual_seed(1 + engine.global_rank)
losses = []
for _ in range(4):
    prompts = torch.randn(8, WIDTH)
    if options.pass_flag_on:
        answers = generate(prompts, gathers=options.ds3_gather_for_generation == "true")
    else:
        answers = generate(prompts)
    rewards = answers / WIDTH
    surprises = nn.functional.cross_entropy(engine(prompts), answers, reduction="none")
    loss = ((rewards - rewards.mean()) * surprises).mean()
    losses.append(round(loss.item(), 4))
    engine.backward(loss)
    engine.step()
if engine.global_rank == 0:
    print(f"RESULT losses {losses}")
    print(f"RESULT up to {max(gathered) / 1e6:.1f} MB of {whole / 1e6:.1f} MB stay gathered between layers")
