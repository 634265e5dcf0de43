"""A module whose bytes can be counted by hand."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH, DEPTH = 384, 4
MODEL_BYTES = 4 * DEPTH * WIDTH * (WIDTH + 1)


class Wide(pl.LightningModule):
    """Large enough for its weights to outweigh all else. With its momentum and gradients it takes three models."""

    def __init__(self, optimizer=lambda weights: torch.optim.SGD(weights, lr=0.01, momentum=0.9)):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)), nn.BatchNorm1d(WIDTH))
        self.make_optimizer = optimizer

    def training_step(self, batch, batch_idx):
        loss = self.net(batch[0]).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.net(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer([weight for weight in self.parameters() if weight.requires_grad])


def rows(count):
    return DataLoader(TensorDataset(torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(0))), 2)
