"""Fine-tunes a small Llama on one device, taking the path that Trainer takes with or without a launcher."""

import argparse

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, default=3)
parser.add_argument("--force-torchrun", action="store_true")
options = parser.parse_args()

config = {
    "train_batch_size": 4,
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 10_000},
}
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).save_pretrained("pretrained")

keep_alive = HfDeepSpeedConfig(config)
model = LlamaForCausalLM.from_pretrained("pretrained").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
if options.force_torchrun:
    model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

torch.manual_seed(1)
losses = []
for _ in range(6):
    tokens = (torch.randint(64, (4, 1)) + torch.arange(16)) % 64
    loss = model(input_ids=tokens, labels=tokens).loss
    if options.force_torchrun:
        model.backward(loss)
        model.step()
    else:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    losses.append(f"{loss.item():.4f}")
print(f"RESULT losses: {', '.join(losses)}")
