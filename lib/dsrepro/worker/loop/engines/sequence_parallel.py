"""DeepSpeed with Ulysses, where neighbouring ranks each take a stretch of the same sequences."""

from __future__ import annotations

import inspect
import tempfile
from importlib import import_module
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from transformers import LlamaForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.loop.engines.deepspeed import DeepSpeed
from dsrepro.worker.loop.training import Training
from dsrepro.worker.patches import contains

_ATTENTION = "sdpa"
_UNSUITED = (
    "sequence_parallel_size is tested only on a Llama with sdpa attention, such as the workload causal_lm. "
    "Its inputs must be input_ids and labels, and the size must divide their length and its heads."
)


class SequenceParallel(DeepSpeed):
    def __init__(self, training: Training) -> None:
        if not contains("runtime/sequence_parallel/ulysses_sp.py", "register_with_transformers"):
            raise CannotJudge(f"DeepSpeed {deepspeed.__version__} has no Ulysses for transformers.", None)
        model = training.model
        self._size = training.job.sequence_ranks
        if not isinstance(model, LlamaForCausalLM) or not _can_be_split(model.config, self._size):
            raise CannotJudge(_UNSUITED)
        self._whole_attention = ALL_ATTENTION_FUNCTIONS[_ATTENTION]
        self.mpu = _register_ulysses(training, model.config)
        self._split_attention = ALL_ATTENTION_FUNCTIONS[_ATTENTION]
        self._place = self.mpu.get_sequence_parallel_rank()
        self._labels: torch.Tensor | None = None
        model.register_forward_pre_hook(self._split, with_kwargs=True)
        model.register_forward_hook(self._join)
        super().__init__(training)
        data_rank = training.rank // self._size
        self.ranks = [data_rank]
        self.scoring_share = (data_rank, training.job.ranks)

    def _split(self, model: Any, arguments: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        """Ulysses is set up for one size of batch, so an evaluation keeps its sequences whole."""
        ALL_ATTENTION_FUNCTIONS[_ATTENTION] = (
            self._split_attention if model.training else self._whole_attention
        )
        if not model.training:
            return None
        if inputs.keys() != {"input_ids", "labels"} or inputs["input_ids"].shape[1] % self._size:
            raise CannotJudge(_UNSUITED)
        self._labels = inputs["labels"]
        tokens = inputs["input_ids"]
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        whole = {"input_ids": tokens, "position_ids": positions}
        return (), {key: each.chunk(self._size, 1)[self._place].contiguous() for key, each in whole.items()}

    def _join(self, model: Any, arguments: Any, outputs: Any) -> Any:
        """Each rank gets the whole loss and its own stretch's gradient, as DeepSpeed adds those up."""
        if not model.training:
            return None
        stretches = [torch.empty_like(outputs.logits) for _ in range(self._size)]
        dist.all_gather(stretches, outputs.logits.detach(), self.mpu.get_sequence_parallel_group())
        stretches[self._place] = outputs.logits
        logits = torch.cat(stretches, 1)
        loss = model.loss_function(logits, self._labels, model.config.vocab_size)
        return type(outputs)(loss=loss, logits=logits)


def _can_be_split(config: Any, size: int) -> bool:
    heads = (config.num_attention_heads, config.num_key_value_heads)
    return config._attn_implementation == _ATTENTION and not any(count % size for count in heads)


def _register_ulysses(training: Training, config: Any) -> Any:
    deepspeed.init_distributed(dist.get_backend())
    ulysses = import_module("deepspeed.runtime.sequence_parallel.ulysses_sp")
    register = ulysses.UlyssesSPAttentionHF.register_with_transformers
    length = "seq_length" if "seq_length" in inspect.signature(register).parameters else "max_length"
    # Early releases take the model only as a path.
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return register(
            model_name_or_path=folder,
            core_attn_implementation=_ATTENTION,
            sequence_parallel_size=training.job.sequence_ranks,
            micro_batch_size=training.job.recipe.micro_batch,
            **{length: config.max_position_embeddings},
        )


build = SequenceParallel
