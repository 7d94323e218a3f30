"""Fine-tunes a pretrained Llama with LoRA under ZeRO-3, by default over 4-bit weights."""

import argparse
import os

import torch
from accelerate import PartialState
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    LlamaConfig,
    Trainer,
    TrainingArguments,
    set_seed,
)

SIZES = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "use_cache": False,
}
ZERO = {
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def write_pretrained(folder):
    config = LlamaConfig(**SIZES)
    config.save_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config)
    save_file(model.state_dict(), f"{folder}/model.safetensors", metadata={"format": "pt"})


def make_samples():
    generator = torch.Generator().manual_seed(1)
    rows = torch.randint(0, 32, (64, 16), generator=generator)
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--quantization", choices=["nf4", "none"], default="nf4")
    options = parser.parse_args()

    # Each rank has its own copy, which stands for a model that is already downloaded.
    set_seed(0)
    folder = f"pretrained-{os.environ['RANK']}"
    write_pretrained(folder)

    # Naming the backend makes accelerate count the ranks on a CPU too.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    arguments = TrainingArguments(
        output_dir="output",
        deepspeed=ZERO,
        accelerator_config={"use_configured_state": True},
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        max_steps=6,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    quantization = None
    if options.quantization == "nf4":
        quantization = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_quant_type="nf4",
        )
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization)
    weights = list(model.parameters())
    whole = sum(weight.numel() > 0 for weight in weights)
    held = sum(getattr(weight, "ds_tensor", weight).nbytes for weight in weights) / 2**20
    print(f"RESULT after loading, {whole} of {len(weights)} weights are whole, and take {held:.2f} MiB")

    lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    trainer = Trainer(model=get_peft_model(model, lora), args=arguments, train_dataset=make_samples())
    trainer.train()
    losses = [round(entry["loss"], 4) for entry in trainer.state.log_history if "loss" in entry]
    if trainer.is_world_process_zero():
        print(f"RESULT losses {losses}")


if __name__ == "__main__":
    main()
