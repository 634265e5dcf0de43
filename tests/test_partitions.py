"""Partitions: the shards they make, the labels they find, and what workers are then given."""

from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from lightning_dopt import Dirichlet, FedAvg, LabelShards, LocalSGD, Parle, Partition
from tests.strategies.problem import Regression, everywhere
from tests.support.training import quiet_trainer

either_partition = pytest.mark.parametrize("partition", [Dirichlet(0.3), LabelShards(2)], ids=["dirichlet", "shards"])
LABELS = [3, 0, 2, 2, 1, 0, 3, 1, 1, 2, 0, 3] * 2


def labelled(size, classes=10):
    """A sample is its index and its class."""
    return TensorDataset(torch.arange(size), torch.arange(size) % classes)


def assert_each_sample_once(shards, size):
    assert sorted(index for shard in shards for index in shard) == list(range(size))


@either_partition
@pytest.mark.parametrize(("size", "workers"), [(10, 1), (14, 7), (101, 7), (5000, 1000)])
def test_each_sample_goes_to_exactly_one_worker(partition, size, workers):
    shards = partition.split(labelled(size), workers)
    assert len(shards) == workers
    assert all(shards)
    assert_each_sample_once(shards, size)


@either_partition
def test_the_seed_alone_decides_a_split(partition):
    state, first = torch.get_rng_state(), partition.split(labelled(200), 5, seed=1)
    assert partition.split(labelled(200), 5, seed=1) == first != partition.split(labelled(200), 5, seed=2)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_a_workers_share_of_a_class_has_the_variance_of_dirichlet(alpha):
    workers, classes, members = 5, 300, 400
    labels = np.arange(classes * members) % classes
    shards = Dirichlet(alpha, labels=labels).split(range(len(labels)), workers)
    shares = np.array([np.bincount(labels[shard], minlength=classes) for shard in shards]) / members
    assert shares.var() == pytest.approx((workers - 1) / (workers**2 * (workers * alpha + 1)), rel=0.15)


@pytest.mark.parametrize("alpha", [1e-9, 0.05, 1, 1e9])
@pytest.mark.parametrize("min_size", [1, 2, 3])
def test_min_size_holds_at_any_alpha(alpha, min_size):
    shards = Dirichlet(alpha, min_size).split(labelled(300), 100)
    assert min(map(len, shards)) >= min_size
    assert_each_sample_once(shards, 300)


@pytest.mark.parametrize("partition", [Dirichlet(0.05, min_size=4), LabelShards(per_worker=4)])
def test_too_few_samples_are_refused_with_the_numbers(partition):
    with pytest.raises(ValueError, match="300 samples.*100 workers.*=4"):
        partition.split(labelled(300), 100)


