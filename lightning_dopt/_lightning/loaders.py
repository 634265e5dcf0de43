"""The training loaders, as Lightning sees them and as the engine gets them."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import lightning.pytorch as pl
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_dopt._engine.data.feed import Loaders
from lightning_dopt._engine.data.sources import Source


class WorkerLoader:
    """``trainer.train_dataloader``: the user's loader in all but its length, which is the steps of an epoch."""

    source: Source
    ready: bool

    def __init__(self, source: Source) -> None:
        vars(self).update(source=source, ready=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "ready":
            vars(self)[name] = value
        else:
            setattr(self.source.loader, name, value)

    def __len__(self) -> int:
        if self.source.steps is None:
            raise TypeError("The training loader has no length.")
        return self.source.steps

    def __iter__(self) -> Iterator[Any]:
        # Lightning prefetches as it sets up, which would cost a one-shot stream its first batch.
        if self.ready:
            yield from self.source.loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source.loader, name)


def training_loaders(trainer: pl.Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def give_loaders_back(trainer: pl.Trainer) -> None:
    """A user's ``CombinedLoader`` may go on to another Trainer."""
    combined = trainer.fit_loop._combined_loader
    if combined is not None and len(combined.flattened) > 1:
        combined.flattened = [
            each.source.loader if isinstance(each, WorkerLoader) else each for each in combined.flattened
        ]


def _finite(count: float) -> int | None:
    return None if count == float("inf") else int(count)


def _combine(combined: Any, batches: Sequence[Any]) -> Any:
    by_loader = dict(zip(combined.flattened, batches, strict=True))
    return apply_to_collection(combined.iterables, WorkerLoader, by_loader.__getitem__)


def loaders_of(trainer: pl.Trainer) -> Loaders:
    combined = trainer.fit_loop._combined_loader
    limit = trainer.limit_train_batches
    if combined is None:
        return Loaders([], 0, [], tuple)
    if combined._mode == "sequential":
        raise ValueError('Training does not support `CombinedLoader(mode="sequential")`.')
    return Loaders(
        sources=[loader.source for loader in combined.flattened],
        steps=_finite(trainer.num_training_batches),
        limits=[_finite(each) for each in combined.limits or ()],
        combine=itemgetter(0) if isinstance(combined.iterables, WorkerLoader) else partial(_combine, combined),
        mode=combined._mode,
        repeats=bool(trainer.overfit_batches),  # type: ignore[attr-defined]
        batch_limit=limit if isinstance(limit, int) else None,
        outlasts_run=isinstance(limit, int) and 0 <= trainer.max_steps * trainer.accumulate_grad_batches <= limit,
    )
