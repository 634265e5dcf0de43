"""Bringing an object's state back from a forked or spawned process, under any strategy."""

import os
import tempfile
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from typing_extensions import Self

from lightning_dopt._travel import TRAVELLERS, Traveller


def _deliver(origin: int, path: str) -> None:
    state = torch.load(path, "cpu", weights_only=False)
    os.remove(path)
    if origin in TRAVELLERS:
        TRAVELLERS[origin]._unpack(state)


class _Parcel:
    """Delivers itself when it is unpickled."""

    def __init__(self, origin: int, path: str) -> None:
        self._address = origin, path

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._address

    def __deepcopy__(self, _: Any) -> Self:
        return self


def send_home(trainer: pl.Trainer, traveller: Traveller) -> None:
    """Of all that a launcher returns, only ``trainer.state`` comes whole, so the parcel rides on that."""
    launcher = trainer.strategy.launcher
    if isinstance(launcher, _MultiProcessingLauncher) and trainer.local_rank == 0:
        origin = id(traveller) if launcher._start_method == "fork" else traveller._origin
        with tempfile.NamedTemporaryFile(suffix=".pt", delete=False) as file:
            torch.save(traveller._pack(), file)
        vars(trainer.state).setdefault("parcels", []).append(_Parcel(origin, file.name))
