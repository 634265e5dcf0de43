"""Learning tasks in sequence under any strategy: when a task ends, and the projection at each update."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_dopt import _plain, _seeds
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.recall import Recall, draw_task
from lightning_dopt._engine.data.sources import Source
from lightning_dopt._flat import widened
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.courier import send_home
from lightning_dopt._lightning.preflight import free_memory, size_text
from lightning_dopt._lightning.replay import Replayer, rehearsal
from lightning_dopt._patching import patched
from lightning_dopt._seeds import Stream
from lightning_dopt.memory import EpisodicMemory
from lightning_dopt.projection import project_gem


def check_reloading(trainer: pl.Trainer, epochs_per_task: int | None) -> None:
    every = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
    if epochs_per_task is not None and (not every or epochs_per_task % every):
        raise ValueError(
            f"With `epochs_per_task={epochs_per_task}` the loader must change with the task. Pass"
            f" `Trainer(reload_dataloaders_every_n_epochs={epochs_per_task})`."
        )


def ends_a_task(trainer: pl.Trainer, epochs_per_task: int | None) -> bool:
    """At the end of an epoch: whether it completes one of several tasks in this fit."""
    return epochs_per_task is not None and trainer.is_last_batch and (trainer.current_epoch + 1) % epochs_per_task == 0


def ends_the_fit(trainer: pl.Trainer) -> bool:
    """At the end of an epoch: whether no other follows. The epoch's checkpoint should then hold the task."""
    return _spent(trainer, trainer.current_epoch + 1)


def _spent(trainer: pl.Trainer, epochs: int) -> bool:
    max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
    return 0 <= max_epochs <= epochs or 0 <= trainer.max_steps <= trainer.global_step


def _refuse_collective(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "Processes replay different numbers of batches, so a `training_step` with a collective (`all_gather`, `reduce`)"
        " would hang. Leave it out, or run all workers in one process."
    )


