"""Loads a trained classifier under ZeRO-3, and goes on training it."""

import argparse

import deepspeed
import torch
from transformers import BertConfig, BertForSequenceClassification
from transformers.integrations.deepspeed import HfDeepSpeedConfig

CONFIG = {
    "train_batch_size": 32,
    "train_micro_batch_size_per_gpu": 16,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000},
}


def batch():
    tokens = torch.randint(1, 16, (16, 6))
    return {"input_ids": tokens, "labels": tokens[:, 0] % 2}


def pretrain():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = BertConfig(vocab_size=16, max_position_embeddings=8, **sizes, **no_dropout)
    model = BertForSequenceClassification(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(20):
        model(**batch()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("pretrained")


parser = argparse.ArgumentParser()
parser.add_argument("--ignore-mismatched-sizes", action="store_true")
options = parser.parse_args()

deepspeed.init_distributed()
rank = torch.distributed.get_rank()
torch.manual_seed(0)
if rank == 0:
    pretrain()
torch.distributed.barrier()

keep_alive = HfDeepSpeedConfig(CONFIG)
model = BertForSequenceClassification.from_pretrained(
    "pretrained", ignore_mismatched_sizes=options.ignore_mismatched_sizes
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)

torch.manual_seed(1 + rank)
losses = []
for _ in range(6):
    loss = engine(**batch()).loss
    engine.backward(loss)
    engine.step()
    losses.append(f"{loss.item():.4g}")
if rank == 0:
    print(f"RESULT losses: {', '.join(losses)}")
