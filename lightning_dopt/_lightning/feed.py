"""The training loaders as Lightning sees them, and their batches as the workers get them."""

from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils._pytree import tree_unflatten

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.plans import Row
from lightning_dopt._engine.data.sources import Source, StreamSource
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.position import Position


class WorkerLoader:
    """``trainer.train_dataloader``: the user's loader in all but its length, which is the steps of an epoch."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.ready = False

    def __len__(self) -> int:
        if self.source.steps is None:
            raise TypeError("The training loader has no length.")
        return self.source.steps

    def __iter__(self) -> Iterator[Any]:
        # Lightning prefetches as it sets up, which would cost a one-shot stream its first batch.
        if self.ready:
            yield from self.source.loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("source", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.source.loader, name)


def give_loaders_back(trainer: pl.Trainer) -> None:
    """A user's ``CombinedLoader`` may go on to another Trainer."""
    combined = trainer.fit_loop._combined_loader
    if combined is not None and len(combined.flattened) > 1:
        combined.flattened = [
            each.source.loader if isinstance(each, WorkerLoader) else each for each in combined.flattened
        ]


class Feed:
    def __init__(self, trainer: pl.Trainer, transport: Transport) -> None:
        self._trainer, self._transport = trainer, transport

    @property
    def _combined(self) -> Any:
        return self._trainer.fit_loop._combined_loader

    @property
    def sources(self) -> list[Source]:
        return [loader.source for loader in self._combined.flattened]

    @property
    def needs_agreement(self) -> bool:
        return self._transport.size > 1 and any(source.local and source.steps is None for source in self.sources)

    def combine(self, batches: Any) -> Any:
        """One batch from each loader, in the structure that the user gave the loaders in."""
        return tree_unflatten(list(batches), self._combined._spec)

    def epoch(self, position: Position) -> Iterator[tuple[Row, bool]]:
        """The rest of the epoch's rows, each with whether it is the last."""
        if self._combined._mode == "sequential":
            raise ValueError('Training does not support `CombinedLoader(mode="sequential")`.')
        total = self._trainer.num_training_batches
        steps = None if total == float("inf") else int(total)
        if position.last or (steps is not None and position.batch >= steps):
            return
        overfits = self._trainer.overfit_batches  # type: ignore[attr-defined]
        done = position.batch if overfits else position.batches - position.first
        rows = self._rows(position.epoch, position.batch, steps, done)
        if not any(source.may_end_early for source in self.sources):
            yield from ((row, step + 1 == steps) for step, row in enumerate(rows, position.batch))
            return
        row = self._next(rows, position.batch)
        if row is None and position.batches == position.first:
            raise ValueError("A process's training loader has fewer batches than it has workers. Use fewer workers.")
        while row is not None:
            following = None if position.batch + 1 == steps else self._next(rows, position.batch + 1)
            yield row, following is None
            row = following

    def _next(self, rows: Iterator[Row], steps: int) -> Row | None:
        row = next(rows, None)
        if not self.needs_agreement:
            return row
        having = torch.tensor([float(row is not None)], device=self._transport.device)
        self._transport.sum(having)
        if 0 < (count := int(having)) < self._transport.size:
            rank_zero_warn(
                "The processes' training loaders have different numbers of batches. The epoch ends for all with the"
                f" shortest, after {steps} steps, and the others' remaining batches are dropped."
            )
        return row if count == self._transport.size else None

    def _rows(self, epoch: int, start: int, steps: int | None, done: int) -> Iterator[Row]:
        sources, mode = self.sources, self._combined._mode
        limits = [None if limit == float("inf") else int(limit) for limit in self._combined.limits]
        ended: set[Source] = set()
        nobody = [None] * len(sources[0].context.layout.local)

        def extended(source: Source, limit: int | None) -> Iterator[Row]:
            cycles = mode == "max_size_cycle" and len(sources) > 1
            stop = steps if cycles or limit is None else min(limit, steps or limit)
            got = 0
            for row in source.rows(epoch, 0 if source.may_end_early and cycles else start, stop, done):
                got += 1
                if not (source.may_end_early and cycles) or got > start:
                    yield row
            # The processes have agreed on the length, so one whose stream falls short of it can't just stop.
            short = self._transport.size > 1 and source.steps is not None and start + got < (stop or 0)
            if short and not cycles:
                rank_zero_warn(
                    "A training loader gave fewer batches than its length. It starts again to fill the epoch."
                )
            elif mode == "min_size":
                return
            else:
                ended.add(source)
            if isinstance(source, StreamSource) and len(ended) < len(sources) and (cycles or short):
                yield from islice(source.again(epoch), max(0, start - got) * cycles, None)
            yield from repeat(nobody)

        for parts in islice(
            zip(*map(extended, sources, limits), strict=False), None if steps is None else steps - start
        ):
            if len(ended) == len(sources):
                return
            yield [self.combine(batches) for batches in zip(*parts, strict=True)]

    def probe(self, batches: int, seed: int) -> Iterator[Any]:
        return map(self.combine, zip(*(source.probe(batches, seed) for source in self.sources), strict=False))

    def state_dict(self) -> dict[str, Any]:
        draws = [source.plan.draws if source.plan else None for source in self.sources]
        return {
            "loaded_in": max(0, self._trainer.fit_loop._last_train_dl_reload_epoch),
            "samplers": [each.state_dict() if each else None for each in draws],
        }

    def load_state_dict(self, state: dict[str, Any], position: Position) -> None:
        streams = any(isinstance(source, StreamSource) for source in self.sources)
        stateful = hooks.defines(getattr(self._trainer, "datamodule", None), "load_state_dict")
        if streams and stateful and position.batch and not position.last:
            rank_zero_warn(
                f"To resume in mid-epoch, the training stream is read from its start and {position.batch} steps are"
                " skipped. If the DataModule restores the stream's position too, that data is lost: have it restore the"
                " position at the start of the epoch."
            )
        every, loaded_in = self._trainer.reload_dataloaders_every_n_epochs, state["loaded_in"]  # type: ignore[attr-defined]
        if every and self._trainer.current_epoch - loaded_in >= every:
            return
        self._trainer.fit_loop._last_train_dl_reload_epoch = loaded_in
        for source, saved in zip(self.sources, state["samplers"], strict=False):
            if saved and source.plan and source.plan.draws:
                source.plan.draws.load_state_dict(saved)

    def close(self) -> None:
        for source in self.sources if self._combined is not None else ():
            source.close()
