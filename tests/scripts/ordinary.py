"""Short programs in plain PyTorch, each with its own way to update. The first word names it."""

import ast
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, softplus

STEPS = 6


def classifier():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))


def spread(model):
    return nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model


def batch():
    inputs = torch.randn(8, 16, generator=data)
    return inputs, inputs[:, :4].argmax(1)


def loss_of(model):
    inputs, labels = batch()
    return cross_entropy(model(inputs), labels)


def train(model, *optimizers, steps=STEPS):
    for _ in range(steps):
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()


def optimizer_of(model, name, settings):
    first, *rest = model.parameters()
    groups = [{"params": [first], "lr": 0.02}, {"params": rest}]
    return getattr(torch.optim, name)(groups, lr=0.01, **ast.literal_eval(settings))


def of_torch(name, settings="{}", slip=""):
    model = classifier()
    optimizer = optimizer_of(model, name, settings)
    if slip:
        optimizer.register_step_post_hook(lambda *_: model[2].weight.data.mul_(1.0001))
    train(spread(model), optimizer, steps=12)


def under_deepspeed(name, stage, settings="{}"):
    import deepspeed

    model = classifier()
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": int(stage), "reduce_bucket_size": 10_000},
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer_of(model, name, settings), config=config)[
        0
    ]
    for _ in range(STEPS):
        engine.backward(loss_of(engine))
        engine.step()


class Averaging(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    def take_in(self):
        for weight in self.param_groups[0]["params"]:
            average = self.state[weight].setdefault("average", torch.zeros_like(weight))
            average.lerp_(weight.grad, 0.1)

    def step(self):
        if sys.argv[2] == "in_time":
            self.take_in()
        for weight, state in self.state.items():
            weight.data.sub_(state["average"].sign(), alpha=0.01)


def overflowing(when):
    """The gradient of step 29 overflows. It is averaged `early`, or `in_time` once the scaler has seen it."""
    model = classifier()
    optimizer = Averaging(model.parameters())
    scaler = torch.amp.GradScaler("cpu")
    for step in range(1, 31):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        if step == 29:
            model[0].weight.grad[0, 0] = torch.inf
        if when == "early":
            optimizer.take_in()
        scaler.step(optimizer)
        scaler.update()


def gan(slip=""):
    generator = spread(classifier())
    critic = spread(nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)))
    of_generator = torch.optim.RMSprop(generator.parameters(), 1e-3)
    of_critic = torch.optim.Adam(critic.parameters(), 1e-3)
    for _ in range(40):
        if slip != "leak":
            critic.zero_grad()
        fake = generator(batch()[0])
        softplus(-critic(batch()[0][:, :4])).mean().backward()
        softplus(critic(fake.detach())).mean().backward()
        of_critic.step()
        if slip == "leak":
            critic.zero_grad()
        if slip != "stale":
            generator.zero_grad()
        softplus(-critic(fake)).mean().backward()
        nn.utils.clip_grad_norm_(generator.parameters(), 0.01 if slip != "stale" else 100)
        if slip != "no_step":
            of_generator.step()
    torch.save(generator.state_dict(), f"generator{os.getpid()}.pt")


def two_parts():
    model = classifier()
    train(model, torch.optim.Adagrad(model[0].parameters()), torch.optim.SGD(model[2].parameters(), 0.1))


def second_is_cut_off():
    """Only the last layer of the second optimizer's model ever gets a gradient."""
    first = classifier()
    body = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8))
    head = nn.Linear(8, 1)
    of_first = torch.optim.Adam(first.parameters())
    of_second = torch.optim.Adam([*body.parameters(), *head.parameters()])
    for _ in range(6):
        of_first.zero_grad()
        loss_of(first).backward()
        of_first.step()
        of_second.zero_grad()
        head(body(batch()[0][:, :4]).detach()).square().mean().backward()
        of_second.step()


def folds():
    for _ in range(3):
        model = classifier()
        optimizer = torch.optim.Adam(model.parameters())
        first = {name: weight.clone() for name, weight in model.state_dict().items()}
        train(model, optimizer)
        model.load_state_dict(first)
        train(model, optimizer)


def in_turns():
    model = classifier()
    for _ in range(3):
        train(model, torch.optim.Adam(model.parameters()), steps=2)


def lbfgs(search="", slip=""):
    model = classifier()
    optimizer = torch.optim.LBFGS(
        model.parameters(), 0.5, max_iter=4, line_search_fn=search.strip("-") or None
    )
    inputs, labels = batch()

    def closure():
        if not slip:
            optimizer.zero_grad()
        loss = cross_entropy(model(inputs), labels)
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)


def by_hand(how="plain"):
    model = spread(classifier())
    velocities = [torch.zeros_like(weight) for weight in model.parameters()]
    for step in range(40):
        for _ in range(2):
            loss_of(model).backward()
        if how != "stale":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for number, (weight, velocity) in enumerate(zip(model.parameters(), velocities, strict=True)):
            directions = {
                "momentum": velocity.mul_(0.9).add_(weight.grad + 0.01 * weight.data),
                "uphill": -weight.grad,
                "turns_uphill": weight.grad if step < 3 else -weight.grad,
                "sign": weight.grad.sign() / 10,
                "forgetful": weight.grad * (number != 1),
            }
            weight.data -= 0.1 * directions.get(how, weight.grad)
            if how != "stale":
                weight.grad = None
    torch.save(model.state_dict(), f"model{os.getpid()}.pt")


def without_modules(optimizer=""):
    weight = torch.randn(16, 4, requires_grad=True)
    if optimizer:
        train(lambda inputs: inputs @ weight, torch.optim.Adam([weight]))
        return
    for _ in range(STEPS):
        loss_of(weight.__rmatmul__).backward()
        with torch.no_grad():
            weight -= 0.1 * weight.grad
            weight.grad.zero_()


def pruned_first():
    model = classifier()
    loss_of(model).backward()
    for weight in model.parameters():
        weight.data *= weight.grad.abs() > weight.grad.abs().median()
    model.zero_grad()
    train(model, torch.optim.Adam(model.parameters()))


def hogwild():
    """Each process moves the weights between two steps of the other, whichever of them is recorded."""
    model = classifier().share_memory()
    context = torch.multiprocessing.get_context("fork")
    barrier = context.Barrier(2)

    def work(turn):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(STEPS):
            if step % 2 == turn:
                train(model, optimizer, steps=1)
            barrier.wait(60)

    workers = [context.Process(target=work, args=[turn]) for turn in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def saliency():
    model = classifier()
    for _ in range(3):
        loss_of(model).backward()


if os.environ["WORLD_SIZE"] != "1" or sys.argv[1] == "under_deepspeed":
    dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.Generator().manual_seed(int(os.environ["RANK"]))
globals()[sys.argv[1]](*sys.argv[2:])
