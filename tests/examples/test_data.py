import pytest
import torch
from datamodules import ImageData
from torchvision import datasets

from tests.examples import files


def loaded(dataset, root, **options):
    data = ImageData(dataset, str(root), normalize=False, download=False, **options)
    data.setup()
    return data


def assert_labels_match_images(data, train, test):
    for loader, count in ((data.train_dataloader(), train), (data.test_dataloader(), test)):
        images, labels = map(torch.cat, zip(*loader, strict=True))
        assert images.shape == (count, *data.shape)
        torch.testing.assert_close(images[:, 0].mean((1, 2)) * 255, files.shade(labels).float(), atol=1.5, rtol=0)


@pytest.mark.parametrize(
    ("dataset", "folder", "suffix"),
    [("MNIST", "MNIST/raw", ""), ("Fashion-MNIST", "FashionMNIST/raw", ""), ("fashion_mnist", ".", ".gz")],
)
def test_idx_files_are_read_from_the_given_folder(tmp_path, dataset, folder, suffix):
    files.idx(tmp_path / folder, suffix)
    assert_labels_match_images(loaded(dataset, tmp_path), 30, 10)


def test_a_missing_set_is_left_to_torchvision_to_download(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.MNIST, "download", lambda self: files.idx(tmp_path / "MNIST/raw", ""))
    data = ImageData("mnist", str(tmp_path), normalize=False)
    data.prepare_data()
    assert_labels_match_images(data, 30, 10)


def test_debians_fashion_mnist_comes_out_normalised(fashion_mnist):
    data = ImageData("fashion_mnist", download=False, limit=5000)
    data.setup()
    images = data.parts["train"].pixels
    assert (images.mean().item(), images.std().item()) == pytest.approx((0, 1), abs=0.02)


@pytest.mark.parametrize(("name", "kind", "train"), [("CIFAR-10", "CIFAR10", 50), ("cifar100", "CIFAR100", 10)])
def test_cifar_keeps_its_colour_planes(tmp_path, monkeypatch, name, kind, train):
    files.cifar(tmp_path, getattr(datasets, kind), monkeypatch)
    data = loaded(name, tmp_path)
    assert_labels_match_images(data, train, 10)
    assert data.parts["train"][0][0][2].max() == 0


@pytest.mark.parametrize("dataset", ["caltech101", "Caltech-256"])
def test_caltech_images_of_any_size_and_mode_come_out_alike(tmp_path, dataset):
    files.caltech(tmp_path)
    assert_labels_match_images(loaded(dataset, tmp_path, size=16, validation=0.25), 9, 3)


def test_celeba_gives_each_face_its_attributes(tmp_path, monkeypatch):
    files.celeba(tmp_path, monkeypatch)
    data = loaded("CelebA", tmp_path)
    assert (len(data.parts["train"]), len(data.parts["test"])) == (24, 4)
    image, attributes = data.parts["test"][1]
    assert image.mean() * 255 == pytest.approx(files.shade(7), abs=1.5)
    assert attributes.tolist() == [0] * 28 + [1] * 12


def test_a_folder_per_class_is_split_for_the_test(tmp_path):
    files.class_folders(tmp_path)
    data = loaded("folder", tmp_path, size=8)
    assert data.outputs == 3
    assert_labels_match_images(data, 12, 3)


def test_a_validation_folder_that_lacks_a_class_keeps_the_training_labels(tmp_path):
    files.class_folders(tmp_path / "train")
    files.class_folders(tmp_path / "val", labels=[2])
    assert_labels_match_images(loaded("folder", tmp_path, size=8), 15, 5)


def test_tiny_imagenet_takes_validation_labels_from_its_listing(tmp_path):
    files.tiny_imagenet(tmp_path)
    assert_labels_match_images(loaded("folder", tmp_path), 15, 3)


def test_validation_is_withheld_from_training_and_the_probe_is_not(tmp_path):
    data = loaded("digits", tmp_path, validation=0.1, probe=20)
    images = {name: {image.numpy().tobytes() for image in part.pixels} for name, part in data.parts.items()}
    assert sum(len(images[name]) for name in ("train", "val", "test")) == 1797
    assert len(images["train"] | images["val"] | images["test"]) == 1797
    assert len(images["probe"] & images["train"]) == 20


def test_only_training_images_are_augmented(tmp_path):
    data = loaded("digits", tmp_path, size=16, colour=True, augment=True, probe=4)
    varies = {name: any(not torch.equal(p[0][0], p[0][0]) for _ in range(9)) for name, p in data.parts.items()}
    assert varies == {"train": True, "val": False, "test": False, "probe": False}


def test_an_unknown_set_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"'cifar'.*cifar10, cifar100"):
        ImageData("cifar")
