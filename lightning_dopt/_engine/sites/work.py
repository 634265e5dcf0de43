"""What a site has done since each fragment last counted."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._structures import samples_in

_STEPS, _SAMPLES, _LOSSES, _LOSS = range(4)


class Work:
    """Each fragment has a row of sums. The processes' own are added to them only when they are needed."""

    def __init__(self, fragments: int, transport: Transport) -> None:
        self._transport = transport
        self.has_begun = False
        self.sums = torch.zeros(fragments, 4, dtype=torch.float64)
        self._posted = self.sums.clone()
        self._steps = self._samples = self._losses = 0
        self._loss = torch.zeros((), dtype=torch.float64, device=transport.device)

    def note_batch(self, batch: Any) -> None:
        self._samples += samples_in(batch)

    def note_step(self, losses: Mapping[int, Tensor]) -> None:
        self._steps += 1
        self._losses += len(losses)
        if losses:
            self._loss += torch.stack([loss.reshape(()) for loss in losses.values()]).sum()

    def collect(self) -> None:
        """All processes must call it."""
        own = [self._steps * (self._transport.rank == 0), self._samples, self._losses, self._loss.item()]
        self.sums += torch.tensor(self._transport.from_all(own), dtype=torch.float64).sum(0)
        self._steps = self._samples = self._losses = 0
        self._loss.zero_()

    def for_post(self, fragments: Sequence[int]) -> dict[str, Any]:
        """Of the one among these that has gone longest without counting."""
        self.collect()
        self._posted = self.sums.clone()
        sums = max(self.sums[list(fragments)].tolist())
        loss = sums[_LOSS] / sums[_LOSSES] if sums[_LOSSES] else None
        return {"steps": int(sums[_STEPS]), "samples": int(sums[_SAMPLES]), "loss": loss}

    def has_counted(self, fragment: int) -> None:
        self.sums[fragment] = (self.sums[fragment] - self._posted[fragment]).nan_to_num()

    def drop(self, fragments: Sequence[int]) -> None:
        """All processes must call it."""
        self.collect()
        self.sums[list(fragments)] = 0
