"""Whom to name when the server's model is not finite."""

from typing_extensions import override

from lightning_dopt._engine.federated.server import Server
from lightning_dopt._engine.training import Parts
from lightning_dopt._engine.workers.health import Health, Suspects


class ServerHealth(Health):
    """Between rounds the first row holds the server's model."""

    def __init__(self, parts: Parts, compression: object, server: Server) -> None:
        super().__init__(parts.workers, parts.loop, parts.rendezvous, parts.position, compression)
        self._server = server

    @override
    def _blame(self, sound: list[bool]) -> Suspects:
        if sound[0]:
            return {}
        return dict.fromkeys(self._server.diverged or [self._server.worker.index], self._position.step)

    @override
    def _describe(self, first: list[int]) -> tuple[str, str]:
        if first == [self._server.worker.index]:
            return "the server", "Its clients' were finite, so check what it does with their models."
        return super()._describe(first)
