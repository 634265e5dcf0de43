"""The source that a loader and a ``partition`` call for."""

from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from lightning_dopt._engine.data import plans
from lightning_dopt._engine.data.plans import Draws, length_of
from lightning_dopt._engine.data.shards import shards_of
from lightning_dopt._engine.data.sources import (
    Context,
    IndexedSource,
    Source,
    is_indexed,
    is_plain,
    sampling_of,
    shard_plan,
)
from lightning_dopt._engine.data.streams import StreamSource
from lightning_dopt._seeds import derive


def source_of(loader: Any, partition: Any, context: Context) -> Source:
    layout = context.layout
    seed = context.seed
    if partition is None and not is_indexed(loader):
        return StreamSource(loader, context)
    if is_indexed(loader):
        sampler, batching = sampling_of(loader)
        batches = loader.batch_sampler or BatchSampler(sampler, 1, False)
        by_rank = any(isinstance(each, DistributedSampler) for each in (sampler, getattr(sampler, "sampler", None)))
        sized = length_of(sampler) is not None
        if partition is None and (by_rank or context.already_split):
            draws = Draws(batches, derive(seed, layout.rank), context.epoch)
            plan = plans.DealtPlan(draws, len(layout.local), range(len(layout.local)))
            return IndexedSource(loader, context, plan, local=True)
        if partition is None and (batching is None or not sized):
            return IndexedSource(
                loader, context, plans.DealtPlan(Draws(batches, seed, context.epoch), layout.workers, layout.local)
            )
        if partition is None and batching is not None:
            custom = None if is_plain(sampler) else Draws(sampler, seed, context.epoch)
            items = sampler if custom else loader.dataset
            return IndexedSource(
                loader, context, plans.RankPlan(items, layout, batching, context.sampler_seed, context.shuffle, custom)
            )
        if partition == "replicate" and sized and not by_rank and not (batching and is_plain(sampler)):
            draws = Draws(batches, seed, context.epoch, copies=layout.workers)
            return IndexedSource(loader, context, plans.RedrawnPlan(draws, layout.local))
    fixed = shard_plan(
        loader, lambda dataset: shards_of(partition, dataset, layout.workers, seed), context, partition == "replicate"
    )
    return IndexedSource(loader, context, fixed)
