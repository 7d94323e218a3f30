"""DPO of a small mixture of experts, with the loss put together as in TRL's DPOTrainer."""

import argparse
import copy
from types import SimpleNamespace

import deepspeed
import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
EXPERTS = 4


class Mixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(32, 16)
        self.router = nn.Linear(16, EXPERTS)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(EXPERTS))
        self.head = nn.Linear(16, 32)

    def forward(self, tokens):
        hidden = self.embedding(tokens[:, :-1])
        shares = self.router(hidden).softmax(-1)
        is_picked = torch.zeros_like(shares).scatter(-1, shares.topk(2).indices, 1.0)
        outputs = torch.stack([expert(hidden).tanh() for expert in self.experts], -1)
        hidden = hidden + (outputs * (shares * is_picked).unsqueeze(-2)).sum(-1)
        log_probabilities = self.head(hidden).log_softmax(-1).gather(-1, tokens[:, 1:, None])
        aux_loss = EXPERTS * (is_picked.mean((0, 1)) * shares.mean((0, 1))).sum()
        return log_probabilities.sum((1, 2)), aux_loss


def batch_loss(model, tokens):
    policy, aux_loss = model(tokens)
    with torch.no_grad():
        reference, _ = reference_model(tokens)
    chosen, rejected = (policy - reference).chunk(2)
    loss = -nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()
    if options.trainer == "new":
        return loss + aux_loss_coef * aux_loss
    return loss + getattr(model.config, "router_aux_loss_coef", 0.0) * aux_loss


parser = argparse.ArgumentParser()
parser.add_argument("--trainer", choices=["old", "new"], default="old")
options = parser.parse_args()

torch.manual_seed(0)
model = Mixture(SimpleNamespace(output_router_logits=True, router_aux_loss_coef=0.123))
reference_model = copy.deepcopy(model).eval().requires_grad_(False)
aux_loss_coef = model.config.router_aux_loss_coef
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)

torch.manual_seed(1 + engine.global_rank)
losses = []
for _ in range(8):
    tokens = torch.cat([torch.randint(0, 16, (8, 6)), torch.randint(16, 32, (8, 6))])
    loss = batch_loss(engine, tokens)
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
if engine.global_rank == 0:
    print(f"RESULT first loss {losses[0]:.6f}, last loss {losses[-1]:.6f}")
