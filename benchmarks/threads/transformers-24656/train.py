"""Pretrain a small Llama with Trainer and ZeRO-3, and then resume from the checkpoint in the middle."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

DEEPSPEED = {
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "contiguous_gradients": True,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


class OldTrainer(Trainer):
    """Saves and loads as transformers 4.30 did, which itself runs DeepSpeed on CUDA alone."""

    def _save_optimizer_and_scheduler(self, output_dir):
        self.model_wrapped.save_checkpoint(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint):
        return


def train(model, folder, checkpoint=None):
    arguments = TrainingArguments(
        output_dir=folder,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        lr_scheduler_type="cosine",
        learning_rate=3e-3,
        warmup_steps=4,
        max_grad_norm=1.0,
        weight_decay=0.1,
        optim="adamw_torch",
        bf16=True,
        seed=2023,
        logging_steps=1,
        save_steps=8,
        report_to="none",
        disable_tqdm=True,
        deepspeed=DEEPSPEED,
    )
    kind = OldTrainer if options.trainer == "old" else Trainer
    trainer = kind(model=model, args=arguments, train_dataset=dataset)
    trainer.train(resume_from_checkpoint=checkpoint)
    return [entry for entry in trainer.state.log_history if "loss" in entry]


parser = argparse.ArgumentParser()
parser.add_argument("--trainer", choices=["old", "new"], default="old")
options = parser.parse_args()

set_seed(2023)
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
)
first_model = LlamaForCausalLM(config)
second_model = LlamaForCausalLM(config)
texts = (torch.randint(0, 64, (128, 1)) + 3 * torch.arange(16)) % 64
dataset = [{"input_ids": text, "labels": text} for text in texts]

whole = train(first_model, "whole")
torch.distributed.barrier()
resumed = train(second_model, "resumed", "whole/checkpoint-8")

if torch.distributed.get_rank() == 0:
    print(
        f"RESULT learning rate of step 10: {whole[9]['learning_rate']:.6f}, "
        f"resumed {resumed[9]['learning_rate']:.6f}; "
        f"last loss: {whole[-1]['loss']:.4f}, resumed {resumed[-1]['loss']:.4f}"
    )
