"""Loads a pretrained model with accelerate and ZeRO-3, and trains it."""

import argparse
import contextlib
import os

import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, Qwen2Config, set_seed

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


def write_pretrained(folder):
    config = Qwen2Config(**SIZES)
    config.save_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config)
    save_file(model.state_dict(), f"{folder}/model.safetensors", metadata={"format": "pt"})


def make_samples():
    generator = torch.Generator().manual_seed(1)
    rows = torch.randint(0, 32, (64, 16), generator=generator)
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--load", choices=["main_first", "together"], default="main_first")
    options = parser.parse_args()

    # Each rank has its own copy, which stands for a model that is already downloaded.
    set_seed(0)
    folder = f"pretrained-{os.environ['RANK']}"
    write_pretrained(folder)

    # Naming the backend makes accelerate count the ranks on a CPU too.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    plugin = DeepSpeedPlugin(zero_stage=3)
    plugin.deepspeed_config["zero_optimization"]["reduce_bucket_size"] = 100_000
    accelerator = Accelerator(deepspeed_plugin=plugin)

    context = accelerator.main_process_first if options.load == "main_first" else contextlib.nullcontext
    with context():
        model = AutoModelForCausalLM.from_pretrained(folder)
    print(f"Model loaded on {accelerator.device}")

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loader = DataLoader(make_samples(), batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    model.train()
    losses = []
    for batch in loader:
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 4))
    accelerator.print(f"RESULT losses {losses}")


if __name__ == "__main__":
    main()
