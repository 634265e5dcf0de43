"""A strategy's processes: starting them, and the collectives that Lightning and users call on them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.run import Setting
from lightning_dopt._lightning.launcher import Launcher
from lightning_dopt._lightning.session import Session
from lightning_dopt._patching import patched


def _warn_if_communicators_take_turns() -> None:
    version = torch.version.cuda
    is_old = tuple(map(int, version.split(".")[:2])) < (12, 3) if version else torch.version.hip is not None
    if is_old and os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] != "0":
        rank_zero_warn(
            "Groups need `NCCL_LAUNCH_ORDER_IMPLICIT=1`. Below CUDA 12.3, and under ROCm, that makes a group's"
            " gradients wait for the exchange between groups, so it does not overlap with the steps. The result is the"
            " same. For the overlap, use a driver and a build of torch for CUDA 12.3 or later."
        )


class Processes(Rule, DDPStrategy):
    """It is a DDPStrategy for its launchers and collectives, and because other code checks."""

    _setting: Setting | None = None
    _session: Session | None = None
    _syncing = True
    _patience: timedelta

    @property
    def _processes(self) -> int:
        return self.num_nodes * self.num_processes

    @property
    def _trainer(self) -> pl.Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _transport(self) -> Transport:
        if self._setting is not None:
            return self._setting.transport
        joined = self._processes > 1 and torch.distributed.is_initialized()
        rank, size = (self.global_rank, self._processes) if joined else (0, 1)
        return Transport(rank, size, self.root_device, self._patience)

    @override
    def _configure_launcher(self) -> None:
        self._launcher = None
        if self._processes > 1 and self._start_method == "popen":
            super()._configure_launcher()
        elif self._processes > 1:
            self._launcher = Launcher(self, self._start_method)  # type: ignore[arg-type]

    def _check_processes(self) -> None:
        if self.world_size != self._processes:
            raise ValueError(
                f"{type(self.cluster_environment).__name__} has {self.world_size} processes (tasks), but the Trainer"
                f" has devices={self.num_processes} x num_nodes={self.num_nodes} = {self._processes}. Make them equal."
            )
        if self.workers is not None and self.workers < self._processes:
            raise ValueError(
                f"`workers={self.workers}` is fewer than the {self._processes} processes, and each needs at least one."
                " Use more workers or fewer devices."
            )

    @override
    def setup_distributed(self) -> None:
        if self._processes > 1:
            if self.group_size != 1:  # gradients in a group and weights between groups use two communicators at once
                os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
            super().setup_distributed()
            if self.group_size != 1 and self._transport.nccl:
                _warn_if_communicators_take_turns()

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not (transport := self._transport).alone():
            with transport.guard():
                super().barrier()

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if (transport := self._transport).alone():
            return obj
        with transport.guard():
            return super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not self._syncing or (transport := self._transport).alone():
            return tensor
        self._refuse_in_turn("reduce")
        with transport.guard():
            return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._refuse_in_turn("all_gather")
        return tensor if self._transport.alone() else super().all_gather(tensor, group, sync_grads)

    def _refuse_in_turn(self, what: str) -> None:
        run = self._session and self._session.run
        if run and run.turns.in_step and run.turns.current and run.layout.workers > run.layout.processes:
            raise RuntimeError(
                f"`{what}` in a training step needs all workers in that step at once, but workers in one process take"
                " turns. Run one worker per process."
            )

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with patched((self._session.run.groups, "blocked", True)) if self._session else nullcontext():
            yield

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        """DDP's names stay DDP's."""


_BY_CLASS = vars(_AcceleratorConnector)["is_distributed"]


def _is_distributed(connector: Any) -> bool:
    strategy = connector.strategy
    return strategy._processes > 1 if isinstance(strategy, Processes) else _BY_CLASS.fget(connector)


# Lightning calls every DDPStrategy distributed, so its Tuner and Optuna's pruning refuse one device. The Tuner asks
# before a strategy has met its Trainer, so the answer can only be changed here.
_AcceleratorConnector.is_distributed = property(_is_distributed)  # type: ignore[method-assign, assignment]
