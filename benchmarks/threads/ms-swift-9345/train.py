"""A small front end: it prepares a model and a template, and fine-tunes with Trainer."""

import argparse
import inspect
import os

import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM, Qwen3Config, Trainer, TrainingArguments, set_seed

SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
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


class Template:
    """Turns rows of tokens into the inputs that the model takes."""

    def __init__(self, config, detect):
        self.config = config
        self.needs_token_types = False
        if detect == "signature":
            parameters = inspect.signature(self.dummy_model().forward).parameters
            self.needs_token_types = "mm_token_type_ids" in parameters

    def dummy_model(self):
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config)

    def encode(self, row):
        sample = {"input_ids": row, "labels": row}
        if self.needs_token_types:
            sample["mm_token_type_ids"] = torch.zeros_like(row)
        return sample


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--detect", choices=["signature", "fixed"], default="signature")
    options = parser.parse_args()
    ZERO["zero_optimization"]["stage"] = options.stage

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
    set_seed(0)
    config = Qwen3Config(head_dim=8, **SIZES)
    model = AutoModelForCausalLM.from_config(config)
    template = Template(config, options.detect)
    rows = torch.randint(0, 32, (64, 16), generator=torch.Generator().manual_seed(1))
    trainer = Trainer(model=model, args=arguments, train_dataset=[template.encode(row) for row in rows])
    trainer.train()
    losses = [round(entry["loss"], 4) for entry in trainer.state.log_history if "loss" in entry]
    if trainer.is_world_process_zero():
        print(f"RESULT losses {losses}")


if __name__ == "__main__":
    main()
