"""A Llama with random weights, as a sequence of transformers' own layers, learning a generated language.

A sequence can be split into pipeline stages. Its weights start on the meta device, and `fill_layer` makes
real ones only for the layers that a rank holds, so the whole model need not fit on one rank.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from transformers.models.llama.modeling_llama import (
    LlamaConfig,
    LlamaDecoderLayer,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
)

from dsrepro import Workload


class PipelineLayer(nn.Module):
    """A decoder layer that takes and gives one tensor, as a pipeline's layers must."""

    def __init__(self, config: LlamaConfig, index: int) -> None:
        super().__init__()
        # This has buffers and no parameters, so `fill_layer` could not bring it back from the meta device.
        self.rotation = LlamaRotaryEmbedding(config)
        with torch.device("meta"):
            self.layer = LlamaDecoderLayer(config, index)

    def forward(self, hidden: Tensor) -> Tensor:
        positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
        # With no mask, torch's attention is causal and may use its flash kernel.
        result = self.layer(hidden, position_embeddings=self.rotation(hidden, positions))
        return result[0] if isinstance(result, tuple) else result


def fill_layer(layer: nn.Module) -> None:
    """Gives a layer real weights: ones for its norms, and small random numbers for its matrices."""
    for module in layer.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            value = torch.ones(empty.shape) if empty.ndim == 1 else 0.02 * torch.randn(empty.shape)
            setattr(module, name, nn.Parameter(value))


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def llama(
    width: int = 64,
    hidden: int = 176,
    layers: int = 2,
    heads: int = 4,
    vocabulary: int = 64,
    length: int = 8,
    samples: int = 4096,
    held_out: int = 64,
) -> Workload:
    """`width` is the size of the hidden states, and `hidden` that of the inside of each MLP."""
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=length,
        attn_implementation="sdpa",
    )
    blocks = [PipelineLayer(config, index) for index in range(layers)]
    with torch.device("meta"):
        head = nn.Sequential(LlamaRMSNorm(width), nn.Linear(width, vocabulary, bias=False))
        model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, head)
    # Each token is the one before it plus 1 or 2.
    moves = torch.randint(1, 3, (samples + held_out, length + 1))
    starts = torch.randint(vocabulary, (len(moves), 1))
    tokens = (starts + moves.cumsum(1)) % vocabulary
    inputs = tokens[:, :-1]
    targets = tokens[:, 1:]
    return Workload(
        model=model,
        train=TensorDataset(inputs[:samples], targets[:samples]),
        evaluation=TensorDataset(inputs[samples:], targets[samples:]) if held_out else None,
        loss=next_token_loss,
        fill_layer=fill_layer,
    )
