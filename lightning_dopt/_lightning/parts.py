"""Finding the strategy's two parts, for the classes that are put into a Trainer."""

from typing import Protocol, cast

import lightning.pytorch as pl

from lightning_dopt._lightning.checkpointer import Checkpointer
from lightning_dopt._lightning.session import Session
from lightning_dopt._lightning.sharding import Sharding


class Parts(Protocol):
    fit_session: Session | None
    checkpointer: Checkpointer
    sharding: Sharding


def parts_of(trainer: pl.Trainer) -> Parts:
    return cast(Parts, trainer.strategy)
