"""What a validation and a save cost DiLoCo on two hosts: bytes on the link and peak memory, in copies of the model."""

import argparse
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import report
from benchmarks.chaos import run
from benchmarks.hosts import Host, hosts, missing_requirement
from lightning_dopt import DiLoCo

PERIOD = 4
diloco = partial(DiLoCo, period=PERIOD)
CASES: dict[str, tuple[Callable[[], Any], int]] = {
    "Stock DDP": (DDPStrategy, PERIOD + 1),
    "DiLoCo, between exchanges": (diloco, PERIOD + 1),
    "DiLoCo, just after an exchange": (diloco, 2 * PERIOD),
    '`checkpoints="local"`, between exchanges': (partial(diloco, checkpoints="local"), PERIOD + 1),
    'The same with `evaluate="global"`': (partial(diloco, checkpoints="local", evaluate="global"), PERIOD + 1),
}


class Model(pl.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(16)))

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self.net(batch).square().mean()

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.net(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def _status(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


class Meter(pl.Callback):
    """From the end of step ``last`` to the start of the next."""

    def __init__(self, host: Host, last: int, path: str | None) -> None:
        self.host, self.last, self.path, self.own = host, last, path, _status("RssAnon")
        self.figures: dict[str, float] = {}

    def _peak(self) -> int:
        peak = _status("VmHWM") - _status("RssFile") - self.own
        Path("/proc/self/clear_refs").write_text("5")
        return peak

    def _sent(self, trainer: pl.Trainer) -> int:
        trainer.strategy.barrier()
        return self.host.bytes_sent()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == 1:
            self._peak()
        if trainer.global_step == self.last:
            self.figures = {"training": self._peak(), "sent": -self._sent(trainer)}
            if self.path:
                trainer.save_checkpoint(self.path)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == self.last:
            self.figures |= {"peak": self._peak(), "sent": self.figures["sent"] + self._sent(trainer)}


def measure(case: str, validates: bool, saves: bool, width: int) -> list[dict[str, float]]:
    """Each host's figures."""
    strategy, last = CASES[case]

    def on_host(rank: int) -> dict[str, float]:
        network[rank].enter()
        os.environ.update(MASTER_ADDR=network[0].address, NODE_RANK=str(rank), LOCAL_RANK="0")
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        meter = Meter(network[rank], last, f"{folder}/{rank}/run.ckpt" if saves else None)
        model, data = Model(width), DataLoader(torch.randn(100, width), 2)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        when = {"val_check_interval": last, "limit_val_batches": int(validates), "num_sanity_val_steps": 0}
        trainer = pl.Trainer(
            strategy=strategy(), accelerator="cpu", num_nodes=2, max_steps=last + 1, callbacks=[meter], **when | quiet
        )
        trainer.fit(model, data, data)
        return {name: value / sum(p.nbytes for p in model.parameters()) for name, value in meter.figures.items()}

    with hosts(2) as network, tempfile.TemporaryDirectory() as folder:
        return run(2, on_host)


def main(argv: Sequence[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=report.positive, default=1448, help="of the 16 layers; 1448 gives 134 MB")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    options = parser.parse_args(argv)
    if reason := missing_requirement():
        sys.exit(f"Can't make hosts: {reason}.")
    rows = {}
    for case in options.cases:
        runs = [measure(case, *actions, options.width) for actions in ((True, False), (False, True), (True, True))]
        first, second = runs[1]
        rows[case] = [
            *(max(host["sent"] for host in each) for each in runs),
            second["training"],
            first["peak"],
            second["peak"],
        ]
    header = [
        "",
        "A validation sends",
        "A save sends",
        "Both send",
        "Memory in training",
        "In a save: host 0",
        "Host 1",
    ]
    print(report.table(header, ([case, *(f"{value:.1f}" for value in row)] for case, row in rows.items())))
    return rows


if __name__ == "__main__":
    main()
