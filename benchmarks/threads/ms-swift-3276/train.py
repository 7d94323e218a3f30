"""Train a small Qwen2 by DPO with an added NLL term, with Trainer and ZeRO-3 in bf16."""

import argparse
import copy

import torch
from torch.nn import functional
from transformers import Qwen2Config, Qwen2ForCausalLM, Trainer, TrainingArguments, set_seed

BETA = 0.1
RPO_ALPHA = 1.0
MAX_LENGTH = 24
DEEPSPEED = {
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def encode(prompt_length):
    """Make one pair, in which the chosen reply counts on from the prompt and the rejected one is noise."""
    chosen = (torch.randint(0, 64, ()) + torch.arange(prompt_length + 8)) % 64
    rejected = torch.cat([chosen[:prompt_length], torch.randint(0, 64, (8,))])
    tokens = torch.stack([chosen, rejected])
    labels = tokens.clone()
    labels[:, :prompt_length] = -100
    return {"input_ids": tokens[:, :MAX_LENGTH], "labels": labels[:, :MAX_LENGTH]}


def log_probabilities(logits, labels):
    return -functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(-1)


class PreferenceTrainer(Trainer):
    def __init__(self, reference, **kwargs):
        super().__init__(**kwargs)
        self.reference = reference
        self.model_accepts_loss_kwargs = False
        self.nll_losses = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs["labels"][:, 1:]
        logits = model(input_ids=inputs["input_ids"], use_cache=False).logits[:, :-1].float()
        with torch.no_grad():
            reference_logits = self.reference(input_ids=inputs["input_ids"]).logits[:, :-1].float()
        rewards = BETA * (log_probabilities(logits, labels) - log_probabilities(reference_logits, labels))
        nll_loss = functional.cross_entropy(logits[0], labels[0])
        self.nll_losses.append(nll_loss.detach())
        return -functional.logsigmoid(rewards[0] - rewards[1]) + RPO_ALPHA * nll_loss

    def log(self, logs, start_time=None):
        if self.nll_losses:
            logs["nll_loss"] = self.accelerator.gather(torch.stack(self.nll_losses)).mean().item()
            self.nll_losses.clear()
        super().log(logs, start_time)


parser = argparse.ArgumentParser()
parser.add_argument("--filter", action="store_true")
options = parser.parse_args()

set_seed(0)
config = Qwen2Config(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
)
model = Qwen2ForCausalLM(config)
reference = copy.deepcopy(model).bfloat16().eval().requires_grad_(False)
dataset = [encode(length) for length in torch.randint(4, 28, (128,)).tolist()]
if options.filter:
    dataset = [pair for pair in dataset if (pair["labels"] != -100).any()]

arguments = TrainingArguments(
    output_dir="output",
    per_device_train_batch_size=1,
    gradient_accumulation_steps=4,
    max_steps=10,
    learning_rate=3e-3,
    optim="adamw_torch",
    bf16=True,
    logging_steps=2,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    deepspeed=DEEPSPEED,
)
trainer = PreferenceTrainer(
    reference, model=model, args=arguments, train_dataset=dataset, data_collator=lambda pairs: pairs[0]
)
trainer.train()

logs = [entry for entry in trainer.state.log_history if "nll_loss" in entry]
if trainer.is_world_process_zero():
    nll_losses = [round(entry["nll_loss"], 3) for entry in logs]
    norms = [round(entry["grad_norm"], 3) for entry in logs]
    print(f"RESULT nll_loss {nll_losses}, grad_norm {norms}")
