"""Learn pixel-permuted tasks one after another: plain training, A-GEM and GEM side by side.

The whole sequence is one `fit`, whose data module changes its loader after each epoch.
"""

from functools import partial

import lightning.pytorch as pl
import torch
from datamodules import PermutedTasks, example_parser, trainer_options
from models import Classifier

from lightning_dopt import AGEM, GEM, AllReduceSGD, ContinualMonitor, EpisodicMemory


def main(argv: list[str] | None = None) -> dict[str, ContinualMonitor]:
    parser = example_parser(__doc__, dataset="fashion_mnist")
    parser.add_argument("--tasks", type=int, default=5, help="permutations")
    parser.add_argument("--per-task", type=int, default=10_000, help="training samples in a task")
    parser.add_argument("--memory", type=int, default=256, help="samples remembered of each task")
    parser.add_argument("--workers", type=int, help="if not given, one per device")
    parser.add_argument("--plot", metavar="FILE", help="draw the three score matrices")
    args = parser.parse_args(argv)

    data = PermutedTasks(
        args.tasks,
        args.per_task,
        dataset=args.dataset,
        root=args.root,
        limit=args.limit,
        batch_size=10,
        normalize=False,
    )
    memory = partial(EpisodicMemory, per_task=args.memory, batch_size=args.memory)
    strategies = {
        "plain": AllReduceSGD(workers=args.workers),
        "A-GEM": AGEM(memory=memory(), epochs_per_task=1, workers=args.workers),
        "GEM": GEM(memory=memory(), epochs_per_task=1, workers=args.workers),
    }
    monitors = {name: ContinualMonitor("val_acc", epochs_per_task=1) for name in strategies}
    for name, strategy in strategies.items():
        pl.seed_everything(args.seed, verbose=False)
        model = Classifier(data.shape, data.outputs, "deep_mlp", optimizer=partial(torch.optim.SGD, lr=0.03))
        trainer = pl.Trainer(
            strategy=strategy,
            callbacks=[monitors[name]],
            max_epochs=args.tasks,
            reload_dataloaders_every_n_epochs=1,
            **trainer_options(args),
        )
        trainer.fit(model, data)

    if trainer.is_global_zero:
        report(monitors, args.plot)
    return monitors


def report(monitors: dict[str, ContinualMonitor], picture: str | None) -> None:
    """Print each run's scores in points, and draw its matrix if a file is named."""
    columns = ["acc", "bwt", "fwt", "forgetting"]
    print(f"\n{'':8}" + "".join(f"{column:>12}" for column in columns))
    for name, monitor in monitors.items():
        scores = (monitor.summary.get(f"dopt/{column}", float("nan")) for column in columns)
        print(f"{name:8}" + "".join(f"{100 * score:12.1f}" for score in scores))
    if picture:
        from matplotlib.figure import Figure

        from lightning_dopt.plotting import plot_task_scores

        figure = Figure(figsize=(4 * len(monitors), 3.6), layout="constrained")
        for ax, (name, monitor) in zip(figure.subplots(1, len(monitors)), monitors.items(), strict=True):
            plot_task_scores(monitor.scores, limits=(0, 1), ax=ax).set_title(name)
        figure.savefig(picture)


if __name__ == "__main__":
    main()
