"""Reads what was asked of DeepSpeed before DeepSpeed can change it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from dsrepro.worker.models import named_parameters


@contextmanager
def groups_given_to_deepspeed(model: nn.Module) -> Iterator[list[dict[str, Any]]]:
    """Fills the list while an engine is built, with `names` in place of each group's parameters."""
    from deepspeed.runtime.engine import DeepSpeedEngine

    groups: list[dict[str, Any]] = []
    build = DeepSpeedEngine.__init__

    def watched(engine: Any, *given: Any, **named: Any) -> None:
        names = {id(parameter): name for name, parameter in named_parameters(model).items()}
        asked = named.get("model_parameters")
        for group in asked if isinstance(asked, list | tuple) else []:
            if isinstance(group, dict):
                group["params"] = list(group["params"])  # As torch will, since it may be an iterator.
                settings = {key: value for key, value in group.items() if key != "params"}
                groups.append(
                    settings | {"names": [names[id(p)] for p in group["params"] if p.requires_grad]}
                )
        build(engine, *given, **named)

    DeepSpeedEngine.__init__ = watched
    try:
        yield groups
    finally:
        DeepSpeedEngine.__init__ = build
