"""Monitors of the workers, the network, the clients and the search."""

import math
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt.base import Fit, Monitor, Traffic, WorkerStrategy, World, ignores_weights
from lightning_dopt.strategies import Parle, RandomSearch


def _strategy_of(trainer: pl.Trainer) -> WorkerStrategy:
    """``setup`` has refused any other."""
    assert isinstance(trainer.strategy, WorkerStrategy)
    return trainer.strategy


class _StepMonitor(Monitor):
    """Is asked for a reading after each step. A new run starts a new history."""

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        Fit(trainer).require_workers(self)
        if stage == "fit":
            self._check(_strategy_of(trainer))
            if trainer.global_step == 0:
                self.load_state_dict({name: [] for name in self.saved})

    @override
    @ignores_weights
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._step = Fit(trainer).step

    @override
    @ignores_weights
    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if Fit(trainer).step > self._step:
            self._step = Fit(trainer).step
            self._after_step(trainer)

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._step > self.latest("step"):
            self._after_last_step(trainer)
        super().on_train_end(trainer, pl_module)

    def _check(self, strategy: WorkerStrategy) -> None:
        """Refuse a strategy that has nothing for this monitor."""

    def _after_step(self, trainer: pl.Trainer) -> None:
        raise NotImplementedError

    def _after_last_step(self, trainer: pl.Trainer) -> None:
        """The run has ended on a step with no reading."""


class ConsensusMonitor(_StepMonitor):
    """How far apart the workers are. Each reading costs a collective over the whole model.

    Logs ``dopt/consensus_distance`` (the root mean square distance of the weights from their mean),
    ``dopt/loss_spread`` (the deviation of the workers' losses) and, under Parle, ``dopt/gamma`` and ``dopt/rho``.

    Args:
        every_n_steps: The steps between readings.
    """

    def __init__(self, every_n_steps: int = 50) -> None:
        super().__init__()
        self.every_n_steps = arguments.count("every_n_steps", every_n_steps)

    @override
    def _check(self, strategy: WorkerStrategy) -> None:
        if strategy.is_federated:
            raise TypeError(
                "ConsensusMonitor has nothing to measure: clients start each round alike. Use ClientMonitor."
            )

    @override
    def _after_step(self, trainer: pl.Trainer) -> None:
        if self._step % self.every_n_steps == 0:
            strategy = trainer.strategy
            distance, spread = _spreads(Fit(trainer).world, strategy.root_device)
            scoping = strategy.report_metrics() if isinstance(strategy, Parle) else {}
            self.record(trainer, {"consensus_distance": distance, "loss_spread": spread, **scoping})


@torch.no_grad()
def _spreads(world: World, device: torch.device) -> tuple[Tensor, Tensor]:
    """The root mean square distance of the weights from their mean, and the deviation of the workers' last losses."""
    # The squared distances, then for each worker whether it has a loss, and that loss.
    table = torch.zeros(1 + 2 * world.members, dtype=torch.float64, device=device)
    present, losses = table[1:].view(2, -1)
    if world.size > 1:
        mean = world.exact_mean([worker.weights for worker in world.workers])
        for worker in world.workers:
            table[0] += (worker.weights - mean).norm().square() * worker.leads
    for index, loss in world.losses.items():
        present[index] = 1
        losses[index] = loss.reshape(())
    world.sum("spreads", table)
    variance = (present * (losses - losses.sum() / present.sum()).square()).sum() / present.sum()
    return (table[0] / world.size).sqrt(), variance.sqrt()


def _for_all_or_each(name: str, value: Any, interval: str) -> float | list[float] | None:
    if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0:
        return arguments.reals(name, value, interval)
    return None if value is None else arguments.real(name, value, interval)


