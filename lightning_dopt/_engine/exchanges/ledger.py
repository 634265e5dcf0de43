"""What the exchanges would cost if every worker were a host of its own. It is the same on every layout."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from typing import Any, Concatenate, ParamSpec

import numpy as np

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.sums import fields_of, nbytes
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.exchanges.clocks import Clock, HostClocks, Transfer
from lightning_dopt._flat import Schema
from lightning_dopt.codecs import Integers

P = ParamSpec("P")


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
        bytes_down_per_worker: What it would have received.
        samples: Those that all workers have trained on.
    """

    bytes_sent: float
    seconds_waited: float
    exchanges: int
    bytes_per_worker: float
    bytes_down_per_worker: float
    samples: float
    _waits_are_known: bool
    _steps: float
    _step_seconds: float
    _waits: Mapping[tuple[float, int, float], int]

    def simulated_seconds(self, mbit: float, latency: float = 0.0, step_seconds: float | None = None) -> float:
        """The time so far on such hosts, with links of ``mbit`` in each direction and that ``latency`` in seconds.

        A worker's step computes for ``step_seconds``, which by default is the mean that was measured.
        """
        if not self._waits_are_known:
            raise RuntimeError("This rule's workers don't wait for each other, so only `world.simulate` has its time.")
        step = self._step_seconds if step_seconds is None else step_seconds
        return self._steps * step + sum(
            count * max(0.0, messages * latency + size * 8 / (mbit * 1e6) - hidden * step)
            for (size, messages, hidden), count in self._waits.items()
        )


class Ledger:
    """It counts steps of compute, and an exchange is hidden by those between its start and its finish.

    Counts give the time on equal hosts, whose links may be chosen afterwards. Other hosts need a ``Clock``.

    Attributes:
        busy: For each worker, whether it takes the current batch.
        waits_are_known: Whether the counts say how long the run takes.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._bytes = self._clock = self._seconds = self._own_steps = 0.0
        self._waits: Counter[tuple[float, int, float]] = Counter()
        self._open: dict[str, tuple[Cost, float]] = {}
        self._last: tuple[float, float, Cost] | None = None
        self._clocks: list[Clock] = []
        self._saved_clocks: dict[str, Any] = {}
        self._events: list[Callable[[Clock], None]] = []
        self.was_read = False
        self.busy: np.ndarray | bool = True
        self.waits_are_known = True
        self.samples = 0.0
        self._more_down = 0.0
        """The bytes received, less those sent."""

    def add_clock(self, clock: Clock) -> None:
        """It goes on from a checkpoint that has one for the same hosts."""
        if (saved := self._saved_clocks.get(repr(clock.hosts))) is not None:
            clock.load_state_dict(saved)
        self._clocks.append(clock)
        self.was_read = True

    def tell(self, method: Callable[Concatenate[Any, P], None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Call that method of the clocks when the batch is over, and its time is known."""
        if self._clocks:
            self._events.append(lambda clock: method(clock, *args, **kwargs))

    def compute(self, steps: float, own_steps: float) -> None:
        """The slowest host takes ``steps``, and this process takes ``own_steps`` for all its workers."""
        self._clock = self._clock + steps
        self._own_steps = self._own_steps + own_steps

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.perf_counter() - self._transport.seconds_waited
        steps_before = self._own_steps
        yield
        seconds = max(0.0, time.perf_counter() - self._transport.seconds_waited - began)
        self._seconds += seconds
        for clock in self._clocks:
            if self._own_steps > steps_before:
                clock.set_measured_step(seconds / (self._own_steps - steps_before))
            for event in self._events:
                event(clock)
        self._events = []

    def start(self, name: str, cost: Cost, layout: Layout, relayed: float, edges: np.ndarray | None) -> None:
        """Between the groups of ``layout``, whose first workers then pass on ``relayed`` bytes."""
        if cost.total and self._clocks:
            size = cost.busiest if edges is None else cost.total / edges.shape[1]
            self.tell(HostClocks.start, name, Transfer(size, cost.messages, edges, layout.group_size, relayed))
        cost = cost.relayed(relayed, layout.groups, layout.group_size)
        self._bytes += cost.total
        self._open[name] = cost, self._clock

    def finish(self, name: str) -> None:
        if name not in self._open:
            return
        self.tell(HostClocks.finish, name)
        cost, began = self._open.pop(name)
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

    def spend_in_groups(self, cost: Cost, hidden: float, layout: Layout) -> None:
        """As :meth:`spend`, for what each group that is busy does apart."""
        groups = layout.groups if isinstance(self.busy, bool) else int(self.busy.sum()) // layout.group_size
        self.spend(replace(cost, total=cost.total * groups), hidden)
        if cost.total:
            self.tell(HostClocks.spend, cost.busiest, cost.messages, hidden, layout.group_size, self.busy)

    def spend_on_trips(self, down: float, up: float, count: int) -> None:
        """That many workers each receive ``down`` bytes, and later send ``up``."""
        self._bytes += count * up
        self._more_down += count * (down - up)
        self._count(Cost(count * (down + up), down + up, 2), 0.0, 1)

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
            bytes_down_per_worker=(self._bytes + self._more_down) / workers,
            samples=self.samples,
            _waits_are_known=self.waits_are_known,
            _steps=self._clock,
            _step_seconds=step,
            _waits=dict(self._waits),
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "totals": [self._bytes, self._clock, self._seconds, self._own_steps],
            "samples": self.samples,
            "more_down": self._more_down,
            "clocks": {repr(clock.hosts): clock.state_dict() for clock in self._clocks},
            "waits": [[*key, count] for key, count in self._waits.items()],
            "open": {name: [*astuple(cost), began] for name, (cost, began) in self._open.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bytes, self._clock, self._seconds, self._own_steps = state["totals"]
        self.samples = state.get("samples", 0.0)
        self._more_down = state.get("more_down", 0.0)
        self._saved_clocks = state.get("clocks", {})
        self._waits = Counter({(size, messages, hidden): count for size, messages, hidden, count in state["waits"]})
        self._open = {name: (Cost(*cost), began) for name, (*cost, began) in state["open"].items()}
