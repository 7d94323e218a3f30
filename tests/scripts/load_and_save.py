"""Loads, trains and saves, with a slip: load_and_save.py SLIP ENGINE [FLAG...]. The flag `right` mends it.

ENGINE is a ZeRO stage or `ddp`. Other flags are bf16, hpz, frozen, no_optimizer and module_only.
The slip `resume` loads what `unbroken` has saved with the same engine.
"""

import copy
import os
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

slip, stage, *flags = sys.argv[1:]
is_right = "right" in flags
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # Older releases count on torch.load's old default.
rank = dist.get_rank()
folder = f"files{os.environ['MASTER_PORT']}"
Path(folder).mkdir(exist_ok=True)
checkpoint = f"checkpoint{stage}"
dtype = torch.bfloat16 if "bf16" in flags else torch.float32
if stage != "ddp":
    import deepspeed

    deepspeed.init_distributed()
    zero = {"stage": int(stage), "reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 0}
    zero["stage3_gather_16bit_weights_on_model_save"] = True
    zero |= {"zero_hpz_partition_size": 2} if "hpz" in flags else {}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 1.0, "zero_optimization": zero}
    config["bf16"] = {"enabled": "bf16" in flags}


def new_model(seed):
    torch.manual_seed(seed)
    layers = {
        "body": nn.Linear(16, 33),
        "act": nn.Tanh(),
        "middle": nn.Linear(33, 33),
        "head": nn.Linear(33, 3),
    }
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    model.body.requires_grad_("frozen" not in flags)
    return model.to(device)


def start(model):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
    if stage == "ddp":
        return nn.parallel.DistributedDataParallel(model), optimizer
    return deepspeed.initialize(model=model, optimizer=optimizer, config=copy.deepcopy(config))[0], None


def train(wrapped, optimizer, steps):
    for step in steps:
        x = torch.randn(4, 16, generator=torch.Generator().manual_seed(100 * step + rank)).to(device, dtype)
        labels = x[:, :3].argmax(1)
        if slip == "unlabelled" and step == 2:
            labels[1 if is_right else 0 :] = -100
        loss = nn.functional.cross_entropy(wrapped(x.requires_grad_(slip == "idle")).float(), labels)
        if optimizer:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            wrapped.backward(loss)
            wrapped.step()


pretrained = new_model(1).state_dict()
if slip == "gathered":
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = new_model(0)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0 if is_right else None):
        model.load_state_dict(pretrained)
elif slip == "prefix":
    model = new_model(0)
    model.load_state_dict({f"module.{key}": each for key, each in pretrained.items()}, strict=False)
    if is_right:
        model.load_state_dict(pretrained)
elif slip == "strangers":
    model = new_model(0)
    model.load_state_dict(pretrained if is_right else {"state_dict": pretrained}, strict=False)
elif slip == "new_head":
    model = new_model(0)
    model.load_state_dict({key: each for key, each in pretrained.items() if "head" not in key}, strict=False)
else:
    model = new_model(0)
if slip == "late_load" and is_right:
    model.load_state_dict(pretrained)
untrained = copy.deepcopy(model) if slip == "early_copy" else None
wrapped, optimizer = start(model)
if slip == "idle" and not is_right:
    model.requires_grad_(False)
if slip == "late_load" and not is_right:
    gathered = deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0)
    with gathered:
        model.load_state_dict(pretrained)

if slip == "resume" and stage == "ddp":
    state = torch.load(checkpoint)
    model.load_state_dict(state["model"])
    if is_right:
        optimizer.load_state_dict(state["optimizer"])
elif slip == "resume":
    wants_optimizer = {"no_optimizer", "module_only"}.isdisjoint(flags)
    wrapped.load_checkpoint(
        checkpoint, load_optimizer_states=wants_optimizer, load_module_only="module_only" in flags
    )
train(wrapped, optimizer, range(4, 7) if slip == "resume" else range(1, 4))
best = copy.deepcopy(model.state_dict()) if slip == "best" else None
if slip == "unbroken" and stage != "ddp":
    wrapped.save_checkpoint(checkpoint)
elif slip == "unbroken" and rank == 0:
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)
if slip in ("unbroken", "best"):
    train(wrapped, optimizer, range(4, 7))

if slip == "state_dict" and is_right:
    wrapped.save_16bit_model(folder)
elif slip == "state_dict" and rank == 0:
    torch.save(model.state_dict(), f"{folder}/model.pt")
if slip == "early_copy" and rank == 0:
    safetensors.torch.save_file(
        (model if is_right else untrained).state_dict(), f"{folder}/model.safetensors"
    )
if slip == "best" and rank == 0:
    torch.save(best, f"{folder}/best.pt")
if slip == "another" and rank == 0:
    torch.save(pretrained, f"{folder}/model.pt")
    if is_right:
        torch.save(model, f"{folder}/whole.pt")
if slip == "head" and rank == 0:
    torch.save({"head.weight": model.head.weight.detach()}, f"{folder}/head.pt")
if slip in ("export", "export_script"):
    wrapped.save_checkpoint(folder)
    dist.barrier()
if slip == "export" and rank == 0:
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    convert_zero_checkpoint_to_fp32_state_dict(folder, f"{folder}/fp32")
if slip == "export_script" and rank == 0:
    subprocess.run([sys.executable, "zero_to_fp32.py", ".", "fp32"], cwd=folder, check=True)
dist.barrier()
dist.destroy_process_group()
