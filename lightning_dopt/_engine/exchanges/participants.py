"""Who takes part in a mean or a gather, and with which entries."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.link import Term
from lightning_dopt._engine.workers.rows import Rows
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt._engine.workers.stores import Kind
from lightning_dopt._flat import Schema


class Participants:
    """Every group, through the process that leads it. Each exchange has an object of its own.

    Attributes:
        names: Gives those of the entries that travel.
        keep_rows: Whether a row is still its worker's when the exchange ends, and at the next one.
    """

    keep_rows = True

    def __init__(self, rows: Rows, names: Callable[[], set[str]]) -> None:
        self._rows = rows
        self.names = names

    @property
    def most(self) -> int:
        """The most workers that can take part."""
        return self._rows.layout.groups

    @property
    def places(self) -> Mapping[int, int]:
        """The process of each worker that takes part now, in ascending order of the workers."""
        return self._rows.layout.places

    def numbers(self, workers: Sequence[Worker]) -> list[int]:
        """Their keys in ``places``."""
        return [worker.index for worker in workers]

    def shares(self, workers: Sequence[Worker]) -> list[float]:
        """Their weights in a mean, where the rule gives none."""
        if (shares := self._rows.shares) is None:
            return [1 / len(self.places)] * len(workers)
        return [shares[worker.index] for worker in workers]

    def pay_for(self, channel: Channel, weights: Schema, buffers: Schema) -> bool:
        """False if they exchange among themselves, which costs what the exchange says."""
        return False

    def sends(self, worker: Worker) -> bool:
        """Whether this process sends the worker's term."""
        return self.places.get(worker.index) == self._rows.layout.rank

    def all_local(self) -> list[Worker]:
        """Those whose vectors a rule may give at once."""
        return self._rows.workers

    def receivers(self) -> list[Worker]:
        """Those whose buffers take the mean."""
        return self._rows.workers

    def begin(self) -> None:
        """Before the first term."""

    def admit(self, terms: list[Term]) -> list[Term]:
        """Those that go into the exchange now. The others come from :meth:`release`."""
        return terms

    def release(self) -> Iterator[Term]:
        return iter(())

    def end(self) -> int:
        """After the last term, on all processes. Returns how many terms a sum of the buffers has."""
        return self._rows.layout.groups

    def agree_on_kind(self, kind: Kind | None) -> Kind | None:
        """What the vectors were like, given what this process has seen of them."""
        return kind

    def describe_period(self, period: int) -> str:
        return describe_period(period)


def describe_period(period: int) -> str:
    return "at every step" if period == 1 else f"every {period} steps"
