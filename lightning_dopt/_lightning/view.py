"""When the module shows the consensus: only while somebody looks, since it costs a collective."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_dopt import _seeds
from lightning_dopt._engine.workers.consensus import Display
from lightning_dopt._engine.workers.records import on_host
from lightning_dopt._lightning import hooks
from lightning_dopt._seeds import Stream

if TYPE_CHECKING:
    from lightning_dopt._lightning.run import Run

_EPOCH_HOOKS = ("on_train_start", "on_train_epoch_start", "on_train_epoch_end")


class View:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self.display: Display | None = None
        self._sealed: dict[str, Tensor] | None = None
        # A callback may be on one process only, and showing is a collective.
        names = [name for name in _EPOCH_HOOKS if hooks.anyone_defines(run.trainer, name)]
        self._watched = {name for theirs in run.transport.from_all(names) for name in theirs}

    def show(self, finished: bool = True, trusting: bool = False) -> Display:
        """``finished`` lets callbacks put the last touches to it. ``trusting`` allows weights that are not finite."""
        if self.display is not None:
            return self.display
        run, algorithm = self._run, self._run.algorithm
        if run.stepper.in_step:
            run.population.collect()
        else:
            run.population.reclaim()
            run.population.share()
        with torch.no_grad():
            algorithm._settle()
            reports = run.transport.from_all((algorithm._not_finite(), algorithm._written()))
            if not trusting:
                self._refuse(sorted({worker for workers, _ in reports for worker in workers}))
            written = {name for _, names in reports for name in names}
            self.display = Display(run.population, run.transport, *algorithm._consensus(), written)
        if finished and not run.transport.isolated and not run.stepper.in_step:
            for callback in hooks.callbacks_of(run.trainer):
                if hasattr(callback, "_on_consensus"):
                    callback._on_consensus(run.trainer)
        self.display.mark()
        return self.display

    def hide(self) -> None:
        if self.display is not None:
            self._agree_on_plateaus()
            display, self.display = self.display, None
            with torch.no_grad():
                display.close()

    def _agree_on_plateaus(self) -> None:
        """Under manual optimization the module steps these itself, each process with its own value."""
        run = self._run
        for config in () if run.stepper.automatic else run.trainer.lr_scheduler_configs:
            if isinstance(scheduler := config.scheduler, ReduceLROnPlateau) and not run.transport.alone():
                groups = scheduler.optimizer.param_groups
                state, rates = run.transport.from_first((scheduler.state_dict(), [float(g["lr"]) for g in groups]))
                scheduler.load_state_dict(state)
                for group, rate in zip(groups, rates, strict=True):
                    group["lr"] = rate

    @contextmanager
    def hooks(self, name: str, always: bool = False) -> Iterator[None]:
        """Around hooks that see the consensus. They draw the same random numbers on every process."""
        run = self._run
        if always or name in self._watched:
            self.show()
        run.reseed(Stream.HOOKS, run.position.batches, len(name))
        with self.display.noting_assignments() if self.display else nullcontext():
            yield

    @contextmanager
    def glance(self, finished: bool = True) -> Iterator[None]:
        """The consensus, and afterwards whatever was showing before."""
        if self.display is not None:
            yield
            return
        with _seeds.preserved(self._run.device):
            display = self.show(finished)
        try:
            yield
        finally:
            self.display = None
            with torch.no_grad():
                display.withdraw() if self._run.stepper.in_step else display.close()

    def edits(self) -> dict[str, Tensor]:
        """Changes to the consensus that the workers have yet to get. Other changes are passed on now."""
        if self._sealed is not None:
            return self._sealed
        if not self._run.stepper.in_step:
            self.display.share() if self.display else self._run.population.share()
        return on_host(self.display.edits()) if self.display else {}

    def seal(self) -> None:
        """The hooks to come run only because training stops here. A resumed run must not feel them."""
        self._sealed = self.edits()

    def check_finite(self) -> None:
        self._refuse(self._run.algorithm._not_finite())

    def _refuse(self, workers: list[int]) -> None:
        if workers and not hooks.is_tuning(self._run.trainer):  # the learning rate finder diverges on purpose
            raise RuntimeError(
                f"At step {self._run.position.step}, the weights of worker{'s' * (len(workers) > 1)}"
                f" {', '.join(map(str, workers))} are not finite (NaN or inf). Nothing was saved over the last good"
                " checkpoint. Try a lower learning rate, gradient clipping or more frequent exchanges."
            )
