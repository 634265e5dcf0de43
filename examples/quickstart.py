"""Train a plain LightningModule with 16 workers that gossip on a ring. By default it needs no download."""

import math

import lightning.pytorch as pl
import torch
from datamodules import ImageData, example_parser, trainer_options
from torch import Tensor, nn

from lightning_dopt import DecentralizedSGD


class Net(pl.LightningModule):
    """Nothing in here knows about workers."""

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, classes))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.log("test_acc", (self.layers(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(self.trainer.estimated_stepping_batches))
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def main(argv: list[str] | None = None) -> float:
    parser = example_parser(__doc__, dataset="digits")
    parser.add_argument("--topology", default="ring", help="ring, torus, exponential, one_peer, ...")
    parser.add_argument("--workers", type=int, default=16, help="any number from --devices up")
    parser.add_argument("--epochs", type=int, help="if not given, 50 for digits and 3 for larger sets")
    parser.add_argument("--vectorize", action="store_true", help="run the workers of a process as one step")
    args = parser.parse_args(argv)

    pl.seed_everything(args.seed, verbose=False)
    data = ImageData(args.dataset, args.root, limit=args.limit)
    model = Net(math.prod(data.shape), data.outputs)
    trainer = pl.Trainer(
        strategy=DecentralizedSGD(topology=args.topology, workers=args.workers, vectorize=args.vectorize),
        max_epochs=args.epochs or (50 if args.dataset == "digits" else 3),
        limit_val_batches=0,
        **trainer_options(args),
    )
    data.setup()
    trainer.fit(model, data.train_dataloader())

    # The module now holds the consensus: the mean of the workers' weights.
    accuracy = trainer.test(model, data.test_dataloader(), verbose=False)[0]["test_acc"]
    trainer.print(f"Test accuracy of the consensus of {args.workers} workers: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
