"""Lightning, which starts its second rank itself: python with_lightning.py ddp|deepspeed [mended]

Lightning and DeepSpeed each divide the loss by the accumulation. With `mended`, one division is undone.
"""

import sys

import lightning
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ACCUMULATION = 3


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 10))

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        return loss * ACCUMULATION if "mended" in sys.argv else loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(96, 32), torch.randint(10, (96,))), batch_size=4)
strategy = "ddp"
if sys.argv[1] == "deepspeed":
    strategy = DeepSpeedStrategy(stage=2, reduce_bucket_size=100_000, overlap_comm=False)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy=strategy,
    max_epochs=1,
    accumulate_grad_batches=ACCUMULATION,
    gradient_clip_val=0.5,
    **quiet,
).fit(Classifier(), loader)
