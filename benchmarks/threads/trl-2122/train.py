"""Trains a policy and a value model in one ZeRO-3 engine, and saves the policy alone."""

import argparse
import os

import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--gather-through-engine", action="store_true")
options = parser.parse_args()


class PolicyAndValue(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
        self.value = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, states):
        return self.policy(states), self.value(states)


def save_policy(model):
    if options.gather_through_engine:
        # Only the main process is given the gathered weights.
        both = accelerator.get_state_dict(model) or {}
        weights = {name.removeprefix("policy."): both[name] for name in both if name.startswith("policy.")}
    else:
        weights = accelerator.get_state_dict(model.policy)
    if accelerator.is_main_process:
        torch.save(weights, "policy.bin")
        print(f"RESULT 4 steps, and {sum(each.numel() for each in weights.values())} weights saved")


os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
# Naming the backend makes accelerate count the ranks on a CPU too.
PartialState(backend="gloo")
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 1.0,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 10_000,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))
torch.manual_seed(0)
model = PolicyAndValue()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer = accelerator.prepare(model, optimizer)

torch.manual_seed(1 + accelerator.process_index)
for _ in range(4):
    logits, values = model(torch.randn(4, 16))
    policy_loss = nn.functional.cross_entropy(logits, torch.randint(4, (4,)))
    value_loss = nn.functional.mse_loss(values, torch.randn(4, 1))
    accelerator.backward(policy_loss + 0.1 * value_loss)
    optimizer.step()
    optimizer.zero_grad()
save_policy(model)
