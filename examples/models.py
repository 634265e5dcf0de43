"""The examples' networks and their LightningModule. It is an ordinary one: nothing here knows about workers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torchvision
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import OptimizerCallable
from torch import Tensor, nn
from torch.optim import lr_scheduler

Shape = tuple[int, int, int]


def linear(shape: Sequence[int], outputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), outputs))


def mlp(shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 128), nn.ReLU(), nn.Linear(128, outputs))


def deep_mlp(shape: Shape, outputs: int) -> nn.Module:
    """Two hidden layers of 100 with Xavier weights, as is usual for permuted tasks."""
    layers = [nn.Linear(math.prod(shape), 100), nn.Linear(100, 100), nn.Linear(100, outputs)]
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def lenet(shape: Shape, outputs: int, regularized: bool = False) -> nn.Module:
    """Two convolutions and a hidden layer. ``regularized`` adds BatchNorm and a dropout of 0.25 to each."""

    def block(*layers: nn.Module, norm: nn.Module) -> list[nn.Module]:
        return [*layers, norm, nn.ReLU(), nn.Dropout(0.25)] if regularized else [*layers, nn.ReLU()]

    return nn.Sequential(
        *block(nn.Conv2d(shape[0], 6, 5, padding=2), nn.MaxPool2d(2), norm=nn.BatchNorm2d(6)),
        *block(nn.Conv2d(6, 16, 5, padding=2), nn.MaxPool2d(2), norm=nn.BatchNorm2d(16)),
        *block(nn.Flatten(), nn.Linear(16 * (shape[1] // 4) * (shape[2] // 4), 64), norm=nn.BatchNorm1d(64)),
        nn.Linear(64, outputs),
    )


SMALL = {
    "linear": linear,
    "mlp": mlp,
    "deep_mlp": deep_mlp,
    "lenet": lenet,
    "lenet_bn": partial(lenet, regularized=True),
}
# The last layer's name, and the smallest image that the network takes.
TORCHVISION = {
    "resnet18": ("fc", 1),
    "resnet34": ("fc", 1),
    "alexnet": ("classifier.6", 63),
    "densenet121": ("classifier", 29),
}


def build_network(typed: str, shape: Shape, outputs: int, pretrained: bool = False) -> nn.Module:
    known = {name.replace("_", ""): name for name in [*SMALL, *TORCHVISION]}
    name = known.get("".join(filter(str.isalnum, typed.lower())))
    if name is None:
        raise ValueError(f"There is no network {typed!r}. Choose from {', '.join(known.values())}.")
    if name in SMALL:
        if pretrained:
            raise ValueError(f"{name} has no pretrained weights. These have: {', '.join(TORCHVISION)}.")
        return SMALL[name](shape, outputs)
    head, smallest = TORCHVISION[name]
    if shape[0] != 3 or shape[1] < smallest:
        raise ValueError(f"{name} can't take images of {shape}. Set the data's colour=true and size>={smallest}.")
    network = torchvision.models.get_model(name, weights="DEFAULT" if pretrained else None)
    network.set_submodule(head, nn.Linear(network.get_submodule(head).in_features, outputs))
    return network


class Classifier(LightningModule):
    """An image classifier. It logs train_loss, and a loss and an accuracy for each validation and test loader.

    Args:
        shape: Channels, height and width of an image.
        outputs: The number of classes.
        network: linear, mlp, deep_mlp, lenet, lenet_bn, or torchvision's resnet18, resnet34, alexnet or densenet121.
        pretrained: Start a torchvision network from its ImageNet weights.
        optimizer: A callable from parameters to an optimizer.
        warmup: The share of the run over which the rate rises to its full value.
        milestones: Shares of the run at which the rate falls to a tenth.
        cosine: Let the rate fall to zero along a cosine.
        l2: Add half of this times the squared weights to the training loss.
    """

    def __init__(
        self,
        shape: tuple[int, int, int],
        outputs: int,
        network: str = "mlp",
        pretrained: bool = False,
        optimizer: OptimizerCallable = torch.optim.Adam,
        warmup: float = 0.0,
        milestones: list[float] | None = None,
        cosine: bool = False,
        l2: float = 0.0,
    ) -> None:
        super().__init__()
        if not all(0 <= share <= 1 for share in [warmup, *(milestones or [])]):
            raise ValueError(f"`warmup` and `milestones` are shares of the run, from 0 to 1: {warmup}, {milestones}.")
        self.network = build_network(network, shape, outputs, pretrained)
        self.make_optimizer = optimizer
        self.warmup, self.milestones, self.cosine, self.l2 = warmup, milestones, cosine, l2

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).float()  # a loss in half precision is too coarse for random search

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        if self.l2:
            loss = loss + self.l2 / 2 * sum(weight.square().sum() for weight in self.parameters() if weight.ndim > 1)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        loaders = self.trainer.val_dataloaders
        named = isinstance(loaders, dict)
        self._score(list(loaders)[dataloader_idx] if named else "val", batch, numbered=not named)

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score("test", batch, numbered=True)

    def _score(self, name: str, batch: tuple[Tensor, Tensor], numbered: bool) -> None:
        images, labels = batch
        logits = self(images)
        scores = {
            f"{name}_loss": nn.functional.cross_entropy(logits, labels),
            f"{name}_acc": (logits.argmax(1) == labels).float().mean(),
        }
        self.log_dict(scores, sync_dist=True, add_dataloader_idx=numbered)

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(self.parameters())
        if not (self.warmup or self.milestones or self.cosine):
            return optimizer
        steps, parts = int(self.trainer.estimated_stepping_batches), []
        if self.warmup:
            parts.append(lr_scheduler.LinearLR(optimizer, 0.1, total_iters=math.ceil(self.warmup * steps)))
        if self.milestones:
            parts.append(lr_scheduler.MultiStepLR(optimizer, [math.ceil(share * steps) for share in self.milestones]))
        if self.cosine:
            parts.append(lr_scheduler.CosineAnnealingLR(optimizer, steps))
        return [optimizer], [{"scheduler": lr_scheduler.ChainedScheduler(parts), "interval": "step"}]
