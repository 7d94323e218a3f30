"""Fine-tune a small GPT-2 with Trainer and ZeRO-3, and save it at the end as axolotl does."""

import argparse

import torch
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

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

parser = argparse.ArgumentParser()
parser.add_argument("--ending", choices=["old", "new"], default="old")
options = parser.parse_args()

set_seed(0)
config = GPT2Config(
    vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config)
texts = (torch.randint(0, 64, (192, 1)) + 3 * torch.arange(16)) % 64
dataset = [{"input_ids": text, "labels": text} for text in texts]

arguments = TrainingArguments(
    output_dir="output",
    per_device_train_batch_size=6,
    gradient_accumulation_steps=2,
    num_train_epochs=1,
    learning_rate=3e-3,
    optim="adamw_torch",
    bf16=True,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    deepspeed=DEEPSPEED,
)
trainer = Trainer(model=model, args=arguments, train_dataset=dataset)
trainer.train()

if options.ending == "new":
    trainer.accelerator.wait_for_everyone()
    state = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    model.save_pretrained("output", is_main_process=trainer.is_world_process_zero(), state_dict=state)
elif trainer.is_world_process_zero():
    model.save_pretrained("output")

if trainer.is_world_process_zero():
    saved = load_file("output/model.safetensors")
    empty = sum(tensor.numel() == 0 for tensor in saved.values())
    elements = sum(tensor.numel() for tensor in saved.values())
    print(f"RESULT the file has {len(saved)} tensors, {empty} of them empty, with {elements} elements")
