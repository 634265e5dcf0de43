"""The module's gradients on remembered samples. It works with or without workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dopt import _seeds
from lightning_dopt._engine.budget import free_memory, size_text
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.recall import Recall
from lightning_dopt._engine.data.sources import Source
from lightning_dopt._engine.host import Host
from lightning_dopt._engine.steps.masks import gradient_hooks, masks_of
from lightning_dopt._engine.tasks import Tasks, saved_memory
from lightning_dopt._engine.workers.optimizers import loss_scale
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.sandbox import Snapshot, rehearsal, with_first_attributes
from lightning_dopt._flat import widened
from lightning_dopt._seeds import Stream
from lightning_dopt.memory import EpisodicMemory

_UNEVEN = "Processes replay different numbers of batches"


class Replay:
    """Adds each task that ends to an ``EpisodicMemory``, and gives the gradients on what it holds.

    ``world.replay`` declares one, and needs nothing more. A callback gets one from ``Fit.replay``, and calls
    :meth:`begin`, :meth:`end_epoch`, :meth:`end` and the two methods for the state from its own hooks.

    Attributes:
        total: Sums a tensor over the processes, in place. With one worker it is None.
    """

    def __init__(
        self,
        host: Host,
        transport: Transport,
        seed: int,
        sources: Callable[[], list[Source]],
        memory: EpisodicMemory,
        each_task: bool,
        epochs_per_task: int | None,
        population: Population | None = None,
    ) -> None:
        self._population, self._masked, self._probed_in = population, False, -1
        self._host, self._transport, self._seed, self._sources = host, transport, seed, sources
        self._memory, self._each_task, self._epochs_per_task = memory, each_task, epochs_per_task
        self._tasks = Tasks(memory, seed, sources)
        self._recall: Recall | None = None
        self._storage = torch.empty(0, 0)
        self._updates = self._replaced = 0
        self.total: Callable[[Tensor], None] | None = None if transport.alone() else Channel("replay", transport).sum
        progress = host.progress()
        if progress.updates and progress.is_spent() and not progress.resumed:
            transport.warn(
                "This Trainer has reached its `max_epochs` or `max_steps`, so the task is neither trained nor"
                " remembered. Make a new Trainer for each task, with the same EpisodicMemory."
            )

    def begin(self) -> None:
        """Refuse what can't work, once the loaders exist and any state is loaded."""
        sources, progress = self._sources(), self._host.progress()
        if len(sources) > 1:
            raise ValueError(
                "The memory holds the samples of one loader, not of a CombinedLoader. Use a ConcatDataset."
            )
        if sources and isinstance(sources[0].loader, Iterator):
            raise TypeError(
                "The memory reads the task's data a second time, so pass a loader, not a one-shot iterator."
            )
        if self._transport.size > 1 and any(isinstance(m, nn.SyncBatchNorm) for m in self._host.module.modules()):
            raise ValueError(f"{_UNEVEN}, so `sync_batchnorm` would hang. Turn it off.")
        epochs = max(0, progress.max_epochs - progress.epoch - 1)
        tasks = len(self._memory) + (epochs // self._epochs_per_task if self._epochs_per_task else 0)
        needed = (tasks + 3) * sum(weight.numel() * widened(weight.dtype).itemsize for weight in self._weights())
        if self._each_task and tasks and needed > (free := free_memory(self._transport.device)):
            raise MemoryError(
                f"A gradient for each of {tasks:,} past tasks needs about {size_text(needed)} of memory, and"
                f" {size_text(free)} is free. A-GEM (`AGEM`) needs one gradient for any number of tasks."
            )

    def end_epoch(self) -> None:
        """Remember the task if it ends here. If the fit does, the epoch's checkpoint should hold the task."""
        progress = self._host.progress()
        completes = progress.completes(self._epochs_per_task)
        if (completes or progress.is_spent(further_epochs=1)) and not progress.trial:
            self._tasks.remember(provisional=not completes)

    def end(self) -> None:
        """Remember the task, at the end of a fit that did not fail."""
        if not self._host.progress().trial:
            self._tasks.remember(provisional=True)
        self._host.return_to_parent(self._memory)

    def _weights(self) -> list[Tensor]:
        optimizers, _ = self._host.optimizers_and_schedulers()
        stepped = {p for each in optimizers for group in each.param_groups for p in group["params"]}
        return [weight for weight in self._host.module.parameters() if weight.requires_grad and weight in stepped]

    def gradients(self, optimizer: Optimizer) -> tuple[Tensor, Tensor] | None:
        """Before each update: the gradient as one row, and this process's part of the rows on the memory.

        There is a row for each past task, or one for a draw from all. Without a past task or a gradient, it is None.
        """
        self._tasks.note_update(self._host.progress())
        weights = self._weights()
        if not self._memory.tasks or all(weight.grad is None for weight in weights):
            return None
        storage = self._zeroed(1 + (len(self._memory) if self._each_task else 1), weights)
        gradient, *rows = (_split(row, weights) for row in storage)
        for target, weight in zip(gradient, weights, strict=True):
            if weight.grad is not None:
                target.copy_(weight.grad.to_dense())
        holder, device = self._host.scaler_holder, self._transport.device
        self._fill(rows, weights, scale := loss_scale(holder, device))
        if scale is not None and loss_scale(holder, device, optimizer) is None:
            storage[1:].div_(scale)
        self._updates += 1
        return storage[0], storage[1:]

    def replace(self, gradient: Tensor) -> None:
        """Give the optimizer this row in place of the gradient."""
        self._replaced += 1
        weights = self._weights()
        for value, weight in zip(_split(gradient, weights), weights, strict=True):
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

    def _fill(self, rows: list[list[Tensor]], weights: list[Tensor], scale: Tensor | None) -> None:
        """This process's part of each row. The batches are dealt out in turn."""
        host, transport, source = self._host, self._transport, self._sources()[0]
        if self._recall is None or self._recall.source is not source:
            pairs = any(isinstance(layer, nn.BatchNorm1d) for layer in host.module.modules())
            self._recall = Recall(self._memory, source, pairs)
        seed = _seeds.derive(self._seed, Stream.REPLAY, len(self._memory), host.progress().updates)
        batches = enumerate(self._recall.batches(None if self._each_task else seed))
        alone = host.refusing_collectives(_UNEVEN) if transport.size > 1 else nullcontext()
        with alone, _seeds.preserved(transport.device), self._as_first_worker() as snapshot, torch.enable_grad():
            for number, (row, samples, share) in islice(batches, transport.rank, None, transport.size):
                _seeds.seed_globals(_seeds.derive(seed, number), transport.device)
                loss = host.loss(self._recall.collate(samples))
                if loss is not None and loss.requires_grad:
                    gradients = torch.autograd.grad(loss if scale is None else loss * scale, weights, allow_unused=True)
                    for target, gradient in zip(rows[row], gradients, strict=True):
                        if gradient is not None:
                            target.add_(gradient, alpha=share)
                snapshot.restore()
            self._mask(rows, weights)

    @contextmanager
    def _as_first_worker(self) -> Iterator[Snapshot]:
        """A rehearsal from worker 0's buffers and attributes, so that it matters not which process takes a batch."""
        host, population, transport = self._host, self._population, self._transport
        if population is None or transport.alone():
            with rehearsal(host, population) as snapshot:
                yield snapshot
            return
        population.collect()
        buffers = population.active.buffers
        own = buffers.clone()
        transport.broadcast(buffers.tensors)
        with with_first_attributes(population, transport), rehearsal(host, population) as snapshot:
            yield snapshot
        buffers.copy_(own)

    def _mask(self, rows: list[list[Tensor]], weights: list[Tensor]) -> None:
        """What the user's hooks zero in a gradient stays zero. They are asked once an epoch whether they do."""
        epoch = self._host.progress().epoch
        if self._masked or (self._probed_in != epoch and gradient_hooks(self._host)):
            masks = masks_of(self._host, weights)
            self._masked = self._masked or any(bool(mask.any()) for mask in masks)
            for row in rows:
                for part, mask in zip(row, masks, strict=True):
                    part.masked_fill_(mask, 0)
        self._probed_in = epoch

    def report(self) -> tuple[bool, int, int]:
        """Since the last call: whether an ended task was taken up again, the updates with rows, and those replaced."""
        report = self._tasks.continued, self._updates, self._replaced
        self._tasks.continued, self._updates, self._replaced = False, 0, 0
        return report

    def state_dict(self) -> dict[str, Any]:
        """The memory and the counts, as tensors and plain values."""
        return self._tasks.state_dict() | {"updates": self._updates, "projections": self._replaced}

    @staticmethod
    def state_after_fit(memory: EpisodicMemory) -> dict[str, Any]:
        """The state of a replay that has ended in another process, and left this memory."""
        flags = {"trained": False, "provisional": True, "batches": 0}
        return {"memory": saved_memory(memory.tasks), **flags, "updates": 0, "projections": 0}

    def load_state_dict(self, state: dict[str, Any], trusted: bool = False) -> None:
        """Unless ``state`` is ``trusted``, samples may only be of classes that torch's safe mode allows."""
        if not self._host.progress().trial:
            self._tasks.load_state_dict(state, trusted)
            self._updates, self._replaced = state["updates"], state["projections"]


def _split(row: Tensor, weights: list[Tensor]) -> list[Tensor]:
    parts = row.split([weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
