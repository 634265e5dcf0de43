"""What all sites have alike: the facts that they must agree on, and the state that a snapshot holds."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from lightning_dopt._engine.checkpoint.pieces import gathered
from lightning_dopt._engine.comm import states
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.workers.outer import OuterOptimizer
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._plain import on_host
from lightning_dopt._shards import is_sharded
from lightning_dopt._stacks import on_host_in_pieces
from lightning_dopt.vector import Vector

FROZEN = "the frozen weight "
_OWN_ARGUMENTS = ("partition", "group_size", "sites")


class SharedState:
    """All processes of the site must make the same calls."""

    def __init__(
        self, rule: Rule, workers: Workers, optimizers: Mapping[str, OuterOptimizer], transport: Transport
    ) -> None:
        self._rule = rule
        self._module = workers.module
        self._rows = workers.rows
        self._optimizers = optimizers
        self._transport = transport

    def facts(self, arguments: Mapping[str, str]) -> dict[str, str]:
        """``arguments`` are all of the rule's, as text."""
        rule = self._rule
        own = {*_OWN_ARGUMENTS, *rule.placement_arguments}
        # A function shows only its name, so an optimizer is known by its settings.
        common = [name for name in arguments if name not in own and not callable(getattr(rule, name, None))]
        facts = {f"`{name}`": arguments[name] for name in common}
        for name, optimizer in self._optimizers.items():
            facts |= {f"`{key}` of the optimizer {name!r}": text for key, text in optimizer._settings().items()}
        for entry in (*self._rows.weights.whole.entries, *self._rows.buffers.entries):
            facts[f"the model's {entry.name}"] = f"{tuple(entry.shape)} {entry.dtype}"
        for name, weight in self._module.frozen.parameters.items():
            whole = (weight.full_tensor() if is_sharded(weight) else weight).detach().to_dense().cpu()
            raw = whole.reshape(-1).clone().view(torch.uint8).numpy()
            facts[FROZEN + name] = f"{tuple(whole.shape)} with the digest {hashlib.sha256(raw.data).hexdigest()[:16]}"
        return facts

    def _vectors(self) -> dict[str, Vector]:
        stores = self._rows.stores.items()
        return {name: store.rows[0] for name, store in stores if store.shared and store.kind != "scratch"}

    @property
    def most_bytes(self) -> int:
        """That a snapshot can have. An optimizer may keep several copies of the model."""
        sizes = [vector.schema.whole.nbytes for vector in self._vectors().values()]
        entries = len(self._rows.weights.entries) + len(self._rows.buffers.entries)
        return 8 * sum(sizes) + 2 * self._rows.buffers.nbytes + 4096 * entries + 2**20

    def read(self) -> dict[str, Any]:
        """Copies on the host, which are whole in the first process."""
        state = {
            "state": {name: on_host_in_pieces(vector, copy=True) for name, vector in self._vectors().items()},
            "buffers": {
                name: each
                for name, each in on_host(self._rows.replicas[0].buffers.named).items()
                if not each.is_floating_point()
            },
            "optimizers": {name: optimizer._state(copy=True) for name, optimizer in self._optimizers.items()},
        }
        cuts = list(self._rows.weights.cuts.values())
        return gathered(state, cuts[0].line, keeps=self._transport.rank == 0) if cuts else state

    def write(self, state: dict[str, Any] | None) -> dict[str, Any]:
        """The first process has the ``state``. Returns it in all."""
        transport = self._transport
        if transport.rank:
            state = states.receive(transport, 0)
        else:
            for rank in transport.world[1:]:
                states.send(transport, state, rank)
        assert state is not None
        for name, vector in self._vectors().items():
            vector.load(state["state"][name])
        for name, optimizer in self._optimizers.items():
            optimizer._forget()
            if state["optimizers"][name] and not optimizer._load(state["optimizers"][name]):
                raise ValueError(f"The run's snapshot has a state of the optimizer {name!r} that does not fit it.")
        return state

    def start_from_it(self, whole_numbers: Mapping[str, torch.Tensor]) -> None:
        """Give the site's workers the shared model, and buffers that count, such as BatchNorm's batches."""
        model = self._rule.shared_model()
        buffers = next((s.rows[0] for s in self._rows.stores.values() if s.shared and s.kind == "buffers"), None)
        assert model is not None
        self._rows.replicas[0].weights.copy_(model)
        floats = {name: each for name, each in buffers.named.items() if each.is_floating_point()} if buffers else {}
        for member in self._rows.members:
            member.buffers.load({**whole_numbers, **floats})
