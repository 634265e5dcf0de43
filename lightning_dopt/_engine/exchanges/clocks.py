"""The time on simulated hosts that differ. Each has a clock, and waits only for those that it takes from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override


class Hosts(NamedTuple):
    """``mbit`` and ``step_seconds`` hold for all, or have an entry for each. A step of None is as measured."""

    mbit: float | list[float]
    latency: float
    step_seconds: float | list[float] | None

    @property
    def are_equal(self) -> bool:
        return not isinstance(self.mbit, list) and not isinstance(self.step_seconds, list)

    def byte_seconds(self, count: int) -> np.ndarray:
        """The time of a byte on each host's link."""
        return np.broadcast_to(8e-6 / np.asarray(self.mbit), count)

    def steps(self, count: int, measured: float) -> np.ndarray:
        return np.broadcast_to(measured if self.step_seconds is None else np.asarray(self.step_seconds), count)


class Clock(ABC):
    """The time on ``count`` hosts. What moves it on depends on the kind of training."""

    def __init__(self, hosts: Hosts, count: int) -> None:
        self.hosts = hosts
        self._byte = hosts.byte_seconds(count)
        self._step = hosts.steps(count, 0.0)

    def set_measured_step(self, seconds: float) -> None:
        if self.hosts.step_seconds is None:
            self._step = self.hosts.steps(len(self._step), seconds)

    @property
    @abstractmethod
    def seconds(self) -> float:
        """When the last host has come this far."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Transfer:
    """An exchange between the first hosts of groups of ``members``, which each pass on ``relayed`` bytes.

    With ``edges``, a row of takers and one of givers, ``size`` bytes go along each. Without, it needs all hosts, and
    puts ``size`` bytes on each link in that many ``messages`` that follow one another.
    """

    size: float
    messages: int
    edges: np.ndarray | None
    members: int
    relayed: float


class HostClocks(Clock):
    """For workers that take their steps side by side. A link carries one exchange at a time in each direction."""

    def __init__(self, hosts: Hosts, count: int, seconds: float) -> None:
        super().__init__(hosts, count)
        self._now = np.full(count, seconds, dtype=float)
        self._up_free = self._now.copy()
        self._down_free = self._now.copy()
        self._arrivals: dict[str, np.ndarray] = {}

    @property
    @override
    def seconds(self) -> float:
        return float(self._now.max())

    def compute(self, steps: float, busy: np.ndarray | bool) -> None:
        self._now += steps * self._step * busy

    def start(self, name: str, transfer: Transfer) -> None:
        members = transfer.members
        arrivals = self._among_all(transfer) if transfer.edges is None else self._along_edges(transfer, *transfer.edges)
        if members > 1:
            arrivals = arrivals + self.hosts.latency + transfer.relayed * self._byte.reshape(-1, members).max(1)
        self._arrivals[name] = np.repeat(arrivals, members)

    def _among_all(self, transfer: Transfer) -> np.ndarray:
        firsts = slice(None, None, transfer.members)
        begin = max(times[firsts].max() for times in (self._now, self._up_free, self._down_free))
        self._up_free[firsts] = self._down_free[firsts] = begin + transfer.size * self._byte[firsts].max()
        return self._up_free[firsts] + transfer.messages * self.hosts.latency

    def _along_edges(self, transfer: Transfer, takers: np.ndarray, givers: np.ndarray) -> np.ndarray:
        firsts = slice(None, None, transfer.members)
        now = self._now[firsts]
        each = transfer.size * self._byte[firsts]
        sent = np.bincount(givers, minlength=len(now))
        taken = np.bincount(takers, minlength=len(now))
        begin = np.maximum(now, self._up_free[firsts])
        uploaded = self._up_free[firsts] = begin + sent * each
        downloaded = np.maximum(now, self._down_free[firsts]) + taken * each
        np.maximum.at(downloaded, takers, np.maximum(uploaded[givers], begin[givers] + each[takers]))
        self._down_free[firsts] = downloaded
        return np.maximum(uploaded, downloaded + self.hosts.latency * (taken > 0))

    def finish(self, name: str) -> None:
        self._now = np.maximum(self._now, self._arrivals.pop(name, 0.0))

    def spend(self, size: float, messages: int, hidden: float, members: int, busy: np.ndarray | bool) -> None:
        """An exchange within each run of ``members``, which began ``hidden`` steps ago."""
        begin = (self._now - hidden * self._step).reshape(-1, members).max(1)
        end = begin + messages * self.hosts.latency + size * self._byte.reshape(-1, members).max(1)
        self._now = np.maximum(self._now, np.repeat(end, members) * busy)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {
            "times": [times.tolist() for times in (self._now, self._up_free, self._down_free)],
            "arrivals": {name: times.tolist() for name, times in self._arrivals.items()},
        }

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state.get("times", [[]])[0]) == len(self._now):
            self._now, self._up_free, self._down_free = map(np.array, state["times"])
            self._arrivals = {name: np.array(times) for name, times in state["arrivals"].items()}
