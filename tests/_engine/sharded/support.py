"""A small model of blocks in float64, and many runs on one set of processes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import lightning.pytorch as pl
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from tests.support.processes import first_of, on_processes
from tests.support.toys import ADAM, assert_same, fit, loader


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, values):
        return values + self.down(self.up(values).tanh()) / 4


class Blocks(pl.LightningModule):
    """No size is even. A block's matrices have 4,757 numbers, so both kinds of codec have blocks across two shards."""

    def __init__(self, optimizer=ADAM, width=67, hidden=71):
        super().__init__()
        torch.manual_seed(1)
        self.first = nn.Linear(4, width)
        self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(2))
        self.head = nn.Linear(width, 1)
        self.make_optimizer = optimizer
        self.double()

    def hidden(self, inputs):
        values = self.first(inputs)
        for block in self.blocks:
            values = block(values)
        return values

    def forward(self, inputs):
        return self.head(self.hidden(inputs)).squeeze(1)

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return self.make_optimizer([weight for weight in self.parameters() if weight.requires_grad])


class Awkward(Blocks):
    """Tied, frozen, unused and scalar weights, one that the step reads itself, BatchNorm, and a recomputed block."""

    def __init__(self):
        super().__init__(partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1, foreach=True))
        self.blocks.append(Block(67, 71))
        self.blocks[2].up.weight = self.blocks[1].up.weight
        self.blocks[0].down.requires_grad_(False)
        self.norm, self.unused = nn.BatchNorm1d(67, affine=False), nn.Linear(3, 3)
        self.scale, self.shift = nn.Parameter(torch.tensor(0.9)), nn.Parameter(torch.zeros(67))
        self.double()

    def hidden(self, inputs):
        values = checkpoint(self.blocks[0], self.first(inputs), use_reentrant=False)
        return self.norm(self.blocks[2](self.blocks[1](values))) * self.scale

    def loss(self, batch):
        return (self.head(self.hidden(batch[0]) + self.shift).squeeze(1) - batch[1]).square().mean()


class Trusting(torch.optim.Optimizer):
    """It scales each tensor's step by that tensor's norm, as LARS does."""

    def __init__(self, weights, lr=0.01):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.mul_(0.5).add_(weight.grad)
                weight.sub_(momentum * (weight.norm() / momentum.norm()), alpha=group["lr"])
        return loss


def whole_state(module):
    """As the manual says to get it. Every process gets it here."""
    state = get_model_state_dict(module, options=StateDictOptions(full_state_dict=True))
    return {name: value.clone() for name, value in state.items()}


def is_sharded(module):
    return any(isinstance(weight, DTensor) for weight in module.parameters())


@dataclass
class Case:
    """`strategy` takes `workers` and `shard`. `options` gives those of `fit`."""

    strategy: Callable
    module: Callable = Blocks
    options: Callable = dict
    data: Callable = field(default=partial(loader, 96))

    def run(self, workers, devices, shard, **more):
        module = self.module()
        options = {"max_steps": 7} | self.options() | more
        fit(module, self.strategy(workers=workers, shard=shard, seed=0), self.data(), devices=devices, **options)
        assert is_sharded(module) == bool(shard)
        return whole_state(module) if shard else {name: each.clone() for name, each in module.state_dict().items()}


def results_of_calls(count, calls):
    """The result of each of the named calls, by rank."""

    def run():
        results = {}
        for name, call in calls.items():
            try:
                results[name] = call()
            except Exception as error:
                raise AssertionError(name) from error
        return results

    return on_processes(count, run, timeout=110)


def assert_sharding_changes_nothing(count, cases):
    """A sum in 16 bits is rounded in each process, so such a case is compared on as many groups of processes."""
    sharded = results_of_calls(count, {name: partial(case.run, count, count, True) for name, case in cases.items()})
    for name, case in cases.items():
        devices = 2 if "bf16" in name else 1
        expected = first_of(devices, partial(case.run, count, devices, False))
        for results in sharded:
            assert_same_as(name, results[name], expected)


def assert_same_as(name, actual, expected, tolerance=1e-9):
    try:
        assert_same(actual, expected, tolerance)
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None
