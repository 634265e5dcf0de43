"""The examples' data modules. They are ordinary ones: nothing here knows about workers."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from image_sets import IMAGE_SETS, Images, count_classes, set_name
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImageData(LightningDataModule):
    """An image set, split into training, validation and test parts.

    Args:
        dataset: digits, mnist, fashion_mnist, cifar10, cifar100, caltech101, caltech256, celeba or folder.
        root: Where the set is, or is downloaded to.
        batch_size: Samples per worker and step.
        size: The side that images are scaled and cropped to. By default the set's own.
        colour: Give grey images three channels, as pretrained networks need.
        normalize: Scale to a mean of 0 and a deviation of 1, rather than to [0, 1].
        augment: Shift and flip training images at random.
        validation: The share of the training part to validate on. With 0, validation uses the test part.
        probe: Also score this many training images at each validation.
        limit: Use at most this many images of the training part, and of the test part.
        num_workers: Loader processes.
        download: Download the set if it is missing.
        drop_last: Leave out a worker's last, smaller batch. BatchNorm can't take one of a single sample.
    """

    def __init__(
        self,
        dataset: str = "digits",
        root: str = "data",
        batch_size: int = 32,
        size: int | None = None,
        colour: bool = False,
        normalize: bool = True,
        augment: bool = False,
        validation: float = 0.0,
        probe: int = 0,
        limit: int | None = None,
        num_workers: int = 0,
        download: bool = True,
        drop_last: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= validation < 1:
            raise ValueError(f"`validation` is a share of the training part, from 0 to below 1, not {validation}.")
        if limit is not None and limit < 1:
            raise ValueError(f"`limit` must be at least 1, not {limit}.")
        self.source, self.root = IMAGE_SETS[set_name(dataset)], Path(root).expanduser()
        self.batch_size, self.num_workers, self.download = batch_size, num_workers, download
        self.normalize, self.augment, self.drop_last = normalize, augment, drop_last
        self.validation, self.probe, self.limit = validation, probe, limit
        side = size or self.source.size
        self.shape = (1 if self.source.grey and not colour else 3, side, side)
        self.outputs = self.source.outputs or count_classes(self.root)
        self.parts: dict[str, Images] = {}

    def prepare_data(self) -> None:
        self.setup()

    def setup(self, stage: str | None = None) -> None:
        if self.parts:
            return
        train, test = self.source.read(self.root, self.download)
        if self.limit:
            train, test = (part.take(part.shuffled()[: self.limit]) for part in (train, test))
        test = self._prepared(test)
        train, val = train.split(self.validation) if self.validation else (train, None)
        self.parts = {
            "train": self._prepared(train, self.augment),
            "val": test if val is None else self._prepared(val),
            "test": test,
        }
        if self.probe:
            self.parts["probe"] = self._prepared(train.take(train.shuffled()[: self.probe]))

    def _prepared(self, images: Images, augment: bool = False) -> Images:
        channels, side, _ = self.shape
        in_memory = isinstance(images.pixels, Tensor) and images.pixels.shape[1:] == self.shape
        steps = [] if in_memory else [v2.Resize(side), v2.CenterCrop(side), *([v2.RGB()] if channels == 3 else [])]
        if augment:
            steps += [v2.RandomCrop(side, padding=side // 8), v2.RandomHorizontalFlip()]
        steps.append(v2.ToDtype(torch.float32, scale=True))
        if self.normalize:
            steps.append(v2.Normalize(*(IMAGENET if channels == 3 else ([value] for value in self.source.grey))))
        transform = v2.Compose(steps)
        if in_memory and not augment:  # once for the whole set is many times faster than once for each sample
            return replace(images, pixels=transform(images.pixels))
        return replace(images, transform=transform)

    def loader(self, samples: Dataset, train: bool = False) -> DataLoader:
        size = self.batch_size if train else max(self.batch_size, 2**18 // self.shape[-1] ** 2)
        return DataLoader(
            samples, size, shuffle=train, num_workers=self.num_workers, drop_last=train and self.drop_last
        )

    def train_dataloader(self) -> DataLoader:
        return self.loader(self.parts["train"], train=True)

    def val_dataloader(self) -> Any:
        return {name: self.loader(self.parts[name]) for name in ("val", "probe") if name in self.parts}

    def test_dataloader(self) -> Any:
        return self.loader(self.parts["test"])


class PermutedTasks(ImageData):
    """A sequence of tasks, each with the pixels in an order of its own. Every task has a validation loader.

    The Trainer needs ``reload_dataloaders_every_n_epochs=1``.

    Args:
        tasks: How many there are.
        per_task: Training samples in each.
        epochs_per_task: Epochs until the training loader moves on to the next task.
    """

    def __init__(self, tasks: int = 5, per_task: int = 10_000, epochs_per_task: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tasks, self.per_task, self.epochs_per_task = tasks, per_task, epochs_per_task

    def _task(self, images: Images, task: int) -> Images:
        order = torch.randperm(self.shape[-1] ** 2, generator=torch.Generator().manual_seed(task))
        permute = partial(_permuted, order=order)
        if images.transform is None:
            return replace(images, pixels=permute(images.pixels))
        return replace(images, transform=v2.Compose([images.transform, permute]))

    @property
    def task(self) -> int:
        return min(self.trainer.current_epoch // self.epochs_per_task, self.tasks - 1)

    def train_dataloader(self) -> DataLoader:
        task, train = self.task, self.parts["train"]
        return self.loader(self._task(train.take(train.shuffled(task)[: self.per_task]), task), train=True)

    def val_dataloader(self) -> list[DataLoader]:
        return [self.loader(self._task(self.parts["val"], task)) for task in range(self.tasks)]

    def test_dataloader(self) -> list[DataLoader]:
        return [self.loader(self._task(self.parts["test"], task)) for task in range(self.tasks)]


class SplitTasks(PermutedTasks):
    """A sequence of tasks, each with some of the classes. The model has one head, and is not told the task."""

    def _task(self, images: Images, task: int) -> Images:
        return images.take((images.targets * self.tasks // self.outputs == task).nonzero().squeeze(1))

    def train_dataloader(self) -> DataLoader:
        train = self._task(self.parts["train"], self.task)
        return self.loader(train.take(train.shuffled()[: self.per_task]), train=True)


def _permuted(images: Tensor, order: Tensor) -> Tensor:
    return images.flatten(-2)[..., order].reshape(images.shape)


def example_parser(description: str | None, dataset: str, choices: list[str] | None = None) -> argparse.ArgumentParser:
    """The flags that the image examples have in common."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    choices = choices or [name for name in IMAGE_SETS if name != "celeba"]
    parser.add_argument("--dataset", type=set_name, choices=choices, default=dataset, help="the image set")
    parser.add_argument("--root", default="data", help="where the set is, or is downloaded to")
    parser.add_argument("--limit", type=int, help="use at most this many training images, and test images")
    parser.add_argument("--devices", type=int, default=1, help="processes to spread the workers over")
    parser.add_argument("--accelerator", default="cpu", help="cpu or gpu")
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the data order and the algorithm")
    return parser


def trainer_options(args: argparse.Namespace) -> dict[str, Any]:
    """Trainer arguments for a run that writes no files."""
    return {
        "accelerator": args.accelerator,
        "devices": args.devices,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
