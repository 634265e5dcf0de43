"""One run of the fit loop: everything that exists from its first hook to its last."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_dopt import _seeds
from lightning_dopt._engine.comm.agreement import Meeting
from lightning_dopt._engine.comm.transport import PeerError, Transport
from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.workers.optimizers import Optimizers
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._lightning import hooks, stock_callbacks
from lightning_dopt._lightning.algorithm import Algorithm
from lightning_dopt._lightning.exchanges import Exchanges
from lightning_dopt._lightning.feed import Feed
from lightning_dopt._lightning.logs import Logs
from lightning_dopt._lightning.position import Position
from lightning_dopt._lightning.step import Stepper
from lightning_dopt._lightning.stopping import Stopper
from lightning_dopt._lightning.view import View
from lightning_dopt._patching import patched

# Lightning's own bookkeeping on the module.
_UNWATCHED = ("_current_fx_name", "_metric_attributes", "_param_requires_grad_state", "_trainer", "log")


@dataclass
class Setting:
    """What the processes agreed on before the optimizers and loaders were made."""

    layout: Layout
    transport: Transport
    meeting: Meeting
    seed: int
    sampler_seed: int
    memory: int = 0


def _shape_like(module: pl.LightningModule, saved: dict[str, Any]) -> None:
    """Repeat what the saved run did to the module's structure, which a ``state_dict`` doesn't hold."""
    for name, parameter in module.named_parameters():
        if parameter.requires_grad == (name in saved["trainable_at_start"]):  # else the user has changed their mind
            parameter.requires_grad_(name in saved["requires_grad"])
    for name, buffer in module.named_buffers():
        if saved["buffer_shapes"].get(name, list(buffer.shape)) != list(buffer.shape):  # a cache that has grown
            buffer.data = buffer.new_zeros(saved["buffer_shapes"][name])


class Run:
    def __init__(
        self,
        algorithm: Algorithm,
        trainer: pl.Trainer,
        setting: Setting,
        position: Position,
        saved: dict[str, Any] | None,
    ) -> None:
        self.algorithm, self.trainer, self.setting, self.position = algorithm, trainer, setting, position
        self.layout, self.transport, self.seed = setting.layout, setting.transport, setting.seed
        self.device = self.transport.device
        self.transport.step = position.step
        module, layout = trainer.lightning_module, algorithm._layout_at(self.layout, position.step)
        self.trainable_at_start = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        if saved:
            _shape_like(module, saved)
            layout = Layout(layout.workers, layout.processes, layout.rank, saved["sharing"])
        optimizers = Optimizers(partial(hooks.optimizers_and_schedulers, trainer), trainer.precision_plugin)
        with torch.no_grad():
            self.population = Population(
                module,
                optimizers,
                layout,
                self.device,
                trained=saved["trained"] if saved else (),
                unwatched=_UNWATCHED,
                loose=algorithm._one_model,
            )
        self.population.before_restructuring.append(algorithm._settle)
        self.feed, self.logs = Feed(trainer, self.transport), Logs(trainer, self.transport)
        self.exchanges, self.view, self.stepper = Exchanges(self), View(self), Stepper(self)
        self._suspects = [
            c for c in hooks.callbacks_of(trainer) if hooks.defines(c, "on_train_batch_start", "on_train_batch_end")
        ]
        self._made: set[str] = set()
        self.exact = True
        self.begun = False
        """Whether setting up succeeded. If not, there is nothing worth saving."""

    def reseed(self, *keys: int) -> None:
        _seeds.seed_globals(_seeds.derive(self.seed, *keys), self.device)

    def start_algorithm(self) -> None:
        layout = self.population.layout
        for ranks in dict.fromkeys([layout.leaders, *map(layout.holders_of, range(layout.groups))]):
            self.transport.connect(ranks)
        before = set(vars(self.algorithm))
        with torch.no_grad():
            self.algorithm.start()
        self._made |= vars(self.algorithm).keys() - before

    @property
    def transient(self) -> set[str]:
        """The algorithm's attributes that belong to this run."""
        return self._made

    def step(self, row: list[Any], last: bool) -> None:
        self.view.hide()
        self.transport.step = self.position.step + 1
        layout = self.algorithm._layout_at(self.layout, self.position.step)
        if layout.group_size < self.population.layout.group_size:
            self.population.share()
            self.population.regroup(layout.group_size)
            self.start_algorithm()
        self.stepper.step(row, last)

    @contextmanager
    def watching_callbacks(self) -> Iterator[None]:
        """A callback's batch hooks see one worker, so a write of theirs would depend on the layout."""
        if not self._suspects or self.layout.groups == 1 or self.algorithm._one_model:
            yield
            return
        tensors = self.population.weights.tensors
        versions = [tensor._version for tensor in tensors]
        yield
        if tensors is self.population.weights.tensors and self.view.display is None:
            pointers = self.population.active.replica.weights.pointers
            if versions != [tensor._version for tensor in tensors] or pointers != [t.data_ptr() for t in tensors]:
                names, self._suspects = ", ".join(type(callback).__name__ for callback in self._suspects), []
                rank_zero_warn(
                    f"A callback ({names}) wrote to the weights in a batch hook. That reaches only the first worker of"
                    " each process. Write in the module's `on_train_batch_end`, which runs for every worker."
                )

    @contextmanager
    def session(self) -> Iterator[None]:
        """However it ends, the module is left with the consensus, and no request or thread is left."""
        trainer = self.trainer
        with ExitStack() as stack:
            stack.enter_context(_seeds.preserved(self.device))
            stack.enter_context(patched(*self.stepper.patches(), *stock_callbacks.patches(self)))
            if self.algorithm._counts_rounds:
                stack.enter_context(stock_callbacks.counting_rounds(trainer))
                stack.enter_context(
                    patched((trainer, "log_every_n_steps", min(1, getattr(trainer, "log_every_n_steps", 1))))
                )
            self.stopper = Stopper(trainer, self.setting.meeting)
            stack.callback(self.stopper.close)
            stack.callback(self.feed.close)
            try:
                try:
                    yield
                except SIGTERMException:
                    self.view.show()
                    raise
                self.view.show()
            except BaseException as error:
                if not (isinstance(error, SIGTERMException) and self.stopper.granted):
                    self._salvage()
                if _is_network_error(error):
                    raise self.transport.failure(error) from error
                raise

    def _salvage(self) -> None:
        self.transport.isolate()
        self.setting.meeting.leave()
        self.exact = self.transport.size == 1 and not self.stepper.in_step
        with suppress(Exception):  # the first error is the one to report
            self.view.show(finished=False, trusting=True)


def _is_network_error(error: BaseException) -> bool:
    """Collectives of Lightning's, torchmetrics' or the user's own fail with plain RuntimeErrors."""
    if isinstance(error, PeerError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, torch.distributed.DistError) or "gloo/" in str(error)
