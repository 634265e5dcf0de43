"""The models and data that the benchmarks train."""

import gzip
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, TensorDataset

Batch = tuple[Tensor, Tensor]


class Samples(Dataset):
    """Tensors that are repeated up to ``length``. A batch is one indexing, so loading pads no step."""

    def __init__(self, inputs: Tensor, labels: Tensor, length: int | None = None) -> None:
        self.inputs, self.labels, self.length = inputs, labels, length or len(labels)

    @classmethod
    def random(cls, shape: Sequence[int], length: int) -> "Samples":
        generator, count = torch.Generator().manual_seed(0), min(length, 1200)
        inputs = torch.randn(count, *shape, generator=generator)
        return cls(inputs, torch.randint(10, (count,), generator=generator), length)

    @classmethod
    def text(cls, words: int, context: int, length: int) -> "Samples":
        """Random tokens, each labelled with the next."""
        tokens = torch.randint(words, (min(length, 1200), context + 1), generator=torch.Generator().manual_seed(0))
        return cls(tokens[:, :-1].clone(), tokens[:, 1:].clone(), length)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Batch:
        return self.inputs[index % len(self.labels)], self.labels[index % len(self.labels)]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        rows = torch.from_numpy(np.asarray(indices) % len(self.labels))
        return self.inputs.index_select(0, rows), self.labels.index_select(0, rows)


def fashion_mnist(folder: Path, part: str) -> Samples:
    """``part`` is "train" or "t10k"."""

    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())

    images = read("images-idx3", 16).view(-1, 1, 28, 28).float().div_(255).sub_(0.286).div_(0.353)
    return Samples(images, read("labels-idx1", 8).long())


@dataclass
class Workload:
    """A classifier, which learns by SGD unless ``adamw`` is set."""

    network: Callable[[], nn.Module]
    data: Samples
    batch_size: int = 32
    rate: float = 0.01
    momentum: float = 0.9
    seed: int = 0
    adamw: bool = False
    as_tensors: bool = False
    """Whether the loader is the usual one over a ``TensorDataset``, which reads and collates sample by sample."""

    def model(self) -> nn.Module:
        torch.manual_seed(self.seed)
        return self.network()

    def optimizer(self, parameters: Any) -> torch.optim.Optimizer:
        if self.adamw:
            return torch.optim.AdamW(parameters, lr=self.rate)
        return torch.optim.SGD(parameters, lr=self.rate, momentum=self.momentum)

    @cached_property
    def tensors(self) -> Dataset:
        once = TensorDataset(self.data.inputs, self.data.labels)
        return once if len(once) == len(self.data) else Subset(once, (np.arange(len(self.data)) % len(once)).tolist())

    def loader(self, sampler: Any = None) -> DataLoader:
        shuffle = sampler is None
        if self.as_tensors:
            return DataLoader(self.tensors, self.batch_size, shuffle, sampler)
        return DataLoader(self.data, self.batch_size, shuffle, sampler, collate_fn=tuple)

    def batches(self, device: torch.device, rank: int = 0, size: int = 1) -> Iterator[Batch]:
        """Without end, the batches that Lightning gives this rank."""
        sampler = DistributedSampler(self.data, size, rank, seed=self.seed)
        while True:
            for inputs, labels in self.loader(sampler):
                yield inputs.to(device), labels.to(device)
            sampler.set_epoch(sampler.epoch + 1)


def small_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def linear() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def _convolutional(first: int, second: int, hidden: int, kernel: int, padding: int = 0) -> nn.Module:
    side, layers = 28, []
    for channels in ((1, first), (first, second)):
        layers += [nn.Conv2d(*channels, kernel, padding=padding), nn.ReLU(), nn.MaxPool2d(2)]
        side = (side + 2 * padding - kernel + 1) // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(second * side**2, hidden), nn.ReLU(), nn.Linear(hidden, 10))


def lenet() -> nn.Module:
    """431,080 weights."""
    return _convolutional(20, 50, 500, kernel=5)


def narrow_lenet() -> nn.Module:
    """130,410 weights."""
    return _convolutional(16, 32, 224, kernel=5)


def small_cnn() -> nn.Module:
    """204,778 weights."""
    return _convolutional(8, 16, 256, kernel=3, padding=1)


def resnet18() -> nn.Module:
    from torchvision import models

    return models.resnet18(num_classes=10)


def cifar_cnn() -> nn.Module:
    """The network of pfl's CIFAR-10 benchmark: 1,626,442 weights."""
    convolutions = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)]
    head = [nn.Flatten(), nn.Linear(64 * 14 * 14, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)]
    return nn.Sequential(*convolutions, *head)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // 64)
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        parts = self.attend(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        hidden = hidden + self.project(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    """With its defaults, the shape of GPT-2: 124 million weights. It gives a row of logits for each token."""

    def __init__(self, words: int = 50_257, context: int = 1024, width: int = 768, layers: int = 12) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(words, width), nn.Embedding(context, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.norm(self.blocks(self.tokens(tokens) + self.places.weight))
        return nn.functional.linear(hidden, self.tokens.weight).flatten(0, 1)


class CharacterLSTM(nn.Module):
    """The shape that federated papers use for Shakespeare: two layers of 256."""

    def __init__(self, words: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(words, 8)
        self.lstm = nn.LSTM(8, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, words)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(tokens))[0]).flatten(0, 1)


class Emulated(nn.Module):
    """8 layers of width 384 (4.7 MB) that sleep, as a host does while its accelerator works.

    ``durations`` gives each step's seconds: a third forward and two thirds backward, spread over the layers.
    """

    WIDTH, DEPTH = 384, 8

    def __init__(self, durations: Iterator[float]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(self.WIDTH, self.WIDTH) for _ in range(self.DEPTH))
        self.durations = durations

    def forward(self, values: Tensor) -> Tensor:
        share = next(self.durations) / (3 * self.DEPTH)
        for layer in self.layers:
            time.sleep(share)
            values = layer(values)
            values.register_hook(lambda _: time.sleep(2 * share))
            values = values.tanh()
        return values
