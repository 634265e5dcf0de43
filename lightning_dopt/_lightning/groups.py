"""Several workers on one set of weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_dopt._engine.comm.gradients import GradientMean
from lightning_dopt._engine.workers.overlay import Values
from lightning_dopt._engine.workers.state import Replica
from lightning_dopt._lightning.algorithm import Turn
from lightning_dopt._patching import patched
from lightning_dopt._seeds import Stream

if TYPE_CHECKING:
    from lightning_dopt._lightning.run import Run


class Groups:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._means: dict[Replica | None, GradientMean] = {}
        self._after_backward: Values | None = None
        embeddings = (
            m for m in run.trainer.lightning_module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
        )
        self._sparse = {module.weight for module in embeddings if module.sparse}
        self.blocked = False

    def reduces(self) -> bool:
        run = self._run
        watched = run.algorithm._one_model and bool(run.algorithm.compression or run.exchanges.callbacks)
        return (run.population.layout.group_size > 1 or watched) and bool(run.population.weights.tensors)

    def _begin(self, replica: Replica) -> GradientMean:
        run = self._run
        weights, layout = run.population.weights, run.population.layout
        # The means become the gradients, so replicas can share their storage only if nobody keeps those.
        owner = replica if run.stepper.keeps_gradients else None
        if owner not in self._means or self._means[owner].schema is not weights.schema:
            wire = run.algorithm.compression if run.algorithm._one_model else None
            self._means[owner] = GradientMean(run.transport, weights.schema, weights.tensors, wire)
        self._means[owner].begin(layout.holders_of(replica.index), layout.group_size)
        return self._means[owner]

    def _gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self._run.population.weights.named.items() if p.grad is not None}

    def _finish(
        self, mean: GradientMean, replica: Replica, held: dict[int, dict[str, Tensor]], losses: list[Tensor | None]
    ) -> Tensor | None:
        """Add the ``held`` members' gradients, and give the first member the mean."""
        run = self._run
        population = run.population
        run.exchanges.before("gradients", lambda: held)
        for gradients, loss in zip(held.values(), losses, strict=False):
            mean.add([gradients.get(name) for name in mean.schema.names], loss)
        means, loss = mean.finish()
        population.switch(replica.members[0])
        population.set_gradients(dict(zip(population.weights.tensors, means, strict=True)))
        first = replica.index * population.layout.group_size
        run.exchanges.after("gradients", lambda: {first: self._gradients()}, counts=population.layout.groups == 1)
        self.sparsify()
        return loss

    def sparsify(self) -> None:
        """The optimizer of a sparse embedding expects a sparse gradient."""
        for parameter in self._sparse:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)

    def closure(self, turns: list[Turn], boundary: bool) -> Tensor | None:
        """Every local member's backward pass, then at a boundary the group's mean gradient and loss."""
        run, replica = self._run, turns[0].worker.replica
        stepper, population, plugin = run.stepper, run.population, run.trainer.precision_plugin
        if not boundary:
            for turn, sparing in stepper.each(turns, weights=False):
                with sparing:
                    stepper.enter(turn, Stream.STEP)
                    stepper.backward(turn)
            return None

        mean, holding = self._begin(replica), run.exchanges.are_read
        held, losses = {}, []
        # As under DDP, on_after_backward sees the mean.
        with patched((plugin, "post_backward", lambda loss, _: loss.detach())):
            for turn, sparing in stepper.each(turns, weights=False):
                with sparing, mean.overlapping() if turn is turns[-1] and not holding else nullcontext():
                    stepper.enter(turn, Stream.STEP)
                    losses.append(stepper.backward(turn))
                if holding:
                    held[turn.worker.index] = self._gradients()
                else:
                    mean.add([parameter.grad for parameter in population.weights.tensors], losses[-1])
                population.set_gradients({})
        loss = self._finish(mean, replica, held, losses)
        self.unite(turns[0])
        if loss is not None:
            stepper.loss_scale()  # a scaler starts at its first use, and all local members may have skipped
            plugin.post_backward(loss, run.trainer.lightning_module)
        return loss

    def unite(self, turn: Turn) -> None:
        """From here to the end of the optimizer's step, the first member stands for the group on every process."""
        run = self._run
        run.population.switch(turn.worker)
        run.population.collect()
        run.logs.turn, self._after_backward = turn, dict(turn.worker.attributes)
        run.reseed(Stream.STEP, run.position.batches, turn.worker.replica.index, 1)

    @contextmanager
    def acting_as_one(self, replica: Replica) -> Iterator[None]:
        """Attributes rebound by the hooks around the group's one optimizer step are every member's."""
        self._after_backward = None
        yield
        if self._after_backward is not None and len(replica.members) > 1:
            self._run.population.collect()
            first, *others = replica.members
            for key, value in first.attributes.items():
                if key not in self._after_backward or self._after_backward[key] is not value:
                    for member in others:
                        member.attributes[key] = value

    def manual_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """As under DDP, every backward pass ends with the mean."""
        if self.blocked or not self.reduces():
            backward(*args, **kwargs)
            return
        worker = self._run.population.active
        mean = self._begin(worker.replica)
        with nullcontext() if self._run.exchanges.are_read else mean.overlapping():
            backward(*args, **kwargs)
        with torch.no_grad():
            self._finish(mean, worker.replica, {worker.index: self._gradients()}, [args[0].new_zeros(())])
