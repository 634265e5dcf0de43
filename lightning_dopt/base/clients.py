"""The tools of a federated rule."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lightning_dopt import arguments
from lightning_dopt._engine.federated.costs import Order
from lightning_dopt._engine.federated.federation import Federation
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt.vector import Vector


class Clients:
    """The clients and their server, which ``world.clients`` gives to a rule that has ``choose_cohort``.

    A process holds one client at a time. A client that has trained keeps its own ``world.per_worker`` state.
    """

    def __init__(self, federation: Federation) -> None:
        self._federation = federation

    @property
    def server(self) -> Worker:
        """Every client starts from its model, which is the consensus. The rule keeps it equal on all processes."""
        return self._federation.server.worker

    @property
    def cohort(self) -> list[int]:
        """The clients of this round, in all processes, in ascending order."""
        return list(self._federation.server.places)

    @property
    def losses(self) -> dict[int, float]:
        """For each client of the cohort that trained last, its mean loss."""
        return dict(self._federation.losses)

    def samples(self, client: int) -> int:
        """The size of a client's shard."""
        return self._federation.source.plan.sizes[client]

    @property
    def sizes(self) -> np.ndarray:
        """The sizes of all clients' shards."""
        return np.asarray(self._federation.source.plan.sizes)

    def batches(self, client: int) -> int:
        """The batches of one pass over a client's shard."""
        return self._federation.source.plan.batches_of(client)

    def keep(
        self, personal: Sequence[str] = (), optimizer: bool = False, weight: Callable[[int], float] | None = None
    ) -> None:
        """Say in ``start`` what clients keep from round to round.

        Args:
            personal: Glob patterns of the entries that stay with their client, and are left out of every exchange.
            optimizer: Whether a client keeps its optimizer's state.
            weight: A client's weight in the mean of the personal entries, which the consensus shows.
        """
        server = self._federation.server
        server.personal = arguments.patterns("personal", personal)
        server.keeps_optimizers = optimizer
        server.weight_of = weight or server.weight_of

    def isolate(self) -> None:
        """Say in ``start`` that nothing is to leave a client but what the rule adds to an exchange.

        What its steps log, collect or leave in the module is dropped, and its place in its data does not tell whether
        it has trained before. Shards that overlap are refused.
        """
        self._federation.isolate()

    def total(self, state: str, share: Callable[[int], float]) -> Vector:
        """Σ ``share(k)`` · client k's ``world.per_worker`` state of that name, over the clients that have trained.

        All processes must call it, outside :meth:`train`.
        """
        return self._federation.total(state, share)

    def train(self, start: Callable[[int], tuple[Vector, Vector]] | None = None) -> Iterator[Worker]:
        """Train this process's part of the cohort, and yield each client when it has finished.

        The next client takes over its storage, so ``add`` it to an exchange or copy what you need. ``start``
        gives the weights and buffers that a client begins with, if they are not the server's.
        """
        return self._federation.train_clients(start)

    def train_together(self) -> Iterator[list[Worker]]:
        """As :meth:`train`, with all the clients that ``vectorize`` has trained side by side, for ``add_all``."""
        return self._federation.train_groups()

    def overlap(self, order: Order, speeds: Sequence[float] | None = None) -> None:
        """For the simulated time: say in each round that the clients' work spans rounds.

        ``order`` has pairs of the clients that set out, once those of the pair before have arrived, and of those that
        arrive next. A step time that holds for all is divided by a client's entry in ``speeds``.
        """
        bill = self._federation.server.bill
        bill.order = order
        bill.speeds = speeds

    def train_server(self) -> None:
        """Train the server's model for one pass over the rule's ``server_data``. It comes before :meth:`train`."""
        self._federation.train_server()
