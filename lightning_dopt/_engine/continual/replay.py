"""The module's gradients on remembered samples. It works with or without workers."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dopt import _plain, _seeds
from lightning_dopt._describing import size_text
from lightning_dopt._engine.checkpoint import files
from lightning_dopt._engine.checkpoint.format import read
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.continual.recall import Recall
from lightning_dopt._engine.continual.tasks import Tasks, saved_memory
from lightning_dopt._engine.data.sources import Source
from lightning_dopt._engine.loop import ModuleCalls
from lightning_dopt._engine.module.gradient_hooks import gradient_hooks, masks_of
from lightning_dopt._engine.module.optimizers import loss_scale
from lightning_dopt._engine.module.sandbox import keeping_containers, without_side_effects
from lightning_dopt._engine.module.snapshot import Snapshot
from lightning_dopt._engine.workers.budget import free_memory
from lightning_dopt._engine.workers.first import with_first_attributes
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._flat import widened
from lightning_dopt._seeds import Stream
from lightning_dopt.memory import EpisodicMemory

KEY = "replay"
"""What a run and its checkpoints know a rule's replay by."""

_UNEVEN = "Processes replay different numbers of batches"


class Replay:
    """Adds each task that ends to an ``EpisodicMemory``, and gives the gradients on what it holds.

    ``world.replay`` declares one, and needs nothing more. A callback gets one from ``Fit.replay``, and calls
    :meth:`begin`, :meth:`end_epoch`, :meth:`end` and the two methods for the state from its own hooks.

    Attributes:
        total: Sums a tensor over the processes, in place. With one worker it is None.
        nbytes: The memory that its gradients will take, once it has begun.
    """

    raw_samples: Collection[str] = ("memory", "uncut")
    """The keys of its state that :meth:`with_samples_in` moves into a file."""

    def __init__(
        self,
        calls: ModuleCalls,
        transport: Transport,
        seed: int,
        sources: Callable[[], list[Source]],
        memory: EpisodicMemory,
        each_task: bool,
        epochs_per_task: int | None,
        advice: str,
        workers: Workers | None = None,
    ) -> None:
        self._workers = workers
        self._advice = advice
        self._masked = False
        self._probed_in = -1
        self._calls = calls
        self._transport = transport
        self._seed = seed
        self._sources = sources
        self._memory = memory
        self._each_task = each_task
        self._epochs_per_task = epochs_per_task
        self._tasks = Tasks(memory, seed, sources)
        self._recall: Recall | None = None
        self._storage = torch.empty(0, 0)
        self._updates = self._replaced = 0
        self.nbytes = 0
        self.total: Callable[[Tensor], None] | None = None if transport.alone() else Channel("replay", transport).sum
        progress = calls.progress()
        if progress.updates and progress.is_spent() and not progress.resumed:
            raise RuntimeError(
                "This Trainer has reached its `max_epochs` or `max_steps`, so the task would be neither trained nor"
                " remembered. Make a new Trainer for each task, with the same EpisodicMemory."
            )

    def begin(self) -> None:
        """Refuse what can't work, once the loaders exist and any state is loaded."""
        sources = self._sources()
        progress = self._calls.progress()
        if len(sources) > 1:
            raise ValueError(
                "The memory holds the samples of one loader, not of a CombinedLoader. Use a ConcatDataset."
            )
        if sources and isinstance(sources[0].loader, Iterator):
            raise TypeError(
                "The memory reads the task's data a second time, so pass a loader, not a one-shot iterator."
            )
        if self._transport.size > 1 and any(isinstance(m, nn.SyncBatchNorm) for m in self._calls.module.modules()):
            raise ValueError(f"{_UNEVEN}, so `sync_batchnorm` would hang. Turn it off.")
        epochs = max(0, progress.max_epochs - progress.epoch - 1)
        tasks = len(self._memory) + (epochs // self._epochs_per_task if self._epochs_per_task else 0)
        row = sum(weight.numel() * widened(weight.dtype).itemsize for weight in self._weights())
        self.nbytes = row * (1 + (tasks if self._each_task else 1)) if tasks else 0
        needed = (tasks + 3) * row
        if self._each_task and tasks and needed > (free := free_memory(self._transport.device)):
            raise MemoryError(
                f"A gradient for each of {tasks:,} past tasks needs about {size_text(needed)} of memory, and"
                f" {size_text(free)} is free. {self._advice}"
            )

    def end_epoch(self) -> None:
        """Remember the task if it ends here. If the fit does, the epoch's checkpoint should hold the task."""
        progress = self._calls.progress()
        completes = progress.completes(self._epochs_per_task)
        if (completes or progress.is_spent(further_epochs=1)) and not progress.trial:
            self._tasks.remember(provisional=not completes)

    def end(self) -> None:
        """Remember the task, at the end of a fit that did not fail."""
        if not self._calls.progress().trial:
            self._tasks.remember(provisional=True)
        self._calls.return_to_parent(self._memory)

    def _weights(self) -> list[Tensor]:
        optimizers, _ = self._calls.optimizers_and_schedulers()
        stepped = {p for each in optimizers for group in each.param_groups for p in group["params"]}
        return [weight for weight in self._calls.module.parameters() if weight.requires_grad and weight in stepped]

    def gradients(self, optimizer: Optimizer) -> tuple[Tensor, Tensor] | None:
        """Before each update: the gradient as one row, and this process's part of the rows on the memory.

        There is a row for each past task, or one for a draw from all. Without a past task or a gradient, it is None.
        """
        self._tasks.note_update(self._calls.progress())
        weights = self._weights()
        if not self._memory.tasks or all(weight.grad is None for weight in weights):
            return None
        storage = self._zeroed(1 + (len(self._memory) if self._each_task else 1), weights)
        gradient, *rows = (_split(row, weights) for row in storage)
        for target, weight in zip(gradient, weights, strict=True):
            if weight.grad is not None:
                target.copy_(weight.grad.to_dense())
        holder = self._calls.scaler_holder
        device = self._transport.device
        self._fill(rows, weights, scale := loss_scale(holder, device))
        if scale is not None and loss_scale(holder, device, optimizer) is None:
            storage[1:].div_(scale)
        self._updates += 1
        return storage[0], storage[1:]

    def replace(self, gradient: Tensor, is_projection: bool = True) -> None:
        """Give the optimizer this row in place of the gradient."""
        self._replaced += is_projection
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
        calls = self._calls
        transport = self._transport
        source = self._sources()[0]
        if self._recall is None or self._recall.source is not source:
            pairs = any(isinstance(layer, nn.BatchNorm1d) for layer in calls.module.modules())
            self._recall = Recall(self._memory, source, pairs)
        seed = _seeds.derive(self._seed, Stream.REPLAY, len(self._memory), calls.progress().updates)
        alone = calls.refusing_collectives(_UNEVEN) if transport.size > 1 else nullcontext()
        with alone, _seeds.preserved(transport.device), self._as_first_worker() as snapshot, torch.enable_grad():
            self._recall.follow_memory(partial(self._activations_of, snapshot))
            batches = enumerate(self._recall.batches(None if self._each_task else seed))
            for number, (row, samples, share) in islice(batches, transport.rank, None, transport.size):
                _seeds.seed_globals(_seeds.derive(seed, number), transport.device)
                loss = calls.loss(self._recall.collate(samples))
                if loss is not None and loss.requires_grad:
                    gradients = torch.autograd.grad(loss if scale is None else loss * scale, weights, allow_unused=True)
                    for target, gradient in zip(rows[row], gradients, strict=True):
                        if gradient is not None:
                            target.add_(gradient, alpha=share)
                snapshot.restore()
            self._mask(rows, weights)

    def _activations_of(self, snapshot: Snapshot, batch: Any) -> int:
        """The bytes that autograd keeps of a step."""
        sizes = []

        def note(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel() * tensor.element_size())
            return tensor.detach()

        _seeds.seed_globals(self._seed, self._transport.device)
        try:
            lists = keeping_containers(map(vars, self._calls.module.modules()))
            with lists, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                self._calls.loss(batch)
        finally:
            snapshot.restore()
        return sum(sizes)

    @contextmanager
    def _as_first_worker(self) -> Iterator[Snapshot]:
        """Passes start from worker 0's buffers and attributes, so it does not matter which process takes a batch."""
        calls = self._calls
        workers = self._workers
        transport = self._transport
        if workers is None or transport.alone():
            with without_side_effects(calls, None if workers is None else workers.module) as snapshot:
                yield snapshot
            return
        workers.module.capture()
        buffers = workers.module.active.buffers
        own = buffers.clone()
        transport.broadcast(buffers.tensors)
        with with_first_attributes(workers, transport), without_side_effects(calls, workers.module) as snapshot:
            yield snapshot
        buffers.copy_(own)

    def _mask(self, rows: list[list[Tensor]], weights: list[Tensor]) -> None:
        """What the user's hooks zero in a gradient stays zero. They are asked once an epoch whether they do."""
        epoch = self._calls.progress().epoch
        if self._masked or (self._probed_in != epoch and gradient_hooks(self._calls)):
            masks = masks_of(self._calls, weights)
            self._masked = self._masked or any(bool(mask.any()) for mask in masks)
            for row in rows:
                for part, mask in zip(row, masks, strict=True):
                    part.masked_fill_(mask, 0)
        self._probed_in = epoch

    def report(self) -> tuple[bool, int, int]:
        """Since the last call: whether an ended task was continued, the updates with rows, and the projections."""
        report = self._tasks.continued, self._updates, self._replaced
        self._tasks.continued = False
        self._updates = 0
        self._replaced = 0
        return report

    def state_dict(self) -> dict[str, Any]:
        """The memory and the counts, as tensors and plain values."""
        return self._tasks.state_dict() | {"updates": self._updates, "projections": self._replaced}

    @staticmethod
    def state_after_fit(memory: EpisodicMemory) -> dict[str, Any]:
        """The state of a replay that has ended in another process, and left this memory."""
        flags = {"trained": False, "provisional": True, "batches": 0}
        return {"memory": saved_memory(memory.tasks), **flags, "updates": 0, "projections": 0}

    @staticmethod
    def with_samples_in(folder: str, state: dict[str, Any], writes: bool) -> dict[str, Any]:
        """``state`` with the name of a file in ``folder`` in place of its samples. One process a host ``writes``."""
        samples = {key: state[key] for key in Replay.raw_samples if state.get(key)}
        if not samples:
            return state
        path = os.path.join(folder, f"memory-{_plain.checksum(samples):08x}.samples")
        if writes and not files.exists(path):
            files.write(samples, path)
        return {key: value for key, value in state.items() if key not in samples} | {
            "file": files.local_name(path) or path
        }

    def load_state_dict(self, state: dict[str, Any], trusted: bool = False, folders: Sequence[str] = ()) -> None:
        """Unless ``state`` is ``trusted``, samples may only be of classes that torch's safe mode allows.

        A file of samples that has moved is looked for in ``folders``.
        """
        if "file" in state:
            moved = [os.path.join(folder, os.path.basename(state["file"])) for folder in folders]
            if (path := next(filter(files.exists, [state["file"], *moved]), None)) is None:
                raise FileNotFoundError(
                    f"The checkpoint keeps its episodic memory in {state['file']}, which is missing."
                )
            state = state | read(path, weights_only=True)
        if not self._calls.progress().trial:
            self._tasks.load_state_dict(state, trusted)
            self._updates = state["updates"]
            self._replaced = state["projections"]


def _split(row: Tensor, weights: list[Tensor]) -> list[Tensor]:
    parts = row.split([weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
