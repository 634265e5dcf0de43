"""What a round costs its clients: each downloads, trains and uploads. The server's own link is never the limit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from typing_extensions import override

from lightning_dopt._engine.exchanges.clocks import Clock, Hosts

Order = Sequence[tuple[Sequence[int], Sequence[int]]]
"""Pairs of the clients that set out, once those of the pair before have arrived, and of those that arrive next."""


@dataclass
class Bill:
    """Of one round. The bytes are those of one job of one client.

    Attributes:
        has_model: Whether ``down`` includes the server's model.
        steps: Of each client that has trained.
        order: None if all set out together, and all arrive.
        speeds: Each client's, by which a step time that holds for all is divided.
    """

    down: float = 0
    up: float = 0
    has_model: bool = False
    server_steps: float = 0
    steps: dict[int, float] = field(default_factory=dict)
    order: Order | None = None
    speeds: Sequence[float] | None = None


class RoundClock(Clock):
    """For clients that set out from a server, and come back to it."""

    def __init__(self, hosts: Hosts, count: int, seconds: float) -> None:
        super().__init__(hosts, count)
        self._now = seconds
        self._set_out: dict[int, float] = {}

    @property
    @override
    def seconds(self) -> float:
        return self._now

    def _job_seconds(self, client: int, bill: Bill) -> float:
        speed = 1 if bill.speeds is None or isinstance(self.hosts.step_seconds, list) else bill.speeds[client]
        on_link = 2 * self.hosts.latency + (bill.down + bill.up) * self._byte[client]
        return float(on_link + bill.steps[client] * self._step[client] / speed)

    def run_round(self, bill: Bill) -> None:
        """The server is as fast as the fastest client."""
        if bill.server_steps:
            self._now += bill.server_steps * float(np.min(self._step))
        begin = ready = self._now
        for leaving, arriving in bill.order or [(list(bill.steps), list(bill.steps))]:
            self._set_out |= dict.fromkeys(leaving, ready)
            arrivals = [self._set_out.pop(client, begin) + self._job_seconds(client, bill) for client in arriving]
            ready = max([begin, *arrivals])
            self._now = max(self._now, ready)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._now, "set_out": dict(self._set_out)}

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._now = state.get("seconds", self._now)
        self._set_out = dict(state.get("set_out", {}))
