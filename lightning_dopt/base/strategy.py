"""The base class of all strategies, with the arguments that they have in common."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Annotated, Any

import numpy as np
from lightning.fabric.plugins.environments import ClusterEnvironment

from lightning_dopt import arguments
from lightning_dopt._describing import call_of
from lightning_dopt._engine.exchanges.mean import Mean
from lightning_dopt._engine.rule import has_one_model
from lightning_dopt._engine.run import Run
from lightning_dopt._engine.vectorized.refusals import refusal
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt._lightning.strategy import Adapter
from lightning_dopt.arguments import CountOrZero, Size, declared, one_of
from lightning_dopt.base.world import World
from lightning_dopt.codecs import Compression
from lightning_dopt.partitions import PartitionLike, _Given
from lightning_dopt.vector import Vector


def _group_size(name: str, value: Any) -> int | str:
    is_word = isinstance(value, str) and value.strip().isalpha()
    return arguments.choice(name, value, ["node"]) if is_word else arguments.count(name, value)


def _vectorize(name: str, value: Any) -> bool | int:
    return bool(value) if isinstance(value, bool | np.bool_) else arguments.count(name, value)


@declared
class WorkerStrategy(Adapter):
    """Workers that train apart. Subclass it, and write a rule with the tools of :attr:`world`.

    Args:
        workers: Any number from the number of processes up to ten million. ``None`` gives one for each process,
            unless a list as ``partition`` or a resumed checkpoint sets the number.
        partition: Each worker's data: ``None`` (as under DDP), ``"iid"``, ``"replicate"``, ``"datasets"``, a
            ``Partition``, or a list or dict with each worker's indices or ``Subset``.
        compression: The form in which the rule's messages travel: ``"bf16"``, ``"fp16"``, ``"int8"``, ``"int4"`` or a
            ``Codec``, such as ``TopK(1 / 32)``.
        group_size: This many consecutive workers share weights and average gradients; or ``"node"``.
        seed: The root of all the workers' random streams. ``None`` takes Lightning's global seed, else torch's.
        vectorize: Run a process's workers as one batched step, which is faster for small models. A number batches that
            many at a time.
        checkpoints: With ``"gathered"``, process 0 writes one file with all workers. With ``"local"``, each host writes
            its own workers, and no worker's state crosses the link.
        start_method: ``"popen"``, ``"spawn"``, ``"fork"`` or ``"forkserver"``. The default is popen, or fork in a
            notebook. One device needs none, and runs in the calling process.
        timeout: How long to wait for another process, as a ``timedelta`` or in seconds.
        process_group_backend: As for ``DDPStrategy``.
        cluster_environment: As for ``DDPStrategy``.
    """

    workers: Size | None = None
    partition: PartitionLike = None
    compression: Compression = None
    group_size: Annotated[int | str, _group_size] = 1
    seed: CountOrZero | None = None
    vectorize: Annotated[bool | int, _vectorize] = False
    checkpoints: Annotated[str, one_of("gathered", "local")] = "gathered"

    def __init__(
        self,
        *,
        start_method: str | None = None,
        timeout: float | timedelta = 1800.0,
        process_group_backend: str | None = None,
        cluster_environment: ClusterEnvironment | None = None,
    ) -> None:
        if start_method is not None:
            start_method = arguments.choice("start_method", start_method, ["popen", "spawn", "fork", "forkserver"])
        limit, name = arguments.duration("timeout", timeout), type(self).__name__
        super().__init__(start_method, limit, process_group_backend, cluster_environment)
        if self.workers is None and isinstance(self.partition, list | _Given):
            self.workers = len(self.partition)
        if self.group_size != 1 and (has_one_model(self) or self.is_federated):
            why = "its clients train one by one" if self.is_federated else "all its workers share their weights"
            raise TypeError(f"{name} takes no `group_size`, since {why}.")
        if self.workers is not None and isinstance(self.group_size, int) and self.workers % self.group_size:
            raise ValueError(f"`group_size={self.group_size}` does not divide `workers={self.workers}`.")
        if self.compression is not None and not self.runs_backward:
            raise TypeError(f"{name} takes no `compression`, since it sends no gradients and no weights.")

    def __repr__(self) -> str:
        return self._import_hint() or call_of(self, routine=arguments.parameters_of(WorkerStrategy))

    def _current_run(self) -> Run:
        if self._session is None:
            raise RuntimeError("The workers exist only while `fit` runs.")
        return self._session.run

    @property
    def world(self) -> World:
        """The tools that a rule is written with. They exist from :meth:`start` to the end of ``fit``."""
        return World(self._current_run())

    @property
    def current_worker(self) -> int:
        """The worker whose step is running. Between steps, this process's first."""
        run = self._current_run()
        if run.turns.together is not None:
            raise refusal(
                "the step reads `current_worker`", "Read it in a batch hook, and put what it gives in a tensor"
            )
        return (run.turns.current.worker if run.turns.current else run.population.active).index

    def exchange(self) -> AbstractContextManager[None]:
        """Short for ``world.exchange()``."""
        return World(self._current_run()).exchange()

    @property
    def replicas(self) -> list[Worker]:
        """The same as ``world.workers``."""
        return World(self._current_run()).workers

    def shared_state(self, name: str, like: str = "weights") -> Vector:
        """The same as ``world.shared``."""
        return World(self._current_run()).shared(name, like)

    def replica_state(self, name: str, like: str = "weights") -> list[Vector]:
        """The same as ``world.per_worker``."""
        return World(self._current_run()).per_worker(name, like)

    def average(self, vectors: Sequence[Vector], origin: Vector | None = None) -> Vector:
        """A ``world.mean`` that needs no declaring, started and finished at once. The next call overwrites it."""
        run = self._current_run()
        mean = run.handles.named.get("average") or World(run).mean("average")
        assert isinstance(mean, Mean)
        return mean.start(vectors, origin).wait()
