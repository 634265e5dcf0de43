"""Which samples reach which worker."""

import os
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data
from torch.utils.data import DataLoader

from lightning_dopt import DecentralizedSGD, Dirichlet, LabelShards
from tests.support.processes import on_processes
from tests.support.toys import (
    ADAM,
    Net,
    SaveAfterBatches,
    Scored,
    Stream,
    assert_same,
    fit,
    loader,
    samples,
    trained,
)

pytestmark = pytest.mark.shares_processes


class Recording(Net):
    """`batches[worker][epoch]` lists the batches, whose samples are numbers."""

    def __init__(self):
        super().__init__()
        self.batches = defaultdict(dict)

    def training_step(self, batch, batch_idx):
        worker = getattr(self.trainer.strategy, "current_worker", self.global_rank)
        self.batches[worker].setdefault(self.current_epoch, []).append(batch.tolist())
        return sum(parameter.sum() for parameter in self.parameters())


def batches_of(strategy, numbers, **options):
    module = Recording()
    fit(module, strategy, numbers, **{"max_epochs": 2} | options)
    return dict(module.batches)


def samples_of(partition, dataset, batch_size=2, shuffle=False):
    """For each of three workers, the samples of two epochs in the order seen."""
    seen = batches_of(
        DecentralizedSGD(workers=3, partition=partition, seed=3), DataLoader(dataset, batch_size, shuffle)
    )
    return [[sample for epoch in seen[k].values() for batch in epoch for sample in batch] for k in range(3)]


def test_without_a_partition_a_worker_gets_the_batches_of_its_ddp_rank():
    loaders = [
        DataLoader(range(23), 3, shuffle=True),
        DataLoader(range(23), 3),
        DataLoader(range(23), 3, shuffle=True, drop_last=True),
    ]
    ranks = on_processes(3, lambda: [batches_of(DDPStrategy(), numbers, devices=3) for numbers in loaders])
    for numbers, first, second, third in zip(loaders, *ranks, strict=True):
        assert batches_of(DecentralizedSGD(workers=3), numbers) == first | second | third


def test_iid_shards_are_fixed_random_and_even():
    shards = [sorted(set(seen)) for seen in samples_of("iid", range(20), shuffle=True)]
    assert sorted(sum(shards, [])) == list(range(20))
    assert sorted(map(len, shards)) == [6, 7, 7]
    assert all(len(set(torch.tensor(shard).diff().tolist())) > 1 for shard in shards)


@pytest.mark.parametrize("shuffle", [False, True])
def test_replicate_gives_each_worker_everything_in_an_order_of_its_own(shuffle):
    orders = samples_of("replicate", range(10), shuffle=shuffle)
    assert all(sorted(order[:10]) == sorted(order[10:]) == list(range(10)) for order in orders)
    assert len({tuple(order) for order in orders}) == 3


def test_datasets_gives_each_worker_one_member():
    members = [range(4), range(10, 14), range(20, 24)]
    assert samples_of("datasets", data.ConcatDataset(members)) == [list(member) * 2 for member in members]


@pytest.mark.parametrize("partition", [Dirichlet(0.5, min_size=4), LabelShards(2)], ids=["dirichlet", "label_shards"])
def test_a_partition_object_gives_each_worker_the_shard_of_its_split(partition):
    class Labelled(list):
        targets = [index % 4 for index in range(24)]

    dataset = Labelled(range(24))
    for seen, shard in zip(samples_of(partition, dataset, 1), partition.split(dataset, 3, seed=3), strict=True):
        assert seen == (list(shard) * 16)[:16]


@pytest.mark.parametrize(
    ("drop_last", "expected"),
    [
        (False, [[[0, 1], [2], [0, 1]], [[2], [0, 1], [2]], [[9, 8], [7, 6], [5, 4]], [[3], [9, 8], [7, 6]]]),
        (True, [[[0, 1], [0, 1]], [[0, 1], [0, 1]], [[9, 8], [7, 6]], [[5, 4], [9, 8]]]),
    ],
)
def test_an_epoch_covers_the_mean_shard_and_a_worker_goes_on_where_it_stopped(drop_last, expected):
    strategy = DecentralizedSGD(workers=2, partition=[[0, 1, 2], [9, 8, 7, 6, 5, 4, 3]])
    seen = batches_of(strategy, DataLoader(range(12), 2, drop_last=drop_last))
    assert [seen[worker][epoch] for worker in (0, 1) for epoch in (0, 1)] == expected


