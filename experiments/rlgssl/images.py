"""The image sets, their augmentation and the networks that classify them."""

import importlib.util
import sys
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from support.console import or_exit
from support.ranks import DEVICE


def network(name: str, channels: int, classes: int) -> nn.Sequential:
    def convolution(width: int, size: int = 3, padding: int = 1) -> list[nn.Module]:
        nonlocal channels
        layer, channels = nn.Conv2d(channels, width, size, padding=padding), width
        return [weight_norm(layer), nn.BatchNorm2d(width), nn.LeakyReLU(0.1)]

    def stage(width: int, depth: int) -> list[nn.Module]:
        return [*(layer for _ in range(depth) for layer in convolution(width)), nn.MaxPool2d(2)]

    if name == "cnn13":
        body = stage(128, 3) + stage(256, 3) + convolution(512, 3, 0) + convolution(256, 1, 0) + convolution(128, 1, 0)
    else:
        body = stage(16, 1) + stage(32, 1) + convolution(64)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), weight_norm(nn.Linear(channels, classes)))


class Source(NamedTuple):
    labels: int  # the paper's smallest count
    hub: tuple[str, ...] = ()  # the id and config
    columns: tuple[str, str] = ("img", "label")
    shift: int = 2  # augmentation: pixels, and whether a mirror image has the same class
    flips: bool = False


SOURCES = {
    "digits": Source(50, shift=1),
    "cifar10": Source(1000, ("uoft-cs/cifar10",), flips=True),
    "cifar100": Source(4000, ("uoft-cs/cifar100",), ("img", "fine_label"), flips=True),
    "svhn": Source(500, ("ufldl-stanford/svhn", "cropped_digits"), ("image", "label")),
}
Images = tuple[Tensor, Tensor]  # [N, channels, height, width] and [N] classes


def load_images(dataset: str, folder: str) -> list[Images]:
    """The training set and the test set, standardised by the training set's channels."""
    source = SOURCES[dataset]
    if not importlib.util.find_spec("sklearn" if dataset == "digits" else "PIL"):
        sys.exit(f"--dataset {dataset} needs `pip install scikit-learn pillow`.")
    with or_exit(f"{folder or dataset} cannot be loaded as {dataset}"):
        if dataset == "digits":
            from sklearn.datasets import load_digits

            digits = load_digits()
            parts = np.split(np.random.RandomState(0).permutation(len(digits.target)), [-500])
            splits = [(digits.images[part, :, :, None], digits.target[part]) for part in parts]
        else:
            from datasets import load_dataset

            name, (image, label) = folder or source.hub[0], source.columns
            tables = load_dataset(name, *source.hub[1:], split=["train", "test"])
            splits = [(np.stack([row[image] for row in table]), np.array(table[label])) for table in tables]
    tensors = [(torch.tensor(x).permute(0, 3, 1, 2).float(), torch.tensor(y)) for x, y in splits]
    spread, mean = torch.std_mean(tensors[0][0], (0, 2, 3), keepdim=True)
    return [(x.sub_(mean).div_(spread).to(DEVICE), y.to(DEVICE)) for x, y in tensors]


def choose_labelled(y: Tensor, labels: int) -> Tensor:
    """As many images of each class."""
    members = [(y == c).nonzero().flatten() for c in y.unique()]
    each, left = divmod(labels, len(members))
    if left or each > min(map(len, members)):
        sys.exit(f"--labels must be a multiple of {len(members)}, up to {len(members) * min(map(len, members)):,}.")
    return torch.cat([own[torch.randperm(len(own))[:each]] for own in members])


def augment(x: Tensor, source: Source) -> Tensor:
    """Shifts each image at random, and may mirror it."""
    N, side = len(x), torch.arange(x.shape[-1], device=x.device)
    rows, columns = torch.randint(2 * source.shift + 1, (2, N, 1), device=x.device) + side
    if source.flips:
        columns = torch.where(torch.rand(N, 1, device=x.device) < 0.5, columns.flip(1), columns)
    padded, each = F.pad(x, [source.shift] * 4, mode="reflect"), torch.arange(N, device=x.device)[:, None, None]
    return padded[each, :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
