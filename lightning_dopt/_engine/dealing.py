"""The source of batches that a rule's way of training needs."""

from typing import Any

from lightning_dopt._engine.data.choosing import source_of
from lightning_dopt._engine.data.chosen import ChosenPlan
from lightning_dopt._engine.data.rounds import RoundSource
from lightning_dopt._engine.data.sources import Context, IndexedSource, Source
from lightning_dopt._engine.rule import Rule


def source_for(rule: Rule, loader: Any, context: Context, number: int) -> Source:
    """For the ``number``-th of the loaders that are trained on together, counted from 0."""
    name = type(rule).__name__
    if rule.is_federated:
        if number:
            raise ValueError(
                f"{name} splits one data set among its clients, so it can't take a CombinedLoader or several loaders."
                " Use a ConcatDataset."
            )
        return RoundSource(loader, context, rule.partition or "iid", rule.server_data)
    source = source_of(loader, rule.partition, context)
    if rule.epoch_fraction is None:
        return source
    if number or not isinstance(source, IndexedSource) or source.steps is None:
        raise ValueError(
            f"With these arguments {name} remembers its batches, as for `prioritize` and `keep_best`. That needs one"
            " DataLoader with a length over a map-style data set, not an IterableDataset or a CombinedLoader."
        )
    return IndexedSource(loader, context, ChosenPlan(source, rule.epoch_fraction, rule.choose_batches), source.local)
