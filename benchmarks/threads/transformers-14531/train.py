"""Fine-tune a small T5 on a toy translation with Seq2SeqTrainer and ZeRO-2."""

import argparse

import torch
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    set_seed,
)

DEEPSPEED = {
    "fp16": {
        "enabled": "auto",
        "loss_scale": 0,
        "loss_scale_window": 1000,
        "initial_scale_power": 16,
        "hysteresis": 2,
        "min_loss_scale": 1,
    },
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 200000, "offload_optimizer": {"device": "cpu"}},
    "zero_force_ds_cpu_optimizer": False,
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def pretrained():
    """Stand in for the published checkpoint, whose late feed-forward layers reach about 1e5."""
    config = T5Config(
        vocab_size=64, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    model = T5ForConditionalGeneration(config)
    layer = model.encoder.block[-1].layer[-1]
    with torch.no_grad():
        layer.layer_norm.weight *= 50
        layer.DenseReluDense.wi.weight *= 1000
    return model


parser = argparse.ArgumentParser()
parser.add_argument("--precision", choices=["fp16", "bf16"], default="fp16")
options = parser.parse_args()

set_seed(0)
model = pretrained()
sources = 2 + (torch.randint(0, 62, (384, 1)) + torch.arange(8)) % 62
dataset = [{"input_ids": source, "labels": source.flip(0)} for source in sources]

arguments = Seq2SeqTrainingArguments(
    output_dir="output",
    per_device_train_batch_size=8,
    num_train_epochs=1,
    learning_rate=1e-3,
    optim="adamw_torch",
    fp16=options.precision == "fp16",
    bf16=options.precision == "bf16",
    logging_steps=4,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    deepspeed=DEEPSPEED,
)
trainer = Seq2SeqTrainer(model=model, args=arguments, train_dataset=dataset)
try:
    trainer.train()
finally:
    losses = [round(entry["loss"], 3) for entry in trainer.state.log_history if "loss" in entry]
    if trainer.is_world_process_zero():
        print(f"RESULT logged losses {losses}, {trainer.model_wrapped.skipped_steps} steps skipped")
