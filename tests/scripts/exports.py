"""Trains and saves a model with tied and frozen weights and a batch norm: exports.py WAY STAGE [FLAG...]

The flag `twice` gives one module a second name, and `mended` adds to an export what it lacks. `omit` leaves
frozen weights out, and `checkpoint` saves a checkpoint too.
"""

import os
import sys
from pathlib import Path

import deepspeed
import safetensors.torch
import torch
import torch.distributed as dist
from deepspeed.utils import zero_to_fp32
from torch import nn

way, stage, *flags = sys.argv[1:]
omitting = {"exclude_frozen_parameters": True} if "omit" in flags else {}
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # Older releases count on torch.load's old default.
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
folder = Path(f"files{os.environ['MASTER_PORT']}")
folder.mkdir(exist_ok=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(12, 8)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.norm = nn.BatchNorm1d(8)
        self.mixer = nn.Linear(8, 8)
        self.head = nn.Linear(8, 12, bias=False)
        self.head.weight = self.tokens.weight
        if "twice" in flags:
            self.again = self.mixer

    def forward(self, tokens):
        return self.head(self.mixer(self.norm(self.frozen(self.tokens(tokens)).tanh())))

    def save_pretrained(self, state):
        """Like transformers' own, it writes a tied weight once."""
        untied = {key: each.clone() for key, each in state.items() if not key.endswith("head.weight")}
        safetensors.torch.save_file(untied, folder / "model.safetensors")


def without(state, start):
    return {key: each for key, each in state.items() if not key.startswith(start)}


def save_on_rank_0():
    state = model.state_dict()
    if way == "converted":
        converted = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(folder))
        if "mended" in flags:
            converted = state | converted
        cast = {f"model.{key}": each.half() for key, each in converted.items()}
        torch.save({"state_dict": cast}, folder / "model.pt")
    elif way == "export":
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(str(folder), str(folder / "fp32"))
    elif way == "parameters":
        torch.save({name: each.detach() for name, each in model.named_parameters()}, folder / "model.pt")
    elif way == "untied":
        torch.save(without(state, "head"), folder / "model.pt")
    elif way == "safetensors":
        untied = {key: each.clone() for key, each in without(state, "head").items()}
        safetensors.torch.save_file(untied, folder / "model.safetensors")
    elif way == "pretrained":
        model.save_pretrained(state)
    elif way == "wrapped":
        model.save_pretrained(engine.state_dict())
    elif way == "halves":
        model.save_pretrained({key: each.flatten().chunk(2)[0] for key, each in state.items()})
    elif way == "renamed":
        model.save_pretrained(without(state, "mixer.weight") | {"prompt": state["mixer.weight"]})
    elif way == "lacking":
        model.save_pretrained(without(state, "mixer"))


torch.manual_seed(0)
model = Model()
if way == "adapter":
    model.load_state_dict(without(model.state_dict(), "mixer"), strict=False)
    model.load_state_dict({"adapter.first": torch.ones(8, 8)}, strict=False)
zero = {"stage": int(stage), "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
zero["stage3_gather_16bit_weights_on_model_save"] = way != "declined"
config = {"train_micro_batch_size_per_gpu": 6, "gradient_clipping": 0, "zero_optimization": zero}
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
torch.manual_seed(1 + dist.get_rank())
for _ in range(3):
    tokens = torch.randint(12, (6,)).to(engine.device)
    engine.backward(nn.functional.cross_entropy(engine(tokens), tokens))
    engine.step()

if way in ("16bit", "declined"):
    engine.save_16bit_model(str(folder), **omitting)
if way in ("converted", "export") or "checkpoint" in flags:
    engine.save_checkpoint(str(folder), **omitting)
if way == "reload":
    Model().load_state_dict(model.state_dict())
dist.barrier()
if dist.get_rank() == 0:
    save_on_rank_0()
dist.barrier()
dist.destroy_process_group()
