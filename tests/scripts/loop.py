"""A training loop that knows nothing of dsrepro. Its flags choose how it trains, and its slips."""

import argparse
import json
import os
import signal
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--engine", default="deepspeed", choices=["deepspeed", "ddp", "fsdp", "pytorch"])
parser.add_argument(
    "--drive", default="backward", choices=["backward", "direct", "boundary", "pipeline", "unmanaged"]
)
parser.add_argument("--precision", default="fp32")
parser.add_argument("--model", default="mlp")
parser.add_argument("--optimizer", default="AdamW")
parser.add_argument("--config", type=json.loads, default={})
parser.add_argument("--slip", default="")
for name, default in {"stage": 2, "accumulation": 3, "batch": 4, "steps": 4, "seed": 0, "width": 64}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--depth", type=int, default=48)
for name, default in {"clip": 1.0, "lr": 1e-3, "decay": 0.01, "bias_lr": 0.0}.items():
    parser.add_argument(f"--{name}", type=float, default=default)
for name in ("save", "checkpoint", "resume", "local_rank"):
    parser.add_argument(f"--{name}")
args = parser.parse_args()
dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[args.precision]
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
backend = "nccl" if device.type == "cuda" else "gloo"


class Grow(nn.Module):
    """Ten times as large with each step."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * 10.0 ** ((self.calls - 1) // args.accumulation)


class Root(nn.Module):
    """Finite at zero, where its gradient is not."""

    def forward(self, x):
        return (x * 0).abs().sqrt() + x if dist.get_rank() == 1 else x


class Again(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(
            self.inner, self.inner(x), use_reentrant=args.model == "reentrant"
        )


class Experts(nn.Module):
    def __init__(self, width):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.moe = MoE(width, nn.Linear(width, width), num_experts=2, ep_size=2, use_rts=False)

    def forward(self, x):
        return self.moe(x)[0]


def layers(width=args.width):
    middle = {
        "dropout": lambda: [nn.Dropout(0.2)],
        "relu": lambda: [nn.ReLU(inplace=True), nn.LayerNorm(width)],
        "growing": lambda: [Grow(), nn.LayerNorm(width)],
        "root": lambda: [Root()],
        "reentrant": lambda: [Again(nn.Linear(width, width))],
        "checkpointed": lambda: [Again(nn.Linear(width, width))],
        "experts": lambda: [Experts(width)],
        "vanishing": lambda: [
            nn.LayerNorm(width),
            *(each for _ in range(args.depth) for each in (nn.Linear(width, width), nn.Sigmoid())),
        ],
        "deep": lambda: [
            each for _ in range(6) for each in (nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
        ],
    }.get(args.model, list)
    return [
        nn.Linear(32, width),
        nn.GELU(),
        nn.Linear(width, width),
        *middle(),
        nn.GELU(),
        nn.Linear(width, 10),
    ]


def loss_of(outputs, labels):
    return nn.functional.cross_entropy(outputs.float(), labels)


def optimizer_of(model):
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == matrix]} for matrix in (True, False)
    ]
    groups[1]["weight_decay"] = 0.0
    groups[1]["lr"] = args.bias_lr or args.lr
    if args.model == "experts":
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

        groups = split({"params": list(model.parameters()), "name": "all"})
    more = {"momentum": 0.9} if args.optimizer == "SGD" else {}
    kinds = __import__("deepspeed").ops.adam if args.optimizer == "FusedAdam" else torch.optim
    optimizer = getattr(kinds, args.optimizer)(groups, lr=args.lr, weight_decay=args.decay, **more)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def with_deepspeed(model, batches):
    import deepspeed

    by_hand = args.slip == "by_hand" or args.drive == "unmanaged"
    config = {
        "train_micro_batch_size_per_gpu": args.batch,
        "gradient_accumulation_steps": 1 if args.slip == "by_hand" else args.accumulation,
        "gradient_clipping": args.clip,
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 100_000},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    config |= {"bf16": {"enabled": True}} if args.precision == "bf16" else {}
    config |= {"fp16": {"enabled": True, "initial_scale_power": 10}} if args.precision == "fp16" else {}
    config |= {"managed_gradient_accumulation": False} if args.drive == "unmanaged" else {}
    config |= args.config
    if args.drive == "pipeline":
        model = deepspeed.PipelineModule(list(model), num_stages=2, loss_fn=loss_of)
    optimizer, scheduler = (None, None) if "optimizer" in config else optimizer_of(model)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        model_parameters=model.parameters(),
        config=config,
    )
    if args.resume:
        engine.load_checkpoint(args.resume)
    if args.slip == "fast_forward":
        engine.lr_scheduler.last_epoch += 5
    if args.slip == "late_weights":
        nn.init.normal_(model[0].weight)
    if args.slip == "second_engine":
        other = nn.Linear(32, 10)
        critic, *_ = deepspeed.initialize(model=other, optimizer=optimizer_of(other)[0], config=dict(config))
    for step in range(1, args.steps + 1):
        if args.drive == "pipeline":
            engine.train_batch(batches)
            continue
        for micro in range(args.accumulation):
            (x, y), last = next(batches), micro == args.accumulation - 1
            if args.drive == "boundary":
                engine.set_gradient_accumulation_boundary(last)
            if args.slip == "zero_grad":
                engine.zero_grad()
            outputs = engine(x)
            if args.slip == "hook":
                outputs.register_hook(lambda gradient: gradient / 2)
            loss = loss_of(outputs, y)
            if args.slip == "second_pass":
                loss = loss + loss_of(engine.module(x.flip(0)), y)
            if args.slip in ("by_hand", "divide_twice"):
                loss = loss / args.accumulation
            engine.scale(loss).backward() if args.drive == "direct" else engine.backward(loss)
            if args.slip == "edit" and last:
                model[0].weight.grad.data.mul_(0.5)
            if last or not (by_hand or args.drive == "boundary"):
                engine.step()
            if args.slip == "second_engine":
                critic.backward(loss_of(critic(x), y))
                critic.step()
        if args.slip == "plain_beside":
            train_a_plain_copy()
        if args.slip == "scheduler_twice":
            engine.lr_scheduler.step()
        after(step)
    if args.checkpoint:
        engine.save_checkpoint(args.checkpoint)
    if args.slip == "plain_afterwards":
        train_a_plain_copy()


def train_a_plain_copy():
    copy = nn.Sequential(*layers())
    optimizer, _ = optimizer_of(copy)
    loss_of(copy(torch.ones(1, 32)), torch.tensor([0])).backward()
    optimizer.step()


def without_deepspeed(model, batches):
    called = nn.parallel.DistributedDataParallel(model) if args.engine == "ddp" else model
    if args.engine == "fsdp":
        from torch.distributed import fsdp

        for part in [model[0], model[2], model]:
            fsdp.fully_shard(part, mp_policy=fsdp.MixedPrecisionPolicy(dtype))
    if args.slip == "no_masters":
        model.to(dtype)
    optimizer, scheduler = optimizer_of(model)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20, enabled=args.precision == "fp16")
    for step in range(1, args.steps + 1):
        if args.slip == "discard":
            x, y = next(batches)
            loss_of(called(x), y).backward()
            optimizer.zero_grad()
        for micro in range(args.accumulation):
            x, y = next(batches)
            is_local = args.engine == "ddp" and (micro < args.accumulation - 1 or args.slip == "no_sync")
            with called.no_sync() if is_local else nullcontext():
                is_mixed = args.precision != "fp32" and args.engine != "fsdp"
                with torch.autocast(device.type, dtype, enabled=is_mixed):
                    loss = loss_of(called(x), y) / args.accumulation
                scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if args.slip == "edit":
            nn.utils.clip_grad_value_(model.parameters(), 0.001)
        if args.clip:
            nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if args.slip != "zero_grad":
            optimizer.zero_grad()
        after(step)


def after(step):
    print(f"step {step} is done", flush=True)
    if step == 2 and args.slip == "raise":
        raise ValueError("The sample /secret/path is malformed.")
    if step == 2 and args.slip == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if step == 2 and args.slip == "killed":
        if dist.is_initialized():
            dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    if step == 2 and args.slip == "abort":
        os.abort()
    if step == 2 and args.slip == "exit":
        sys.exit("The disk is full.")
    if step == 2 and args.slip == "leave":
        os._exit(0)


if "RANK" in os.environ:
    dist.init_process_group(backend)
if args.drive == "pipeline" or args.model == "experts":
    __import__("deepspeed").init_distributed(backend)
torch.manual_seed(args.seed)
data = TensorDataset(torch.randn(2048, 32).to(dtype), torch.randint(10, (2048,)))
model = nn.Sequential(*layers()).to(device)
has_share = dist.is_initialized() and args.slip != "no_sampler" and args.drive != "pipeline"
loader = DataLoader(data, args.batch, sampler=DistributedSampler(data, shuffle=False) if has_share else None)
batches = ([each.to(device) for each in batch] for _ in range(10**6) for batch in loader)
(with_deepspeed if args.engine == "deepspeed" else without_deepspeed)(model, batches)
if args.save:
    weights = {name: getattr(p, "ds_tensor", p).detach() for name, p in model.named_parameters()}
    torch.save(weights, f"{args.save}{os.environ.get('RANK', 0)}")
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
