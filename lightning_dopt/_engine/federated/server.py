"""The server of a federated rule."""

from collections.abc import Callable, Sequence

from lightning_dopt import arguments
from lightning_dopt._engine.federated.costs import Bill
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._stacks import move
from lightning_dopt.vector import Vector


class Server:
    """Every process holds the server's model, and knows the round's cohort and what clients keep.

    Attributes:
        places: The process of each client in the round's cohort, in ascending order of the clients.
        terms: The same for each of the round's terms in an exchange, by ``cohort.term_of``.
        turn: The cohorts that have trained before the current one in this round.
        personal: Glob patterns of the entries that stay with their client.
        keeps_optimizers: Whether a client keeps its optimizer's state.
        isolates_clients: Whether only what the rule sends may leave a client.
        weight_of: A client's weight in the mean of the personal entries.
        diverged: The clients whose weights were not finite after their steps.
    """

    def __init__(self, workers: Workers, clients: int) -> None:
        [self.weights] = workers.rows.add_vectors("server", "weights", shared=True)
        [self.buffers] = workers.rows.add_vectors("server_buffers", "buffers", shared=True)
        self.clients = clients
        self.worker = Worker(clients, self.weights, self.buffers)
        self.places: dict[int, int] = {}
        self.terms: dict[int, int] = {}
        self.turn = 0
        self.bill = Bill()
        self.personal: Sequence[str] = ()
        self.keeps_optimizers = False
        self.isolates_clients = False
        self.weight_of: Callable[[int], float] = lambda client: 1
        self.diverged: list[int] = []
        self._module = workers.module.root

    def personal_names(self) -> set[str]:
        return arguments.matching("personal", self.personal, self._module) if self.personal else set()

    def release(self) -> None:
        """Let go of the model's storage, also where somebody still holds its vectors."""
        for vector in (self.weights, self.buffers):
            move(vector, Vector({}))
