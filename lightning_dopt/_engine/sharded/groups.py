"""The mean gradient of a sharded group. FSDP2 makes most of it, and this adds what a group without shards would do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.comm.transport import Ranks
from lightning_dopt._engine.groups import Groups
from lightning_dopt._engine.module.optimizers import loss_scale
from lightning_dopt._engine.module.sandbox import without_side_effects
from lightning_dopt._engine.sharded.module import ShardedModule
from lightning_dopt._engine.sharded.passes import Passes
from lightning_dopt._engine.turns import Turn
from lightning_dopt._flat import on_device
from lightning_dopt._seeds import Stream
from lightning_dopt._shards import Cut, is_sharded, local_of

_SECONDS_TO_SKIP_TOGETHER = 30


class ShardedGroups(Groups):
    """Each process has one member. Weights that FSDP2 does not hold are whole in each, and are averaged here."""

    needed_from = 1
    own_collectives = ("all_gather_single", "reduce_scatter_single", "all_gather_into_tensor", "reduce_scatter_tensor")
    _module: ShardedModule

    def __init__(self, *args: Any, rendezvous: Rendezvous) -> None:
        super().__init__(*args)
        self._rendezvous = rendezvous
        self._transport = rendezvous.transport
        self._passes = Passes(self._module.shards.units, lambda: self._module.searching > 0)
        self._skipped: str | None = None
        self._had_gradients: set[Tensor] = set()
        self._fills_in = hasattr(self._module.shards.units[0], "set_reduce_scatter_unused_params")
        """Whether FSDP2 can take a gradient that only some members have."""
        if self._fills_in:
            for unit in self._module.shards.units:
                unit.set_reduce_scatter_unused_params(True, recurse=False)

    @override
    def describe(self) -> list[str]:
        return [f"sharded: {len(self._module.shards.units)} units over {self._rows.layout.shards} processes"]

    @override
    def passes(self, group: list[Turn], boundary: bool) -> Tensor | None:
        [turn] = group
        with self._loop.delaying_after_backward() if boundary else nullcontext(), turn.label():
            self._passes.restart()
            self._turns.enter(turn, Stream.STEP)
            try:
                loss = self._turns.passes(turn, self._noting_gradients())
            except BaseException:
                self._module.shards.recover()
                raise
        if turn.batch is None:
            self._go_through_the_motions(turn)
        elif loss is None:
            self._require_all_to_skip(turn)
        loss = self._complete(loss, boundary)
        if boundary:
            self.unite(turn)
            if loss is not None:
                loss_scale(self._loop.scaler_holder, self._module.device)
                self._loop.after_backward(loss)
        return loss

    @override
    def manual_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.manual_backwards += 1
        with self._noting_gradients():
            backward(*args, **kwargs)
        self._complete(args[0].detach(), boundary=True)
        self._passes.restart()

    @contextmanager
    def _noting_gradients(self) -> Iterator[None]:
        self._had_gradients = {weight for weight in self._module.weights.tensors if weight.grad is not None}
        yield

    def _go_through_the_motions(self, turn: Turn) -> None:
        """A member without a batch must still gather and scatter with the others."""
        if turn.stand_in is None:
            raise RuntimeError(f"Worker {turn.worker.index} has had no batch, and its sharded group waits for it.")
        with without_side_effects(self._loop, self._module), torch.enable_grad():
            loss = self._loop.loss(turn.stand_in.batch)
            if loss is not None:
                (0 * loss).backward()

    def _require_all_to_skip(self, turn: Turn) -> None:
        others = [rank for rank in self._rows.layout.sharers if rank != self._transport.rank]
        topic = f"skip/{turn.key[0]}"
        self._rendezvous.post(topic, None)
        seconds = min(_SECONDS_TO_SKIP_TOGETHER, self._transport.timeout.total_seconds() / 2)
        if len(self._rendezvous.read(topic, seconds, others)) < len(others):
            raise RuntimeError(
                f"Worker {turn.worker.index}'s `training_step` returned None, and the others of its sharded group wait"
                " for its backward pass. Skip a batch in all of them, or return the loss times zero."
            )
        if self._skipped is not None and others:
            self._rendezvous.withdraw(self._skipped)
        self._skipped = topic

    @torch.no_grad()
    def _complete(self, loss: Tensor | None, boundary: bool) -> Tensor | None:
        """After a backward pass. A weight that no member has used is left without a gradient. Returns the mean loss."""
        module = self._module
        layout = self._rows.layout
        module.shards.settle()
        weights = [weight for weight in module.weights.tensors if weight.requires_grad]
        has_loss = loss is not None
        is_used = [weight in self._had_gradients or (has_loss and self._was_used(weight)) for weight in weights]
        signature = self._passes.signature(by_weight=not self._fills_in)
        numbers = on_device([*is_used, has_loss, 0, signature, signature**2], torch.float64, module.device)
        if loss is not None:
            numbers[-3] = loss.reshape(())
        self._average([weight for weight in weights if not is_sharded(weight)], numbers, layout.sharers)
        differ = layout.shards * numbers[-1] != numbers[-2].square()
        self.refuse_if(
            differ,
            "The workers of a sharded group ran different layers in a step, so FSDP2 mixed up their weights. Name only"
            " layers that every step runs in `shard=[...]`.",
        )
        holders = layout.holders_of(self._rows.replicas[0].index)
        if boundary:
            self._average(weights if len(holders) > 1 else [], numbers, holders)
            self._count()
        if not (has_loss and all(is_used)):
            *counts_here, losses = numbers[:-3].tolist()
            for weight, count in zip(weights, counts_here, strict=True):
                weight.grad = weight.grad if count else None
            has_loss = losses > 0
        return (numbers[-3] / numbers[-4]).to(loss.dtype if loss is not None else torch.float32) if has_loss else None

    def _was_used(self, weight: Tensor) -> bool:
        return weight in self._passes.used if weight in self._passes.gathered else weight.grad is not None

    def _average(self, weights: Sequence[Tensor], numbers: Tensor, ranks: Ranks) -> None:
        """The gradients of ``weights``. The ``numbers`` are summed."""
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        gradients = [local_of(weight.grad) for weight in weights if weight.grad is not None]
        gradients = [gradient for gradient in gradients if gradient.numel()]
        self._transport.finish(self._transport.start_sum([numbers, *gradients], ranks))
        if gradients:
            torch._foreach_div_(gradients, len(ranks))

    def _count(self) -> None:
        self.charge()
        self._scopes.count += self._rows.layout.groups == 1

    @override
    def take_saved_gradients(self) -> None:
        """Each member has loaded a whole one, and FSDP2 goes on from a shard of their mean."""
        [member] = self._rows.members
        named = self._module.parameters
        saved = member.gradients
        everyones = self._transport.from_all([name for name, weight in named.items() if weight in saved])
        sharers = self._rows.layout.sharers
        for name in sorted({name for rank in sharers for name in everyones[rank]}):
            if is_sharded(weight := named[name]):
                whole = saved[weight] if weight in saved else local_of(weight).new_zeros(weight.shape)
                self._transport.sum(whole, sharers)
                cut = Cut.of(weight)
                saved[weight] = cut.spread(cut.own_rows(whole) / len(sharers))

    @override
    def close(self) -> None:
        super().close()
        self._passes.close()
        self._had_gradients = set()
