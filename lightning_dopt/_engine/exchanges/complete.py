"""Neighbours on the complete graph."""

from collections.abc import Mapping

from typing_extensions import override

from lightning_dopt._describing import size_text
from lightning_dopt._engine.comm.link import ModelSum, Term, Total
from lightning_dopt._engine.comm.sums import fields_of, nbytes
from lightning_dopt._engine.exchanges.handle import Declaration
from lightning_dopt._engine.exchanges.ledger import Cost, cost_of_sum
from lightning_dopt._engine.exchanges.mean import mix_with_mean
from lightning_dopt._engine.exchanges.neighbours import BeforeUpdate, Models, Neighbours
from lightning_dopt._engine.exchanges.routes import Router
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.workers.stores import Kind
from lightning_dopt._stacks import stacked, together
from lightning_dopt.vector import Vector


class AllToAll(Neighbours):
    """The complete graph, as one all-reduce.

    A sum in the wire format is rounded again, which would blur the workers' mean at every step. So with compression
    the terms are differences from the last mean, whose rounding is as small as they are.
    """

    def __init__(
        self, declaration: Declaration, router: Router, position: Position, before_update: BeforeUpdate
    ) -> None:
        super().__init__(declaration, router, position, before_update)
        self._last_mean = None
        if self._channel.cast is not None:
            kind: Kind = "weights" if self._carries_buffers else "zeros"
            [self._last_mean] = self._rows.add_vectors(f"{self._channel.name}/last_mean", kind, shared=True)

    @override
    def _free(self) -> None:
        super()._free()
        self._sum: ModelSum | None = None
        self._sent: Models = {}
        self._total: Total | None = None
        self._mean: Vector | None = None

    @override
    def _close(self) -> None:
        super()._close()
        self._last_mean = None

    @override
    def _send(self, models: Models, again: bool = False) -> None:
        layout = self._rows.layout
        if self._sum is None:
            self._sum = self._link.model_sum(self._channel, layout, *self._schemas, one_term=False)
        self._sum.begin(layout.places)
        self._total = None
        self._mean = None
        if not self._sent:
            rows = zip(*(stacked(schema, len(models)) for schema in self._schemas), strict=True)
            self._sent = dict(zip(models, rows, strict=True))
        cast = self._channel.cast
        for sent, weights in together([own for own, _ in self._sent.values()], [own for own, _ in models.values()]):
            for part, values in sent.parts.items():
                values.copy_(weights.parts[part] if cast is None else weights.parts[part].to(cast))
        if self._schemas[1].entries:
            for sent, buffers in together([b for _, b in self._sent.values()], [b for _, b in models.values()]):
                sent.copy_(buffers)
        terms = [
            Term(group, row, sent, self._last_mean, buffers, 1 / layout.groups)
            for row, (group, (sent, buffers)) in enumerate(self._sent.items())
        ]
        self._sum.add(terms, compressed=True)
        self._sum.start()

    @override
    def _copy_sent(self, group: int, weights: Vector, buffers: Vector) -> None:
        for target, sent in zip((weights, buffers), self._sent[group], strict=True):
            target.copy_(sent)

    @override
    def _receive(self) -> None:
        assert self._sum is not None
        if self._total is None:
            self._total = self._sum.finish()
            if self._total.counted != 1:
                self._total.to_mean_()

    @override
    def _mix(self, vectors: Mapping[int, Vector], alpha: float) -> None:
        assert self._total is not None
        if self._mean is None:
            self._mean = self._total.weights if self._last_mean is None else self._last_mean.add_(self._total.weights)
        for vector, sent in together(list(vectors.values()), [self._sent[group][0] for group in vectors]):
            vector.sub_(sent.sub_(self._mean), alpha=alpha)

    @override
    def _end(self, buffers: Mapping[int, Vector]) -> None:
        assert self._total is not None
        groups = self._rows.layout.groups
        for own, sent in together(list(buffers.values()), [self._sent[group][1] for group in buffers]):
            mix_with_mean(own, sent, self._total.buffers, 1 / groups, groups)

    @override
    def _models(self) -> tuple[float, float]:
        return 1, 1 if self._last_mean is None else 2

    @override
    def _cost(self) -> Cost:
        return cost_of_sum(self._channel, *self._whole_schemas, self._rows.layout.groups)

    @override
    def _describe_traffic(self) -> str:
        return f"an all-reduce of {size_text(nbytes(fields_of(self._channel, *self._schemas)))}"
