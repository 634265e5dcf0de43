"""Compare five strategies by accuracy against steps, bytes and time, as 16 hosts on slow links would see them.

It runs on one CPU in about a minute, needs no download, prints a table and writes one figure.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
from datamodules import ImageData
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure
from models import Classifier
from torch.utils.data import DataLoader, TensorDataset

from lightning_dopt import AllReduceSGD, DecentralizedSGD, Dirichlet, LocalSGD, TrafficMonitor, plotting

STRATEGIES = {
    "all-reduce": AllReduceSGD,
    "ring": partial(DecentralizedSGD, "ring"),
    "one_peer in int8": partial(DecentralizedSGD, "one_peer", compression="int8"),
    "local SGD in int4": partial(LocalSGD, period=10, delay=4, compression="int4"),
    "no mixing": partial(DecentralizedSGD, "none"),
}


def train(name: str, seed: int, data: ImageData, folder: str, args: argparse.Namespace) -> list:
    """Returns the run's records: the logger has its accuracy, and the monitor its bytes and seconds."""
    pl.seed_everything(seed, verbose=False)
    model = Classifier(data.shape, data.outputs, optimizer=partial(torch.optim.SGD, lr=0.05, momentum=0.9))
    strategy = STRATEGIES[name](workers=args.workers, partition=Dirichlet(1.0, min_size=16), vectorize=True)
    logger = CSVLogger(folder, name, seed)
    traffic = TrafficMonitor(mbit=args.mbit, latency=args.latency, step_seconds=args.step_seconds)
    trainer = pl.Trainer(
        strategy=strategy,
        logger=logger,
        callbacks=[traffic],
        max_steps=args.steps,
        val_check_interval=10,
        check_val_every_n_epoch=None,
        log_every_n_steps=5,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    samples = TensorDataset(data.parts["train"].pixels, data.parts["train"].targets)
    trainer.fit(model, DataLoader(samples, batch_size=16, shuffle=True, drop_last=True), data.val_dataloader())
    return [logger, traffic]


def print_table(rows: list[dict]) -> None:
    costs = {"steps": ",.0f", "samples": ",.0f", "bytes": ",.0f", "simulated_seconds": ".1f"}
    print(f"{'':20}{'accuracy':24}to the target: {', '.join(costs)}")
    for row in rows:
        cells = "".join(f"{'-' if row[name] is None else format(row[name], form):>12}" for name, form in costs.items())
        print(f"{row['run']:20}{row['mean']:.1%} ({row['min']:.1%} to {row['max']:.1%}){cells}")


def main(argv: list[str] | None = None) -> Figure:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--workers", type=int, default=16, help="simulated hosts")
    parser.add_argument("--steps", type=int, default=150, help="of each run, at least 10")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each strategy")
    parser.add_argument("--mbit", type=float, default=10, help="the rate of a host's link")
    parser.add_argument("--latency", type=float, default=0.001, help="of a message, in seconds")
    parser.add_argument("--step-seconds", type=float, default=0.02, help="the time that a host computes in a step")
    parser.add_argument("--target", type=float, default=0.9, help="the accuracy whose cost the table shows")
    parser.add_argument("--out", type=Path, default="compare.png", help="where the figure goes")
    args = parser.parse_args(argv)
    if args.steps < 10 or args.seeds < 1:
        parser.error("--steps must be at least 10, and --seeds at least 1")

    data = ImageData("digits")
    data.setup()
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True)
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: [train(name, seed, data, folder, args) for seed in range(args.seeds)] for name in STRATEGIES}
        print_table(plotting.results_table(runs, "val_acc", args.target))
        for ax, by in zip(axes, ("step", "bytes_per_worker", "simulated_seconds"), strict=True):
            # Without mixing nothing is sent, which a logarithmic axis can't show.
            shown = {name: seeds for name, seeds in runs.items() if (name, by) != ("no mixing", "bytes_per_worker")}
            plotting.plot_runs(shown, "val_acc", by=by, ax=ax)
            ax.set(ylim=(0.7, 1.0), ylabel="accuracy on digits" if by == "step" else None)
    for ax in axes[1:]:
        ax.set_xscale("log")
        ax.get_legend().remove()
    axes[2].set_xlabel(f"simulated seconds at {args.mbit:g} Mbit/s")
    figure.savefig(args.out, dpi=110)
    print(f"Wrote {args.out}")
    return figure


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    main()
