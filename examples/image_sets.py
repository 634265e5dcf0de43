"""Readers for the image sets that the examples use. Each gives a training and a test part, as bytes."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import datasets
from torchvision.transforms.functional import pil_to_tensor

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@dataclass(eq=False)
class Images(Dataset):
    """Images with their targets. ``pixels`` is a tensor of all of them, or a torchvision set to decode them from."""

    pixels: Tensor | datasets.VisionDataset
    targets: Tensor
    rows: Tensor | None = None
    transform: Callable[[Tensor], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if isinstance(self.pixels, Tensor):
            image = self.pixels[index]
        else:
            image = pil_to_tensor(self.pixels[index if self.rows is None else int(self.rows[index])][0].convert("RGB"))
        return self.transform(image) if self.transform else image, self.targets[index]

    def take(self, indices: Tensor) -> "Images":
        if isinstance(self.pixels, Tensor):
            return replace(self, pixels=self.pixels[indices], targets=self.targets[indices])
        return replace(self, rows=indices if self.rows is None else self.rows[indices], targets=self.targets[indices])

    def shuffled(self, seed: int = 0) -> Tensor:
        """The indices, in a random order that is the same on every process."""
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))

    def split(self, fraction: float) -> tuple["Images", "Images"]:
        """The rest, and a random ``fraction``."""
        order, count = self.shuffled(), max(1, round(fraction * len(self)))
        return self.take(order[count:]), self.take(order[:count])


def _digits(root: Path, download: bool) -> tuple[Images, Images]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = torch.from_numpy(digits.images * 255 / 16).round().byte().unsqueeze(1)
    return Images(pixels, torch.from_numpy(digits.target).long()).split(0.2)


def _idx_file(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


def _idx(folder: Path, name: str) -> Tensor:
    path = _idx_file(folder, name)
    if path is None:
        raise FileNotFoundError(f"{folder} has neither {name} nor {name}.gz.")
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape))


def _mnist(kind: type[datasets.MNIST], root: Path, download: bool) -> tuple[Images, Images]:
    downloads = root / kind.__name__ / "raw"
    folders = [root, downloads, *([DEBIAN_FASHION_MNIST] if kind is datasets.FashionMNIST else [])]
    folder = next((folder for folder in folders if _idx_file(folder, "train-images-idx3-ubyte")), None)
    if folder is None:
        kind(root, download=download)
        folder = downloads
    train, test = (
        Images(_idx(folder, f"{part}-images-idx3-ubyte").unsqueeze(1), _idx(folder, f"{part}-labels-idx1-ubyte").long())
        for part in ("train", "t10k")
    )
    return train, test


def _cifar(kind: type[datasets.CIFAR10], root: Path, download: bool) -> tuple[Images, Images]:
    parts = (kind(root, train=train, download=download) for train in (True, False))
    train, test = (Images(torch.from_numpy(p.data).permute(0, 3, 1, 2), torch.tensor(p.targets)) for p in parts)
    return train, test


def _caltech(kind: type[datasets.VisionDataset], root: Path, download: bool) -> tuple[Images, Images]:
    whole = kind(root, download=download)
    return Images(whole, torch.tensor(whole.y)).split(0.2)


def _celeba(root: Path, download: bool) -> tuple[Images, Images]:
    train, test = (datasets.CelebA(root, split=split, download=download) for split in ("train", "test"))
    return Images(train, train.attr), Images(test, test.attr)


def _folder(root: Path, download: bool) -> tuple[Images, Images]:
    """A folder per class, or train/ and val/ (or test/) that each have one. Tiny ImageNet lists val/ in a file."""
    whole = datasets.ImageFolder(_class_folders(root))
    train = Images(whole, torch.tensor(whole.targets))
    held_out = next((root / name for name in ("val", "test") if (root / name).is_dir()), None)
    if held_out is None or _class_folders(root) == root:
        return train.split(0.2)
    test = datasets.ImageFolder(held_out)
    names = [test.classes[target] for target in test.targets]
    if (listing := held_out / "val_annotations.txt").is_file():
        listed = dict(line.split()[:2] for line in listing.read_text().splitlines() if line.strip())
        names = [listed[Path(file).name] for file, _ in test.samples]
    if unknown := set(names) - set(whole.classes):
        raise ValueError(f"{held_out} has classes that {whole.root} lacks: {', '.join(sorted(unknown))}.")
    return train, Images(test, torch.tensor([whole.class_to_idx[name] for name in names]))


def _class_folders(root: Path) -> Path:
    return root / "train" if (root / "train").is_dir() else root


def count_classes(root: Path) -> int:
    return len(datasets.folder.find_classes(_class_folders(root))[0])


@dataclass(frozen=True)
class ImageSet:
    """What is known of a set before it is read. Grey sets have their own mean and deviation."""

    read: Callable[[Path, bool], tuple[Images, Images]]
    size: int
    outputs: int | None
    grey: tuple[float, float] | None = None


IMAGE_SETS = {
    "digits": ImageSet(_digits, 8, 10, grey=(0.305, 0.376)),
    "mnist": ImageSet(partial(_mnist, datasets.MNIST), 28, 10, grey=(0.131, 0.308)),
    "fashion_mnist": ImageSet(partial(_mnist, datasets.FashionMNIST), 28, 10, grey=(0.286, 0.353)),
    "cifar10": ImageSet(partial(_cifar, datasets.CIFAR10), 32, 10),
    "cifar100": ImageSet(partial(_cifar, datasets.CIFAR100), 32, 100),
    "caltech101": ImageSet(partial(_caltech, datasets.Caltech101), 224, 101),
    "caltech256": ImageSet(partial(_caltech, datasets.Caltech256), 224, 257),
    "celeba": ImageSet(_celeba, 64, 40),
    "folder": ImageSet(_folder, 64, None),
}


def set_name(typed: str) -> str:
    """The key in ``IMAGE_SETS`` for a name as people write it, such as CIFAR-10."""
    for name in IMAGE_SETS:
        if name.replace("_", "") == "".join(filter(str.isalnum, typed.lower())):
            return name
    raise ValueError(f"There is no data set {typed!r}. Choose from {', '.join(IMAGE_SETS)}.")
