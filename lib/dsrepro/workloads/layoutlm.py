"""Labels the words of scanned forms in FUNSD's format, with a small LayoutLM or with LayoutLMv2."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import LayoutLMConfig, LayoutLMForTokenClassification

from dsrepro import Workload

KINDS = ("header", "question", "answer")
TAGS = ["O", *(f"{place}-{kind}" for kind in KINDS for place in "BI")]
IGNORED = -100
Word = tuple[str, list[int], int]


def read_form(annotation: Path) -> tuple[list[Word], Tensor]:
    """Each word with its box on a page of 1000 by 1000 and its tag, and the page as LayoutLMv2 takes it."""
    with Image.open(annotation.parents[1] / "images" / f"{annotation.stem}.png") as page:
        sizes = page.size * 2
        pixels = torch.from_numpy(np.array(page.convert("RGB").resize((224, 224)))).permute(2, 0, 1).flip(0)
    words = []
    for entity in json.loads(annotation.read_bytes())["form"]:
        kind = entity["label"].lower()
        for place, word in enumerate(word for word in entity["words"] if word["text"].strip()):
            box = [
                min(1000, max(0, 1000 * int(at) // size)) for at, size in zip(word["box"], sizes, strict=True)
            ]
            box = [min(box[0], box[2]), min(box[1], box[3]), max(box[0], box[2]), max(box[1], box[3])]
            words.append((word["text"], box, TAGS.index(f"{'BI'[place > 0]}-{kind}") if kind in KINDS else 0))
    return words, pixels


def encode(words: list[Word], split: Callable[[str], list[int]], ends: list[int], length: int) -> Any:
    """Only a word's first token is scored. What does not fit in `length` is cut."""
    rows = [
        (t, box, IGNORED if place else tag) for text, box, tag in words for place, t in enumerate(split(text))
    ]
    rows = [(ends[0], [0] * 4, IGNORED), *rows[: length - 2], (ends[1], [1000] * 4, IGNORED)]
    mask = torch.arange(length) < len(rows)
    tokens, boxes, tags = map(
        torch.tensor, zip(*rows, *[(0, [0] * 4, IGNORED)] * (length - len(rows)), strict=True)
    )
    return {"input_ids": tokens, "bbox": boxes, "attention_mask": mask.long()}, tags


def entities(tags: list[int]) -> set[tuple[int, int, str]]:
    found: list[tuple[int, int, str]] = []
    for position, (place, _, kind) in enumerate(TAGS[tag].partition("-") for tag in tags):
        if place == "I" and found and found[-1][1:] == (position, kind):
            found[-1] = (found[-1][0], position + 1, kind)
        elif kind:
            found.append((position, position + 1, kind))
    return set(found)


def entity_f1(outputs: Any, targets: Tensor) -> tuple[float, float]:
    """As a numerator and a denominator, which add up over batches. An entity counts only if it is exact."""
    matched = total = 0
    for predicted, true in zip(outputs.logits.argmax(-1), targets, strict=True):
        guessed, wanted = (entities(tags[true != IGNORED].tolist()) for tags in (predicted, true))
        matched, total = matched + 2 * len(guessed & wanted), total + len(guessed) + len(wanted)
    return matched, total


def tag_loss(outputs: Any, targets: Tensor) -> Tensor:
    return functional.cross_entropy(
        outputs.logits.float().flatten(0, 1), targets.flatten(), ignore_index=IGNORED
    )


def network(model: str, weights: Path | None, vocabulary: int, width: int) -> torch.nn.Module:
    if model == "small":
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2}
        config = LayoutLMConfig(vocab_size=vocabulary, num_attention_heads=4, num_labels=len(TAGS), **sizes)
        return LayoutLMForTokenClassification(config)
    kind = transformers.LayoutLMv2ForTokenClassification
    if weights:
        return kind.from_pretrained(weights, num_labels=len(TAGS)).train()
    return kind(transformers.LayoutLMv2Config(num_labels=len(TAGS)))


def layoutlm(
    forms: Path, model: str = "small", weights: Path | None = None, length: int = 64, width: int = 64
) -> Workload:
    train, test = (
        [read_form(path) for path in sorted((forms / part / "annotations").glob("[!.]*.json"))]
        for part in ("training_data", "testing_data")
    )
    if not (train and test):
        raise ValueError("forms needs training_data and testing_data, each with annotations and images.")
    known = sorted({text.lower() for words, _ in train for text, _, _ in words})
    numbers = {text: number for number, text in enumerate(known, 4)}
    tokenizer = transformers.BertTokenizerFast.from_pretrained(weights) if weights else None
    ends = [tokenizer.cls_token_id, tokenizer.sep_token_id] if tokenizer else [1, 2]

    def split(text: str) -> list[int]:
        return (
            tokenizer.encode(text, add_special_tokens=False) if tokenizer else [numbers.get(text.lower(), 3)]
        )

    def sample(words: list[Word], pixels: Tensor) -> Any:
        inputs, tags = encode(words, split, ends, length)
        return inputs if model == "small" else inputs | {"image": pixels}, tags

    return Workload(
        model=network(model, weights, len(known) + 4, width),
        train=[sample(*form) for form in train],
        evaluation=[sample(*form) for form in test],
        loss=tag_loss,
        accuracy=entity_f1,
    )
