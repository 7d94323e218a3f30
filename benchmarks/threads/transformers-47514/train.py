"""Loads a pretrained mixture of experts under ZeRO-3, and trains it for a few steps."""

import json
import threading
from pathlib import Path

import deepspeed
import psutil
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.integrations import HfDeepSpeedConfig

FOLDER = Path("pretrained")
VOCABULARY = 128
HIDDEN = 256
INNER = 512
HEAD = 64
LAYERS = 12
EXPERTS = 8
ZERO = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 1.0,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 4_000_000,
        "stage3_prefetch_bucket_size": 1_000_000,
    },
}


def random_matrix(rows, columns):
    return torch.randn(rows, columns) * 0.02


def outer_weights():
    return {
        "model.embed_tokens.weight": random_matrix(VOCABULARY, HIDDEN),
        "model.norm.weight": torch.ones(HIDDEN),
        "lm_head.weight": random_matrix(VOCABULARY, HIDDEN),
    }


def layer_weights(layer):
    weights = {
        "input_layernorm": torch.ones(HIDDEN),
        "post_attention_layernorm": torch.ones(HIDDEN),
        "self_attn.q_norm": torch.ones(HEAD),
        "self_attn.k_norm": torch.ones(HEAD),
        "mlp.gate": random_matrix(EXPERTS, HIDDEN),
    }
    for name in "qkvo":
        weights[f"self_attn.{name}_proj"] = random_matrix(HIDDEN, HIDDEN)
    for expert in range(EXPERTS):
        weights[f"mlp.experts.{expert}.gate_proj"] = random_matrix(INNER, HIDDEN)
        weights[f"mlp.experts.{expert}.up_proj"] = random_matrix(INNER, HIDDEN)
        weights[f"mlp.experts.{expert}.down_proj"] = random_matrix(HIDDEN, INNER)
    return {f"model.layers.{layer}.{name}.weight": weight for name, weight in weights.items()}


def write_pretrained():
    """Writes a checkpoint in the published layout, one layer to a file."""
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        moe_intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HIDDEN // HEAD,
        num_key_value_heads=HIDDEN // HEAD,
        head_dim=HEAD,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        use_cache=False,
    )
    config.save_pretrained(FOLDER)
    files = {}
    for index in range(LAYERS + 1):
        weights = layer_weights(index) if index < LAYERS else outer_weights()
        name = f"model-{index:05}.safetensors"
        save_file(weights, FOLDER / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(weights, name))
    (FOLDER / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def load_and_measure():
    """Returns the model, and by how many MiB the resident memory rose at most while it loaded."""
    process = psutil.Process()
    readings = [process.memory_info().rss]
    loaded = threading.Event()

    def sample():
        while not loaded.wait(0.01):
            readings.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    model = Qwen3MoeForCausalLM.from_pretrained(FOLDER)
    loaded.set()
    return model, (max(readings) - readings[0]) // 2**20


def main():
    deepspeed.init_distributed()
    rank = dist.get_rank()
    torch.manual_seed(0)
    if rank == 0:
        write_pretrained()
    dist.barrier()

    # transformers holds only a weak reference to this, so it needs a name.
    zero = HfDeepSpeedConfig(ZERO)
    model, growth = load_and_measure()

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=zero.config)
    engine.train()
    generator = torch.Generator().manual_seed(rank)
    losses = []
    for _ in range(3):
        tokens = torch.randint(0, 32, (2, 32), generator=generator)
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        losses.append(round(loss.item(), 4))
    print(f"RESULT rank {rank}: memory rose by {growth} MiB while loading, losses {losses}")


if __name__ == "__main__":
    main()
