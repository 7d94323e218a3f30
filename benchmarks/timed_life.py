"""Loads, trains and saves under ZeRO-3, which issues the most collectives: timed_life.py MODEL FOLDER"""

import os
import sys
from pathlib import Path

import deepspeed
import torch
import transformers

from turns import Turns

DETAILED_STEPS, LATER_STEPS, REPEATS = 24, 28, 7
name, folder = sys.argv[1], Path(sys.argv[2], Path(os.environ["OWN"]).name + ".files")
deepspeed.init_distributed()
turns = Turns()

for _ in range(REPEATS):
    # from_pretrained only maps its file, so a weight is not loaded until it has been cast.
    with turns.timed("from_pretrained"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
folder.mkdir(exist_ok=True)
own_file = folder / f"rank{os.environ['RANK']}.pt"
torch.save(model.state_dict(), own_file)
for _ in range(REPEATS):
    with turns.timed("torch.load and load_state_dict"):
        model.load_state_dict(torch.load(own_file))

config = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
engine, *_ = deepspeed.initialize(model=model.train(), optimizer=optimizer, config=config)
torch.manual_seed(engine.global_rank)


def train(timed_as: str) -> None:
    tokens = torch.randint(model.config.vocab_size, (1, 64), device=engine.device)
    with turns.timed(timed_as):
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()


for _ in range(DETAILED_STEPS):
    train("first steps")
for _ in range(LATER_STEPS):
    train("step")
for _ in range(REPEATS):
    with turns.timed("save_checkpoint"):
        engine.save_checkpoint(folder, tag="last")
    with turns.timed("load_checkpoint"):
        engine.load_checkpoint(folder)
    with turns.timed("save_16bit_model"):
        engine.save_16bit_model(folder)
turns.leave()
