"""Small data sets in the real ones' formats. An image of class c is all of the shade `shade(c)`."""

import gzip
import hashlib
import pickle
import struct

import numpy as np
from PIL import Image
from torchvision import datasets


def shade(label):
    return 20 + 20 * label


def picture(path, label, mode="RGB", size=(40, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, shade(label)).convert(mode).save(path, "PNG" if path.suffix == ".png" else "JPEG")


def checksum(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def idx(folder, suffix):
    folder.mkdir(parents=True, exist_ok=True)
    pack = gzip.compress if suffix else bytes
    for part, count in (("train", 30), ("t10k", 10)):
        labels = [index % 10 for index in range(count)]
        images = struct.pack(">4I", 2051, count, 28, 28) + b"".join(bytes([shade(c)]) * 784 for c in labels)
        (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(images))
        (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(
            pack(struct.pack(">2I", 2049, count) + bytes(labels))
        )


def cifar(root, kind, monkeypatch):
    """Ten images a file, whose blue plane is black. torchvision is told the checksums of these files."""
    folder = root / kind.base_folder
    folder.mkdir(parents=True)
    rows = np.array([[shade(label)] * 2048 + [0] * 1024 for label in range(10)], np.uint8)
    batch = {"data": rows, "fine_labels" if kind is datasets.CIFAR100 else "labels": list(range(10))}
    for listing in ("train_list", "test_list"):
        names = [name for name, _ in getattr(kind, listing)]
        for name in names:
            (folder / name).write_bytes(pickle.dumps(batch))
        monkeypatch.setattr(kind, listing, [[name, checksum(folder / name)] for name in names])
    meta = folder / kind.meta["filename"]
    meta.write_bytes(pickle.dumps({kind.meta["key"]: list("abcdefghij")}))
    monkeypatch.setattr(kind, "meta", kind.meta | {"md5": checksum(meta)})


def caltech(root):
    """Both sets, with three classes of five. As in the real ones, some images are grey and their sizes differ."""
    small, large = root / "caltech101/101_ObjectCategories", root / "caltech256/256_ObjectCategories"
    picture(small / "BACKGROUND_Google/image_0001.jpg", 9)
    for label, name in enumerate(["ant", "bear", "camera"]):
        for number in range(1, 6):
            looks = {"mode": "L" if number == 2 else "RGB", "size": (30 + number, 40 - number)}
            picture(small / name / f"image_{number:04}.jpg", label, **looks)
            picture(large / f"{label + 1:03}.{name}" / f"{label + 1:03}_{number:04}.jpg", label, **looks)


def celeba(root, monkeypatch):
    """24 faces for training, 2 for validation and 4 for the test. One of shade c has the attributes from 4c on."""
    folder, names = root / "celeba", [f"{number:06}.jpg" for number in range(1, 31)]
    for index, name in enumerate(names):
        picture(folder / "img_align_celeba" / name, index % 10, size=(178, 218))
    attributes = " ".join(f"Attribute_{a}" for a in range(40))
    tables = {
        "list_eval_partition.txt": ("", lambda i: [(i >= 24) + (i >= 26)]),
        "identity_CelebA.txt": ("", lambda i: [i]),
        "list_attr_celeba.txt": (f"30\n{attributes} \n", lambda i: [1 if a >= i % 10 * 4 else -1 for a in range(40)]),
        "list_bbox_celeba.txt": ("30\nimage_id x_1 y_1 width height\n", lambda i: [1, 1, 9, 9]),
        "list_landmarks_align_celeba.txt": ("30\nlefteye_x lefteye_y\n", lambda i: [5, 5]),
    }
    for table, (header, values) in tables.items():
        lines = [" ".join([name, *(f"{value:2}" for value in values(i))]) for i, name in enumerate(names)]
        (folder / table).write_text(header + "\n".join(lines) + "\n")
    monkeypatch.setattr(datasets.CelebA, "file_list", [("", checksum(folder / table), table) for table in tables])


def class_folders(root, labels=(0, 1, 2), each=5):
    for label in labels:
        for number in range(each):
            picture(root / f"class_{label}" / f"{number}.png", label)


def tiny_imagenet(root):
    lines = []
    for label in range(3):
        for number in range(5):
            picture(root / f"train/n0{label}/images/n0{label}_{number}.JPEG", label)
        (root / f"train/n0{label}/n0{label}_boxes.txt").write_text("")
        picture(root / f"val/images/val_{2 - label}.JPEG", label)
        lines.append(f"val_{2 - label}.JPEG\tn0{label}\t0\t0\t9\t9\n")
    (root / "val/val_annotations.txt").write_text("".join(lines))
    picture(root / "test/images/test_0.JPEG", 0)
