"""The base class of all strategies: the common arguments, and the tools that a rule is written with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

import torch
from lightning.fabric.plugins.environments import ClusterEnvironment

from lightning_dopt import arguments, partitions
from lightning_dopt._engine.comm.average import Average, land_buffers
from lightning_dopt._engine.workers.state import Replica
from lightning_dopt._flat import Vector
from lightning_dopt._lightning.preflight import argument_names, size_text
from lightning_dopt._lightning.strategy import Engine
from lightning_dopt.partitions import Partition

PartitionLike = str | list[list[int]] | Partition | None
Compression = str | torch.dtype | None


class WorkerStrategy(Engine):
    """Workers that train apart. Subclass it and write :meth:`after_step` to make them talk.

    Args:
        workers: Any number from the number of processes up. ``None`` gives one for each process.
        partition: Each worker's data: ``None`` (as under DDP), ``"iid"``, ``"replicate"``, ``"datasets"``, a
            ``Partition`` or a list of index lists.
        seed: The root of all the workers' random streams. ``None`` takes Lightning's global seed, else torch's.
        start_method: ``"popen"``, ``"spawn"``, ``"fork"`` or ``"forkserver"``. By default popen; fork in a notebook.
        timeout: How long to wait for another process, as a ``timedelta`` or in seconds.
        process_group_backend: As for ``DDPStrategy``.
        cluster_environment: As for ``DDPStrategy``.
    """

    def __init__(
        self,
        *,
        workers: int | None = None,
        partition: PartitionLike = None,
        seed: int | None = None,
        start_method: str | None = None,
        timeout: float | timedelta = 1800.0,
        process_group_backend: str | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        **unknown: Any,
    ) -> None:
        for name in unknown:
            hint = arguments.suggestion(name, argument_names(type(self)))
            raise TypeError(f"{type(self).__name__} has no argument `{name}`.{hint}")
        if start_method is not None:
            start_method = arguments.choice("start_method", start_method, ["popen", "spawn", "fork", "forkserver"])
        limit = arguments.duration("timeout", timeout)
        super().__init__(start_method, limit, process_group_backend, cluster_environment)
        self.workers = arguments.optional_count("workers", workers)
        self.partition = partitions.checked(partition)
        self.seed = arguments.optional_count("seed", seed, minimum=0)
        if self.workers is None and isinstance(self.partition, list):
            self.workers = len(self.partition)

    def _set_links(self, compression: Compression, group_size: int | str = 1) -> None:
        self.compression = arguments.wire_format(compression)
        self.group_size = arguments.group_size(group_size)
        if self.workers is not None and isinstance(self.group_size, int) and self.workers % self.group_size:
            raise ValueError(f"`group_size={self.group_size}` does not divide `workers={self.workers}`.")

    @property
    def current_worker(self) -> int:
        """The worker whose step is running. Between steps, this process's first."""
        return self._run.population.active.index

    @property
    def replicas(self) -> list[Replica]:
        """This process's sets of weights, one for each worker. Each has an ``index`` and its ``weights``."""
        return self._run.population.replicas

    def shared_state(self, name: str, like: Literal["weights", "momentum"] = "weights") -> Vector:
        """A vector that the rule keeps equal on all processes. It is saved, and follows changes to the model.

        It starts as the model's weights, or as zeros if ``like="momentum"``. Ask for it in :meth:`start`.
        """
        return self._run.population.store(name, like, shared=True).vectors[None]

    def replica_state(self, name: str, like: Literal["weights", "momentum"] = "weights") -> list[Vector]:
        """As :meth:`shared_state`, with one vector for each of :attr:`replicas`."""
        return list(self._run.population.store(name, like, shared=False).vectors.values())

    @contextmanager
    def exchange(self) -> Iterator[None]:
        """Around the code that communicates and changes the weights, so that callbacks and monitors see it."""
        self._run.exchanges.before_weights()
        yield
        self._run.exchanges.after_weights()

    def average(self, vectors: Sequence[Vector], origin: Vector | None = None) -> Vector:
        """The mean of ``vector − origin`` over all workers, given a vector for each of :attr:`replicas`.

        The workers' floating-point buffers go along and are set to their mean. The next call overwrites the result.
        """
        average = self._start_average(vectors, origin)
        average.finish()
        for replica in self.replicas:
            land_buffers(replica.buffers, replica.buffers, average.buffers, self._groups)
        return average.weights

    @property
    def _groups(self) -> int:
        """The n of the rules."""
        return self._run.population.layout.groups

    def _start_average(self, vectors: Sequence[Vector], origin: Vector | None) -> Average:
        run, population = self._run, self._run.population
        schemas = population.weights.schema, population.buffers.schema
        average = population.cached(
            "average", lambda: Average(run.transport, population.layout.leaders, *schemas, self.compression)
        )
        average.clear()
        for replica, vector in zip(self.replicas, vectors, strict=True):
            if replica.leads:
                average.add(vector, origin, replica.buffers, 1 / self._groups)
        average.start()
        return average

    def _scratch(self) -> Vector:
        population = self._run.population
        return population.cached("scratch", lambda: Vector(population.weights.schema))

    def _model_bytes(self) -> int:
        population = self._run.population
        return population.weights.schema.nbytes(self.compression) + population.buffers.schema.nbytes()

    def _describe_average(self, period: int) -> list[str]:
        return [f"bytes per exchange: an all-reduce of {size_text(self._model_bytes())}, {every(period)}"]


def every(period: int) -> str:
    return "at every step" if period == 1 else f"every {period} steps"
