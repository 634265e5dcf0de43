"""Partitions as researchers have them."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

import lightning_dopt as dopt
from tests.support.toys import Net, assert_same, distance, samples, trained

DATA, SHARDS = samples(24), [[2, 5, 8, 9, 20], [0, 1, 3, 4, 6, 7], [*range(10, 20), 21, 22, 23]]
OWNERS = [next(k for k, shard in enumerate(SHARDS) if index in shard) for index in range(24)]
PARTITIONS = {
    "a dict out of order": dict(reversed(list(enumerate(SHARDS)))),
    "a dict from JSON": json.loads(json.dumps(dict(reversed(list(enumerate(SHARDS)))))),
    "a dict of names": dict(zip("zyx", map(set, SHARDS), strict=True)),
    "arrays": [np.concatenate([[], shard]) for shard in SHARDS],
    "tensors": [torch.tensor(shard) for shard in SHARDS],
    "Subsets": [Subset(DATA, shard) for shard in SHARDS],
    "keys": dopt.ByKey([f"user {owner}" for owner in OWNERS]),
    "a tensor of keys": dopt.ByKey(torch.tensor(OWNERS) * 10),
}


@pytest.mark.parametrize("server_data", [None, [9, 10]])
@pytest.mark.parametrize("partition", PARTITIONS.values(), ids=PARTITIONS)
def test_a_partition_in_any_form_trains_on_the_same_shards(partition, server_data):
    def run(partition):
        strategy = dopt.FedAvg(partition=partition, workers_per_round=2, server_data=server_data)
        return trained(Net(), strategy, DataLoader(DATA, 4), max_epochs=3)

    assert_same(run(partition), run(SHARDS))
    assert distance(run(SHARDS[::-1]), run(SHARDS)) > 1e-3


def test_subsets_go_with_the_set_that_was_split_or_with_their_concatenation():
    train, _ = random_split(samples(30), [24, 6], torch.Generator().manual_seed(0))
    parts = [Subset(train, shard) for shard in SHARDS]
    expected = trained(Net(), dopt.FedAvg(partition=SHARDS), DataLoader(train, 4))
    for dataset in (train, train.dataset, ConcatDataset(parts)):
        assert_same(trained(Net(), dopt.FedAvg(partition=parts), DataLoader(dataset, 4)), expected)
