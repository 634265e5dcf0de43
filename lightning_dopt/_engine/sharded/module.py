"""A module whose weights FSDP2 holds. They can't be pointed at other memory, so the values are moved to them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_dopt._changes import Digest, digests
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.module.binding import Binding
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.sharded.units import fsdp_units
from lightning_dopt._engine.workers.state import WorkerState
from lightning_dopt._shards import is_sharded, local_of
from lightning_dopt._stacks import as_views, move
from lightning_dopt.vector import Vector


class Shards:
    """FSDP2's side of a module. ``resident`` is the vector whose values are in it, and is made of views of them."""

    def __init__(self, root: nn.Module) -> None:
        self.units = fsdp_units(root)
        self.resident: Vector | None = None
        holders = [each._parameters for each in root.modules() if isinstance(each._parameters, dict)]
        slots = [(holder, key, p) for holder in holders for key, p in holder.items() if is_sharded(p)]
        self._holders, self._keys, self._parameters = zip(*slots, strict=True)

    def settle(self) -> None:
        """A forward pass with no backward pass leaves some weights gathered, and those would go stale."""
        if not all(map(is_, map(dict.get, self._holders, self._keys), self._parameters)):
            for unit in self.units:
                unit.reshard()

    def recover(self) -> None:
        """After an error in a pass, in the middle of which FSDP2 keeps its weights gathered."""
        for holder, key, parameter in zip(self._holders, self._keys, self._parameters, strict=True):
            holder[key] = parameter


class ShardBinding(Binding):
    """A vector that it is pointed at changes places with the one before, which gets the flat storage."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device, shards: Shards) -> None:
        super().__init__(tensors, device)
        self._shards = shards

    def _views(self) -> Vector:
        return as_views(self.schema, self.named)

    @override
    def point(self, vector: Vector, copies: bool = False) -> None:
        self._shards.settle()
        previous = self._shards.resident
        self._shards.resident = vector
        if not vector.parts:
            return
        views = self._views()
        if previous is not None and not previous.parts and previous.schema.entries == vector.schema.entries:
            for here, there in zip(views.views, vector.views, strict=True):
                kept = here.clone()
                here.copy_(there)
                there.copy_(kept)
            move(previous, vector)
        else:
            if previous is not None and not previous.parts:
                move(previous, previous.clone())
            views.copy_(vector)
        move(vector, views)

    @override
    def reclaim(self, vector: Vector) -> None:
        if vector is self._shards.resident:
            with torch.no_grad():
                pointers = [local_of(tensor).data_ptr() for tensor in self.tensors]
            if pointers != vector.pointers:
                move(vector, self._views())

    @override
    def release(self) -> None:
        self._shards.settle()


@dataclass(frozen=True)
class Peers:
    transport: Transport
    has_several_groups: bool


class ShardedModule(WorkerModule):
    """It stands for one worker."""

    def __init__(self, root: nn.Module, *args: Any, peers: Peers, **kwargs: Any) -> None:
        self.shards = Shards(root)
        self._peers = peers
        super().__init__(root, *args, **kwargs)

    @override
    def scan(self, trained: Collection[str] = ()) -> tuple[Binding, Binding]:
        self.shards.settle()
        weights, buffers = super().scan(trained)
        return ShardBinding(weights.named, self.device, self.shards), buffers

    @override
    def bind(self, weights: Binding, buffers: Binding, workers: Sequence[WorkerState]) -> None:
        super().bind(weights, buffers, workers)
        self._frozen_shards = self._digests_of_frozen()

    def _digests_of_frozen(self) -> dict[str, Digest]:
        frozen = self.frozen.parameters if self._peers.has_several_groups else {}
        return digests({name: weight for name, weight in frozen.items() if is_sharded(weight)})

    @override
    def edits(self, reference: Mapping[str, Digest]) -> dict[str, Tensor]:
        """An edit to one shard is one to the whole weight. All processes must call it."""
        own = super().edits(reference)
        names = self._peers.transport.from_all([name for name, tensor in own.items() if is_sharded(tensor)])
        weights = dict(self.root.named_parameters())
        return dict(sorted((own | {name: weights[name].data for each in names for name in each}).items()))

    @override
    def reclaim(self) -> None:
        self.shards.settle()
        super().reclaim()

    @override
    def bring_weights_home(self, weights: Vector) -> None:
        self.shards.settle()
        self.weights.reclaim(weights)

    @override
    def refuse_hidden_writes(self) -> None:
        super().refuse_hidden_writes()
        for name, digest in self._digests_of_frozen().items():
            if digest != self._frozen_shards.get(name, digest):
                raise RuntimeError(
                    f"A step has written to the frozen weight `{name}`. That makes it each group's own, which a sharded"
                    " weight can't be unless it is trained. Register it as a buffer, or write to it in an epoch hook."
                )

    @override
    def close(self) -> None:
        super().close()
        self.shards.resident = None
