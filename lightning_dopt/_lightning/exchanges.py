"""What surrounds every exchange: the callbacks, the count, and passing the result on within groups."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from lightning_dopt import _seeds
from lightning_dopt._exchange import Exchange, Tensors
from lightning_dopt._lightning import hooks
from lightning_dopt._seeds import Stream

if TYPE_CHECKING:
    from lightning_dopt._lightning.run import Run


class Exchanges:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self.callbacks = [each for each in hooks.callbacks_of(run.trainer) if hasattr(each, "on_before_exchange")]
        self.are_read = any(hooks.defines(each, "on_before_exchange", "on_after_exchange") for each in self.callbacks)
        """Whether any callback may look at the tensors. If not, they need not exist side by side."""
        self.count = 0

    def before(self, kind: str, tensors: Callable[[], Tensors]) -> None:
        self._call("on_before_exchange", kind, tensors)

    def after(self, kind: str, tensors: Callable[[], Tensors], counts: bool = True) -> None:
        self.count += counts
        self._call("on_after_exchange", kind, tensors)

    def before_weights(self) -> None:
        self.before("weights", self._weights)
        if self.are_read:
            self._relay(buffers=False)

    def after_weights(self) -> None:
        self.after("weights", self._weights)
        self._relay(buffers=True)

    def _weights(self) -> Tensors:
        return {r.members[0].index: r.weights.named for r in self._run.population.replicas if r.leads}

    def _call(self, hook: str, kind: str, tensors: Callable[[], Tensors]) -> None:
        if not self.callbacks:
            return
        run, originals = self._run, tensors() if self.are_read else {}
        seed = _seeds.derive(run.seed, Stream.EXCHANGE, run.position.batches, len(hook), len(kind))
        exchange = Exchange(originals, run.position.step + 1, kind, seed, run.device)
        if self.are_read:
            _seeds.seed_globals(_seeds.derive(seed, next(iter(originals), 0), 0), run.device)
        with torch.no_grad():
            for callback in self.callbacks:
                getattr(callback, hook)(run.trainer, run.trainer.lightning_module, exchange)
            for worker, named in originals.items():
                for name, tensor in named.items():
                    if exchange[worker][name] is not tensor:
                        tensor.copy_(exchange[worker][name])

    def _relay(self, buffers: bool) -> None:
        """Only a group's first worker takes part in exchanges, so that a group sends one model. The rest follow."""
        population, transport = self._run.population, self._run.transport
        if population.layout.group_size == 1:
            return
        floats = population.buffers.schema.float_sizes if buffers else {}
        for replica in population.replicas:
            holders = population.layout.holders_of(replica.index)
            tensors = [*replica.weights.tensors, *(replica.buffers.parts[part] for part in floats)]
            transport.broadcast(tensors, holders[0], holders)
            for member in replica.members[1:]:
                for part in floats:
                    member.buffers.parts[part].copy_(replica.buffers.parts[part])
