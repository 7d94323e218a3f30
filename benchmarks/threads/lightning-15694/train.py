"""Trains a model with tied embeddings under ZeRO-2, and exports its checkpoint as Lightning does."""

import os

import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

# An old release's checkpoint holds objects, which the torch of its day loaded without being asked.
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder_tokens = nn.Embedding(32, 16)
        self.decoder_tokens = nn.Embedding(32, 16)
        self.mixer = nn.Linear(16, 16)
        self.lm_head = nn.Linear(16, 32, bias=False)
        self.decoder_tokens.weight = self.encoder_tokens.weight
        self.lm_head.weight = self.encoder_tokens.weight

    def forward(self, source, target):
        hidden = self.encoder_tokens(source) + self.decoder_tokens(target)
        return self.lm_head(torch.tanh(self.mixer(hidden)))


deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = Translator()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
torch.manual_seed(1 + engine.global_rank)
losses = []
for _ in range(4):
    source = torch.randint(32, (4,))
    loss = nn.functional.cross_entropy(engine(source, torch.randint(32, (4,))), source)
    losses.append(round(loss.item(), 4))
    engine.backward(loss)
    engine.step()
engine.save_checkpoint("saved")
torch.distributed.barrier()

if engine.global_rank == 0:
    torch.save({"state_dict": get_fp32_state_dict_from_zero_checkpoint("saved")}, "converted.ckpt")
    exported = torch.load("converted.ckpt")["state_dict"]
    missing = [name for name in model.state_dict() if name not in exported]
    print(f"RESULT losses {losses}, and the export lacks {missing}")
