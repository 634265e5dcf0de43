"""Checks that have to wait for the device, and so are made only where the run waits for it anyway."""

from torch import Tensor

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.host import Host
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.workers.roster import Roster


class Health:
    def __init__(self, roster: Roster, host: Host, transport: Transport, position: Position) -> None:
        self._roster, self._host, self._transport, self._position = roster, host, transport, position
        self._conditions: dict[str, Tensor] = {}
        self._warned: set[str] = set()

    def warn_if(self, condition: Tensor, message: str) -> None:
        if message not in self._warned:
            self._conditions[message] = condition | self._conditions.get(message, False)

    def not_finite(self) -> list[int]:
        """The workers whose weights are not finite. It gives the warnings that are due, too."""
        while self._conditions:
            message, condition = self._conditions.popitem()
            if condition:
                self._warned.add(message)
                self._transport.warn(message)
        return self._roster.not_finite()

    def refuse(self, workers: list[int]) -> None:
        if workers and not self._host.progress().trial:  # a search for the learning rate diverges on purpose
            raise RuntimeError(
                f"At step {self._position.step}, the weights of {'workers' if len(workers) > 1 else 'worker'}"
                f" {', '.join(map(str, workers))} are not finite (NaN or inf). Nothing was saved over the last good"
                " checkpoint. Try a lower learning rate, gradient clipping or more frequent exchanges."
            )

    def check(self) -> None:
        self.refuse(self.not_finite())
