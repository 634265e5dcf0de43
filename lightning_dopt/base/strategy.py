"""The base class of all strategies, with the arguments that they have in common."""

import math
from collections.abc import Collection
from datetime import timedelta
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from lightning.fabric.plugins.environments import ClusterEnvironment
from torch import nn
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt._describing import call_of
from lightning_dopt._engine.federated.rule import FederatedRule
from lightning_dopt._engine.run import Run
from lightning_dopt._lightning.sharding import obstacle_in
from lightning_dopt._lightning.strategy import Adapter
from lightning_dopt.arguments import CountOrZero, Flag, Size, declared, one_of
from lightning_dopt.base.world import World
from lightning_dopt.codecs import Compression
from lightning_dopt.partitions import PartitionLike, _Given

_NO_WORKERS = "The workers exist only while `fit` runs."


def _group_size(name: str, value: Any) -> int | str:
    is_word = isinstance(value, str) and value.strip().isalpha()
    return arguments.choice(name, value, ["node"]) if is_word else arguments.count(name, value)


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_) or str(value).strip().lower() in ("true", "false")


def _vectorize(name: str, value: Any) -> bool | int:
    return arguments.flag(name, value) if _is_flag(value) else arguments.count(name, value)


def _shard(name: str, value: Any) -> bool | list[type | str]:
    if value is None or _is_flag(value):
        return value is not None and arguments.flag(name, value)
    kinds = list(value) if isinstance(value, Collection) and not isinstance(value, str) else [value]
    if not kinds or not all(isinstance(k, str) or (isinstance(k, type) and issubclass(k, nn.Module)) for k in kinds):
        raise TypeError(f"`{name}` must be True, False, or layer classes or their names, not {value!r}.")
    return [kind.strip() if isinstance(kind, str) else kind for kind in kinds]


@declared
class WorkerStrategy(Adapter, FederatedRule):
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
        shard: Spread each group's weights over its processes with FSDP2. Layer classes, or their names, say what its
            units are. By default they are the module's repeated blocks.
        checkpoints: With ``"gathered"``, process 0 writes one file with all workers. With ``"local"``, each host writes
            its own workers, and no worker's state crosses the link.
        allow_repeats: Go on where the place in the training data can't be kept, as when a stream that is split among
            the processes resumes on another number of them. The stream then starts again.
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
    shard: Annotated[bool | str | list[str] | type | list[type], _shard] = False
    checkpoints: Annotated[str, one_of("gathered", "local")] = "gathered"
    allow_repeats: Flag = False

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
        if not isinstance(cluster_environment, ClusterEnvironment | None):
            raise TypeError(
                f"`cluster_environment` must be an object such as `SLURMEnvironment()`, not {cluster_environment!r}."
                " Without it, Lightning finds the launcher itself."
            )
        limit = arguments.duration("timeout", timeout)
        name = type(self).__name__
        super().__init__(start_method, limit, process_group_backend, cluster_environment)
        if self.workers is None and isinstance(self.partition, list | _Given):
            self.workers = len(self.partition)
        if self.group_size != 1 and (math.isinf(self.synchronous_steps) or self.is_federated):
            why = "its clients train one by one" if self.is_federated else "all its workers share their weights"
            raise TypeError(f"{name} takes no `group_size`, since {why}.")
        if self.workers is not None and isinstance(self.group_size, int) and self.workers % self.group_size:
            raise ValueError(f"`group_size={self.group_size}` does not divide `workers={self.workers}`.")
        if self.compression is not None and not self.runs_backward:
            raise TypeError(f"{name} takes no `compression`, since it sends no gradients and no weights.")
        if self.shard and (obstacle := obstacle_in(self)):
            raise ValueError(f"The model can't be sharded. {obstacle}.")

    def __repr__(self) -> str:
        return self._import_hint() or call_of(self, routine=arguments.parameters_of(WorkerStrategy))

    @override
    def _equip(self, run: Run) -> None:
        self.world = World(run)

    @cached_property
    def world(self) -> World:
        """The tools that a rule is written with. They exist from :meth:`start` to the end of ``fit``."""
        raise RuntimeError(_NO_WORKERS)

    @property
    def current_worker(self) -> int:
        """The worker whose step is running. Between steps, this process's first."""
        if self._driver is None:
            raise RuntimeError(_NO_WORKERS)
        return self._driver.run.step.current_worker
