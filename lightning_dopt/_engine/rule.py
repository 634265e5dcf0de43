"""What the engine asks of an algorithm. ``WorkerStrategy`` is this, with arguments and tools."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.steps.batch import Batch
from lightning_dopt._engine.steps.gradients import Gradients
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt.vector import Vector


class Rule:
    """Workers that train apart. Every hook runs with gradients off."""

    workers: int | None = None
    partition: Any = None
    seed: int | None = None
    compression: Any = None
    group_size: int | str = 1
    checkpoints: str = "gathered"
    vectorize: bool | int = False

    same_start: bool = True
    """False if each worker is to draw its trainable weights anew, after :meth:`start`. A resume ignores it."""
    synchronous_steps: float = 0
    """For this many steps all workers share one set of weights, and average their gradients. It may be ``math.inf``."""
    runs_backward: bool = True
    """False if the rule always gives ``batch.train`` an estimate."""
    needs_automatic_optimization: bool = False
    """True if the rule relies on one update for each step, or runs ``training_step`` several times for it."""
    needs_peers: bool = True
    """False if the rule is of use with one worker, so that no warning is due."""
    epoch_fraction: float | None = None
    """If set, batches keep their members, an epoch has this share of its steps, and ``choose_batches`` fills it."""
    workers_per_round: int | None = None
    """In a federated rule: the size of a cohort, if it is known. ``vectorize`` makes room for that many."""
    server_data: Any = None
    """In a federated rule: the part of the training set that is withheld for ``world.clients.train_server``."""

    @property
    def is_federated(self) -> bool:
        """Whether the rule has ``choose_cohort``. A step is then a round, and ``workers`` counts the clients."""
        return type(self).choose_cohort is not Rule.choose_cohort

    def start(self) -> None:
        """Called once the workers exist, before a checkpoint is loaded into them. Declare state and exchanges here."""

    def before_step(self, step: int) -> None:
        """Called before the workers take ``step``, which counts from 1. Accumulated batches are one step."""

    def local_update(self, batch: Batch) -> None:
        """Called for every batch, to train this process's workers on it. In a federated rule, it runs the round."""
        batch.train()

    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        """Called before each of a worker's optimizer steps."""

    def after_step(self, step: int) -> None:
        """Called after all of this process's workers have taken ``step``."""

    def choose_cohort(self, round: int) -> Mapping[int, int]:
        """The clients of a round, counted from 0, each with its number of batches. Writing it makes a rule federated.

        It must give the same answer on all processes.
        """
        raise NotImplementedError

    def choose_batches(self, counts: Sequence[int], steps: int, done: int) -> np.ndarray:
        """With ``epoch_fraction``: for each worker, which of its ``counts[worker]`` batches it gets at each step.

        It is called for each epoch, after ``done`` batches, and must give the same answer on all processes.
        """
        return (done + np.arange(steps)) % np.array(counts)[:, None]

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
        """Any state that was not declared, as tensors and plain values. Process 0's is saved, and all load it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of :meth:`state_dict`."""


def has_one_model(rule: Rule) -> bool:
    return math.isinf(rule.synchronous_steps)


def at_once(rule: Rule) -> int:
    """The most steps that ``vectorize`` runs as one, or 0 without it."""
    return 2**31 if rule.vectorize is True else int(rule.vectorize)


def has_shared_model(rule: Rule) -> bool:
    return rule.is_federated or type(rule).shared_model is not Rule.shared_model


def layout_at(rule: Rule, layout: Layout, step: float) -> Layout:
    """The workers that are held in memory, and who shares weights, after ``step`` steps."""
    if rule.is_federated:  # a process holds only the clients that it trains at once
        seats = min(at_once(rule) or 1, math.ceil((rule.workers_per_round or layout.workers) / layout.processes))
        return Layout(seats * layout.processes, layout.processes, layout.rank)
    return (
        replace(layout, group_size=layout.workers) if step < rule.synchronous_steps or has_one_model(rule) else layout
    )
