"""Fine-tunes a Llama under ZeRO-3 in bf16, with rotary tables that are made once, as in early 2024.

torchrun --nproc-per-node 2 rotary.py --model NAME [--zero-init] [--integer-positions] [--table positions.csv]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import deepspeed
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="small", help='a name, a folder, or "small" for random weights')
parser.add_argument("--tokens", type=int, default=1024)
parser.add_argument("--steps", type=int, default=2, help="with 0, it only takes the first loss")
parser.add_argument("--zero-init", action="store_true")
parser.add_argument("--integer-positions", action="store_true", help="count in int64, and not in fp32")
parser.add_argument("--table", help="a CSV file to write, with a row for each position")
args = parser.parse_args()
config = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000_000},
}


class RotaryTables(torch.nn.Module):
    def __init__(self, width, base):
        super().__init__()
        frequencies = base ** -(torch.arange(0, width, 2).float() / width)
        positions = torch.arange(args.tokens, dtype=torch.int64 if args.integer_positions else torch.float32)
        angles = torch.outer(positions.float(), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, hidden, position_ids):
        return self.cos[position_ids].to(hidden.dtype), self.sin[position_ids].to(hidden.dtype)


def write_table(cos, losses):
    """For each position, writes how far its cosines are from the exact ones, and the loss on its token."""
    frequencies = base ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    exact = torch.outer(torch.arange(args.tokens, dtype=torch.float64), frequencies).repeat(1, 2).cos()
    errors = (cos.cpu() - exact).abs().amax(1).tolist()
    # No loss is taken at the last position, as no token follows it.
    rows = [f"{position},{errors[position]},{loss}" for position, loss in enumerate([*losses.tolist(), ""])]
    Path(args.table).write_text("\n".join(["position,error,loss", *rows]))


deepspeed.init_distributed()
torch.manual_seed(0)
text = " ".join(" ".join(topics.values()).split())  # Python's language reference, which comes with Python
if args.model == "small":
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    ids = list(text.encode())
else:
    model = transformers.LlamaForCausalLM.from_pretrained(args.model)
    ids = transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
width = model.config.head_dim
base = model.config.rope_parameters["rope_theta"]
with deepspeed.zero.Init(config_dict_or_path=config, enabled=args.zero_init):
    model.model.rotary_emb = RotaryTables(width, base)

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
engine, *_ = deepspeed.initialize(model=model.train(), optimizer=optimizer, config=config)
pieces = torch.tensor(ids).split(args.tokens)[:-1]
torch.set_grad_enabled(args.steps > 0)
for step in range(max(1, args.steps)):
    tokens = pieces[(step * engine.world_size + engine.global_rank) % len(pieces)][None].to(engine.device)
    logits = engine(input_ids=tokens, use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits[0, :-1].float(), tokens[0, 1:], reduction="none")
    if args.table and step == 0:
        summed = losses.detach().clone()
        torch.distributed.all_reduce(summed)
        if engine.global_rank == 0:
            write_table(model.model.rotary_emb.cos, summed / engine.world_size)
    if args.steps:
        engine.backward(losses.mean())
        engine.step()
