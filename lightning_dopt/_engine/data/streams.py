"""Loaders that have no indices. One with a ``state_dict`` resumes from it, and any other is read again."""

import copy
import inspect
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_dopt import _plain
from lightning_dopt._engine.data import plans
from lightning_dopt._engine.data.plans import Row, length_of
from lightning_dopt._engine.data.sources import Context, Source
from lightning_dopt._seeds import Stream, derive


def _keeper_of(loader: Any) -> Any:
    """What knows the stream's place: the loader, or its data set if that is read in this process."""
    reads_here = isinstance(loader, DataLoader) and not loader.num_workers
    for each in (loader, loader.dataset) if reads_here else (loader,):
        if callable(getattr(each, "state_dict", None)) and callable(getattr(each, "load_state_dict", None)):
            parameters = inspect.signature(each.state_dict).parameters.values()
            if all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
                return each
    return None


class StreamSource(Source):
    """It is this process's own, and is dealt among its workers."""

    local = may_end_early = True

    def __init__(self, loader: Any, context: Context) -> None:
        super().__init__(loader, context)
        batches = length_of(loader)
        workers = context.layout.local
        self.steps = self._agree_on_steps(None if batches is None else batches // len(workers))
        if self.steps == 0:
            raise ValueError(
                f"A process has fewer batches than workers, so worker {workers[min(batches or 0, len(workers) - 1)]} or"
                " another gets none. Use fewer workers or more data."
            )
        self.keeper = _keeper_of(loader)
        self._workers = len(workers)
        self._place: dict[str, Any] | None = None
        self._resumed: dict[str, Any] = {}
        self._taken = 0
        self._exhausted = False

    def _pass(self, *keys: int, first: int = 0) -> Iterator[Row]:
        """One iteration of the loader, which begins at row ``first``."""
        seed = derive(self.context.seed, Stream.FETCH, self.context.layout.rank, *keys)
        self._exhausted = False
        for row in plans.dealt(
            plans.seeded(self.loader, seed, first * self._workers), self._workers, range(self._workers), 0
        ):
            self._taken += 1
            yield row
        self._exhausted = True

    @override
    def rows(self, epoch: int, start: int, stop: int | None, done: int) -> Iterator[Row]:
        resumed = self._resumed
        self._resumed = {}
        first = self._taken = min(start, resumed.get("rows", 0))
        rows = self._pass(epoch, first=first)
        if resumed.get("ended"):  # a loader may first give the empty rest of the pass that it was saved in
            head = list(islice(rows, 1))
            rows = chain(head, rows) if head else self._pass(epoch)
        yield from islice(rows, start - first, None if stop is None else max(0, stop - first))

    def again(self, epoch: int) -> Iterator[Row]:
        """Further passes, for when the epoch outlasts the stream."""
        for number in count(1):
            rows = self._pass(epoch, number)
            if (first := next(rows, None)) is None:
                raise RuntimeError("A training loader ran out before the epoch's end, and can't be iterated again.")
            yield first
            yield from rows

    @override
    def mark(self, ended: bool) -> None:
        if self.keeper is not None:
            place = {"rows": 0 if ended else self._taken, "ended": ended, "exhausted": self._exhausted}
            self._place = place | {"state": copy.deepcopy(self.keeper.state_dict())}

    def place(self) -> dict[str, Any] | None:
        """As of the latest mark, in tensors and plain values."""
        try:
            return _plain.encode(self._place)
        except _plain.NotPlainError as error:
            self.context.transport.warn(
                f"The checkpoint leaves out the training loader's `state_dict`: {error}. A resume reads the epoch"
                " again."
            )
            return None

    def go_to(self, place: dict[str, Any]) -> None:
        self._place = self._resumed = _plain.decode(place, trusted=True)
        self.keeper.load_state_dict(copy.deepcopy(self._resumed["state"]))
        # The next iteration would go on with the saved pass, which is over. torchdata's does so even after its end.
        if self._resumed["ended"] and (isinstance(self.keeper, DataLoader) or not self._resumed["exhausted"]):
            iter(self.loader)

    def start_over(self, row: int) -> None:
        """The epoch goes on at ``row``, with the stream from its beginning."""
        self._resumed = {"rows": row}

    def aside(self) -> Any:
        """The loader to read for other ends than training, which must not lose its place by that."""
        if self.keeper is None:
            return self.loader
        twin = copy.copy(self.loader)
        if isinstance(twin, DataLoader):
            vars(twin).update(dataset=copy.copy(twin.dataset), _iterator=None)
        return twin

    @override
    def probe(self, batches: int, seed: int) -> Iterator[Any]:
        if isinstance(self.loader, Iterator):
            raise TypeError("Training batches are needed a second time, so pass a loader, not a one-shot iterator.")
        layout = self.context.layout
        items = plans.seeded(self.aside(), derive(self.context.seed, Stream.FETCH, layout.rank, 0))
        return islice(items, len(range(layout.rank, batches, layout.processes)))
