"""FedBuff: federated learning in which the server never waits for a cohort."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
from typing_extensions import override

from lightning_dopt.arguments import Count, NotNegative, Size, Speeds, declared, one_of
from lightning_dopt.base import Batch, Gradients, Worker
from lightning_dopt.strategies.fedavg import FedAvg
from lightning_dopt.vector import Vector

_MEANINGLESS = ("workers_per_round", "cohort", "dropout", "aggregator", "server_data")
_TIE = 1 + 1e-11
"""Times within this factor differ only by rounding."""


class _Job(NamedTuple):
    client: int
    round: int
    """The server's steps before it began."""
    due: float


class _Round(NamedTuple):
    arrivals: list[_Job]
    order: list[tuple[list[int], list[int]]]
    now: float
    jobs: list[_Job]
    """Those that go on."""


@declared
class FedBuff(FedAvg):
    """Clients work at their own speeds, and the server steps after every ``buffer`` arrivals (Nguyen et al. 2022).

    The clock is virtual: a client arrives after its batches over its speed, and another is drawn in its place. An
    update that is σ steps old counts (1 + σ)^−``staleness_exponent`` times. A server step is one Lightning step. The
    other arguments are those of :class:`FedAvg`, but for those that choose or weigh a cohort and ``server_data``.

    Args:
        concurrency: The clients that are at work at any time.
        buffer: The arrivals of one server step.
        speeds: One for each client. By default they are equal.
        staleness_exponent: How much less an old update counts.

    Example::

        Trainer(strategy=FedBuff(workers=100, concurrency=20, buffer=10), max_epochs=200)
    """

    concurrency: Size
    buffer: Count
    speeds: Speeds | None = None
    staleness_exponent: NotNegative = 0.5
    weighting: Annotated[str, one_of("uniform")] = "uniform"

    unsaved_attributes = ("_round", "_origins")

    def __init__(self, **fedavg: Any) -> None:
        super().__init__(**fedavg)
        given = [name for name in _MEANINGLESS if getattr(self, name)] + ["weighting"] * (self.weighting != "uniform")
        if given:
            raise TypeError(f"FedBuff takes no `{given[0]}`: its clock picks the clients, and staleness weighs them.")
        self.workers = self.workers or (len(self.speeds) if self.speeds else None)
        self._check_workers(self.workers)

    def _check_workers(self, workers: int | None) -> None:
        if workers is not None and self.concurrency > workers:
            raise ValueError(f"`concurrency={self.concurrency}` is more than the {workers} `workers`.")
        if self.speeds and len(self.speeds) != workers:
            raise ValueError(f"`speeds` has {len(self.speeds)} entries for {workers} `workers`.")

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        super().check_setup(trainer, workers)
        self._check_workers(workers)

    @override
    def usual_cohort(self, workers: int) -> int:
        return min(self.buffer, workers)

    @override
    def start(self) -> None:
        super().start()
        world = self.world
        self._clock = world.shared_values(f"clock of {self.concurrency}", now=0.0, jobs=[], slots={})
        self._models = [
            (world.shared(f"start {slot}"), world.shared(f"start {slot} buffers", like="buffers"))
            for slot in range(self.concurrency)
        ]

    def _batches_of(self, client: int) -> int:
        return self.local_steps or (self.local_epochs or 1) * self.world.clients.batches(client)

    def _new_jobs(self, jobs: list[_Job], round: int, now: float, random: np.random.Generator) -> list[_Job]:
        busy = np.sort([job.client for job in jobs])
        ranks = random.choice(self.world.size - len(jobs), self.concurrency - len(jobs), replace=False)
        clients = (ranks + np.searchsorted(busy - np.arange(len(jobs)), ranks, side="right")).tolist()
        return [_Job(k, round, now + self._batches_of(k) / (self.speeds[k] if self.speeds else 1)) for k in clients]

    def _run_clock(self, round: int) -> _Round:
        """Up to the server's next step. It changes nothing."""
        random = self.world.numpy_generator("cohort", round)
        now = self._clock.now
        jobs = [_Job(*job) for job in self._clock.jobs if job[0] < self.world.size]
        arrivals: list[_Job] = []
        order = []
        while len(arrivals) < self.buffer:
            new = []
            if not any(job.due <= now * _TIE for job in jobs):
                new = self._new_jobs(jobs, round, now, random)
                jobs += new
                now = min(job.due for job in jobs)
            taken = sorted(job for job in jobs if job.due <= now * _TIE)[: self.buffer - len(arrivals)]
            jobs = sorted(set(jobs).difference(taken))
            arrivals += taken
            order.append(([job.client for job in new], [job.client for job in taken]))
        return _Round(arrivals, order, now, jobs)

    @override
    def choose_cohort(self, round: int) -> list[Mapping[int, int]]:
        """A fast client may arrive several times in a round, and is then in as many cohorts."""
        self._round = self._run_clock(round)
        times = Counter(job.client for job in self._round.arrivals)
        return [{k: self._batches_of(k) for k in times if times[k] > turn} for turn in range(max(times.values()))]

    def _weight_of_job(self, job: _Job) -> float:
        return (self.world.step - job.round) ** -self.staleness_exponent

    @override
    def local_update(self, batch: Batch) -> None:
        clients = self.world.clients
        arrivals = self._round.arrivals
        total = sum(map(self._weight_of_job, arrivals))
        queues: dict[int, list[_Job]] = {}
        for job in arrivals:
            queues.setdefault(job.client, []).append(job)
        self._origins: dict[int, Vector] = {}

        def start(client: int) -> tuple[Vector, Vector]:
            slot = self._clock.slots.get(queues[client][0].round)
            model = (clients.server.weights, clients.server.buffers) if slot is None else self._models[slot]
            self._origins[client] = model[0]
            return model

        for client in clients.train(start):
            self.collect(client, self._weight_of_job(queues[client.index].pop(0)) / total)
        self._origins.clear()
        clients.overlap(self._round.order, self.speeds)
        self._move_clock(batch.step - 1)
        with self.world.exchange():
            self.outer.step(self.change.start().wait().mul_(total / self.buffer))

    @override
    def collect(self, client: Worker, share: float) -> None:
        self.change.add(client, client.weights, origin=self._origins[client.index], share=share)

    def _move_clock(self, round: int) -> None:
        """Keep the server's model for those who have begun with it and are still at work."""
        clock = self._clock
        server = self.world.clients.server
        needed = {job.round for job in self._round.jobs}
        if round in needed:
            clock.slots[round] = min(set(range(self.concurrency)) - set(clock.slots.values()))
            weights, buffers = self._models[clock.slots[round]]
            weights.copy_(server.weights)
            buffers.copy_(server.buffers)
        clock.slots = {number: slot for number, slot in clock.slots.items() if number in needed}
        clock.now = self._round.now
        clock.jobs = list(map(list, self._round.jobs))

    @property
    @override
    def adjusts_gradients(self) -> bool:  # type: ignore[override]
        return bool(self.proximal_mu) or type(self).adjust_gradients is not FedBuff.adjust_gradients

    @override
    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        if self.proximal_mu:
            gradients.add_(worker.weights, alpha=self.proximal_mu, origin=self._origins[worker.index])

    @override
    def describe(self) -> list[str]:
        return [f"a round: {self.buffer:,} arrivals, of {self.concurrency:,} clients at work"]
