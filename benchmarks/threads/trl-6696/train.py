"""Supervised fine-tuning on completions only, with a loss that is computed in chunks."""

import argparse
import math
import os

import deepspeed
import torch
import torch.distributed as dist
from accelerate import PartialState
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import SequentialSampler
from transformers import AutoModelForCausalLM, Qwen3Config, Trainer, TrainingArguments, set_seed
from transformers.modeling_outputs import CausalLMOutput

LENGTH = 384
CHUNK = 256
IGNORED = -100
SIZES = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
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


def chunk_loss(hidden, weight, labels):
    is_sharded = weight.ds_status != ZeroParamStatus.AVAILABLE
    with deepspeed.zero.GatheredParameters([weight], enabled=is_sharded):
        logits = hidden @ weight.t()
    return functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")


def use_chunked_loss(model, span):
    weight = model.lm_head.weight

    def forward(input_ids, labels, num_items_in_batch=None, **kwargs):
        hidden = model.model(input_ids=input_ids).last_hidden_state
        hidden = hidden[:, :-1].flatten(0, 1)
        labels = labels[:, 1:].flatten()

        # The labelled tokens go to the front, so that the rest need no logits.
        labelled = labels != IGNORED
        order = labelled.int().argsort(descending=True, stable=True)
        hidden = hidden[order]
        labels = labels[order]
        count = labelled.sum()
        if span == "global":
            dist.all_reduce(count, op=dist.ReduceOp.MAX)

        loss = 0
        for index in range(math.ceil(count.item() / CHUNK)):
            part = slice(index * CHUNK, (index + 1) * CHUNK)
            loss = loss + checkpoint(chunk_loss, hidden[part], weight, labels[part], use_reentrant=False)
        return CausalLMOutput(loss=loss / num_items_in_batch)

    model.forward = forward


def make_samples():
    generator = torch.Generator().manual_seed(1)
    samples = []
    for completion in [64, 320] * 6:
        tokens = torch.randint(0, 32, (LENGTH,), generator=generator)
        labels = tokens.clone()
        labels[:-completion] = IGNORED
        samples.append({"input_ids": tokens, "labels": labels})
    return samples


class OrderedTrainer(Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return SequentialSampler(self.train_dataset)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--loss-type", choices=["nll", "chunked_nll"], default="chunked_nll")
    parser.add_argument("--span", choices=["local", "global"], default="local")
    options = parser.parse_args()

    # Naming the backend makes accelerate count the ranks on a CPU too.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    arguments = TrainingArguments(
        output_dir="output",
        deepspeed=ZERO,
        accelerator_config={"use_configured_state": True},
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        max_steps=6,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    set_seed(0)
    model = AutoModelForCausalLM.from_config(Qwen3Config(head_dim=8, **SIZES))
    if options.loss_type == "chunked_nll":
        use_chunked_loss(model, options.span)
    trainer = OrderedTrainer(model=model, args=arguments, train_dataset=make_samples())
    trainer.train()
    losses = [round(entry["loss"], 4) for entry in trainer.state.log_history if "loss" in entry]
    if trainer.is_world_process_zero():
        print(f"RESULT losses {losses}")


if __name__ == "__main__":
    main()
