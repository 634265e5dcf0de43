"""What the engine asks of an algorithm. ``WorkerStrategy`` is this, with arguments and tools."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_dopt._engine.batch import Batch
from lightning_dopt._engine.gradients import Gradients
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt.vector import Vector


class Rule:
    """What a ``WorkerStrategy`` may override. Every process calls the hooks, and those of a step with gradients off."""

    workers: int | None = None
    partition: Any = None
    seed: int | None = None
    compression: Any = None
    group_size: int | str = 1
    checkpoints: str = "gathered"
    vectorize: bool | int = False
    allow_repeats: bool = False
    shard: Any = False
    sites: Any = None
    """A rule with rounds may declare it as an argument of the type ``sites.SitesLike``. See ``world.rounds``."""

    can_shard: bool = False
    """True if the rule is right when each process of a group has only a shard of every vector."""
    same_start: bool = True
    """False if each worker is to draw its trainable weights anew, after :meth:`start`. A resume ignores it.

    A worker's own state that is like the weights follows them.
    """
    synchronous_steps: float = 0
    """For this many steps all workers share one set of weights, and average their gradients. It may be ``math.inf``.

    After a finite number, state that is like the weights starts again from them.
    """
    runs_backward: bool = True
    """False if the rule always gives ``batch.train`` an estimate."""
    needs_automatic_optimization: bool = False
    """True if the rule relies on one update for each step, or runs ``training_step`` several times for it."""
    adjusts_gradients: bool = True
    """False while ``adjust_gradients`` would do nothing, which saves calling it for every worker."""
    needs_peers: bool = True
    """False if the rule is of use with one worker, so that no warning is due."""
    epoch_fraction: float | None = None
    """If set, batches keep their members, an epoch has this share of its steps, and ``choose_batches`` fills it."""
    has_rests: bool = False
    """True if ``resting_workers`` is to be asked."""
    placement_arguments: Collection[str] = (
        "workers",
        "checkpoints",
        "vectorize",
        "allow_repeats",
        "same_start",
        "shard",
    )
    """The arguments that only say where and how the work is done. No saved state depends on them.

    A resume does not blame them for state that it drops.
    """
    unsaved_attributes: Collection[str] = ()
    """Attributes, of the rule or of the module, that change during a run and may start afresh in a resume."""
    seed_arguments: Collection[str] = ("seed",)
    """The arguments in which processes may differ, because all take process 0's. No checkpoint lists them."""

    def start(self) -> None:
        """Called once the workers exist, before a checkpoint is loaded into them. Declare state and exchanges here."""

    def after_resume(self) -> None:
        """Called once a checkpoint is in the workers. A rule can mend here what ``world.fresh_workers`` have broken."""

    def before_step(self, step: int) -> None:
        """Called before the workers take ``step``, which counts from 1. Accumulated batches are one step."""

    def local_update(self, batch: Batch) -> None:
        """Called for every batch, to train this process's workers on it."""
        batch.train()

    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        """Called before each of a worker's optimizer steps."""

    def after_step(self, step: int) -> None:
        """Called after all of this process's workers have taken ``step``."""

    def choose_batches(self, counts: Sequence[int], steps: int, done: int) -> np.ndarray:
        """With ``epoch_fraction``: for each worker, which of its ``counts[worker]`` batches it gets at each step.

        It is called for each epoch, after ``done`` batches, and must give the same answer on all processes.
        """
        return (done + np.arange(steps)) % np.array(counts)[:, None]

    def resting_workers(self, step: int) -> Collection[int]:
        """With ``has_rests``: the workers that sit ``step`` out. They take no batch, and read on in their data later.

        It is also asked ahead of time, and must depend on ``step`` alone.
        """
        return ()

    def consensus(self) -> Vector | None:
        """The weights that users see, if they are not the workers' mean. They must be the same on all processes."""
        return None

    def shared_model(self) -> Vector | None:
        """The model that a new worker starts from. A rule that has one keeps its state when ``workers`` changes."""
        return None

    def preview(self) -> tuple[Vector, Vector | None] | None:
        """Weights and buffers that stand in for the consensus until training ends, because they cost no traffic.

        They must be the same on all processes. None for the buffers takes the workers' mean.
        """
        return None

    def report_metrics(self) -> Mapping[str, Any]:
        """Numbers by name, which ``RuleMonitor`` logs."""
        return {}

    def describe(self) -> list[str]:
        """Lines for the summary at the start. Declared exchanges describe themselves."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """State that is neither declared nor a plain attribute. Process 0's is saved, and all load it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of :meth:`state_dict`."""


def overrides(rule: Rule, hook: str) -> bool:
    return getattr(getattr(rule, hook), "__func__", None) is not getattr(Rule, hook)
