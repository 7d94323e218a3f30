"""The built-in models with their data, and `Workload`, which a workload function returns.

Each file here is one workload, made by the function of the same name, and a run's `options` are that
function's arguments. Open `mlp.py` first: it is the default, and the shortest.

    mlp, traits, branched, moe          Small classifiers, the last three with something that tests an engine.
    tagger, habits                      Token taggers with what a training script brings of its own.
    transformer, llama, causal_lm       Small language models on generated text.
    finetune, resnet, layoutlm          Models that can start from pretrained weights.
    architecture                        Any of transformers' models, for predicting memory.

A file's source is sent to the ranks, which may run another interpreter. The data and the weights are drawn
from torch's seeded generator, so changing the order of two draws changes every number of a run.

`mlp`, `traits` and `moe` need only torch and DeepSpeed, so they can be copied into a `repro.py`, which has a
limit on its lines. The copy drops comments and the module's docstring, but keeps any other docstring.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The default loss, which is computed in fp32 whatever the model's precision."""
    # The caller's process imports this module too, and should not have to wait for torch.
    from torch.nn import functional

    return functional.cross_entropy(logits.float(), targets)


def model_loss(outputs: Any, targets: Any) -> Tensor:
    """The loss of a model that takes `labels` and computes its own.

    In a run with Trainer's arguments, it is normalized as Trainer does that.
    """
    return outputs[0] if isinstance(outputs, tuple | list) else outputs["loss"]


def top_one(logits: Tensor, targets: Tensor) -> Tensor:
    """The default accuracy: the share of targets that have the highest logit."""
    if not hasattr(logits, "argmax"):
        raise TypeError(
            f"The default accuracy needs logits, and the model gives {type(logits).__name__}. Give "
            "Workload(accuracy=None), or a function of your own."
        )
    return (logits.argmax(-1) == targets).float().mean()


@dataclass
class Workload:
    """A model with its data and loss.

    Each data set has a length and gives `(inputs, target)` by index. Inputs that are a dict reach the
    model as keyword arguments. `loss` and `accuracy` take `(outputs, targets)` and give the batch's
    mean. A metric that is no mean, such as F1, gives a numerator and a denominator, and each is summed.
    `evaluation` is scored during training and `test` once, at the end. `collate` makes a batch's
    `(inputs, targets)` from a list of samples that cannot simply be stacked.

    A model too large for one rank can be an `nn.Sequential` with its weights on the meta device.
    `fill_layer` then gives one layer real weights, and is called for the layers that a rank holds.

    `parameter_groups` takes the model and gives torch's groups, such as `{"params": ..., "lr": 1e-4}`.
    `optimizer` takes those groups and gives a torch optimizer, which overrides the config's. `scheduler`
    takes the optimizer and gives a torch scheduler, which is stepped after each update.
    """

    model: nn.Module
    train: Any
    evaluation: Any = None
    test: Any = None
    loss: Callable[[Any, Any], Tensor] = cross_entropy
    accuracy: Callable[[Any, Any], Any] | None = top_one
    fill_layer: Callable[[nn.Module], None] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    _: KW_ONLY
    parameter_groups: Callable[[nn.Module], list[dict[str, Any]]] | None = None
    optimizer: Callable[[list[dict[str, Any]]], Optimizer] | None = None
    scheduler: Callable[[Optimizer], Any] | None = None
