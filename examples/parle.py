"""Parle on a LeNet with BatchNorm and dropout, beside all-reduce and elastic averaging at as many gradient steps."""

from functools import partial

import lightning.pytorch as pl
import torch
from datamodules import ImageData, example_parser, trainer_options
from models import Classifier

from lightning_dopt import AllReduceSGD, BatchNormRecalibration, ElasticAveraging, Parle, TrafficMonitor


def main(argv: list[str] | None = None) -> dict[str, dict[str, float]]:
    parser = example_parser(__doc__, dataset="fashion_mnist")
    parser.add_argument("--workers", type=int, default=3, help="coupled replicas")
    parser.add_argument("--steps", type=int, default=1000, help="gradient steps of each worker")
    parser.add_argument("--period", type=int, default=25, help="steps in one of Parle's rounds")
    parser.add_argument("--own-starts", action="store_true", help="each coupled replica draws its own first weights")
    args = parser.parse_args(argv)

    data = ImageData(args.dataset, args.root, limit=args.limit)
    shared = {"workers": args.workers, "partition": "replicate"}  # every worker sees all the data, in its own order
    strategies = {
        "AllReduceSGD": AllReduceSGD(**shared),
        "ElasticAveraging": ElasticAveraging(same_start=not args.own_starts, **shared),
        "Parle": Parle(period=args.period, same_start=not args.own_starts, **shared),
    }
    results = {}
    for name, strategy in strategies.items():
        pl.seed_everything(args.seed, verbose=False)
        optimizer = partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True)
        model = Classifier(data.shape, data.outputs, "lenet_bn", optimizer=optimizer, cosine=True)
        traffic = TrafficMonitor()
        # A mean of weights has BatchNorm statistics that fit none of them. All-reduce has one set of weights.
        callbacks = [traffic] if name == "AllReduceSGD" else [traffic, BatchNormRecalibration(batches=50)]
        trainer = pl.Trainer(
            strategy=strategy,
            callbacks=callbacks,
            max_steps=args.steps,
            val_check_interval=args.steps,
            check_val_every_n_epoch=None,
            **trainer_options(args),
        )
        trainer.fit(model, data)
        results[name] = {key: float(value) for key, value in trainer.callback_metrics.items()}

    trainer.print(f"\n{'':18}{'accuracy':>9}{'loss':>8}{'exchanges':>11}")
    for name, scores in results.items():
        trainer.print(f"{name:18}{scores['val_acc']:9.1%}{scores['val_loss']:8.3f}{scores['dopt/exchanges']:11.0f}")
    return results


if __name__ == "__main__":
    main()