class TrafficMonitor(_StepMonitor):
    """The run's traffic, at each logging step and at the end. It costs none itself.

    It logs the running totals ``dopt/exchanges``, ``dopt/samples`` and ``dopt/bytes_per_worker``, which is what a
    worker would have sent on average if each were a host of its own. ``dopt/bytes_down_per_worker`` is what it would
    have received. For this process it logs ``dopt/bytes_sent`` and ``dopt/wait_fraction``, the share of time spent
    waiting for others. Under NCCL it is the device that waits, which is timed by its events.

    Args:
        mbit: Also log ``dopt/simulated_seconds``, the time so far on such hosts with links of this rate in each
            direction. A list has a rate for each worker.
        latency: The seconds that a message takes on those links, beside the time for its bytes.
        step_seconds: The time that a worker's step computes there, or a list with each worker's. By default it is
            measured. In a federated rule, it is the time for one of a client's steps.
    """

    _unrecorded: tuple[Traffic, float] | None = None
    _simulated: Callable[[], float] | None = None

    def __init__(
        self,
        mbit: float | list[float] | None = None,
        latency: float = 0.0,
        step_seconds: float | list[float] | None = None,
    ) -> None:
        super().__init__()
        self.mbit = _for_all_or_each("mbit", mbit, "(0, inf)")
        self.latency = arguments.real("latency", latency, "[0, inf)")
        self.step_seconds = _for_all_or_each("step_seconds", step_seconds, "[0, inf)")
        if mbit is None and (self.latency or step_seconds is not None):
            raise ValueError("`latency` and `step_seconds` describe simulated hosts, which need a rate. Pass `mbit=`.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_simulated"}

    @override
    @ignores_weights
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        now = Fit(trainer).world.traffic
        waited = self.latest("dopt/wait_fraction") * self.latest("seconds")
        self._offsets = self.latest("dopt/bytes_sent") - now.bytes_sent, waited - now.seconds_waited
        if self.mbit is not None:
            so_far = self.history[-1].get("dopt/simulated_seconds", 0.0) if self.history else 0.0
            self._simulated = Fit(trainer).world.simulate(self.mbit, self.latency, self.step_seconds, so_far)

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._simulated = None

    @override
    def _after_step(self, trainer: pl.Trainer) -> None:
        self._unrecorded = Fit(trainer).world.traffic, self.seconds
        if Fit(trainer).is_log_step:
            self._after_last_step(trainer)

    @override
    def _after_last_step(self, trainer: pl.Trainer) -> None:
        if self._unrecorded is not None:
            (traffic, seconds) = self._unrecorded
            (sent, waited) = self._offsets
            self._unrecorded = None
            values = {
                "bytes_sent": sent + traffic.bytes_sent,
                "exchanges": traffic.exchanges,
                "wait_fraction": (waited + traffic.seconds_waited) / seconds,
                "bytes_per_worker": traffic.bytes_per_worker,
                "bytes_down_per_worker": traffic.bytes_down_per_worker,
                "samples": traffic.samples,
            }
            if self._simulated is not None:
                values["simulated_seconds"] = self._simulated()
            self.record(trainer, values, seconds)


class ClientMonitor(_StepMonitor):
    """Each federated round: ``dopt/cohort_size``, ``dopt/client_loss_mean`` and ``dopt/client_loss_worst_decile``.

    A client's loss is the mean over its batches of the round. ``cohorts`` lists each round's clients.
    """

    saved = ("history", "cohorts")

    def __init__(self) -> None:
        super().__init__()
        self.cohorts: list[list[int]] = []

    @override
    def _check(self, strategy: WorkerStrategy) -> None:
        if not strategy.is_federated:
            raise TypeError(f"ClientMonitor is for FedAvg and other federated rules, not {type(strategy).__name__}.")

    @override
    def _after_step(self, trainer: pl.Trainer) -> None:
        by_client = Fit(trainer).world.clients.losses
        losses = sorted(loss for loss in by_client.values() if not math.isnan(loss)) or [math.nan]
        worst = losses[-math.ceil(len(losses) / 10) :]
        self.cohorts.append(list(by_client))
        values = {
            "cohort_size": len(by_client),
            "client_loss_mean": sum(losses) / len(losses),
            "client_loss_worst_decile": sum(worst) / len(worst),
        }
        self.record(trainer, values)


class RuleMonitor(_StepMonitor):
    """Whatever the strategy's ``report_metrics`` returns, as ``dopt/<name>``, at each logging step and at the end."""

    @override
    def _after_step(self, trainer: pl.Trainer) -> None:
        if Fit(trainer).is_log_step:
            self._after_last_step(trainer)

    @override
    def _after_last_step(self, trainer: pl.Trainer) -> None:
        self.record(trainer, _strategy_of(trainer).report_metrics())


class SearchMonitor(RuleMonitor):
    """RandomSearch, at each logging step and at the end.

    Logs ``dopt/forward_passes`` (of all workers so far), ``dopt/estimate_norm`` and ``dopt/kept_fraction``, the share
    of steps that ``keep_best`` has remembered.
    """

    @override
    def _check(self, strategy: WorkerStrategy) -> None:
        if not isinstance(strategy, RandomSearch):
            raise TypeError(f"SearchMonitor is for RandomSearch, not {type(strategy).__name__}.")
