"""Monitors of the workers, the network, the clients and the search."""

import math
import time
from typing import Any

import lightning.pytorch as pl
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt._lightning import hooks, published
from lightning_dopt.callbacks.exchange import ExchangeCallback
from lightning_dopt.callbacks.history import Recorder
from lightning_dopt.strategies import FedAvg, RandomSearch


class _Monitor(Recorder, ExchangeCallback):
    """Is asked for a reading after each step. A new run starts a new history."""

    _strategy: type = object

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and not isinstance(trainer.strategy, self._strategy):
            raise TypeError(
                f"{type(self).__name__} is for {self._strategy.__name__}, not {type(trainer.strategy).__name__}."
            )
        if stage == "fit" and trainer.global_step == 0:
            self.load_state_dict({name: [] for name in self._state})

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._step = published.step(trainer)

    @override
    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if published.step(trainer) > self._step:
            self._step = published.step(trainer)
            self._after_step(trainer)

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._step > self._last("step"):
            self._after_last_step(trainer)
        super().on_train_end(trainer, pl_module)

    def _after_step(self, trainer: pl.Trainer) -> None:
        raise NotImplementedError

    def _after_last_step(self, trainer: pl.Trainer) -> None:
        """The run has ended on a step with no reading."""


class ConsensusMonitor(_Monitor):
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
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and isinstance(trainer.strategy, FedAvg):
            raise TypeError(
                "ConsensusMonitor has nothing to measure: clients start each round alike. Use ClientMonitor."
            )

    @override
    def _after_step(self, trainer: pl.Trainer) -> None:
        if self._step % self.every_n_steps == 0:
            distance, spread = published.spreads(trainer)
            scoping = {
                name: value for name, value in published.diagnostics(trainer).items() if name in ("gamma", "rho")
            }
            self._record(trainer, {"consensus_distance": distance, "loss_spread": spread, **scoping})


class TrafficMonitor(_Monitor):
    """What this process has sent, at each logging step and at the end. It costs no traffic.

    Logs the running totals ``dopt/bytes_sent`` and ``dopt/exchanges``, and ``dopt/wait_fraction``, the share of time
    spent waiting for other processes. Under NCCL the device waits and the host doesn't, so that share is too low.
    """

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        now, waited = published.traffic(trainer), self._last("dopt/wait_fraction") * self._last("seconds")
        self._offsets = self._last("dopt/bytes_sent") - now.bytes_sent, waited - now.seconds_waited

    @override
    def _after_step(self, trainer: pl.Trainer) -> None:
        self._latest = published.traffic(trainer), time.perf_counter() - self._began
        if hooks.is_log_step(trainer):
            self._after_last_step(trainer)

    @override
    def _after_last_step(self, trainer: pl.Trainer) -> None:
        if latest := vars(self).pop("_latest", None):
            (traffic, seconds), (sent, waited) = latest, self._offsets
            values = {
                "bytes_sent": sent + traffic.bytes_sent,
                "exchanges": traffic.exchanges,
                "wait_fraction": (waited + traffic.seconds_waited) / seconds,
            }
            self._record(trainer, values, seconds)


class ClientMonitor(_Monitor):
    """Each round of FedAvg: ``dopt/cohort_size``, ``dopt/client_loss_mean`` and ``dopt/client_loss_worst_decile``.

    A client's loss is the mean over its batches of the round. ``cohorts`` lists each round's clients.
    """

    _strategy = FedAvg
    _state = ("history", "cohorts")

    def __init__(self) -> None:
        super().__init__()
        self.cohorts: list[list[int]] = []

    @override
    def _after_step(self, trainer: pl.Trainer) -> None:
        by_client = published.diagnostics(trainer)["client_losses"]
        losses = sorted(loss for loss in by_client.values() if not math.isnan(loss)) or [math.nan]
        worst = losses[-math.ceil(len(losses) / 10) :]
        self.cohorts.append(list(by_client))
        values = {
            "cohort_size": len(by_client),
            "client_loss_mean": sum(losses) / len(losses),
            "client_loss_worst_decile": sum(worst) / len(worst),
        }
        self._record(trainer, values)


class SearchMonitor(_Monitor):
    """RandomSearch, at each logging step and at the end.

    Logs ``dopt/forward_passes`` (of all workers so far), ``dopt/estimate_norm`` and ``dopt/kept_fraction``, the share
    of steps that ``keep_best`` has remembered.
    """

    _strategy = RandomSearch

    @override
    def _after_step(self, trainer: pl.Trainer) -> None:
        if hooks.is_log_step(trainer):
            self._after_last_step(trainer)

    @override
    def _after_last_step(self, trainer: pl.Trainer) -> None:
        self._record(trainer, published.diagnostics(trainer))
