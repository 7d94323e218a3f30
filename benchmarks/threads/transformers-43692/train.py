"""Fine-tunes a small language model with LoRA and Trainer under ZeRO-3."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

ZERO = {
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}

set_seed(0)
sizes = LlamaConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    use_cache=False,
)
model = get_peft_model(AutoModelForCausalLM.from_config(sizes), LoraConfig())
arguments = TrainingArguments(
    output_dir="output",
    deepspeed=ZERO,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    max_steps=4,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
rows = torch.randint(0, 32, (32, 16), generator=torch.Generator().manual_seed(1))
samples = [{"input_ids": row, "labels": row} for row in rows]
trainer = Trainer(model=model, args=arguments, train_dataset=samples)
trainer.train()
losses = [round(entry["loss"], 4) for entry in trainer.state.log_history if "loss" in entry]
if trainer.is_world_process_zero():
    print(f"RESULT losses {losses}")
