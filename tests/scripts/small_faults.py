"""Short trainings, each with one thing that a recording must show or hide. The first word names it."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 1.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1_000_000},
}
BF16 = {"bf16": {"enabled": True}}
PRIVATE_ROWS = [[54.0, 172.0, 81.5, 139.0, 6.1, 1.0], [31.0, 160.0, 58.2, 118.0, 4.9, 3.0]]
ROWS = slice(200, 202)


def engine_for(model, optimizer=None, **config):
    import deepspeed

    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG | config)[0]


def classifier(width=32):
    return nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 4))


def loss_of(model, dtype=torch.float32):
    inputs = torch.randn(8, 16, generator=data)
    return cross_entropy(model(inputs.to(dtype)).float(), inputs[:, :4].argmax(1))


def late(slip=""):
    model = nn.parallel.DistributedDataParallel(classifier())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for step in range(1, 111):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 100 and slip:
            model = model.module


def late_schedule():
    """Between two detailed steps, the scheduler loses its place as no script would make it."""
    model = classifier()
    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 100, "warmup_max_lr": 0.01}}
    engine = engine_for(model, scheduler=schedule)
    for step in range(1, 46):
        engine.backward(loss_of(engine))
        if step == 41:
            engine.lr_scheduler.warmup_num_steps = 1
        engine.step()


def aside(what, stage="0"):
    """The script does one thing of its own, beside a DeepSpeed that trains rightly."""
    model = nn.Sequential(nn.Embedding(8, 16, max_norm=1 if what == "max_norm" else None), classifier())
    if what == "empty":
        model.marker = nn.Parameter(torch.empty(0))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    zero = CONFIG["zero_optimization"] | {"stage": int(stage)}
    engine = engine_for(model, optimizer, gradient_accumulation_steps=2, zero_optimization=zero)

    def add_noise(*given):
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad += 0.01 * torch.randn_like(weight)

    if what == "hook":
        optimizer.register_step_pre_hook(add_noise)
    for step in range(1, 7):
        for _ in range(2):
            tokens = torch.randint(8, (8,), generator=data)
            engine.backward(cross_entropy(engine(tokens), tokens % 4))
            engine.step()
        if what == "forgets" or (what == "resets" and step == 3):
            for state in optimizer.state.values():
                state["exp_avg"].zero_()


def rows(what, stage="2", precision="fp32"):
    """Two of the 512 rows of one matrix go wrong, away from the start of any block."""
    model = classifier(512)
    weight = model[2].weight
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if what == "update":
        kept = weight.data[ROWS].clone()
        optimizer.register_step_post_hook(lambda *given: weight.data.__setitem__(ROWS, kept))
    zero = CONFIG["zero_optimization"] | {"stage": int(stage)}
    engine = engine_for(model, optimizer, zero_optimization=zero, **(BF16 if precision == "bf16" else {}))
    if what == "gradient":
        reduce = engine.allreduce_gradients
        engine.allreduce_gradients = lambda: (reduce(), weight.grad[ROWS].zero_())
    for _ in range(4):
        engine.backward(loss_of(engine, weight.dtype))
        engine.step()
        if what == "weights":
            with sys.modules["deepspeed"].zero.GatheredParameters([weight], modifier_rank=0):
                weight.data[ROWS] = 0


def unfreeze(when):
    model = classifier()
    model[0].requires_grad_(when != "before")
    engine = engine_for(model, **BF16)
    for step in range(1, 9):
        model[0].requires_grad_(step >= 5)
        engine.backward(loss_of(engine, torch.bfloat16))
        engine.step()


def autocast(dtype="", stage="2", clipping="1", factor="1"):
    section = {"torch_autocast": {"enabled": True, "dtype": dtype}} if dtype else {}
    engine = engine_for(
        classifier(),
        zero_optimization=CONFIG["zero_optimization"] | {"stage": int(stage)},
        gradient_clipping=float(clipping),
        **section,
    )
    for _ in range(10):
        engine.backward(loss_of(engine) * float(factor))
        engine.step()


def nan_gradient():
    """In step 3 one rank takes the root of 0, whose value is finite and whose gradient is not."""
    model = classifier()
    engine = engine_for(model, **BF16)
    for step in range(1, 7):
        outputs = engine(torch.randn(8, 16, generator=data).bfloat16()).float()
        engine.backward((outputs * (step != 3 or rank == 0)).square().mean().sqrt())
        engine.step()


def two_outputs(way="loss.backward"):
    class Scored(nn.Linear):
        def forward(self, inputs):
            prediction = super().forward(inputs)
            return prediction.square().mean(), prediction.detach() if way == "detached" else prediction

    engine = engine_for(Scored(2, 1), gradient_accumulation_steps=4, gradient_clipping=0.0)
    for _ in range(8):
        loss, _ = engine(torch.randn(8, 2, generator=data))
        engine.backward(loss) if way == "engine.backward" else loss.backward()
        engine.step()


def top_k():
    """The router's logits are all negative, which old releases take for no choice."""
    import deepspeed
    from deepspeed.moe.layer import MoE

    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(16, 32)
            self.moe = MoE(32, nn.Linear(32, 32), num_experts=8, ep_size=2, k=3, capacity_factor=1.5)
            self.moe.deepspeed_moe.gate.wg.weight.data -= 0.1

        def forward(self, inputs):
            return self.moe(self.first(inputs).relu())[0]

    deepspeed.init_distributed("gloo")
    engine = engine_for(Routed(), zero_optimization={"stage": 0})
    for _ in range(2):
        engine.backward(loss_of(engine))
        engine.step()


