from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torchvision
from datamodules import ImageData
from models import Classifier, build_network

from tests.support.training import quiet_trainer


@pytest.mark.parametrize(("name", "side"), [("ResNet-18", 8), ("alexnet", 63), ("densenet121", 29)])
def test_torchvision_networks_get_a_head_for_the_data(name, side):
    with torch.device("meta"):
        assert build_network(name, (3, side, side), 7)(torch.zeros(2, 3, side, side)).shape == (2, 7)


def test_a_pretrained_network_starts_from_torchvisions_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights = torchvision.models.resnet18().state_dict()
    file = tmp_path / "hub/checkpoints" / torchvision.models.ResNet18_Weights.DEFAULT.url.rpartition("/")[2]
    file.parent.mkdir(parents=True)
    torch.save(weights, file)
    assert torch.equal(build_network("resnet18", (3, 32, 32), 7, pretrained=True).conv1.weight, weights["conv1.weight"])


def test_images_too_small_for_the_network_are_refused_with_the_size_it_needs():
    with pytest.raises(ValueError, match="size>=63"):
        build_network("alexnet", (3, 32, 32), 10)


def test_the_rate_warms_up_and_then_falls_at_the_milestones():
    rates = []
    note = pl.callbacks.LambdaCallback(on_before_optimizer_step=lambda _, __, o: rates.append(o.param_groups[0]["lr"]))
    model = Classifier((1, 8, 8), 10, optimizer=partial(torch.optim.SGD, lr=0.1), warmup=0.25, milestones=[0.5, 0.75])
    quiet_trainer(max_steps=8, callbacks=[note]).fit(model, ImageData())
    assert rates == pytest.approx([0.01, 0.055, 0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
