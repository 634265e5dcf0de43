"""What the engine asks of a federated rule, beside what it asks of any."""

from collections.abc import Mapping
from typing import Any

from lightning_dopt._engine.rule import Rule


class FederatedRule(Rule):
    """A rule that may be federated. Its ``local_update`` then runs a round."""

    workers_per_round: int | None = None
    """In a federated rule: the size of a cohort, if it is fixed."""
    server_data: Any = None
    """In a federated rule: the part of the training set that is withheld for ``world.clients.train_server``."""

    @property
    def is_federated(self) -> bool:
        """Whether the rule has ``choose_cohort``. A step is then a round, and ``workers`` counts the clients."""
        return type(self).choose_cohort is not FederatedRule.choose_cohort

    def usual_cohort(self, workers: int) -> int | None:
        """The clients to make room for, if they train at once. With None, a process takes 16 at a time."""
        return self.workers_per_round

    def choose_cohort(self, round: int) -> Mapping[int, int] | list[Mapping[int, int]]:
        """The clients of a round, counted from 0, each with its number of batches. Writing it makes a rule federated.

        It must give the same answer on all processes. A list is several cohorts that train one after another, so a
        client can train more than once.
        """
        raise NotImplementedError
