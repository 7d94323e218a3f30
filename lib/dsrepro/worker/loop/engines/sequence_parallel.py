"""How does a run train under DeepSpeed with Ulysses sequence parallelism?

Neighbouring ranks read the same samples, and each takes one chunk of every sequence. A hook before the
model cuts the chunk out, and a hook after it gathers the logits again. So the workload sees whole sequences
and the whole loss, as it does with sequence parallelism switched off.
"""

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
from dsrepro.worker.loop.engine import ScoringShare
from dsrepro.worker.loop.engines.deepspeed import DeepSpeed
from dsrepro.worker.loop.training import Training
from dsrepro.worker.measures import Tensors
from dsrepro.worker.patches import contains

_ATTENTION = "sdpa"
_UNSUITED = (
    "sequence_parallel_size is tested only on a Llama with sdpa attention, such as the workload causal_lm. "
    "Its inputs must be input_ids and labels, and the size must divide their length and its heads."
)


class SequenceParallel(DeepSpeed):
    """One of the `job.sequence_ranks` processes that together are one data-parallel rank."""

    def __init__(self, training: Training) -> None:
        if not contains("runtime/sequence_parallel/ulysses_sp.py", "register_with_transformers"):
            message = f"DeepSpeed {deepspeed.__version__} has no Ulysses for transformers."
            raise CannotJudge(message, origin=None)
        model = training.model
        self._chunk_count = training.job.sequence_ranks
        if not isinstance(model, LlamaForCausalLM) or not _can_be_split(model.config, self._chunk_count):
            raise CannotJudge(_UNSUITED)

        # Registering replaces transformers' attention function, and evaluation needs the original.
        self._plain_attention = ALL_ATTENTION_FUNCTIONS[_ATTENTION]
        self.mpu = _register_ulysses(training, model.config)
        self._ulysses_attention = ALL_ATTENTION_FUNCTIONS[_ATTENTION]

        self._chunk_index = self.mpu.get_sequence_parallel_rank()
        self._labels: torch.Tensor | None = None
        model.register_forward_pre_hook(self._take_own_chunk, with_kwargs=True)
        model.register_forward_hook(self._join_chunks)
        super().__init__(training)
        data_rank = training.rank // self._chunk_count
        self.ranks = [data_rank]
        self.scoring_share = ScoringShare(data_rank, training.job.ranks)

    def _take_own_chunk(self, model: Any, args: Any, inputs: Tensors) -> tuple[Any, Tensors] | None:
        if not model.training:
            # Ulysses is set up for one size of batch, so an evaluation keeps its sequences whole.
            ALL_ATTENTION_FUNCTIONS[_ATTENTION] = self._plain_attention
            return None
        ALL_ATTENTION_FUNCTIONS[_ATTENTION] = self._ulysses_attention
        if inputs.keys() != {"input_ids", "labels"} or inputs["input_ids"].shape[1] % self._chunk_count:
            raise CannotJudge(_UNSUITED)
        self._labels = inputs["labels"]
        tokens = inputs["input_ids"]
        # Without these, the model would number each chunk's positions from 0.
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return (), {"input_ids": self._own_chunk(tokens), "position_ids": self._own_chunk(positions)}

    def _own_chunk(self, sequences: torch.Tensor) -> torch.Tensor:
        return sequences.chunk(self._chunk_count, dim=1)[self._chunk_index].contiguous()

    def _join_chunks(self, model: Any, args: Any, outputs: Any) -> Any:
        """Each rank gets the whole loss but only its own chunk's gradient, as DeepSpeed adds those up."""
        if not model.training:
            return None
        chunks = [torch.empty_like(outputs.logits) for _ in range(self._chunk_count)]
        dist.all_gather(chunks, outputs.logits.detach(), self.mpu.get_sequence_parallel_group())
        chunks[self._chunk_index] = outputs.logits
        logits = torch.cat(chunks, dim=1)
        loss = model.loss_function(logits, self._labels, model.config.vocab_size)
        return type(outputs)(loss=loss, logits=logits)


def _can_be_split(model_config: Any, ranks: int) -> bool:
    """Within attention, Ulysses gives each rank whole sequences for its share of the heads."""
    head_counts = (model_config.num_attention_heads, model_config.num_key_value_heads)
    return model_config._attn_implementation == _ATTENTION and all(n % ranks == 0 for n in head_counts)


def _register_ulysses(training: Training, model_config: Any) -> Any:
    """Gives the `mpu` that `deepspeed.initialize` needs."""
    deepspeed.init_distributed(dist.get_backend())
    ulysses = import_module("deepspeed.runtime.sequence_parallel.ulysses_sp")
    register = ulysses.UlyssesSPAttentionHF.register_with_transformers
    length_keyword = "seq_length" if "seq_length" in inspect.signature(register).parameters else "max_length"
    # Early releases take the model only as a path.
    with tempfile.TemporaryDirectory() as folder:
        model_config.save_pretrained(folder)
        return register(
            model_name_or_path=folder,
            core_attn_implementation=_ATTENTION,
            sequence_parallel_size=training.job.sequence_ranks,
            micro_batch_size=training.job.recipe.micro_batch,
            **{length_keyword: model_config.max_position_embeddings},
        )


build = SequenceParallel
