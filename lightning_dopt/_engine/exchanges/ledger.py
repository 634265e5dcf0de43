"""What the exchanges would cost if every worker were a host of its own. It is the same on every layout."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from typing import Any

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.sums import fields_of, nbytes
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._flat import Schema
from lightning_dopt.codecs import Integers


@dataclass(frozen=True)
class Cost:
    """The bytes that all hosts send, those on the busiest link, and the messages that follow one another."""

    total: float = 0
    busiest: float = 0
    messages: int = 0

    @classmethod
    def of_ring(cls, size: float, hosts: int) -> "Cost":
        """An all-reduce."""
        others = max(0, hosts - 1) if size else 0
        return cls(2 * others * size, 2 * others * size / max(1, hosts), 2 * others)

    @classmethod
    def of_gather(cls, size: float, hosts: int) -> "Cost":
        """Everyone sends to everyone."""
        others = max(0, hosts - 1) if size else 0
        return cls(hosts * others * size, others * size, min(1, others))

    def beside(self, other: "Cost") -> "Cost":
        """Both at the same time, on the same links."""
        return Cost(self.total + other.total, self.busiest + other.busiest, max(self.messages, other.messages))

    def relayed(self, size: float, groups: int, members: int) -> "Cost":
        """With the result of ``size`` bytes passed on within each group."""
        if members == 1 or not self.total:
            return self
        return Cost(self.total + groups * (members - 1) * size, self.busiest + size, self.messages + 1)


def cost_of_sum(channel: Channel, weights: Schema, buffers: Schema, hosts: int) -> Cost:
    weights = weights.whole
    if channel.codec is None:
        return Cost.of_ring(nbytes(fields_of(channel, weights, buffers)), hosts)
    size = channel.message_bytes(weights)
    if isinstance(channel.codec, Integers):  # an all-to-all, and then an all-gather
        coded = replace(Cost.of_ring(size, hosts), messages=2)
    else:
        coded = Cost.of_gather(size, hosts)
    return coded.beside(Cost.of_ring(nbytes(fields_of(channel, weights.only(()), buffers)), hosts))


@dataclass(frozen=True)
class Traffic:
    """A run's totals so far.

    Attributes:
        bytes_sent: What this process has sent.
        seconds_waited: How long this process has waited for others.
        exchanges: The number of exchanges.
        bytes_per_worker: What a worker would have sent on average, if each were a host of its own.
    """

    bytes_sent: float
    seconds_waited: float
    exchanges: int
    bytes_per_worker: float
    _steps: float
    _step_seconds: float
    _waits: Mapping[tuple[float, int, float], int]

    def simulated_seconds(self, mbit: float, latency: float = 0.0, step_seconds: float | None = None) -> float:
        """The time so far on such hosts, with links of ``mbit`` in each direction and that ``latency`` in seconds.

        A worker's step computes for ``step_seconds``, which by default is the mean that was measured.
        """
        step = self._step_seconds if step_seconds is None else step_seconds
        return self._steps * step + sum(
            count * max(0.0, messages * latency + size * 8 / (mbit * 1e6) - hidden * step)
            for (size, messages, hidden), count in self._waits.items()
        )


class Ledger:
    """Its clock counts steps of compute. An exchange is hidden by those between its start and its finish."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._bytes = self._clock = self._seconds = self._own_steps = 0.0
        self._waits: Counter[tuple[float, int, float]] = Counter()
        self._open: dict[str, tuple[Cost, float]] = {}
        self._last: tuple[float, float, Cost] | None = None
        self.was_read = False

    def compute(self, steps: float, own_steps: float) -> None:
        """The slowest host takes ``steps``, and this process takes ``own_steps`` for all its workers."""
        self._clock = self._clock + steps
        self._own_steps = self._own_steps + own_steps

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.perf_counter() - self._transport.seconds_waited
        yield
        self._seconds += max(0.0, time.perf_counter() - self._transport.seconds_waited - began)

    def start(self, name: str, cost: Cost) -> None:
        self._bytes += cost.total
        self._open[name] = cost, self._clock

    def finish(self, name: str) -> None:
        cost, began = self._open.pop(name, (Cost(), self._clock))
        hidden = round(self._clock - began, 6)
        if hidden and self._last is not None and self._last[:2] == (began, self._clock):  # they share the links
            self._count(self._last[2], hidden, -1)
            cost = cost.beside(self._last[2])
        self._count(cost, hidden, 1)
        self._last = (began, self._clock, cost) if hidden else self._last

    def spend(self, cost: Cost, hidden: float = 0.0) -> None:
        """For an exchange that starts and finishes within a step."""
        self._bytes += cost.total
        self._count(cost, round(hidden, 6), 1)

    def _count(self, cost: Cost, hidden: float, change: int) -> None:
        if cost.total:
            self._waits[cost.busiest, cost.messages, hidden] += change

    def traffic(self, exchanges: int, workers: int) -> Traffic:
        self.was_read = True
        transport = self._transport
        step = self._seconds / (self._own_steps or 1)
        return Traffic(
            bytes_sent=transport.bytes_sent,
            seconds_waited=transport.seconds_waited,
            exchanges=exchanges,
            bytes_per_worker=self._bytes / workers,
            _steps=self._clock,
            _step_seconds=step,
            _waits=dict(self._waits),
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "totals": [self._bytes, self._clock, self._seconds, self._own_steps],
            "waits": [[*key, count] for key, count in self._waits.items()],
            "open": {name: [*astuple(cost), began] for name, (cost, began) in self._open.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bytes, self._clock, self._seconds, self._own_steps = state["totals"]
        self._waits = Counter({(size, messages, hidden): count for size, messages, hidden, count in state["waits"]})
        self._open = {name: (Cost(*cost), began) for name, (*cost, began) in state["open"].items()}
