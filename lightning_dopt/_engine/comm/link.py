"""The link between groups: what the exchanges ask of it. ``ProcessLink`` and ``SiteLink`` provide it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.wire import Arrangement
from lightning_dopt._flat import Schema
from lightning_dopt._stacks import floats_of
from lightning_dopt.codecs import Codec
from lightning_dopt.vector import Vector


class Term(NamedTuple):
    """One worker's part in an exchange: ``share`` of ``vector − origin``, and of its ``buffers``."""

    worker: int
    row: int
    vector: Vector
    origin: Vector | None
    buffers: Vector
    share: float


class Total(NamedTuple):
    """The sum of the terms that have counted."""

    weights: Vector
    buffers: Vector
    counted: float
    """Their part of the weight of all terms."""
    uncounted: Vector | None = None
    """This process's term, if that is not among them and is to be kept."""

    def to_mean_(self) -> None:
        """Divide the weights and the buffers by what has counted."""
        for tensor in (*self.weights.tensors, *floats_of(self.buffers)):
            tensor.div_(self.counted)


class ModelSum(Protocol):
    """One weighted sum after another: ``begin``, ``add``, ``start`` and ``finish``."""

    def begin(self, places: Mapping[int, int]) -> None:
        """``places`` has the process of each worker that takes part, in ascending order of the workers."""

    def add(
        self,
        terms: Sequence[Term],
        errors: Sequence[Vector] | None = None,
        compressed: bool = False,
        decay: float = 1.0,
    ) -> None:
        """Take in terms of this process. With ``compressed``, a cast leaves them as they are.

        Under a codec, ``errors`` has for each row what is still to be sent. The sum multiplies that by ``decay``
        and updates it. It must leave it as it was for a term that does not count.
        """

    def start(self) -> None: ...

    def finish(self) -> Total:
        """Wait for the sum, which only the processes that lead a group get. The next ``begin`` may overwrite it."""


class Link(Protocol):
    """Only the first process of each group uses it. ``group.py`` passes the results on to the others."""

    def connect(self, layout: Layout) -> None:
        """Prepare for these groups. All processes must call it."""

    def channel(self, name: str, compression: torch.dtype | Codec | None, on_host: bool = False) -> Channel:
        """For one exchange. Gathers and neighbours send their messages through it."""

    def arrangement(self, channel: Channel, layout: Layout, schema: Schema) -> Arrangement:
        """For vectors of ``schema`` that go through ``channel``."""

    def model_sum(self, channel: Channel, layout: Layout, weights: Schema, buffers: Schema, one_term: bool) -> ModelSum:
        """``one_term`` promises that this process adds no more than one."""
