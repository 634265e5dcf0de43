"""Clients train a linear head on the features of a pretrained network, and a server averages their heads.

The server trains on 5% of the data before each round, and 10% is kept for validation.
"""

from functools import partial

import lightning.pytorch as pl
import timm
import torch
from datamodules import ImageData, example_parser, trainer_options
from models import Classifier
from torch.utils.data import DataLoader, TensorDataset

from lightning_dopt import Dirichlet, FedAvg

VALIDATION, ON_SERVER = 0.10, 0.05


@torch.no_grad()
def features(backbone: torch.nn.Module, loader: DataLoader, device: str) -> TensorDataset:
    """The backbone is frozen, so each image passes through it once, and not once a round."""
    batches = [(backbone(images.to(device)).cpu(), labels) for images, labels in loader]
    rows, labels = map(torch.cat, zip(*batches, strict=True))
    return TensorDataset(torch.nn.functional.layer_norm(rows, rows.shape[1:]), labels)


def main(argv: list[str] | None = None) -> dict[int, float]:
    parser = example_parser(__doc__, dataset="caltech101")
    parser.add_argument("--backbone", default="resnet18.a1_in1k", help="a timm name, or local-dir:FOLDER")
    parser.add_argument("--size", type=int, default=224, help="the side that images are scaled to")
    parser.add_argument("--clients", type=int, nargs="+", default=[10, 50, 100], help="a run for each")
    parser.add_argument("--rounds", type=int, default=20, help="all clients take part in each")
    parser.add_argument("--local-epochs", type=int, default=1, help="a client's passes over its data in a round")
    parser.add_argument("--alpha", type=float, help="skew the clients' labels by Dirichlet(alpha)")
    parser.add_argument("--l2", type=float, default=1e-3, help="weight of the L2 term")
    args = parser.parse_args(argv)

    data = ImageData(args.dataset, args.root, size=args.size, colour=True, validation=VALIDATION, limit=args.limit)
    data.setup()
    device = "cpu" if args.accelerator == "cpu" else "cuda"
    backbone = timm.create_model(args.backbone, pretrained=True, num_classes=0).eval().to(device)
    train, val = (features(backbone, data.loader(data.parts[name]), device) for name in ("train", "val"))

    accuracies = {}
    for clients in args.clients:
        pl.seed_everything(args.seed, verbose=False)
        shape, optimizer = (train.tensors[0].shape[1], 1, 1), partial(torch.optim.SGD, lr=0.02)
        head = Classifier(shape, data.outputs, "linear", optimizer=optimizer, l2=args.l2)
        strategy = FedAvg(
            workers=clients,
            local_epochs=args.local_epochs,
            partition="iid" if args.alpha is None else Dirichlet(args.alpha),
            server_data=ON_SERVER / (1 - VALIDATION),  # a share of what validation leaves
        )
        trainer = pl.Trainer(strategy=strategy, max_epochs=args.rounds, **trainer_options(args))
        trainer.fit(head, DataLoader(train, batch_size=16, shuffle=True), DataLoader(val, batch_size=512))
        accuracies[clients] = float(trainer.callback_metrics["val_acc"])

    for clients, accuracy in accuracies.items():
        trainer.print(f"{clients:4} clients: {accuracy:.1%} on the validation set after {args.rounds} rounds")
    return accuracies


if __name__ == "__main__":
    main()
