"""Does things that a watched script must still be able to do, and writes down how each went."""

import gc
import json
import sys
import weakref
from pathlib import Path

import torch
from deepspeed.runtime.config import DeepSpeedConfig

config = DeepSpeedConfig(config={"train_batch_size": 3})

gc.disable()
tensor = torch.ones(3)
still_there = weakref.ref(tensor)
torch.save({"tensor": tensor}, Path(sys.argv[1]).with_suffix(".pt"))
del tensor

Path(sys.argv[1]).write_text(json.dumps({"batch": config.train_batch_size, "freed": still_there() is None}))
