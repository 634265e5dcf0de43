"""Neighbours on the complete graph."""

from collections.abc import Mapping

from typing_extensions import override

from lightning_dopt._engine.budget import size_text
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.sums import nbytes
from lightning_dopt._engine.exchanges.ledger import Cost
from lightning_dopt._engine.exchanges.mean import ModelSum, cost_of_sum, fields_of, mix_buffers
from lightning_dopt._engine.exchanges.neighbours import Models, Neighbours
from lightning_dopt._engine.exchanges.routes import Router
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.workers.population import Population
from lightning_dopt.vector import Vector


class AllToAll(Neighbours):
    """The complete graph, as one all-reduce.

    A sum in the wire format is rounded again, which would blur the workers' mean at every step. So with compression
    the terms are differences from the last mean, whose rounding is as small as they are.
    """

    def __init__(
        self, channel: Channel, population: Population, buffers: bool, period: int, router: Router, position: Position
    ) -> None:
        super().__init__(channel, population, buffers, period, router, position)
        self._last_mean = None
        if channel.cast is not None:
            [self._last_mean] = population.declared.add_vectors(
                f"{channel.name}/last_mean", "weights" if buffers else "zeros", True
            )

    @override
    def _free(self) -> None:
        super()._free()
        self._sum: ModelSum | None = None
        self._copies: Models = {}
        self._mean: Vector | None = None

    @override
    def _send(self, models: Models, again: bool = False) -> None:
        layout = self._population.layout
        self._sum = self._sum or ModelSum(self._channel, *self._schemas)
        self._sum.sum.clear()
        self._arrived, self._mean = False, None
        for group, (weights, buffers) in models.items():
            if group not in self._copies:
                self._copies[group] = Vector.flat(self._schemas[0]), Vector.flat(self._schemas[1])
            sent, sent_buffers = self._copies[group]
            sent.copy_(weights)
            if self._channel.cast is not None:
                for tensor in sent.tensors:
                    self._sum.sum.round_(tensor)
            self._sum.add(sent, self._last_mean, sent_buffers.copy_(buffers), 1 / layout.groups, compress=False)
        self._sum.sum.start(layout.leaders)

    @override
    def _copy_sent(self, group: int, weights: Vector, buffers: Vector) -> None:
        for target, sent in zip((weights, buffers), self._copies[group], strict=True):
            target.copy_(sent)

    @override
    def _receive(self) -> None:
        assert self._sum is not None
        if not self._arrived:
            self._sum.finish()
        self._arrived = True

    @override
    def _mix(self, vectors: Mapping[int, Vector], alpha: float) -> None:
        assert self._sum is not None
        if self._mean is None:
            self._mean = self._sum.weights if self._last_mean is None else self._last_mean.add_(self._sum.weights)
        for group, vector in vectors.items():
            vector.sub_(self._copies[group][0].sub_(self._mean), alpha=alpha)

    @override
    def _end(self, buffers: Mapping[int, Vector]) -> None:
        assert self._sum is not None
        groups = self._population.layout.groups
        for group, own in buffers.items():
            mix_buffers(own, self._copies[group][1], self._sum.buffers, 1 / groups, groups)

    @override
    def _models(self) -> tuple[float, float]:
        return 1, 1 if self._last_mean is None else 2

    @override
    def _cost(self) -> Cost:
        return cost_of_sum(self._channel, *self._schemas, self._population.layout.groups)

    @override
    def _describe_traffic(self) -> str:
        return f"an all-reduce of {size_text(nbytes(fields_of(self._channel, *self._schemas)))}"
