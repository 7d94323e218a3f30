"""Train a small Llama with Trainer and gradient accumulation."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

DEEPSPEED = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
}

parser = argparse.ArgumentParser()
parser.add_argument("--ddp", action="store_true")
options = parser.parse_args()

set_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
model = LlamaForCausalLM(config)
starts = torch.randint(0, 64, (192, 1))
texts = (starts + 3 * torch.arange(16)) % 64
dataset = [{"input_ids": text, "labels": text} for text in texts]

arguments = TrainingArguments(
    output_dir="output",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    num_train_epochs=1,
    learning_rate=3e-3,
    optim="adamw_torch",
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    use_cpu=options.ddp,
    deepspeed=None if options.ddp else DEEPSPEED,
)
trainer = Trainer(model=model, args=arguments, train_dataset=dataset)
trainer.train()

logs = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
if trainer.is_world_process_zero():
    print(f"RESULT first grad_norm {logs[0]['grad_norm']:.4f}, last loss {logs[-1]['loss']:.4f}")
