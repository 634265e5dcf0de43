"""The link between the groups of one torch.distributed job."""

from dataclasses import dataclass

import torch

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.link import ModelSum
from lightning_dopt._engine.comm.sums import ProcessSum
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.comm.wire import Arrangement
from lightning_dopt._flat import Schema
from lightning_dopt._plain import CPU
from lightning_dopt.codecs import Codec


@dataclass(frozen=True)
class ProcessLink:
    transport: Transport
    seed: int

    def connect(self, layout: Layout) -> None:
        for each in layout.for_each_shard():
            self.transport.connect(each.leaders)

    def channel(self, name: str, compression: torch.dtype | Codec | None, on_host: bool = False) -> Channel:
        if on_host:
            self.transport.connect_hosts()
        return Channel(name, self.transport, compression, self.seed, CPU if on_host else None)

    def arrangement(self, channel: Channel, layout: Layout, schema: Schema) -> Arrangement:
        return Arrangement(schema)

    def model_sum(self, channel: Channel, layout: Layout, weights: Schema, buffers: Schema, one_term: bool) -> ModelSum:
        return ProcessSum(channel, layout.leaders, weights, buffers, one_term)
