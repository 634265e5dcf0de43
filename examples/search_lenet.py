"""Eight workers search for the weights of a half-precision LeNet, with no backward pass."""

from functools import partial

import lightning.pytorch as pl
import torch
from datamodules import ImageData, example_parser, trainer_options
from models import Classifier

from lightning_dopt import RandomSearch, SearchMonitor


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = example_parser(__doc__, dataset="fashion_mnist")
    parser.add_argument("--workers", type=int, default=8, help="each tries one direction a step")
    parser.add_argument("--steps", type=int, default=1000, help="updates")
    parser.add_argument("--precision", choices=["bf16-true", "16-true", "32-true"], default="bf16-true", help="of all")
    parser.add_argument("--lr", type=float, default=0.003, help="Adam's rate")
    parser.add_argument("--sigma", type=float, default=0.01, help="size of a perturbation; above the weights' rounding")
    parser.add_argument("--prioritize", type=float, help="each epoch draws this share of the batches, by their loss")
    parser.add_argument("--keep-best", action="store_true", help="end each epoch on the last weights that improved")
    args = parser.parse_args(argv)

    pl.seed_everything(args.seed, verbose=False)
    data = ImageData(args.dataset, args.root, limit=args.limit)
    optimizer = partial(torch.optim.Adam, lr=args.lr, eps=1e-4)  # the default eps is zero in fp16
    model = Classifier(data.shape, data.outputs, "lenet", optimizer=optimizer, cosine=True)
    trainer = pl.Trainer(
        strategy=RandomSearch(
            workers=args.workers, sigma=args.sigma, prioritize=args.prioritize, keep_best=args.keep_best
        ),
        callbacks=[SearchMonitor()],
        precision=args.precision,
        max_steps=args.steps,
        limit_val_batches=0,
        **trainer_options(args),
    )
    trainer.fit(model, data)
    results = {key: float(value) for key, value in trainer.callback_metrics.items()}
    results |= trainer.test(model, data, verbose=False)[0]
    trainer.print(f"Test accuracy after {results['dopt/forward_passes']:.0f} forward passes: {results['test_acc']:.1%}")
    return results


if __name__ == "__main__":
    main()
