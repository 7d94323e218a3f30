"""Loads a language model as a classifier under ZeRO-3, so that its head is new, and trains it."""

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForSequenceClassification, LlamaModel
from transformers.integrations.deepspeed import HfDeepSpeedConfig

CONFIG = {
    "train_batch_size": 8,
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000},
}
deepspeed.init_distributed()
rank = torch.distributed.get_rank()
torch.manual_seed(0)
if rank == 0:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaModel(LlamaConfig(vocab_size=64, pad_token_id=0, **sizes)).save_pretrained("pretrained")
torch.distributed.barrier()

keep_alive = HfDeepSpeedConfig(CONFIG)
model = LlamaForSequenceClassification.from_pretrained("pretrained", num_labels=4).train()
with deepspeed.zero.GatheredParameters(model.score.weight):
    head = model.score.weight.detach().clone()

engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=CONFIG)
torch.manual_seed(1 + rank)
losses = []
for _ in range(4):
    tokens = torch.randint(1, 64, (4, 8))
    loss = engine(input_ids=tokens, labels=tokens[:, -1] % 4).loss
    engine.backward(loss)
    engine.step()
    losses.append(f"{loss.item():.4g}")
if rank == 0:
    print(f"RESULT the new head has a deviation of {head.std():.3g}, for 0.02. Losses: {', '.join(losses)}")
