"""Several workers on one set of weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dopt._changes import InPlaceWrites, Watch, same
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.exchanges.buckets import Members
from lightning_dopt._engine.exchanges.gradients import GradientMean
from lightning_dopt._engine.exchanges.ledger import Ledger, cost_of_sum
from lightning_dopt._engine.exchanges.scope import Scopes
from lightning_dopt._engine.loop import TrainingLoop
from lightning_dopt._engine.module.optimizers import loss_scale
from lightning_dopt._engine.module.overlay import Values
from lightning_dopt._engine.turns import Turn, Turns
from lightning_dopt._engine.workers.state import ReplicaState
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._seeds import Stream
from lightning_dopt.vector import Vector

Rows = tuple[list[int], Mapping[Tensor, Tensor], Tensor | None]
"""Some members, and with a row for each: the gradient of each weight, and the loss."""


def unequal_write(name: str) -> RuntimeError:
    return RuntimeError(
        f"The step itself writes to the weight `{name}`, which workers share, and leaves it different for each. Make"
        " the write in `on_train_batch_start`, for all rows alike, or keep the tensor as a buffer."
    )


class Groups:
    """The members' gradients are averaged over ``channel``, and the optimizer steps once for all."""

    needed_from = 2
    """The size of a group from which a step has to go through :meth:`passes`."""
    own_collectives: tuple[str, ...] = ()
    """Those of ``torch.distributed`` that any pass calls, which are no sign of one in the user's code."""
    refuse_if: Callable[[Tensor, str], None]
    """Raises an error if a boolean tensor is true, at the latest when the run next waits for the device."""

    def __init__(
        self, workers: Workers, turns: Turns, loop: TrainingLoop, scopes: Scopes, ledger: Ledger, channel: Channel
    ) -> None:
        self._module = workers.module
        self._rows = workers.rows
        self._turns = turns
        self._loop = loop
        self._scopes = scopes
        self._ledger = ledger
        self._channel = channel
        self._means: dict[ReplicaState | None, GradientMean] = {}
        self._after_backward: Values | None = None
        embeddings = (m for m in self._module.root.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._sparse = {module.weight for module in embeddings if module.sparse}
        self._written: dict[str, Tensor] = {}
        """The weights that the step itself writes, each with what the previous member has made of it."""
        self._errors: list[Vector] = []
        if channel.codec is not None:
            self._errors = self._rows.add_vectors(f"{channel.name}/error", "change", shared=False, per_member=True)
        self.blocked = False
        self.manual_backwards = 0

    def reduces(self) -> bool:
        """Whether gradients need more than a backward pass."""
        return self._rows.layout.group_size > 1 and bool(self._rows.weights.entries)

    def describe(self) -> list[str]:
        """Lines for the summary at the start."""
        return []

    def charge(self) -> None:
        """For the mean gradients of all groups, which the last backward pass hides."""
        layout = self._rows.layout
        schema = self._module.differentiated.schema.whole
        cost = cost_of_sum(self._channel, schema, schema.only(()), layout.group_size)
        self._ledger.spend_in_groups(cost, 2 / 3 / self._loop.accumulation(), layout)

    def _begin(self, replica: ReplicaState) -> GradientMean:
        weights = self._module.differentiated
        layout = self._rows.layout
        # The means become the gradients, so replicas can share their storage only if nobody keeps those.
        owner = replica if self._loop.keeps_gradients else None
        if owner not in self._means or self._means[owner].schema is not weights.schema:
            self._means[owner] = GradientMean(self._channel, weights.schema, weights.tensors)
        group = range(replica.index * layout.group_size, (replica.index + 1) * layout.group_size)
        senders = {
            rank: [k for k in layout.workers_of(rank) if k in group] for rank in layout.holders_of(replica.index)
        }
        scale = loss_scale(self._loop.scaler_holder, self._module.device) if self._errors else None
        self._means[owner].begin(Members(senders, dict(zip(layout.local, self._errors, strict=False)), scale))
        return self._means[owner]

    def _gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self._module.differentiated.named.items() if p.grad is not None}

    def _finish(
        self, mean: GradientMean, replica: ReplicaState, held: dict[int, dict[str, Tensor]], losses: list[Tensor | None]
    ) -> Tensor | None:
        """Add the ``held`` members' gradients, and give the first member the mean."""
        module = self._module
        self._scopes.open("gradients", lambda: held, replica.index)
        for (worker, gradients), loss in zip(held.items(), losses, strict=False):
            mean.add(worker, [gradients.get(name) for name in mean.schema.names], loss)
        means, loss = mean.finish()
        if replica.row == 0:
            self.charge()
        module.activate(replica.members[0])
        module.set_gradients(dict(zip(module.differentiated.tensors, means, strict=True)))
        first = replica.index * self._rows.layout.group_size
        self._scopes.close("gradients", lambda: {first: self._gradients()}, replica.index)
        self.sparsify()
        return loss

    def _count_unreduced(self) -> None:
        """After a backward pass whose gradients are the mean already."""

    def sparsify(self) -> None:
        """The optimizer of a sparse embedding expects a sparse gradient."""
        for parameter in self._sparse:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)

    @contextmanager
    def _counting_writes_once(self, turn: Turn, group: list[Turn]) -> Iterator[None]:
        """As under DDP, every member finds the weights alike, and a write that all make counts once."""
        module = self._module
        weights = turn.worker.replica.weights
        before = weights.clone() if module.searching and len(group) > 1 else None
        with self._turns.counting_writes_once(turn, group, self._written.keys() & weights.named.keys()):
            is_outermost = len(group) > 1 and turn in (group[0], group[-1])
            writes: InPlaceWrites | Watch[str]
            if module.searching and len(group) == 1:
                writes = Watch(module.weights.named)
            else:
                writes = InPlaceWrites(module.weights.named, by_sum=is_outermost and module.device.type == "cpu")
            norms = self._norms() if len(group) > 1 and turn is group[-1] and module.device.type != "cpu" else None
            yield
            if norms is not None:
                changed = self._norms() != norms
                module.unseen_writes = changed if module.unseen_writes is None else module.unseen_writes | changed
            module.written_in_steps.update(writes.written())
            if len(group) > 1 and (before is not None or module.written_in_steps):
                module.reclaim()
                self._compare(weights, before, turn is group[0])
        if before is not None and turn is not group[-1]:
            weights.copy_(before)

    def _norms(self) -> Tensor:
        """Of the weights, with no wait for the device."""
        norms = torch._foreach_norm([each.data for each in self._module.weights.tensors], 1)
        return torch.stack(norms).nan_to_num_()

    def _compare(self, weights: Vector, before: Vector | None, first: bool) -> None:
        written = self._module.written_in_steps
        if before is not None:
            written.update(name for name, now in weights.named.items() if not same(now, before.named[name]))
        for name in sorted(written & weights.named.keys()):
            now = weights.named[name]
            # Where the writes begin late, the old value is gone. They are then right only if one does what many do.
            previous = self._written.get(name, None if before is None else before.named[name])
            if not first and (previous is None or not same(now, previous)):
                raise unequal_write(name)
            self._written[name] = now.clone()

    def passes(self, group: list[Turn], boundary: bool) -> Tensor | None:
        """Every local member's passes, then at a boundary the group's mean gradient and loss."""
        turns = self._turns
        module = self._module
        replica = group[0].worker.replica
        if not self.reduces():
            if boundary:
                self._count_unreduced()
            return turns.passes(group[0])
        if not boundary:
            for turn in group:
                with self._counting_writes_once(turn, group), turn.label():
                    turns.enter(turn, Stream.STEP)
                    turns.passes(turn)
            return None

        mean = self._begin(replica)
        holding = self._scopes.are_read
        held = {}
        losses = []
        with self._loop.delaying_after_backward():  # as under DDP, those hooks see the mean
            for turn in group:
                overlapping = mean.overlapping(turn.worker.index) if turn is group[-1] and not holding else None
                with self._counting_writes_once(turn, group), turn.label():
                    turns.enter(turn, Stream.STEP)
                    losses.append(turns.passes(turn, overlapping))
                if holding:
                    held[turn.worker.index] = {name: each.clone() for name, each in self._gradients().items()}
                else:
                    mean.add(turn.worker.index, [each.grad for each in module.differentiated.tensors], losses[-1])
                module.set_gradients({})
        loss = self._finish(mean, replica, held, losses)
        self.unite(group[0])
        if loss is not None:
            # A scaler starts at its first use, and all local members may have skipped.
            loss_scale(self._loop.scaler_holder, module.device)
            self._loop.after_backward(loss)
        return loss

    @property
    def takes_rows(self) -> bool:
        """Whether :meth:`mean_of_rows` may stand in for the members' turns."""
        return self.reduces() and not (self._scopes.are_read or self._sparse)

    def mean_of_rows(self, group: list[Turn], parts: Iterable[Rows]) -> Tensor | None:
        """As :meth:`passes` at a boundary, for members whose passes have run as one."""
        replica = group[0].worker.replica
        mean = self._begin(replica)
        for workers, gradients, losses in parts:
            mean.add_rows(workers, [gradients.get(each) for each in self._module.differentiated.tensors], losses)
        loss = self._finish(mean, replica, {}, [])
        self.unite(group[0])
        return loss

    def unite(self, turn: Turn) -> None:
        """From here to the end of the optimizer's step, the first member stands for the group on every process."""
        self._module.activate(turn.worker)
        self._module.capture()
        self._turns.current = turn
        self._after_backward = dict(turn.worker.attributes)
        self._turns.seeds.seed_globals(Stream.STEP, turn.key[0], turn.worker.replica.index, 1)

    @contextmanager
    def acting_as_one(self, replica: ReplicaState) -> Iterator[None]:
        """Attributes rebound by the hooks around the group's one optimizer step are every member's."""
        self._after_backward = None
        yield
        if self._after_backward is not None and len(replica.members) > 1:
            self._module.capture()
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
                self._count_unreduced()
            return
        worker = self._module.active
        mean = self._begin(worker.replica)
        with nullcontext() if self._scopes.are_read else mean.overlapping(worker.index):
            backward(*args, **kwargs)
        with torch.no_grad():
            self._finish(mean, worker.replica, {worker.index: self._gradients()}, [args[0].new_zeros(())])

    def take_saved_gradients(self) -> None:
        """Once the members have those of a step that a checkpoint has cut in two."""

    def close(self) -> None:
        self._means = {}
        self._errors = []
        self._written = {}
