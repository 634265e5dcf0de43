"""A small GPT learns a streamed text on hosts that may come and go: DiLoCo in fragments, over a 4-bit wire.

Alone, on the text of Python's own manual:

    python examples/language_model.py --workers 2

As separate jobs that meet in a folder or a bucket, with one line at each site:

    python examples/language_model.py --sites runs/shared --name paris --checkpoints runs/paris

As one job on two hosts, with one line at each (docs/clusters.md explains the variables). They share no folder:

    HEAD=10.77.0.1 ADDRESS=10.77.0.1 NODES=2 examples/cluster/torchrun.sh examples/language_model.py --text books.txt
    HEAD=10.77.0.1 ADDRESS=10.77.0.2 NODES=2 examples/cluster/torchrun.sh examples/language_model.py --text books.txt

With --shard, each site's GPUs hold one model between them.

With NODES=2:4 that job goes on when a host is lost, and takes in a new one whose disk is empty.
"""

import argparse
import io
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import IO

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn

from lightning_dopt import DiLoCo, Sites

CONTEXT, HELD_OUT = 64, 2**14


class Text:
    """Endless batches of a file's bytes, after those that are held out for validation.

    Every process has the same, so the strategy splits it, and its one ``offset`` resumes on any number of hosts.
    Each site begins at an offset of its own.
    """

    def __init__(self, opener: Callable[[], IO[bytes]], batch_size: int, offset: int = 0) -> None:
        self.opener, self.width = opener, batch_size * (CONTEXT + 1)
        with opener() as file:
            self.size = file.seek(0, os.SEEK_END) - HELD_OUT - self.width
        if self.size < 1:
            raise ValueError(f"The text must have more than {HELD_OUT + self.width:,} bytes.")
        self.offset = offset

    def __iter__(self) -> Iterator[Tensor]:
        with self.opener() as file:
            while True:
                file.seek(HELD_OUT + self.offset % self.size)
                self.offset += self.width
                yield rows_of(file.read(self.width))

    def state_dict(self) -> dict[str, int]:
        return {"offset": self.offset}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.offset = state["offset"]


def rows_of(content: bytes) -> Tensor:
    return torch.tensor(list(content[: len(content) // (CONTEXT + 1) * (CONTEXT + 1)])).view(-1, CONTEXT + 1)


class GPT(pl.LightningModule):
    def __init__(self, opener: Callable[[], IO[bytes]], width: int, layers: int, batch_size: int) -> None:
        super().__init__()
        self.opener, self.batch_size = opener, batch_size
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks = nn.ModuleList(layer() for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def loss(self, rows: Tensor) -> Tensor:
        hidden = self.tokens(rows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, self.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.log("val_loss", self.loss(batch), batch_size=len(batch), sync_dist=True)

    def configure_optimizers(self) -> tuple[list[torch.optim.Optimizer], list[dict]]:
        optimizer, steps = torch.optim.AdamW(self.parameters(), lr=3e-3), self.trainer.max_steps
        cosine = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]

    def train_dataloader(self) -> Text:
        sites = self.trainer.strategy.sites
        return Text(self.opener, self.batch_size, zlib.crc32(sites.name.encode()) if sites else 0)

    def val_dataloader(self) -> Iterator[Tensor]:
        with self.opener() as file:
            return torch.utils.data.DataLoader(rows_of(file.read(HELD_OUT)), 64)

    def on_train_start(self) -> None:
        self.print(f"Training from step {self.global_step}, workers: {self.trainer.strategy.workers}", flush=True)

    def on_save_checkpoint(self, checkpoint: dict) -> None:
        self.print(f"Saving step {self.global_step}", flush=True)


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a file that every host has; by default Python's manual")
    parser.add_argument("--checkpoints", type=Path, default="runs/language_model", help="a folder on this host")
    parser.add_argument("--sites", metavar="URL", help="the folder or bucket in which separate jobs meet")
    parser.add_argument("--name", help="of this site")
    parser.add_argument("--workers", type=int, help="by default one for each process that is there")
    parser.add_argument("--shard", action="store_true", help="spread the model over each host's processes")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--period", type=int, default=20, help="steps of a round; a multiple of 4")
    parser.add_argument("--width", type=int, default=64, help="a multiple of 4")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8, help="for each worker")
    parser.add_argument("--timeout", type=float, default=60, help="seconds before a silent peer counts as lost")
    options = parser.parse_args(argv)
    if bool(options.sites) != bool(options.name):
        parser.error("--sites and --name go together")

    pl.seed_everything(0, verbose=False)
    opener = (
        partial(open, options.text, "rb") if options.text else partial(io.BytesIO, "".join(topics.values()).encode())
    )
    # Read anew at every start, since a restart may have other hosts.
    nodes, devices = (int(os.environ.get(name, 1)) for name in ("GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    strategy = DiLoCo(
        workers=options.workers or nodes * devices,
        shard=options.shard,
        group_size="node" if options.shard and not options.sites else 1,
        sites=Sites(options.sites, name=options.name, grace=2) if options.sites else None,
        period=options.period,
        fragments=2,
        delay=options.period // 4,
        compression="int4",
        evaluate="global",
        checkpoints="local",
        timeout=options.timeout,
    )
    saving = ModelCheckpoint(
        options.checkpoints,
        every_n_train_steps=5 * options.period,
        save_top_k=0,
        save_last=True,
        save_on_exception=True,
        enable_version_counter=False,
    )
    trainer = pl.Trainer(
        strategy=strategy,
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        num_nodes=nodes,
        devices=devices,
        max_steps=options.steps,
        limit_train_batches=options.steps,
        val_check_interval=min(options.steps, 10 * options.period),
        use_distributed_sampler=False,  # every host scores all of the held-out text
        callbacks=saving,
        logger=False,
        enable_progress_bar=False,
    )
    model = GPT(opener, options.width, options.layers, options.batch_size)
    trainer.fit(model, ckpt_path="last")
    [scores] = trainer.validate(model, verbose=False)
    model.print(f"Loss on the held-out text: {scores['val_loss']:.3f}", flush=True)
    return scores["val_loss"]


if __name__ == "__main__":
    main()
