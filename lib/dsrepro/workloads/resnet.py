"""Fine-tunes a torchvision ResNet on scikit-learn's digits, or on images packed by `dsrepro.images`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import update_bn

from dsrepro import Workload

# ImageNet's statistics, which the pretrained weights expect.
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


class Images:
    def __init__(self, pixels: Any, labels: Any, chosen: list[int]) -> None:
        self.pixels, self.labels, self.chosen = pixels, labels, chosen

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        index = self.chosen[position]
        image = torch.from_numpy(np.array(self.pixels[index])) / 255
        return (image - MEAN) / DEVIATION, int(self.labels[index])


def digits(size: int) -> tuple[Any, Any]:
    data = load_digits()
    grey = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    enlarged = functional.interpolate(grey, size=size, mode="bilinear")
    return (enlarged * 255).byte().expand(-1, 3, -1, -1).numpy(), data.target


def network(model: str, weights: Path | None, stages: int, classes: int) -> nn.Module:
    # Random initialization is most of the start-up time, and wasted when weights are loaded over it.
    with torch.device("meta" if weights else "cpu"):
        net = torchvision.models.get_model(model)
    if weights:
        net.load_state_dict({name: value.clone() for name, value in load_file(weights).items()}, assign=True)
    for stage in range(stages + 1, 5):
        setattr(net, f"layer{stage}", nn.Identity())
    net.fc = nn.Linear(net.fc.in_features // 2 ** (4 - stages), classes)
    return net


def resnet(
    model: str = "resnet18",
    weights: Path | None = None,
    stages: int = 4,
    images: Path | None = None,
    size: int = 32,
    train_images: int | None = None,
) -> Workload:
    if images is None:
        pixels, labels = digits(size)
    else:
        pixels, labels = np.load(images / "pixels.npy", mmap_mode="r"), np.load(images / "labels.npy")
    # One split for every seed: 15% to evaluate on, 15% to test on, the rest to train on.
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).tolist()
    held = max(1, len(order) * 15 // 100)
    train = Images(pixels, labels, order[2 * held :][:train_images])
    net = network(model, weights, stages, int(labels.max()) + 1)
    # Otherwise a short run's accuracy mostly shows how far BatchNorm has got from ImageNet's statistics.
    update_bn([torch.stack([train[index][0] for index in range(min(len(train), 32))])], net)
    return Workload(
        model=net,
        train=train,
        evaluation=Images(pixels, labels, order[:held]),
        test=Images(pixels, labels, order[held : 2 * held]),
    )