def test_a_shard_is_reshuffled_each_pass_if_the_loader_shuffles():
    shards = [list(range(start, start + 8)) for start in (0, 8, 16)]
    for seen, shard in zip(samples_of(shards, range(24), shuffle=True), shards, strict=True):
        assert sorted(seen[:8]) == sorted(seen[8:]) == shard
        assert seen[:8] != seen[8:]


def test_the_batches_of_a_custom_batch_sampler_are_dealt_out_in_turn():
    batches = [[0], [1, 2], [3, 4, 5], [6], [7, 8], [9]]
    seen = batches_of(DecentralizedSGD(workers=3), DataLoader(range(10), batch_sampler=batches))
    assert seen == {worker: dict.fromkeys((0, 1), batches[worker::3]) for worker in range(3)}


def test_a_weighted_sampler_keeps_its_weights():
    sampler = data.WeightedRandomSampler([0, 1, 9, 0], num_samples=300)
    seen = batches_of(DecentralizedSGD(workers=3), DataLoader(range(4), 50, sampler=sampler), max_epochs=1)
    counts = Counter(sample for epochs in seen.values() for batch in epochs[0] for sample in batch)
    assert counts.keys() == {1, 2} and counts.total() == 300 and counts[2] > 4 * counts[1]


def test_data_that_the_user_split_by_rank_is_dealt_among_that_processes_workers():
    def own_sampler(rank):
        return data.DistributedSampler(range(24), num_replicas=2, rank=rank, seed=7)

    def run():
        rank = int(os.environ["LOCAL_RANK"])
        sampled, sliced = DataLoader(range(24), 3, sampler=own_sampler(rank)), DataLoader(range(rank, 24, 2), 3)
        return (
            batches_of(DecentralizedSGD(workers=4), sampled, devices=2),
            batches_of(DecentralizedSGD(workers=4), sliced, devices=2, use_distributed_sampler=False),
        )

    for rank, (sampled, sliced) in enumerate(on_processes(2, run)):
        for epoch in (0, 1):
            sampler = own_sampler(rank)
            sampler.set_epoch(epoch)
            for seen, order in ((sampled, list(sampler)), (sliced, list(range(rank, 24, 2)))):
                batches = torch.tensor(order).view(-1, 3).tolist()
                assert [seen[2 * rank + local][epoch] for local in (0, 1)] == [batches[::2], batches[1::2]]


def test_one_pool_of_loader_processes_serves_all_workers():
    class ProcessIds(list):
        def __getitem__(self, index):
            return os.getpid()

    seen = batches_of(DecentralizedSGD(workers=6), DataLoader(ProcessIds(range(12)), num_workers=2), max_epochs=1)
    assert len({batch[0] for epochs in seen.values() for batch in epochs[0]} - {os.getpid()}) == 2


class ShuffledBatches:
    def __len__(self):
        return 12

    def __iter__(self):
        return iter(torch.randperm(48).view(12, 4).tolist())


class OwnGenerator(data.Sampler):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(5)

    def __len__(self):
        return 48

    def __iter__(self):
        return iter(torch.randperm(48, generator=self.generator).tolist())


