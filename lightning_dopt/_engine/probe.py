"""Passes of the module beside those of training, which leave no trace in its logs, buffers or random streams."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_dopt import _seeds
from lightning_dopt._engine.module.sandbox import without_side_effects
from lightning_dopt._engine.run import Run
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt._seeds import Stream
from lightning_dopt.vector import Vector


class Probe:
    """``World`` describes the methods."""

    def __init__(self, run: Run) -> None:
        self._layout = run.layout
        self._position = run.position
        self._loop = run.loop
        self._seeds = run.seeds
        self._feed = run.feed
        self._module = run.module
        self._roster = run.roster
        self._turns = run.turns
        self._view = run.view

    def batches(self, count: int) -> Iterator[tuple[int, Any]]:
        if count % self._layout.shards:
            raise ValueError(
                f"The {self._layout.shards} processes of a sharded group run each pass together, so they can't share"
                f" out {count} batches. Ask for a multiple of {self._layout.shards}."
            )
        with _seeds.preserved(self._seeds.device):
            batches = self._feed.probe(count, self._seeds.of(Stream.PROBE))
        for number in range(self._layout.rank, count, self._layout.processes):
            with _seeds.preserved(self._seeds.device):
                fetched = [batch for _, batch in zip([number], batches, strict=False)]
            yield from ((number, batch) for batch in fetched)

    @contextmanager
    def _pass(self, worker: Worker | None, key: int) -> Iterator[None]:
        if worker is not None and not self._turns.in_step:
            raise RuntimeError("A worker's own loss can be had only in the hooks of a step.")
        keys = (key,) if worker is None else (key, self._position.batches, worker.index)
        module = self._module
        activating = nullcontext() if worker is None else self._roster.activating(worker)
        with self._view.in_use(), activating, _seeds.preserved(module.device), without_side_effects(self._loop, module):
            _seeds.seed_globals(_seeds.derive(self._seeds.of(Stream.PROBE), *keys), module.device)
            yield
            if self._view.display is None:
                module.weights.reclaim(module.active.replica.weights)  # an RNN may have moved them

    def loss(self, batch: Any, worker: Worker | None, key: int) -> Tensor | None:
        with self._pass(worker, key):
            loss = self._loop.loss(batch)
        return None if loss is None else loss.detach()

    def gradient(self, batch: Any, worker: Worker | None, key: int) -> Vector:
        weights = self._module.weights
        if weights.schema.cuts:
            raise RuntimeError("`world.gradient` needs whole weights, which no process of a sharded group has.")
        trainable = {name: weight for name, weight in weights.named.items() if weight.requires_grad}
        result = Vector.flat(weights.schema)
        with self._pass(worker, key), torch.enable_grad():
            loss = self._loop.loss(batch)
            if loss is None or not loss.requires_grad:
                return result
            gradients = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
        found: Mapping[str, Tensor | None] = dict(zip(trainable, gradients, strict=True))
        return result.load({name: each.to_dense() for name, each in found.items() if each is not None})
