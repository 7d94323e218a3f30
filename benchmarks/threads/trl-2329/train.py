"""A small trainer that makes its own Accelerator, after its arguments have set the processes up."""

import os

import torch
from accelerate import Accelerator, PartialState
from torch import nn


class Arguments:
    """Like TrainingArguments, these ask accelerate for the device as soon as they are made."""

    def __init__(self):
        self.gradient_accumulation_steps = 2
        # Naming the backend makes accelerate count the ranks on a CPU too.
        self.distributed_state = PartialState(backend="gloo")


class PolicyTrainer:
    def __init__(self, arguments, policy):
        self.accelerator = Accelerator(gradient_accumulation_steps=arguments.gradient_accumulation_steps)
        optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
        self.policy, self.optimizer = self.accelerator.prepare(policy, optimizer)

    def train(self):
        torch.manual_seed(1 + self.accelerator.process_index)
        for _ in range(8):
            with self.accelerator.accumulate(self.policy):
                logits = self.policy(torch.randn(4, 16))
                loss = nn.functional.cross_entropy(logits, torch.randint(4, (4,)))
                self.accelerator.backward(loss)
                self.optimizer.step()
                self.optimizer.zero_grad()
        self.accelerator.print(f"RESULT 4 steps, loss {loss.item():.4f}")


# `accelerate launch` sets these from its config file.
os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = "ds_config.json"
os.environ["ACCELERATE_DEEPSPEED_ZERO3_INIT"] = "false"
arguments = Arguments()
torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
PolicyTrainer(arguments, policy).train()
