"""A small front end: it loads plugins, sets DeepSpeed up, and fine-tunes with Trainer."""

import argparse
import importlib
import os

import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

PLUGINS = ["torch.utils.checkpoint"]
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
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}

distributed_state = None


def get_distributed_state():
    global distributed_state
    if distributed_state is None:
        # Naming the backend makes accelerate count the ranks on a CPU too.
        distributed_state = PartialState(backend="gloo")
    return distributed_state


def log(message, use_environ):
    rank = int(os.environ["RANK"]) if use_environ else get_distributed_state().process_index
    if rank == 0:
        print(message)


def load_plugins(use_environ):
    for name in PLUGINS:
        log(f"Loading plugin {name}", use_environ)
        importlib.import_module(name)


def setup_deepspeed_env():
    if distributed_state is not None:
        raise RuntimeError("Distributed State already initialized before Deepspeed setup")
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"


def make_samples():
    generator = torch.Generator().manual_seed(1)
    rows = torch.randint(0, 32, (64, 16), generator=generator)
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--use-environ", action="store_true")
    options = parser.parse_args()

    load_plugins(options.use_environ)
    setup_deepspeed_env()
    log("Loading the model", use_environ=False)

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
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES))
    trainer = Trainer(model=model, args=arguments, train_dataset=make_samples())
    trainer.train()
    losses = [round(entry["loss"], 4) for entry in trainer.state.log_history if "loss" in entry]
    if trainer.is_world_process_zero():
        print(f"RESULT losses {losses}")


if __name__ == "__main__":
    main()
