"""Stopping all processes at one step boundary, whichever of them asks."""

import os
from contextlib import suppress
from enum import IntEnum
from types import FrameType
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from lightning_dopt._engine.comm.agreement import Rendezvous, StopVote
from lightning_dopt._lightning.checkpoint_io import finish_writing
from lightning_dopt._patching import patched

_TRY_AGAIN = 75  # EX_TEMPFAIL


class Reason(IntEnum):
    NONE = 0
    MAX_STEPS = 1
    SHOULD_STOP = 2
    SIGTERM = 3
    REQUEUE = 4


class Signals(_SignalConnector):
    """Lightning's handlers broadcast and save from wherever a signal finds them. In ``fit``, these only note it."""

    received = Reason.NONE
    requeue_is_due = False

    @override
    def register_signal_handlers(self) -> None:
        self.received = Reason.NONE
        super().register_signal_handlers()

    @override
    def _sigterm_notifier_fn(self, signum: Any, frame: FrameType) -> None:
        if self.trainer.state.fn == "fit":
            self.received = max(self.received, Reason.SIGTERM)
        else:
            super()._sigterm_notifier_fn(signum, frame)

    @override
    def _slurm_sigusr_handler_fn(self, signum: Any, frame: FrameType) -> None:
        if self.trainer.state.fn == "fit":
            self.received = Reason.REQUEUE
        else:
            super()._slurm_sigusr_handler_fn(signum, frame)

    def requeue(self) -> None:
        """After the callbacks' ``on_exception``: SLURM may end the tasks as soon as it has the request."""
        trainer = self.trainer
        strategy = trainer.strategy
        environment: Any = getattr(strategy, "cluster_environment", None)
        self.requeue_is_due = False
        save = trainer.save_checkpoint

        def save_and_wait(*args: Any, **kwargs: Any) -> None:
            save(*args, **kwargs)
            finish_writing(strategy.checkpoint_io)
            strategy.barrier()

        with patched((trainer, "save_checkpoint", save_and_wait)):
            super()._slurm_sigusr_handler_fn(environment.requeue_signal, None)  # type: ignore[arg-type]
        with suppress(RuntimeError):
            strategy.barrier()  # a task that left earlier could end the job before it is requeued


class Stopper:
    def __init__(self, trainer: pl.Trainer, rendezvous: Rendezvous) -> None:
        self._trainer = trainer
        self._transport = rendezvous.transport
        self._vote = StopVote(rendezvous) if rendezvous.transport.size > 1 else None
        self.granted = Reason.NONE
        self.catching_up = False
        """This process asked to stop, and goes on to where the others are."""

    def gate(self) -> None:
        trainer = self._trainer
        signals = trainer._signal_connector
        assert isinstance(signals, Signals)
        wish = signals.received
        if not wish and trainer.should_stop and trainer.fit_loop._can_stop_early:
            wish = Reason.SHOULD_STOP
        # Under manual optimization, processes may count steps differently.
        if (
            not wish
            and not trainer.lightning_module.automatic_optimization
            and 0 <= trainer.max_steps <= trainer.global_step
        ):
            wish = Reason.MAX_STEPS
        self.granted = wish if self._vote is None else Reason(self._vote.gate(int(wish)))
        self.catching_up = not self.granted and (self.catching_up or bool(wish))
        if wish == Reason.SHOULD_STOP or self.granted == Reason.SHOULD_STOP:
            trainer.should_stop = self.granted == Reason.SHOULD_STOP
        if self.granted >= Reason.SIGTERM:
            signals.requeue_is_due = self.granted == Reason.REQUEUE
            signals.received_sigterm = True
            raise SIGTERMException(_TRY_AGAIN) if self._goes_on_elsewhere(signals) else SIGTERMException

    def _goes_on_elsewhere(self, signals: Signals) -> bool:
        """Whether some hosts have had their notice and others not. torchrun restarts those only if they fail."""
        if self.granted != Reason.SIGTERM or not int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
            return False
        everyones = self._transport.from_all((self._trainer.node_rank, bool(signals.received)))
        staying = {host for host, is_signalled in everyones if not is_signalled}
        return 0 < len(staying) < len({host for host, _ in everyones})

    def is_done(self, by_lightning: bool) -> bool:
        return bool(self.granted) or (by_lightning and not self.catching_up)

    def close(self) -> None:
        if self._vote is not None:
            self._vote.close()