@pytest.mark.parametrize("per_worker", [1, 2, 3])
def test_label_shards_deal_whole_pieces_of_the_sorted_set(per_worker):
    shards = LabelShards(per_worker).split(labelled(240, classes=12), 12 // per_worker)
    classes = [Counter(index % 12 for index in shard) for shard in shards]
    assert [list(counts.values()) for counts in classes] == [[20] * per_worker] * len(shards)
    assert [label for counts in classes for label in sorted(counts)] != list(range(12))


class WithTargets:
    """Like torchvision's data sets. Reading a sample would be slow."""

    def __init__(self, targets):
        self.targets = targets

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        raise AssertionError("a sample was read although `targets` is there")


ORDER = list(reversed(range(24)))
REVERSED = [LABELS[index] for index in ORDER]
FORMS = {
    "targets": WithTargets(LABELS),
    "tensor targets": WithTargets(torch.tensor(LABELS)),
    "string targets": WithTargets([f"class {label}" for label in LABELS]),
    "second item": [(0.0, label) for label in LABELS],
    "strings": [(0.0, "abcd"[label]) for label in LABELS],
    "sparse and negative numbers": [(0.0, 10**9 * (label - 2)) for label in LABELS],
    "one-hot": TensorDataset(torch.zeros(24), torch.eye(4)[LABELS]),
    "column": TensorDataset(torch.zeros(24), torch.tensor(LABELS)[:, None]),
    "subset": Subset(WithTargets([9, 9, *REVERSED]), [index + 2 for index in ORDER]),
    "nested subsets": Subset(Subset(WithTargets(LABELS), ORDER), ORDER),
    "concatenation": ConcatDataset([WithTargets(LABELS[:5]), WithTargets(LABELS[5:])]),
}


def assert_one_class_each(shards):
    assert sorted([LABELS[index] for index in shard] for shard in shards) == [[label] * 6 for label in range(4)]


@pytest.mark.parametrize("form", FORMS)
def test_labels_are_found(form):
    assert_one_class_each(LabelShards(1).split(FORMS[form], 4))


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_given_labels_win_over_the_data_sets_own(form):
    assert_one_class_each(LabelShards(1, labels=form(LABELS)).split(WithTargets(sorted(LABELS)), 4))


@pytest.mark.parametrize(
    "dataset",
    [
        [{"image": 0.0, "kind": label} for label in LABELS],
        [(0.0,)] * 24,
        list(torch.zeros(24, 3)),
        TensorDataset(torch.zeros(24), torch.linspace(0.1, 0.9, 24)),
        TensorDataset(torch.zeros(24), torch.ones(24, 4)),
    ],
    ids=["dicts", "no second item", "bare tensors", "regression targets", "several labels each"],
)
def test_what_is_no_class_is_refused_with_a_pointer_to_labels(dataset):
    with pytest.raises((ValueError, TypeError), match="labels="):
        Dirichlet(1).split(dataset, 2)


def test_labels_of_the_wrong_length_are_refused():
    with pytest.raises(ValueError, match="(?s)24.*30|30.*24"):
        Dirichlet(1, labels=LABELS).split(labelled(30), 2)


class Reader(Regression):
    def __init__(self):
        super().__init__()
        self.read = defaultdict(list)

    def training_step(self, batch, batch_idx):
        self.read[self.trainer.strategy.current_worker] += batch[0].tolist()
        return self.net[0].weight.sum()


def read_by(strategy, dataset, processes=1, shuffle=False, drop_last=False, batch_size=2, **options):
    """The samples that each worker trained on, in order."""

    def run():
        model, loader = Reader(), DataLoader(dataset, batch_size, shuffle=shuffle, drop_last=drop_last)
        quiet_trainer(strategy, processes, **{"max_epochs": 1} | options).fit(model, loader)
        return model.read

    read = {worker: seen for part in everywhere(processes, run) for worker, seen in part.items()}
    return [read[worker] for worker in sorted(read)]


@either_partition
@pytest.mark.parametrize("processes", [1, 2])
def test_a_strategy_trains_on_the_split_that_its_seed_gives(partition, processes):
    read = read_by(FedAvg(workers=3, partition=partition, seed=4), labelled(40), processes)
    assert read == partition.split(labelled(40), 3, seed=4)


class Alternating(Partition):
    def split(self, dataset, workers, seed=0):
        return [list(range(k, len(dataset), workers)) for k in range(workers)]


def test_a_partition_subclass_is_used():
    assert read_by(FedAvg(workers=2, partition=Alternating()), labelled(5)) == [[0, 2, 4], [1, 3]]


def test_datasets_gives_each_worker_a_member_of_the_concatenation():
    members = ConcatDataset([Subset(labelled(9), part) for part in ([8, 1], [2, 3, 4, 0], [5])])
    assert read_by(FedAvg(workers=3, partition="datasets"), members) == [[8, 1], [2, 3, 4, 0], [5]]


def test_fedavg_defaults_to_random_shards_of_nearly_equal_size():
    shards = read_by(FedAvg(workers=4, seed=0), labelled(23))
    assert_each_sample_once(shards, 23)
    assert sorted(map(len, shards)) == [5, 6, 6, 6]
    assert shards != read_by(FedAvg(workers=4, seed=1), labelled(23))


def test_parle_defaults_to_the_whole_set_in_an_order_of_each_workers_own():
    read = read_by(Parle(workers=3, period=2), labelled(12), shuffle=True)
    assert [sorted(seen) for seen in read] == [list(range(12))] * 3
    assert len({tuple(seen) for seen in read}) == 3


@pytest.mark.parametrize(
    ("drop_last", "expected"),
    [(False, [[0, 1, 2] * 3, [3, 4, 5, 6, 7, 8, 9, 3, 4, 5, 6]]), (True, [[0, 1] * 4, [3, 4, 5, 6, 7, 8, 3, 4]])],
)
def test_an_epoch_is_the_mean_shard_and_a_worker_goes_on_where_it_stopped(drop_last, expected):
    """Shards of 3 and 7 in batches of 2 make epochs of ⌈2.5⌉ steps, or ⌊2.5⌋ with `drop_last`."""
    strategy = LocalSGD(workers=2, period=2, partition=[[0, 1, 2], list(range(3, 10))])
    assert read_by(strategy, labelled(10), drop_last=drop_last, max_epochs=2) == expected


def test_a_shuffling_loader_reshuffles_a_fixed_shard_on_each_pass():
    read = read_by(
        LocalSGD(workers=2, period=2, partition=Alternating(), seed=0), labelled(24), shuffle=True, max_epochs=2
    )
    for worker, seen in enumerate(read):
        assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(worker, 24, 2))
        assert seen[:12] != seen[12:]


@pytest.mark.parametrize(
    ("partition", "message"),
    [
        ([[0], [1], [2]], "3 shards for 2 workers"),
        ([[0], [10]], "worker 1 index 10"),
        ([[0], []], "worker 1.*empty"),
        ([[0], [-1]], "worker 1"),
        ([[0.5], [1]], "worker 0"),
        ("datasets", "ConcatDataset"),
        ("idd", "iid"),
        (0.3, "partition"),
    ],
)
def test_a_partition_that_does_not_fit_is_refused(partition, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read_by(FedAvg(workers=2, partition=partition), labelled(10))
