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

# These are ImageNet's statistics, which the pretrained weights expect.
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


class Images:
    """The images at `indices`, each normalized when it is read, so that the pixels can stay on the disk."""

    def __init__(self, pixels: Any, labels: Any, indices: list[int]) -> None:
        self.pixels = pixels
        self.labels = labels
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        index = self.indices[position]
        image = torch.from_numpy(np.array(self.pixels[index])) / 255
        return (image - MEAN) / DEVIATION, int(self.labels[index])


def digits(size: int) -> tuple[Any, Any]:
    """The pixels and labels of the 8 by 8 digits, enlarged to `size` and in the form of packed images."""
    data = load_digits()
    grey = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    enlarged = functional.interpolate(grey, size=size, mode="bilinear")
    return (enlarged * 255).byte().expand(-1, 3, -1, -1).numpy(), data.target


def network(model: str, weights: Path | None, stages: int, classes: int) -> nn.Module:
    """A ResNet with only the first `stages` of its four stages, and a new head."""
    # Random initialization is most of the start-up time, and wasted when weights are loaded over it.
    with torch.device("meta" if weights else "cpu"):
        net = torchvision.models.get_model(model)
    if weights:
        net.load_state_dict({name: value.clone() for name, value in load_file(weights).items()}, assign=True)
    for stage in range(stages + 1, 5):
        setattr(net, f"layer{stage}", nn.Identity())
    # Each stage doubles the channels.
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
    """Without `images`, it trains on the digits at `size` pixels. `train_images` limits the training set."""
    if images is None:
        pixels, labels = digits(size)
    else:
        pixels = np.load(images / "pixels.npy", mmap_mode="r")
        labels = np.load(images / "labels.npy")
    # The split is the same for every seed: 15% to evaluate on, 15% to test on, the rest to train on.
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).tolist()
    held_out = max(1, len(order) * 15 // 100)
    train = Images(pixels, labels, order[2 * held_out :][:train_images])
    net = network(model, weights, stages, classes=int(labels.max()) + 1)
    # BatchNorm's statistics are taken anew from these images. Otherwise a short run's accuracy would mostly
    # show how far they have got from ImageNet's.
    first_images = [train[index][0] for index in range(min(len(train), 32))]
    update_bn([torch.stack(first_images)], net)
    return Workload(
        model=net,
        train=train,
        evaluation=Images(pixels, labels, order[:held_out]),
        test=Images(pixels, labels, order[held_out : 2 * held_out]),
    )
