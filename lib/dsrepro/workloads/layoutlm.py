"""Labels the words of scanned forms in FUNSD's format, with a small LayoutLM or with LayoutLMv2.

`dsrepro.forms` gives the folder of forms. An entity is a run of words that make a header, a question or an
answer. Its first word is tagged `B-kind` and the others `I-kind`, and a word in no entity is tagged `O`.
The score is the F1 of whole entities.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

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
# Without a pretrained tokenizer each word is one token, and the ids below FIRST_WORD are these.
PADDING = 0
START = 1
END = 2
UNKNOWN = 3
FIRST_WORD = 4


class Word(NamedTuple):
    text: str
    box: list[int]
    """Left, top, right and bottom, on a page of 1000 by 1000."""
    tag: int


class ScannedForm(NamedTuple):
    words: list[Word]
    pixels: Tensor
    """The page as LayoutLMv2 takes it: 224 by 224, with blue as the first channel."""


class Entity(NamedTuple):
    start: int
    stop: int
    kind: str


def layoutlm(
    forms: Path, model: str = "small", weights: Path | None = None, length: int = 64, width: int = 64
) -> Workload:
    """Any `model` but "small" is LayoutLMv2, which also sees the page. `weights` is a pretrained folder."""
    train = read_forms(forms / "training_data")
    test = read_forms(forms / "testing_data")
    if not (train and test):
        raise ValueError("forms needs training_data and testing_data, each with annotations and images.")
    known_words = sorted({word.text.lower() for form in train for word in form.words})
    ids = {text: number for number, text in enumerate(known_words, FIRST_WORD)}
    tokenizer = transformers.BertTokenizerFast.from_pretrained(weights) if weights else None
    start, end = (tokenizer.cls_token_id, tokenizer.sep_token_id) if tokenizer else (START, END)

    def tokenize(text: str) -> list[int]:
        if tokenizer:
            return tokenizer.encode(text, add_special_tokens=False)
        return [ids.get(text.lower(), UNKNOWN)]

    def sample(form: ScannedForm) -> tuple[dict[str, Tensor], Tensor]:
        inputs, tags = encode(form.words, tokenize, start, end, length)
        if model != "small":
            inputs["image"] = form.pixels
        return inputs, tags

    return Workload(
        model=network(model, weights, len(known_words) + FIRST_WORD, width),
        train=[sample(form) for form in train],
        evaluation=[sample(form) for form in test],
        loss=tag_loss,
        accuracy=entity_f1,
    )


def read_forms(folder: Path) -> list[ScannedForm]:
    return [read_form(path) for path in sorted((folder / "annotations").glob("[!.]*.json"))]


def read_form(annotation: Path) -> ScannedForm:
    with Image.open(annotation.parents[1] / "images" / f"{annotation.stem}.png") as page:
        page_size = page.size
        rgb = np.array(page.convert("RGB").resize((224, 224)))
    pixels = torch.from_numpy(rgb).permute(2, 0, 1).flip(0)
    words = []
    for entity in json.loads(annotation.read_bytes())["form"]:
        kind = entity["label"].lower()
        written_words = [word for word in entity["words"] if word["text"].strip()]
        for position, word in enumerate(written_words):
            prefix = "I" if position else "B"
            tag = TAGS.index(f"{prefix}-{kind}" if kind in KINDS else "O")
            words.append(Word(word["text"], scaled_box(word["box"], page_size), tag))
    return ScannedForm(words, pixels)


def scaled_box(box: list[float], page_size: tuple[int, int]) -> list[int]:
    """LayoutLM looks up coordinates, widths and heights in tables, so each must be from 0 to 1000."""
    width, height = page_size
    x0, y0, x1, y1 = (
        min(1000, max(0, 1000 * int(coordinate) // size))
        for coordinate, size in zip(box, (width, height, width, height), strict=True)
    )
    return [min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)]


def encode(
    words: list[Word], tokenize: Callable[[str], list[int]], start: int, end: int, length: int
) -> tuple[dict[str, Tensor], Tensor]:
    """A form's inputs and tags, between the tokens `start` and `end`, and cut or padded to `length`."""
    # Each row is a token with its box and its tag. Only a word's first token is scored.
    rows = []
    for word in words:
        for position, token in enumerate(tokenize(word.text)):
            rows.append((token, word.box, IGNORED if position else word.tag))
    rows = [(start, [0] * 4, IGNORED), *rows[: length - 2], (end, [1000] * 4, IGNORED)]
    mask = torch.arange(length) < len(rows)
    rows += [(PADDING, [0] * 4, IGNORED)] * (length - len(rows))
    tokens, boxes, tags = map(torch.tensor, zip(*rows, strict=True))
    return {"input_ids": tokens, "bbox": boxes, "attention_mask": mask.long()}, tags


def network(model: str, weights: Path | None, vocabulary: int, width: int) -> torch.nn.Module:
    if model == "small":
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2}
        config = LayoutLMConfig(vocab_size=vocabulary, num_attention_heads=4, num_labels=len(TAGS), **sizes)
        return LayoutLMForTokenClassification(config)
    kind = transformers.LayoutLMv2ForTokenClassification
    if weights:
        return kind.from_pretrained(weights, num_labels=len(TAGS)).train()
    return kind(transformers.LayoutLMv2Config(num_labels=len(TAGS)))


def tag_loss(outputs: Any, targets: Tensor) -> Tensor:
    return functional.cross_entropy(
        outputs.logits.float().flatten(0, 1), targets.flatten(), ignore_index=IGNORED
    )


def entity_f1(outputs: Any, targets: Tensor) -> tuple[float, float]:
    """F1 as a numerator and a denominator, which add up over batches. Only an exact entity counts."""
    numerator = 0
    denominator = 0
    for predicted_tags, true_tags in zip(outputs.logits.argmax(-1), targets, strict=True):
        is_scored = true_tags != IGNORED
        predicted = entities(predicted_tags[is_scored].tolist())
        true = entities(true_tags[is_scored].tolist())
        numerator += 2 * len(predicted & true)
        denominator += len(predicted) + len(true)
    return numerator, denominator


def entities(tags: list[int]) -> set[Entity]:
    """The entities that a form's tags mark. An `I-` tag that continues none starts a new one."""
    spans: list[Entity] = []
    for position, tag in enumerate(tags):
        prefix, _, kind = TAGS[tag].partition("-")
        if prefix == "I" and spans and spans[-1].stop == position and spans[-1].kind == kind:
            spans[-1] = spans[-1]._replace(stop=position + 1)
        elif kind:
            spans.append(Entity(position, position + 1, kind))
    return set(spans)
