"""Checks that have to wait for the device, and so are made only where the run waits for it anyway."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.exchanges.handle import floats_of
from lightning_dopt._engine.host import Host
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.roster import Roster
from lightning_dopt._engine.workers.stores import are_finite

Suspects = dict[int, float]
"""Workers that are not finite, each with the first step at which that was noted."""

_SECONDS_TO_HEAR_FROM_OTHERS = 3


class Health:
    """A NaN spreads through exchanges. So before each, the device notes who has one, and the host reads that later."""

    def __init__(
        self, population: Population, roster: Roster, host: Host, rendezvous: Rendezvous, position: Position, wire: Any
    ) -> None:
        self._wire = wire
        self._population, self._roster, self._host = population, roster, host
        self._rendezvous, self._position = rendezvous, position
        self._conditions: dict[str, Tensor] = {}
        self._warned: set[str] = set()
        self._since = torch.full([len(population.workers)], math.inf, device=population.device)
        self._placeholders = self._nans_in_buffers().max()
        population.on_edit.append(self._allow_placeholders)

    def warn_if(self, condition: Tensor, message: str) -> None:
        if message not in self._warned:
            self._conditions[message] = condition | self._conditions.get(message, False)

    def _nans_in_buffers(self) -> Tensor:
        """Infinities are at home there, in masks and running extremes."""
        counts = torch.zeros_like(self._since)
        for tensors in zip(*(floats_of(worker.buffers) for worker in self._population.workers), strict=True):
            counts += torch.stack([tensor.isnan().sum() for tensor in tensors])
        return counts

    def _allow_placeholders(self, _: object) -> None:
        self._placeholders = self._nans_in_buffers().max()

    def _are_sound(self) -> Tensor:
        population = self._population
        sound = are_finite([replica.weights for replica in population.replicas], population.device)
        if population.layout.group_size > 1:
            sound = torch.stack([sound[worker.replica.row] for worker in population.workers])
        return sound & (self._nans_in_buffers() <= self._placeholders) if population.buffers.tensors else sound

    def _note(self, sound: Tensor) -> None:
        torch.where(sound, self._since, self._since.clamp(max=self._position.step + 1), out=self._since)

    def _trusts_losses(self) -> bool:
        """Under a loss scale, an overflow is routine."""
        return getattr(self._host.scaler_holder, "scaler", None) is None

    def note_workers(self, loss_follows: bool) -> None:
        """Before an exchange. A loss at the same weights tells as much as a pass over them, and costs nothing."""
        if not (loss_follows and self._trusts_losses()):
            self._note(self._are_sound())
        elif self._population.buffers.tensors:
            self._note(self._nans_in_buffers() <= self._placeholders)

    def note_losses(self, losses: dict[int, Tensor]) -> None:
        if losses and self._trusts_losses():
            fine = next(iter(losses.values())).new_zeros(())
            own = [losses.get(worker.index, fine) for worker in self._population.workers]
            self._note(torch.stack([loss.reshape(()) if loss.dim() else loss for loss in own]).isfinite())

    def suspects(self) -> Suspects:
        """It waits for the device, and gives the warnings that are due too."""
        while self._conditions:
            message, condition = self._conditions.popitem()
            if condition:
                self._warned.add(message)
                self._rendezvous.transport.warn(message)
        sound = self._are_sound().tolist()
        if all(sound):
            self._since.fill_(math.inf)
            return {}
        if (server := self._server()) is not None:  # between rounds the module holds its model
            return {} if sound[0] else dict.fromkeys(self._roster.diverged() or [server], self._position.step)
        pairs = zip([worker.index for worker in self._population.workers], sound, self._since.tolist(), strict=True)
        return {name: min(since, self._position.step + 1) for name, fine, since in pairs if not fine}

    def _server(self) -> int | None:
        first = self._roster.workers()[0]
        return None if first.weights is self._population.replicas[0].weights else first.index

    def refuse(self, everyones: list[Suspects]) -> None:
        suspects = {worker: since for each in everyones for worker, since in each.items()}
        if suspects and not self._host.progress().trial:  # a search for the learning rate diverges on purpose
            first = sorted(worker for worker, since in suspects.items() if since == min(suspects.values()))
            spread = f", and that has spread to {len(suspects) - len(first)} more" if len(suspects) > len(first) else ""
            who = f"{'workers' if len(first) > 1 else 'worker'} {', '.join(map(str, first))}"
            advice = "Try a lower learning rate, gradient clipping or more frequent exchanges."
            if first == [self._server()]:
                who, advice = "the server", "Its clients' were finite, so check what it does with their models."
            if self._wire == torch.float16:
                advice += (
                    ' With `compression="fp16"`, a value above 65,504 overflows on the wire. "bf16" has no such limit.'
                )
            raise RuntimeError(
                f"At step {self._position.step}, the weights or buffers of {who} are not finite (NaN or inf){spread}."
                f" Nothing was saved over the last good checkpoint. {advice}"
            )

    def check(self) -> None:
        """Without a collective. It may have begun in another process, which then fails here too and says so."""
        if (suspects := self.suspects()) and not self._host.progress().trial:
            self._rendezvous.post("not finite", suspects)
            self.refuse([suspects, *self._rendezvous.read("not finite", _SECONDS_TO_HEAR_FROM_OTHERS)])
