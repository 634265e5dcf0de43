"""Several workers on one set of weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.exchanges.buckets import Members
from lightning_dopt._engine.exchanges.gradients import GradientMean
from lightning_dopt._engine.exchanges.ledger import Ledger
from lightning_dopt._engine.exchanges.mean import cost_of_sum
from lightning_dopt._engine.exchanges.scope import Scopes
from lightning_dopt._engine.host import Calls
from lightning_dopt._engine.steps.turns import Turn, Turns
from lightning_dopt._engine.workers.frozen import same
from lightning_dopt._engine.workers.optimizers import loss_scale
from lightning_dopt._engine.workers.overlay import Values
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.state import ReplicaState
from lightning_dopt._seeds import Seeds, Stream
from lightning_dopt.vector import Vector


class Groups:
    """The members' gradients are averaged over ``channel``, and the optimizer steps once for all."""

    def __init__(
        self,
        population: Population,
        turns: Turns,
        calls: Calls,
        scopes: Scopes,
        channel: Channel,
        seeds: Seeds,
        ledger: Ledger,
    ) -> None:
        self._population, self._turns, self._calls = population, turns, calls
        self._scopes, self._channel, self._seeds, self._ledger = scopes, channel, seeds, ledger
        self._means: dict[ReplicaState | None, GradientMean] = {}
        self._after_backward: Values | None = None
        embeddings = (m for m in population.module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._sparse = {module.weight for module in embeddings if module.sparse}
        self._written: dict[str, Tensor | None] = {}
        """The weights that the step itself writes, each with what the previous member has made of it."""
        self._errors: list[Vector] = []
        if channel.codec is not None:
            self._errors = population.declared.add_vectors(
                f"{channel.name}/error", "change", shared=False, per_member=True
            )
        self.blocked = False
        self.manual_backwards = 0

    def reduces(self) -> bool:
        """Whether gradients need more than a backward pass. Even one worker's are compressed, and shown."""
        population = self._population
        watched = population.loose and (self._channel.compression is not None or self._scopes.are_read)
        return (population.layout.group_size > 1 or watched) and bool(population.weights.tensors)

    def _begin(self, replica: ReplicaState) -> GradientMean:
        weights, layout = self._population.differentiated, self._population.layout
        # The means become the gradients, so replicas can share their storage only if nobody keeps those.
        owner = replica if self._calls.keeps_gradients else None
        if owner not in self._means or self._means[owner].schema is not weights.schema:
            self._means[owner] = GradientMean(self._channel, weights.schema, weights.tensors)
        group = range(replica.index * layout.group_size, (replica.index + 1) * layout.group_size)
        senders = {
            rank: [k for k in layout.workers_of(rank) if k in group] for rank in layout.holders_of(replica.index)
        }
        scale = loss_scale(self._calls.scaler_holder, self._population.device) if self._errors else None
        self._means[owner].begin(Members(senders, dict(zip(layout.local, self._errors, strict=False)), scale))
        return self._means[owner]

    def _gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self._population.differentiated.named.items() if p.grad is not None}

    def _finish(
        self, mean: GradientMean, replica: ReplicaState, held: dict[int, dict[str, Tensor]], losses: list[Tensor | None]
    ) -> Tensor | None:
        """Add the ``held`` members' gradients, and give the first member the mean."""
        population = self._population
        self._scopes.open("gradients", lambda: held, replica.index)
        for (worker, gradients), loss in zip(held.items(), losses, strict=False):
            mean.add(worker, [gradients.get(name) for name in mean.schema.names], loss)
        means, loss = mean.finish()
        if replica.row == 0:  # once for all groups. The last backward pass hides it.
            cost = cost_of_sum(self._channel, mean.schema, mean.schema.only(()), population.layout.group_size)
            hidden = 2 / 3 / self._calls.accumulation()
            self._ledger.spend(replace(cost, total=cost.total * population.layout.groups), hidden)
        population.switch(replica.members[0])
        population.set_gradients(dict(zip(population.differentiated.tensors, means, strict=True)))
        first = replica.index * population.layout.group_size
        self._scopes.close("gradients", lambda: {first: self._gradients()}, replica.index)
        self.sparsify()
        return loss

    def _count_alone(self) -> None:
        """One worker's gradient is the mean already, and its exchange counts all the same."""
        self._scopes.count += self._population.loose

    def sparsify(self) -> None:
        """The optimizer of a sparse embedding expects a sparse gradient."""
        for parameter in self._sparse:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)

    @contextmanager
    def _sparing(self, turn: Turn, group: list[Turn]) -> Iterator[None]:
        """As under DDP, every member finds the weights alike, and a write that all make counts once."""
        population, weights = self._population, turn.worker.replica.weights
        before = weights.clone() if population.watching and len(group) > 1 else None
        with self._turns.sparing(turn, group, self._written.keys() & weights.named.keys()):
            yield
            if before is not None:
                population.reclaim()
                self._compare(weights, before, turn is group[0])
        if before is not None and turn is not group[-1]:
            weights.copy_(before)

    def _compare(self, weights: Vector, before: Vector, first: bool) -> None:
        for name, now in weights.named.items():
            if name in self._written or not same(now, before.named[name]):
                previous = None if first else self._written.get(name, before.named[name])
                if previous is not None and not same(now, previous):
                    self._population.warn(
                        f"The step itself writes to the weight `{name}`, differently in workers that share it, so the"
                        " result depends on the number of processes. Make the write in `on_train_batch_start`, for all"
                        " rows alike, or keep the tensor as a buffer."
                    )
                self._written[name] = now.clone()

    def backward(self, group: list[Turn], boundary: bool) -> Tensor | None:
        """Every local member's backward pass, then at a boundary the group's mean gradient and loss."""
        turns, population, replica = self._turns, self._population, group[0].worker.replica
        if not self.reduces():
            if boundary:
                self._count_alone()
            return turns.backward(group[0])
        if not boundary:
            for turn in group:
                with self._sparing(turn, group), turn.label():
                    turns.enter(turn, Stream.STEP)
                    turns.backward(turn)
            return None

        mean, holding = self._begin(replica), self._scopes.are_read
        held, losses = {}, []
        with self._calls.delaying_after_backward():  # as under DDP, those hooks see the mean
            for turn in group:
                overlapping = (
                    mean.overlapping(turn.worker.index) if turn is group[-1] and not holding else nullcontext()
                )
                with self._sparing(turn, group), turn.label(), overlapping:
                    turns.enter(turn, Stream.STEP)
                    losses.append(turns.backward(turn))
                if holding:
                    held[turn.worker.index] = {name: each.clone() for name, each in self._gradients().items()}
                else:
                    mean.add(turn.worker.index, [each.grad for each in population.differentiated.tensors], losses[-1])
                population.set_gradients({})
        loss = self._finish(mean, replica, held, losses)
        self.unite(group[0])
        if loss is not None:
            # A scaler starts at its first use, and all local members may have skipped.
            loss_scale(self._calls.scaler_holder, population.device)
            self._calls.after_backward(loss)
        return loss

    def unite(self, turn: Turn) -> None:
        """From here to the end of the optimizer's step, the first member stands for the group on every process."""
        self._population.switch(turn.worker)
        self._population.collect()
        self._turns.current, self._after_backward = turn, dict(turn.worker.attributes)
        self._seeds.seed_globals(Stream.STEP, turn.key[0], turn.worker.replica.index, 1)

    @contextmanager
    def acting_as_one(self, replica: ReplicaState) -> Iterator[None]:
        """Attributes rebound by the hooks around the group's one optimizer step are every member's."""
        self._after_backward = None
        yield
        if self._after_backward is not None and len(replica.members) > 1:
            self._population.collect()
            first, *others = replica.members
            for key, value in first.attributes.items():
                if key not in self._after_backward or self._after_backward[key] is not value:
                    for member in others:
                        member.attributes[key] = value

    def manual_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """As under DDP, every backward pass ends with the mean."""
        self.manual_backwards += 1
        if self.blocked or not self.reduces():
            backward(*args, **kwargs)
            if not self.blocked:
                self._count_alone()
            return
        worker = self._population.active
        mean = self._begin(worker.replica)
        with nullcontext() if self._scopes.are_read else mean.overlapping(worker.index):
            backward(*args, **kwargs)
        with torch.no_grad():
            self._finish(mean, worker.replica, {worker.index: self._gradients()}, [args[0].new_zeros(())])