class NoisyDicts(data.TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return {"inputs": inputs + torch.randn(4) / 10, "targets": target}


class AnyBatch(Net):
    def training_step(self, batch, batch_idx):
        if isinstance(batch, dict):
            return sum(map(self.loss, batch.values())) if "long" in batch else self.loss(batch.values())
        return self.loss(batch)


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "batch_sampler": lambda: DataLoader(samples(48), batch_sampler=ShuffledBatches()),
    "weighted": lambda: loader(48, sampler=data.WeightedRandomSampler(range(48), 48)),
    "weighted_generator": lambda: loader(48, sampler=data.WeightedRandomSampler(range(48), 48, generator=seeded())),
    "own_generator": lambda: loader(48, sampler=OwnGenerator()),
    "loader_generator": lambda: loader(48, shuffle=True, generator=seeded()),
    "combined": lambda: CombinedLoader({"long": loader(48), "short": loader(36, shuffle=True)}, "max_size_cycle"),
    "dicts": lambda: DataLoader(NoisyDicts(*samples(48).tensors), 4, shuffle=True),
    "loader_processes": lambda: DataLoader(NoisyDicts(*samples(48).tensors), 4, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(NoisyDicts(*samples(48).tensors), 4, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)
def test_a_loader_resumes_exactly_in_its_second_epoch_on_other_processes(make_loader):
    def run(**options):
        return trained(AnyBatch(ADAM), DecentralizedSGD(workers=3), make_loader(), max_epochs=3, **options)

    unbroken = run(callbacks=[SaveAfterBatches(6)])
    assert_same(run(devices=2, resume="6.ckpt"), unbroken)


def test_a_stream_resumes_where_it_stopped():
    def run(**options):
        return trained(Net(ADAM), DecentralizedSGD(workers=3), DataLoader(Stream(48), 4), max_epochs=2, **options)

    unbroken = run(callbacks=[SaveAfterBatches(6)])
    assert_same(run(resume="6.ckpt"), unbroken)


def test_streams_of_3_and_5_batches_are_all_trained_on_with_validation_and_checkpoints():
    def run():
        rank = int(os.environ["LOCAL_RANK"])
        options = {"callbacks": [ModelCheckpoint(".", "{step}", save_top_k=-1)], "enable_checkpointing": True}
        stream = DataLoader(Stream(4 * (3, 5)[rank], seed=rank), 4)
        trainer = fit(Scored(), DecentralizedSGD(), stream, loader(8), devices=2, max_epochs=2, **options)
        return trainer.global_step, trainer.callback_metrics["val_loss"].item()

    first, second = on_processes(2, run)
    assert first == second and first[0] == 10
    assert sorted(os.listdir()) == ["step=10.ckpt", "step=5.ckpt"]


def test_streams_that_begin_alike_and_end_apart_are_refused():
    def run():
        stream = DataLoader(Stream(4 * (4, 8)[int(os.environ["LOCAL_RANK"])]), 4)
        fit(Net(), DecentralizedSGD(), stream, devices=2)

    assert all("end at different places" in each.message for each in on_processes(2, run, check=False))


@pytest.mark.parametrize(
    ("partition", "options", "worker"),
    [
        (None, {"count": 2}, "2"),
        ("iid", {"count": 2}, "2"),
        ([[0, 1, 2, 3], [4, 5], [6, 7, 8, 9]], {"count": 10, "drop_last": True}, "1"),
        ([[0, 1], [], [2]], {"count": 10}, "1"),
    ],
    ids=["too_few_samples", "too_few_for_iid", "smaller_than_a_batch", "empty_shard"],
)
def test_a_worker_without_a_batch_is_refused_by_name(partition, options, worker):
    with pytest.raises(ValueError, match=f"(?i)worker {worker}"):
        fit(Net(), DecentralizedSGD(workers=3, partition=partition), loader(**options))


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_a_samplers_own_generator_is_process_0s_on_all(library):
    class Drawing(data.Sampler):
        def __init__(self, seed):
            self.generator = torch.Generator().manual_seed(seed) if library == "torch" else np.random.default_rng(seed)

        def __len__(self):
            return 24

        def __iter__(self):
            if library == "torch":
                return iter(torch.randperm(24, generator=self.generator).tolist())
            return iter(self.generator.permutation(24).tolist())

    def run(**options):
        numbers = DataLoader(range(24), 3, sampler=Drawing(int(os.environ.get("LOCAL_RANK", 0))))
        return batches_of(DecentralizedSGD(workers=2), numbers, **options)

    first, second = on_processes(2, lambda: run(devices=2))
    assert first | second == run()


def test_the_batches_of_a_process_that_has_more_of_its_own_are_trained_on():
    def run():
        numbers = DataLoader([range(6), range(10, 20)][int(os.environ["LOCAL_RANK"])], 2)
        return batches_of(DecentralizedSGD(), numbers, devices=2, use_distributed_sampler=False, max_epochs=1)

    first, second = on_processes(2, run)
    assert (sum(first[0][0], []), sum(second[1][0], [])) == (list(range(6)), list(range(10, 20)))
