"""Checks that have to wait for the device, and so are made only where the run waits for it anyway."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.loop import ModuleCalls
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._stacks import are_finite, floats_of, in_runs

Suspects = dict[int, float]
"""Workers that are not finite, each with the first step at which that was noted."""

_SECONDS_TO_HEAR_FROM_OTHERS = 3


class Health:
    """A NaN spreads through exchanges. So before each, the device notes who has one, and the host reads that later."""

    def __init__(
        self, workers: Workers, calls: ModuleCalls, rendezvous: Rendezvous, position: Position, compression: Any
    ) -> None:
        self._rows = workers.rows
        self._calls = calls
        self._rendezvous = rendezvous
        self._position = position
        self._compression = compression
        self._conditions: dict[str, Tensor] = {}
        self._refusals: dict[str, Tensor] = {}
        self._warned: set[str] = set()
        self._since = torch.full([len(self._rows.members)], math.inf, device=self._rows.device)
        self._placeholders = self._nans_in_buffers().max()
        workers.on_edit.append(self._allow_placeholders)

    def warn_if(self, condition: Tensor, message: str) -> None:
        if message not in self._warned:
            self._conditions[message] = condition | self._conditions.get(message, False)

    def refuse_if(self, condition: Tensor, message: str) -> None:
        self._refusals[message] = condition | self._refusals.get(message, False)
        if condition.is_cpu:
            self._read_refusals()

    def _read_refusals(self) -> None:
        for message, condition in self._refusals.items():
            if condition and not self._rendezvous.transport.isolated:
                raise RuntimeError(message)

    def _nans_in_buffers(self) -> Tensor:
        """Infinities are at home there, in masks and running extremes."""
        counts = torch.zeros_like(self._since)
        for rows, [buffers] in in_runs(len(counts), [worker.buffers for worker in self._rows.members]):
            for tensor in floats_of(buffers):
                counts[rows].add_(tensor.isnan().sum(-1))
        return counts

    def _allow_placeholders(self, _: object) -> None:
        self._placeholders = self._nans_in_buffers().max()

    def _are_sound(self) -> Tensor:
        rows = self._rows
        sound = are_finite([replica.weights for replica in rows.replicas], rows.device)
        if rows.layout.group_size > 1:
            sound = torch.stack([sound[worker.replica.row] for worker in rows.members])
        return sound & (self._nans_in_buffers() <= self._placeholders) if rows.buffers.entries else sound

    def _note(self, sound: Tensor) -> None:
        torch.where(sound, self._since, self._since.clamp(max=self._position.step + 1), out=self._since)

    def _trusts_losses(self) -> bool:
        """Under a loss scale, an overflow is routine."""
        return getattr(self._calls.scaler_holder, "scaler", None) is None

    def note_workers(self, loss_follows: bool) -> None:
        """Before an exchange. A loss at the same weights tells as much as a pass over them, and costs nothing."""
        if not (loss_follows and self._trusts_losses()):
            self._note(self._are_sound())
        elif self._rows.buffers.entries:
            self._note(self._nans_in_buffers() <= self._placeholders)

    def note_losses(self, losses: dict[int, Tensor]) -> None:
        if losses and self._trusts_losses():
            members = self._rows.members
            fine = next(iter(losses.values()))
            fine = fine if len(losses) == len(members) else torch.zeros_like(fine)
            own = [losses.get(worker.index, fine) for worker in members]
            self._note(torch.stack([loss.reshape(()) if loss.dim() else loss for loss in own]).abs() < math.inf)

    def suspects(self) -> Suspects:
        """It waits for the device, and gives the warnings that are due too."""
        self._read_refusals()
        while self._conditions:
            message, condition = self._conditions.popitem()
            if condition:
                self._warned.add(message)
                self._rendezvous.transport.warn(message)
        sound = self._are_sound().tolist()
        if all(sound):
            self._since.fill_(math.inf)
            return {}
        return self._blame(sound)

    def _blame(self, sound: list[bool]) -> Suspects:
        """Given a flag for each row, of which some are false."""
        rows = zip(self._rows.members, sound, self._since.tolist(), strict=True)
        return {member.index: min(since, self._position.step + 1) for member, fine, since in rows if not fine}

    def _describe(self, first: list[int]) -> tuple[str, str]:
        """Who these suspects are, and what to try."""
        who = f"{'workers' if len(first) > 1 else 'worker'} {', '.join(map(str, first))}"
        return who, "Try a lower learning rate, gradient clipping or more frequent exchanges."

    def refuse(self, everyones: list[Suspects]) -> None:
        suspects = {worker: since for each in everyones for worker, since in each.items()}
        if suspects and not self._calls.progress().trial:  # a search for the learning rate diverges on purpose
            first = sorted(worker for worker, since in suspects.items() if since == min(suspects.values()))
            spread = f", and that has spread to {len(suspects) - len(first)} more" if len(suspects) > len(first) else ""
            who, advice = self._describe(first)
            if self._compression == torch.float16:
                advice += (
                    ' With `compression="fp16"`, a value above 65,504 overflows on the wire. "bf16" has no such limit.'
                )
            raise RuntimeError(
                f"At step {self._position.step}, the weights or buffers of {who} are not finite (NaN or inf){spread}."
                f" Nothing was saved over the last good checkpoint. {advice}"
            )

    def check(self) -> None:
        """Without a collective. It may have begun in another process, which then fails here too and says so."""
        if (suspects := self.suspects()) and not self._calls.progress().trial:
            self._rendezvous.post("not finite", suspects)
            self.refuse([suspects, *self._rendezvous.read("not finite", _SECONDS_TO_HEAR_FROM_OTHERS)])
