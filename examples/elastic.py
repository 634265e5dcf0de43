"""A run that survives the loss of a host: gossip on handwritten digits, going on from its last checkpoint.

Start it with examples/cluster/torchrun.sh or examples/cluster/train.sbatch (see docs/clusters.md), or alone:

    python examples/elastic.py --checkpoints runs/elastic

The number of workers is fixed and the number of processes is not, so every way ends at the same weights.
"""

import argparse
import os
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dopt import DecentralizedSGD


class Digits(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("test_acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Reporter(pl.Callback):
    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        module.print(f"Training from step {trainer.global_step} on {trainer.world_size} processes", flush=True)

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        module.print(f"Stopped at step {trainer.global_step} on {trainer.world_size} processes", flush=True)


def launcher_count(torchrun: str, slurm: str) -> int:
    return int(os.environ.get(torchrun) or os.environ.get(slurm) or 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoints", type=Path, default="runs/elastic", help="a folder that all hosts share")
    parser.add_argument("--workers", type=int, default=6)
    parser.add_argument("--group-size", type=lambda text: text if text == "node" else int(text), default=1)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--timeout", type=float, default=60, help="seconds before a silent peer counts as lost")
    arguments = parser.parse_args()

    pl.seed_everything(0, verbose=False)
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    train_loader = DataLoader(TensorDataset(images[:1497], labels[:1497]), batch_size=16, shuffle=True)
    test_loader = DataLoader(TensorDataset(images[1497:], labels[1497:]), batch_size=300)

    saving = ModelCheckpoint(
        arguments.checkpoints,
        every_n_train_steps=20,
        save_last=True,
        save_on_exception=True,
        enable_version_counter=False,
    )
    trainer = pl.Trainer(
        strategy=DecentralizedSGD(
            "one_peer", workers=arguments.workers, group_size=arguments.group_size, timeout=arguments.timeout
        ),
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        # Read anew at every start, since a restart may have fewer hosts.
        num_nodes=launcher_count("GROUP_WORLD_SIZE", "SLURM_NNODES"),
        devices=launcher_count("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"),
        max_steps=arguments.steps,
        default_root_dir=arguments.checkpoints,
        callbacks=[saving, Reporter()],
        logger=False,
        enable_progress_bar=False,
    )
    model = Digits()
    trainer.fit(model, train_loader, ckpt_path="last")
    trainer.save_checkpoint(arguments.checkpoints / "final.ckpt")
    trainer.test(model, test_loader)


if __name__ == "__main__":
    main()
