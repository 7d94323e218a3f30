"""Pretrained GPT-2 (124M), learning the text of Python's own documentation."""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dsrepro import Workload

MODEL = "openai-community/gpt2"


def gpt2(length: int = 32) -> Workload:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(" ".join(topics.values())[:100_000]))
    rows = tokens.unfold(0, length + 1, length)
    return Workload(
        model=AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False).train(),
        train=torch.utils.data.TensorDataset(rows[:, :-1], rows[:, 1:]),
        loss=lambda outputs, targets: torch.nn.functional.cross_entropy(outputs.logits.float().mT, targets),
        accuracy=None,
    )
