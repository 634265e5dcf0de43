"""Loaders that have no indices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice, tee
from typing import Any

from typing_extensions import override

from lightning_dopt import _plain
from lightning_dopt._engine.data import plans
from lightning_dopt._engine.data.inspecting import fingerprint, twin
from lightning_dopt._engine.data.keepers import keeper_of
from lightning_dopt._engine.data.plans import Row, length_of
from lightning_dopt._engine.data.reading import Mark, Reading
from lightning_dopt._engine.data.sources import Context, Resumption, Source
from lightning_dopt._engine.position import Position
from lightning_dopt._seeds import Stream, derive, preserved

_COMPARED = 3
"""The batches by which processes tell whether they have the same stream."""
NO_PLACE = {
    "is_local": None,
    "compared_in": None,
    "earlier": 0,
    "first_batch": None,
    "has_unknown_length": False,
    "before": None,
    "now": None,
}
"""A stream with this place is read from its start, and the steps that are done are skipped."""


class StreamSource(Source):
    """Where all processes have the same one, each reads all of it and keeps its workers' batches.

    Otherwise it is ``local``: each deals its own out among its workers. A last row has None where it has no batch.
    """

    may_end_early = True

    def __init__(self, loader: Any, context: Context) -> None:
        super().__init__(loader, context)
        self.keeper = keeper_of(loader)
        self._items = loader
        self._is_one_shot = isinstance(loader, Iterator) and self.keeper is None
        self._is_compared = context.transport.size == 1
        self._compared_in: int | None = None
        """The epoch whose own first batches were compared, and so were made under the same seeds."""
        self._reading: Reading | None = None
        self._before: Mark | None = None
        """How the pass before ``_reading`` ended."""
        self._before_epoch: Mark | None = None
        self._earlier = 0
        """The batches of all earlier passes."""
        self._has_loaded = False
        self._start = plans.Rest(-1, 0, 0)
        self._resumed: Mark | None = None
        self._steps_after_resume = 0
        self._has_unknown_length = False
        self._expected_first: int | None = None
        self._length = length_of(loader)
        self.steps = None
        if None not in (lengths := context.transport.from_all(self._length)):
            if len(set(lengths)) > 1:
                self.local = self._is_compared = True
            self.compare_twins()  # the steps of an epoch depend on it
            self.steps = self._steps_for(lengths)

    def _steps_for(self, lengths: Sequence[int]) -> int:
        layout = self.context.layout
        ranks = range(layout.processes)
        shares = [layout.workers_of(rank) if self.local else range(layout.workers) for rank in ranks]
        for length, workers in zip(lengths, shares, strict=True):
            if length < len(workers):
                raise too_few_batches(workers[length])
        return max(math.ceil(length / len(workers)) for length, workers in zip(lengths, shares, strict=True))

    @property
    def _width(self) -> int:
        """The batches that this process reads for a row."""
        return len(self.context.layout.local) if self.local else self.context.layout.workers

    @property
    def taken(self) -> int:
        """The batches that it has read in this pass."""
        return 0 if self._reading is None else self._reading.taken

    # Whether somebody has split it

    def _compare(self, head: list[Any]) -> None:
        self._is_compared = True
        self.local = len(set(self.context.transport.from_all(fingerprint(head)))) > 1

    def compare_twins(self) -> None:
        """Settle whether it is ``local``, before training has read it. For all processes at once."""
        if self._is_compared:
            return
        if self._is_one_shot:
            self._items, items = tee(self._items)
        else:
            items = twin(self.loader)
        with preserved(self.context.transport.device):
            self._compare(Reading(items, None, 0, partial(self._seed, self.context.epoch, ())).take(_COMPARED))

    def _seed(self, epoch: int, keys: tuple[int, ...], number: int) -> int:
        is_common = not self.local or (epoch == self._compared_in and not keys and number < _COMPARED)
        seed = derive(self.context.seed, Stream.FETCH, 0 if is_common else self.context.layout.rank, epoch, *keys)
        return derive(seed, number - 1) if number else seed

    # Reading

    def _new_reading(self, epoch: int, *keys: int, mark: Mark | None = None) -> Reading:
        """From the loader as it is now, or from the state in ``mark``."""
        self._forget_loaded()
        seed_of = partial(self._seed, epoch, keys)
        if mark is None or mark.state is None or self.keeper is None:
            return Reading(self._items, self.keeper, epoch, seed_of)
        self.keeper.load(mark.state)
        self._has_loaded = True
        reading = Reading(self._items, self.keeper, epoch, seed_of, mark.state_at)
        reading.begins_with(mark.state)
        return reading

    def _forget_loaded(self) -> None:
        if self._has_loaded and self.keeper is not None:
            self.keeper.forget_loaded()
        self._has_loaded = False

    def _end_pass(self) -> None:
        if self._reading is not None:
            self._before = self._reading.ending(self._length)
            self._earlier += self._reading.taken
            self._reading.close()
            self._reading = None

    def _begin_pass(self, epoch: int, *keys: int) -> Reading:
        self._end_pass()
        self._reading = self._new_reading(epoch, *keys)
        # A loader may first give the empty rest of a pass that was not read to its end.
        if self._before is not None and not self._reading.peek(1):
            self._reading = self._new_reading(epoch, *keys)
        return self._reading

    def _rows_of(self, reading: Reading) -> Iterator[Row]:
        workers = self.context.layout.local
        first = 0 if self.local else workers.start
        while batches := reading.take(self._width):
            own = batches[first : first + len(workers)]
            yield own + [None] * (len(workers) - len(own))

    @override
    def rows(self, epoch: int, start: int, stop: int | None, done: int) -> Iterator[Row]:
        mark = self._resumed
        self._resumed = None
        if mark is not None and mark.end is not None:  # while other processes go on
            return
        if mark is None or mark.state is None:
            reading = self._begin_pass(epoch)
        else:
            reading = self._reading = self._new_reading(epoch, mark=mark)
        self._before_epoch = self._before
        if not self._is_compared:
            self._compared_in = epoch
            self._compare(reading.peek(min(_COMPARED, stop or _COMPARED)))
        if mark is None or not start:
            self._start = plans.Rest(epoch, 0, 0)
            self._has_unknown_length = False
        self._require_same_start(reading)
        reading.skip(self._taken_at(start) - (0 if mark is None or mark.state is None else mark.state_at))
        yield from islice(self._rows_of(reading), None if stop is None else max(0, stop - start))

    def _require_same_start(self, reading: Reading) -> None:
        expected = self._expected_first
        self._expected_first = None
        if expected is not None and reading.peek(1) and reading.first_batch != expected:
            raise RuntimeError(
                "To resume, the training stream is read again from the start of the epoch, and it now begins with"
                " another batch. If your own code restores its place, give the stream `state_dict` and"
                " `load_state_dict` instead. To go on from wherever it is, pass `allow_repeats=True` to the strategy."
            )

    def again(self, epoch: int) -> Iterator[Row]:
        """Further passes, for when the epoch outlasts the stream."""
        for number in count(1):
            reading = self._begin_pass(epoch, number)
            if not reading.peek(1):
                raise RuntimeError("A training loader ran out before the epoch's end, and can't be iterated again.")
            yield from self._rows_of(reading)

    @override
    def steps_in(self, epoch: int) -> int | None:
        start = self._start
        if self.steps is None or start.epoch != epoch or not start.step:
            return self.steps
        return None if self._has_unknown_length else self._steps_after_resume

    def aside(self) -> Any:
        """The loader to read for other ends than training, which must not lose its place by that."""
        return self.loader if self.keeper is None else twin(self.loader)

    @override
    def probe(self, batches: int, seed: int) -> Iterator[Any]:
        if isinstance(self.loader, Iterator):
            raise TypeError("Training batches are needed a second time, so pass a loader, not a one-shot iterator.")
        layout = self.context.layout
        self.compare_twins()
        items = plans.seeded(self.aside(), self._seed(0, (), 0))
        if self.local:
            return islice(items, len(range(layout.rank, batches, layout.processes)))
        return islice(items, layout.rank, batches, layout.processes)

    # Its place

    def _taken_at(self, step: int) -> int:
        return self._start.taken + (step - self._start.step) * self._width

    def _marks(self, position: Position, restarts: bool) -> tuple[Mark | None, Mark | None]:
        """How the last whole pass ended, and the place in this epoch's if it is not over."""
        reading = self._reading
        if reading is None:
            return self._before, self._resumed or (self._before if self._start.epoch == position.epoch else None)
        if position.last or reading.epoch != position.epoch:
            return reading.ending(self._length), None
        if restarts:
            return self._before_epoch, Mark(position.epoch, self._taken_at(position.batch))
        taken = self._taken_at(position.batch)
        is_whole = not self._has_unknown_length and self._length is not None and taken >= self._length
        if taken >= reading.taken and (reading.is_exhausted or is_whole):
            return (reading.ending(self._length),) * 2
        mark = reading.mark(taken)
        return self._before if mark.state is None else None, mark

    @override
    def place(self, position: Position, restarts: bool) -> dict[str, Any]:
        """With ``restarts`` an epoch may have several passes, and a resume reads them all again."""
        before, now = self._marks(position, restarts)
        reading = self._reading
        is_over = reading is not None and before is not None and before.epoch == reading.epoch and not restarts
        place = {
            "is_local": self.local if self._is_compared and self.context.transport.size > 1 else None,
            "compared_in": self._compared_in,
            "earlier": self._earlier + (reading.taken if reading is not None and is_over else 0),
            "first_batch": None if reading is None or restarts else reading.first_batch,
            "has_unknown_length": self._has_unknown_length,
            "before": before and vars(before),
            "now": now and vars(now),
        }
        try:
            return _plain.encode(place)
        except _plain.NotPlainError:
            return NO_PLACE | {"is_lost": True}

    def _repeat_end(self, mark: Mark | None) -> None:
        """Bring the loader to where a pass left it."""
        self._before = mark
        if mark is None or mark.state is None or self.keeper is None or not self.keeper.spans_epochs:
            return
        goal = mark.taken + (mark.end == "exhausted")
        if mark.state_at < goal:
            reading = self._new_reading(mark.epoch, mark=mark)
            reading.skip(goal - mark.state_at)
            reading.close()
        else:
            self.keeper.load_end(mark.state, mark.end == "exhausted")
            self._has_loaded = True

    def _for_this_process(self, places: list[Any], at: Resumption) -> dict[str, Any] | str:
        """One of the saved ``places``, or why none fits."""
        transport = self.context.transport
        first = places[0]
        if any(place.get("is_lost") for place in places):
            return "its `state_dict` had no form in tensors and plain values"
        marks = [mark for place in places for mark in (place["before"], place["now"]) if mark]
        has_state = any(mark["state"] is not None for mark in marks)
        if has_state and self.keeper is None:
            return "the checkpoint holds its state, and this loader has no `load_state_dict` to take it"
        if len(places) == at.processes == transport.size:
            return places[transport.rank]
        was_local = at.processes > 1 and first["is_local"] is not False
        if not (self.local or was_local):
            return first
        why = f"it is split among the processes, of which there were {at.processes} and there are now {transport.size}"
        if at.processes == transport.size:
            why = "the checkpoint has that of only one process, since it was saved after a failure"
        if self._is_one_shot or len(places) < at.processes:
            return why
        if not at.step:
            return self._between_epochs(places) or why
        states = [mark["state"] for place in places if (mark := place["now"]) and mark["state_at"] == mark["taken"]]
        if self.keeper is None or len(states) < len(places) or None in states:
            return why
        if (carried := self.keeper.for_other_readers(states, transport.size, transport.rank)) is None:
            return why
        now = first["now"] | {"state": carried[0], "state_at": 0, "taken": carried[1], "end": None}
        return first | {"before": None, "now": now, "has_unknown_length": True}

    def _between_epochs(self, places: list[Any]) -> dict[str, Any] | None:
        """For other readers. After whole passes they can start afresh, with the state that all have in common."""
        first = places[0]
        marks = [place["before"] for place in places if place["before"] and place["before"]["state"] is not None]
        if not marks or self.keeper is None or not self.keeper.spans_epochs:
            return first | {"before": None}
        if (state := self.keeper.next_epoch_for_other_readers(marks[0]["state"])) is not None:
            return first | {"before": marks[0] | {"state": state, "state_at": 0, "taken": 0, "end": "length"}}
        if any(mark["end"] == "cut" for mark in marks):
            return None
        is_common = len({fingerprint(mark) for mark in marks}) == 1 and marks[0]["state_at"] >= marks[0]["taken"]
        return first | {"before": marks[0] if is_common and not self.keeper.has_processes else None}

    @override
    def go_to(self, places: list[Any], at: Resumption) -> None:
        transport = self.context.transport
        places = _plain.decode(places, trusted=True)
        if "now" not in places[0]:  # the saved loader was no stream
            places = [NO_PLACE] * at.processes
        if at.processes == transport.size and places[0]["is_local"] is not None and not self._is_compared:
            self.local = places[0]["is_local"]
            self._compared_in = places[0]["compared_in"]
            self._is_compared = True
        self.compare_twins()
        place = self._for_this_process(places, at)
        if isinstance(place, str):
            at.accept_repeat(f"The training stream can't go on from its place: {place}.")
            place = NO_PLACE | {"now": {"epoch": at.epoch, "taken": 0}, "has_unknown_length": True}
        self._earlier = place["earlier"]
        with preserved(transport.device):
            if self._is_one_shot:
                Reading(self._items, None, 0, partial(self._seed, 0, ())).skip(self._earlier)
            self._repeat_end(place["before"] and Mark(**place["before"]))
        if not at.step:
            return
        width = self._width if self.local else at.workers
        mark = Mark(**place["now"]) if place["now"] else Mark(at.epoch, at.step * width)
        self._resumed = replace(mark, epoch=at.epoch)
        self._start = plans.Rest(at.epoch, at.step, mark.taken)
        self._has_unknown_length = place["has_unknown_length"]
        if mark.state is None and mark.end is None and at.may_be_restored and not at.allows_repeats:
            self._expected_first = place["first_batch"]
        if self._length is not None:
            left = 0 if mark.end else math.ceil((self._length - mark.taken) / self._width)
            self._steps_after_resume = at.step + max(transport.from_all(left))


def too_few_batches(worker: int) -> ValueError:
    return ValueError(f"The training loader has too few batches: worker {worker} gets none. Use fewer workers.")
