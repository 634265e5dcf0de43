"""The schedule of a federated rule."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from typing_extensions import override

from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.data.sources import Context, Source
from lightning_dopt._engine.federated.data import RoundSource
from lightning_dopt._engine.federated.federation import Federation
from lightning_dopt._engine.federated.rule import FederatedRule
from lightning_dopt._engine.schedule import Assignment, Schedule
from lightning_dopt._engine.training import Parts, Training

_AT_ONCE_IF_UNKNOWN = 16


class Rounds(Schedule):
    """A step is a round of some clients. A process holds only the ``clients_at_once`` that it trains side by side."""

    data_arguments = ("partition", "server_data")
    _rule: FederatedRule

    def __init__(self, rule: FederatedRule, clients_at_once: int) -> None:
        super().__init__(rule)
        self._clients_at_once = clients_at_once

    @property
    @override
    def survives_resizing(self) -> bool:
        return True

    @override
    def held(self, layout: Layout, step: float = math.inf) -> Layout:
        cohort = self._rule.usual_cohort(layout.workers) or min(layout.workers, _AT_ONCE_IF_UNKNOWN * layout.processes)
        each = min(self._clients_at_once, math.ceil(cohort / layout.processes))
        return Layout(each * layout.processes, layout.processes, layout.rank)

    @override
    def takes_turns(self, layout: Layout) -> bool:
        return True

    @override
    def source(self, loader: Any, context: Context, number: int) -> Source:
        rule = self._rule
        if number:
            raise ValueError(
                f"{type(rule).__name__} splits one data set among its clients, so it can't take a CombinedLoader or"
                " several loaders. Use a ConcatDataset."
            )
        return RoundSource(loader, context, rule.partition or "iid", rule.server_data)

    @override
    def assign(
        self, homes: dict[int, int], lost: Collection[int], saved: Mapping[str, Any], layout: Layout
    ) -> Assignment:
        """Clients keep their numbers, and the server's is the next after theirs."""
        before = saved["workers"]
        numbers = {client: client for client in homes if client < min(before, layout.workers)}
        new_homes = {client: homes[client] for client in numbers}
        if before in homes:
            numbers[layout.workers] = before
            new_homes[layout.workers] = 0
        wanted = [client for client in numbers if new_homes[client] == layout.rank]
        fresh = [client for client in lost if client < min(before, layout.workers)]
        return Assignment(numbers, new_homes, wanted, [*fresh, *range(before, layout.workers)])

    @override
    def training(self, parts: Parts) -> Training:
        return Federation(self._rule, parts)
