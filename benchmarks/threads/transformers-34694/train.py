"""Trains a tiny Llama with Trainer and accumulation, with or without DeepSpeed."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--no-deepspeed", action="store_true")
options = parser.parse_args()

CONFIG = {
    "zero_optimization": {"stage": 0},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}
arguments = TrainingArguments(
    output_dir="out",
    max_steps=6,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    learning_rate=1e-3,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
    disable_tqdm=True,
    deepspeed=None if options.no_deepspeed else CONFIG,
)
set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, use_cache=False, **sizes))
starts = torch.randint(64, (128, 1))
samples = [{"input_ids": row, "labels": row} for row in (starts + torch.arange(32)) % 64]


def count_gradient(gradient):
    sums.append(gradient.clone())


sums = []
model.lm_head.weight.register_hook(count_gradient)
trainer = Trainer(model=model, args=arguments, train_dataset=samples)
trainer.train()
loss = trainer.state.log_history[0]["loss"]
print(f"RESULT first loss {loss:.4f}, first norm of the head's gradient {sum(sums[:4]).norm():.4f}")
