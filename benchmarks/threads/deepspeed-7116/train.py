"""Trains a deep model with gradient checkpointing under ZeRO-3."""

import deepspeed
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 768
# The limits are as small beside this model as the defaults are beside one of 70 billion weights.
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 1_000_000,
        "stage3_prefetch_bucket_size": 10_000,
        "stage3_max_live_parameters": 200_000,
        "stage3_max_reuse_distance": 200_000,
        "stage3_param_persistence_threshold": 0,
    },
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, WIDTH, bias=False)
        self.down = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, hidden):
        return hidden + self.down(torch.tanh(self.up(hidden)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(32, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(12))
        self.head = nn.Linear(WIDTH, 32, bias=False)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden.register_hook(note_gathered)
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return self.head(hidden)


def note_gathered(_gradient):
    gathered.append(sum(each.numel() * each.element_size() for each in model.parameters()))


gathered = []
torch.manual_seed(0)
model = Model()
whole = sum(each.numel() * each.element_size() for each in model.parameters())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
torch.manual_seed(1 + engine.global_rank)
losses = []
for _ in range(4):
    tokens = torch.randint(32, (4,))
    loss = nn.functional.cross_entropy(engine(tokens), tokens)
    losses.append(round(loss.item(), 4))
    engine.backward(loss)
    engine.step()
if engine.global_rank == 0:
    print(f"RESULT losses {losses}")
    print(f"RESULT up to {max(gathered) / 1e6:.1f} MB of {whole / 1e6:.1f} MB are gathered in backward")