class Continual:
    """One fit's work on a memory. ``margin=None`` gives A-GEM."""

    def __init__(
        self,
        trainer: pl.Trainer,
        transport: Transport,
        memory: EpisodicMemory,
        seed: int,
        margin: float | None,
        epochs_per_task: int | None,
        sources: Callable[[], list[Source]],
    ) -> None:
        self._trainer, self._transport, self._memory, self._seed = trainer, transport, memory, seed
        self._margin, self._epochs_per_task, self._sources = margin, epochs_per_task, sources
        self._replay = Replayer(trainer)
        self._recall: Recall | None = None
        self._storage = torch.empty(0, 0)
        self._trained = self._provisional = False
        self._batches = 0
        self._continued = False
        self._updates = self._projections = 0

    def warn_if_spent(self) -> None:
        if self._trainer.global_step and _spent(self._trainer, self._trainer.current_epoch):
            rank_zero_warn(
                "This Trainer has reached its `max_epochs` or `max_steps`, so the task is neither trained nor"
                " remembered. Make a new Trainer for each task, with the same EpisodicMemory."
            )

    def begin(self) -> None:
        trainer, sources = self._trainer, self._sources()
        if len(sources) > 1:
            raise ValueError(
                "The memory holds the samples of one loader, not of a CombinedLoader. Use a ConcatDataset."
            )
        if sources and isinstance(sources[0].loader, Iterator):
            raise TypeError(
                "The memory reads the task's data a second time, so pass a loader, not a one-shot iterator."
            )
        if self._transport.size > 1 and any(
            isinstance(m, nn.SyncBatchNorm) for m in trainer.lightning_module.modules()
        ):
            raise ValueError(
                "Processes replay different numbers of batches, so `sync_batchnorm` would hang. Turn it off."
            )
        ahead = max(0, (trainer.max_epochs or 0) - trainer.current_epoch - 1) // (self._epochs_per_task or 2**62)
        self._check_room(len(self._memory) + ahead)

    def _weights(self) -> list[Tensor]:
        stepped = {p for each in self._trainer.optimizers for group in each.param_groups for p in group["params"]}
        return [w for w in self._trainer.lightning_module.parameters() if w.requires_grad and w in stepped]

    def _check_room(self, tasks: int) -> None:
        needed = (tasks + 3) * sum(weight.numel() * widened(weight.dtype).itemsize for weight in self._weights())
        free = free_memory(self._transport.device)
        if self._margin is not None and tasks and needed > free:
            raise MemoryError(
                f"GEM needs a gradient for each of {tasks:,} past tasks, about {size_text(needed)} of memory, and"
                f" {size_text(free)} is free. A-GEM (`AGEM`) needs one gradient for any number of tasks."
            )

    def epoch_ended(self) -> None:
        if ends_a_task(self._trainer, self._epochs_per_task):
            self._remember(provisional=False)
        elif ends_the_fit(self._trainer):
            self._remember(provisional=True)

    def ended(self) -> None:
        self._remember(provisional=True)
        send_home(self._trainer, self._memory)

    def _draw(self, task: int) -> list[Any]:
        source = self._sources()[0]
        batches = (source.steps or self._batches) * len(source.context.layout.local)
        return draw_task(source, self._memory.per_task, _seeds.derive(self._seed, Stream.MEMORY, task), batches)

    def _remember(self, provisional: bool) -> None:
        if self._trained and not hooks.is_tuning(self._trainer):
            samples = self._draw(len(self._memory))
            if not samples:
                raise ValueError("The task is empty when its data is read again, so there is nothing to remember.")
            self._memory.tasks = [*self._memory.tasks, samples]
            self._trained, self._provisional = False, provisional

    def _take_up_again(self) -> None:
        """The checkpoint was saved as a fit ended. With the same data this is that task, else the next."""
        self._provisional, tasks = False, self._memory.tasks
        try:
            self._continued = (
                len({_plain.checksum(_plain.encode(t)) for t in (tasks[-1], self._draw(len(tasks) - 1))}) == 1
            )
        except _plain.NotPlainError:
            return
        self._memory.tasks = tasks[:-1] if self._continued else tasks

    def project(self, still_scaled: bool) -> None:
        """Change the module's gradients, which under a fused optimizer are ``still_scaled`` by the loss scale."""
        if self._provisional:
            self._take_up_again()
        self._trained, self._batches = True, max(self._batches, self._trainer.fit_loop.batch_idx + 1)
        weights = self._weights()
        if not self._memory.tasks or all(weight.grad is None for weight in weights):
            return
        storage = self._zeroed(2 if self._margin is None else 1 + len(self._memory), weights)
        sizes = [weight.numel() for weight in weights]
        gradient, *rows = (
            [part.view(w.shape) for part, w in zip(row.split(sizes), weights, strict=True)] for row in storage
        )
        for target, weight in zip(gradient, weights, strict=True):
            if weight.grad is not None:
                target.copy_(weight.grad.to_dense())
        self._fill(rows, weights, still_scaled)
        total = None if self._transport.alone() else self._transport.sum
        self._updates += 1
        if not project_gem(storage[0], storage[1:], self._margin or 0.0, total):
            return
        self._projections += 1
        for value, weight in zip(gradient, weights, strict=True):
            if weight.grad is not None and not weight.grad.is_sparse:
                weight.grad.copy_(value)
            elif weight.grad is not None:
                weight.grad = value.to(weight.dtype).to_sparse(1)
            elif value.any():
                weight.grad = torch.empty_like(weight).copy_(value)

    def _zeroed(self, rows: int, weights: list[Tensor]) -> Tensor:
        shape = rows, sum(weight.numel() for weight in weights)
        if self._storage.shape != shape:
            dtype = torch.float64 if any(weight.dtype == torch.float64 for weight in weights) else torch.float32
            self._storage = torch.empty(0)
            self._storage = torch.empty(shape, dtype=dtype, device=self._transport.device)
        return self._storage.zero_()

    def _fill(self, rows: list[list[Tensor]], weights: list[Tensor], scaled: bool) -> None:
        """This process's part of each row. The batches are dealt out in turn."""
        trainer, transport, source = self._trainer, self._transport, self._sources()[0]
        if self._recall is None or self._recall.source is not source:
            pairs = any(isinstance(layer, nn.BatchNorm1d) for layer in trainer.lightning_module.modules())
            self._recall = Recall(self._memory, source, pairs)
        seed = _seeds.derive(self._seed, Stream.REPLAY, len(self._memory), trainer.global_step)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        scale = None if scaler is None else scaler.scale(torch.ones((), device=transport.device))
        batches = enumerate(self._recall.batches(seed if self._margin is None else None))
        alone = patched(
            *[(trainer.strategy, name, _refuse_collective) for name in ("all_gather", "reduce") if transport.size > 1]
        )
        with alone, _seeds.preserved(transport.device), rehearsal(trainer) as snapshot, torch.enable_grad():
            for number, (row, samples, share) in islice(batches, transport.rank, None, transport.size):
                _seeds.seed_globals(_seeds.derive(seed, number), transport.device)
                loss = self._replay(self._recall.collate(samples))
                if loss is not None and loss.requires_grad:
                    gradients = torch.autograd.grad(loss if scale is None else loss * scale, weights, allow_unused=True)
                    for target, gradient in zip(rows[row], gradients, strict=True):
                        if gradient is not None:
                            target.add_(gradient, alpha=share)
                snapshot.restore()
        if scale is not None and not scaled:
            self._storage[1:].div_(scale)

    def report(self) -> tuple[bool, int, int]:
        """Since the last call: whether an ended task was taken up again, the updates checked, and those projected."""
        report = self._continued, self._updates, self._projections
        self._continued, self._updates, self._projections = False, 0, 0
        return report

    def is_fitting(self) -> bool:
        return self._trainer.state.fn == "fit" and not hooks.is_tuning(self._trainer)

    @staticmethod
    def state_after_fit(memory: EpisodicMemory) -> dict[str, Any]:
        return {
            "memory": memory._saved(),
            "trained": False,
            "provisional": True,
            "batches": 0,
            "updates": 0,
            "projections": 0,
        }

    def state_dict(self) -> dict[str, Any]:
        flags = {"trained": self._trained, "provisional": self._provisional, "batches": self._batches}
        return {"memory": self._memory._saved(), "updates": self._updates, "projections": self._projections, **flags}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, own = state["memory"], self._memory.tasks
        if saved is not None and len(own) == len(saved) + 1 and state["trained"]:
            # Saved within a task that this memory has seen end. The data will tell whether it goes on.
            state = state | {"trained": False, "provisional": True}
        elif saved is not None:
            self._memory.tasks = saved
        self._trained, self._batches = state["trained"], state["batches"]
        self._provisional = state["provisional"] and bool(self._memory.tasks)
        self._updates, self._projections = state["updates"], state["projections"]