def accumulate(parts, divisor):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        for inputs in torch.randn(32, 16, generator=data).chunk(int(parts)):
            (cross_entropy(model(inputs), inputs[:, :4].argmax(1)) / int(divisor)).backward()
        optimizer.step()
        optimizer.zero_grad()


def private_rows(width):
    """With one sample in a step, a weight's gradient over its bias's is that sample."""
    model = nn.Sequential(nn.Identity(), nn.Linear(6, int(width)), nn.Linear(int(width), 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    seen = []
    for row in torch.tensor(PRIVATE_ROWS):
        model(row[None]).square().mean().backward()
        seen += [
            row,
            *(each.flatten() for weight in model.parameters() for each in (weight.data, weight.grad)),
        ]
        seen = [each.clone() for each in seen]
        optimizer.step()
        optimizer.zero_grad()
    torch.save(torch.cat(seen), f"elements{width}.pt")


def many(tensors, steps):
    class Wide(nn.ModuleList):
        def forward(self, inputs):
            return sum(layer(inputs).tanh() for layer in self) / len(self)

    model = Wide(nn.Linear(16, 16) for _ in range(int(tensors) // 2))
    called = nn.parallel.DistributedDataParallel(model) if dist.get_world_size() > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(int(steps)):
        loss_of(called).backward()
        optimizer.step()
        optimizer.zero_grad()


def compiled():
    model = classifier()
    called = torch.compile(model, backend="eager", fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        loss_of(called).backward()
        optimizer.step()
        optimizer.zero_grad()


def deep(fault):
    """A model with too many modules to trace them all in each fast step. One goes wrong in step 40."""
    from dsrepro.worker.probes import peaks

    peaks.SHARE_OF_A_STEP = 0  # However busy the machine is, these steps count as fast.
    step = 0

    class Inner(nn.Module):
        is_faulty = False

        def forward(self, inputs):
            if self.is_faulty and fault == "growing":
                return inputs * {38: 1e3, 39: 1e6, 40: torch.inf}.get(step, 1)
            if self.is_faulty and step == 40:
                return inputs + ((inputs * 0).sqrt() if fault == "backward" else torch.nan)
            return inputs + 0

    class Layer(nn.Sequential):
        def forward(self, inputs):
            return inputs + 0.1 * super().forward(inputs)

    model = nn.Sequential(*(Layer(nn.Linear(16, 16), nn.Tanh(), Inner(), nn.Identity()) for _ in range(24)))
    model[9][2].is_faulty = True
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for _ in range(42):
        step += 1
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


dist.init_process_group("gloo")
rank = dist.get_rank()
data = torch.Generator().manual_seed(rank + 1)
torch.manual_seed(0)
globals()[sys.argv[1]](*sys.argv[2:])
dist.barrier()
