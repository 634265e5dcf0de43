"""Loaders of numbered samples, from each library, and runs that note which of them they train on."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import datasets
import datasets.distributed
import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.processes import Failure, on_processes
from tests.support.training import quiet_trainer

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # or it asks the internet

import litdata

# It would thaw what the tests have frozen, after which each collection in that process takes a second.
litdata.streaming.dataloader._GCFreezeGuard = mock.Mock


def place():
    """This process's rank, and the number of processes."""
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Numbers(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def own(self):
        info = torch.utils.data.get_worker_info()
        return self.numbers[info.id :: info.num_workers] if info else self.numbers

    def __iter__(self):
        return iter(self.own())


class SizedNumbers(Numbers):
    def __len__(self):
        return len(self.numbers)


class Reshuffled(Numbers):
    """By torch's global generator."""

    def __iter__(self):
        return (self.numbers[index] for index in torch.randperm(len(self.numbers)))


class Counting(Numbers):
    """It keeps its place in an attribute, and goes back to the start when a pass ends."""

    at = 0

    def __iter__(self):
        own = self.own()
        while self.at < len(own):
            self.at += 1
            yield own[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Batches(Sampler):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return (self.size + 1) // 2

    def __iter__(self):
        return (batch.tolist() for batch in torch.randperm(self.size).split(2))


def rows(parts):
    yield from ({"id": number} for part in parts for number in part)


def hugging_face(size):
    parts = [list(range(first, size, 4)) for first in range(4)]
    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"parts": parts})


def by_node(size):
    return datasets.distributed.split_dataset_by_node(hugging_face(size), *place())


def write_litdata(size):
    def write():
        cache = litdata.streaming.Cache(os.path.abspath(f"chunks{size}"), chunk_size=5)
        for number in range(size):
            cache[number] = number
        cache.done()
        cache.merge()

    os.mkdir(f"chunks{size}")
    on_processes(1, write)


def lit(size, **options):
    dataset = litdata.StreamingDataset(os.path.abspath(f"chunks{size}"), shuffle=True, drop_last=False)
    return litdata.StreamingDataLoader(dataset, batch_size=2, **options)


def own_part(size):
    rank, processes = place()
    return range(rank, size, processes)


INDEXED = {
    "map-style": lambda size: DataLoader(range(size), 2, shuffle=True),
    "map-style, torchdata": lambda size: StatefulDataLoader(range(size), 2, shuffle=True),
    "batch sampler": lambda size: DataLoader(range(size), batch_sampler=Batches(size)),
}
UNSPLIT = {
    "plain": lambda size: DataLoader(Numbers(range(size)), 2),
    "sized": lambda size: DataLoader(SizedNumbers(range(size)), 2),
    "reshuffled": lambda size: DataLoader(Reshuffled(range(size)), 2),
    "stateful": lambda size: DataLoader(Counting(range(size)), 2),
    "torchdata": lambda size: StatefulDataLoader(Counting(range(size)), 2),
    "torchdata, processes": lambda size: StatefulDataLoader(Counting(range(size)), 2, num_workers=2),
    "torchdata, persistent": lambda size: StatefulDataLoader(
        Counting(range(size)), 2, num_workers=2, persistent_workers=True
    ),
    "datasets": lambda size: DataLoader(hugging_face(size), 2),
    "datasets, shuffled": lambda size: DataLoader(hugging_face(size).shuffle(0, buffer_size=6), 2),
    "datasets, torchdata": lambda size: StatefulDataLoader(hugging_face(size), 2),
    "datasets, persistent": lambda size: StatefulDataLoader(
        hugging_face(size), 2, num_workers=2, persistent_workers=True
    ),
}
SPLIT = {
    "split": lambda size: DataLoader(Numbers(own_part(size)), 2),
    "split, sized": lambda size: DataLoader(SizedNumbers(own_part(size)), 2),
    "split, torchdata": lambda size: StatefulDataLoader(Counting(own_part(size)), 2),
    "split, datasets": lambda size: DataLoader(by_node(size), 2),
}
LITDATA = {"litdata": lit, "litdata, processes": lambda size: lit(size, num_workers=2)}
LOADERS = INDEXED | UNSPLIT | SPLIT | LITDATA


def by_sampler(size):
    return DataLoader(range(size), 2, sampler=DistributedSampler(range(size)))


class Noting(pl.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.weight, self.make_loader = torch.nn.Parameter(torch.zeros(2, dtype=torch.float64)), make_loader

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch, batch_idx):
        numbers = batch["id"] if isinstance(batch, dict) else batch
        if torch.is_grad_enabled() or not self.trainer.strategy.runs_backward:
            with open("seen", "a") as file:
                worker = self.trainer.strategy.current_worker
                file.write(json.dumps([self.current_epoch, batch_idx, worker, numbers.tolist()]) + "\n")
        return (self.weight - numbers.double().mean()).square().sum() / 100

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


@dataclass
class Seen:
    """`batches` are (epoch, step, worker, samples), in that order."""

    batches: list = field(default_factory=list)
    weight: object = None
    error: str = ""

    def samples(self, epoch=0):
        return sorted(sample for each in self.batches if each[0] == epoch for sample in each[3])

    def __add__(self, later):
        return Seen(self.batches + later.batches, later.weight, later.error)


def train(make_loader, strategy, processes=1, resume=None, save="stop.ckpt", kind=Noting, check=True, **options):
    def run():
        pl.seed_everything(0, verbose=False)
        trainer = quiet_trainer(strategy(timeout=20), processes, **{"max_epochs": 3} | options)
        trainer.fit(module := kind(make_loader), ckpt_path=resume)
        trainer.save_checkpoint(save)
        return module.weight.detach()

    Path("seen").write_text("")
    first, *_ = on_processes(processes, run, check=check)
    batches = sorted(map(json.loads, Path("seen").read_text().splitlines()))
    return Seen(batches, error=first.message) if isinstance(first, Failure) else Seen(batches, first)
