"""Only the right weights move."""

from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel

from lightning_dopt import (
    GEM,
    DiLoCo,
    FedAvg,
    RandomSearch,
)
from tests._engine.module.support import (
    HALVES,
    Net,
    assert_refused,
    assert_same,
    fit,
    local_sgd,
    plain_local_sgd,
    two_tasks,
)


def test_parameters_that_share_storage_stay_tied():
    class Tied(Net):
        def __init__(self):
            super().__init__()
            self.mirror = nn.Linear(4, 4, bias=False)
            self.mirror.weight.data = self.body.weight.data

        def features(self, x):
            return self.mirror(super().features(x))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    assert_same(fit(Tied, local_sgd), plain_local_sgd(Tied))


@pytest.mark.parametrize(
    "strategy",
    [
        partial(DiLoCo, period=4, partition=HALVES),
        partial(FedAvg, partition=HALVES, server_optimizer=partial(torch.optim.Adam, lr=0.1)),
    ],
    ids=["DiLoCo", "FedAdam"],
)
def test_an_outer_optimizer_leaves_an_averaged_model_at_the_workers_mean(strategy):
    class Averaging(Net):
        def __init__(self):
            super().__init__()
            self.averaged = AveragedModel(self.head)

        def training_step(self, batch, batch_idx):
            self.averaged.update_parameters(self.head)
            return super().training_step(batch, batch_idx)

    one_round = plain_local_sgd(Averaging, period=4, epochs=1)
    assert_same(fit(Averaging, strategy, max_epochs=1), one_round, prefix="averaged.module")


class Pruned(Net):
    """The first row of `body.weight` is zero, and stays so by a mask on its gradient."""

    def __init__(self, where):
        super().__init__()
        self.where = where
        self.register_buffer("keep", torch.tensor([[0.0], [1], [1], [1]]))
        self.body.weight.data *= self.keep
        if where == "register_hook":
            self.body.weight.register_hook(lambda gradient: gradient * self.keep)
        else:
            setattr(self, where, self.mask)

    def mask(self, *_):
        if self.body.weight.grad is not None:
            self.body.weight.grad *= self.keep


def assert_still_pruned(outcome, where):
    assert not fit(partial(Pruned, where), lambda: "auto").result["body.weight"][0].any()
    assert outcome.result["body.weight"][0].abs().max().item() < 1e-9


every_place = pytest.mark.parametrize("where", ["register_hook", "on_after_backward", "on_before_optimizer_step"])


@every_place
def test_gem_keeps_to_a_gradient_mask(where):
    assert_still_pruned(two_tasks(partial(Pruned, where), GEM), where)


@every_place
def test_random_search_keeps_to_a_gradient_mask_and_in_place_refuses_it(where):
    assert_still_pruned(fit(partial(Pruned, where), partial(RandomSearch, workers=2)), where)
    assert_refused(fit(partial(Pruned, where), partial(RandomSearch, workers=2, in_place=True)), where)


def test_random_search_trains_an_rnn_that_flattens_its_parameters():
    class Packing(nn.GRU):
        """`flatten_parameters` does nothing on a CPU. This moves the weights to one new block, as it does on CUDA."""

        @torch.no_grad()
        def flatten_parameters(self):
            weights = list(self.parameters())
            block = torch.cat([weight.flatten() for weight in weights])
            for weight, part in zip(weights, block.split([weight.numel() for weight in weights]), strict=True):
                weight.set_(part.view_as(weight))

    class Recurrent(Net):
        def __init__(self, flattens):
            super().__init__()
            self.body, self.flattens = Packing(4, 4), flattens

        def features(self, x):
            if self.flattens:
                self.body.flatten_parameters()
            return self.body(x)[0]

    search = partial(RandomSearch, workers=2)
    assert_same(fit(partial(Recurrent, True), search), fit(partial(Recurrent, False), search))


def test_gem_does_not_take_centred_gradients_for_a_mask():
    class Centred(Net):
        def __init__(self, by_hook):
            super().__init__()
            self.by_hook = by_hook
            if by_hook:
                self.body.weight.register_hook(lambda gradient: gradient - gradient.mean(1, keepdim=True))

        def features(self, x):
            mean = self.body.weight.mean(1, keepdim=True)
            weight = self.body.weight if self.by_hook else self.body.weight - mean + mean.detach()
            return F.linear(x, weight, self.body.bias).tanh()

    assert_same(two_tasks(partial(Centred, True), GEM), two_tasks(partial(Centred, False), GEM))


@pytest.mark.parametrize("kind", [namedtuple("Pair", "x y"), SimpleNamespace])
def test_every_pass_of_the_search_gets_the_batch_as_it_was(kind):
    class Doubling(Net):
        def __init__(self, in_place):
            super().__init__()
            self.in_place = in_place

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return kind(x=batch[0], y=batch[1])

        def training_step(self, batch, batch_idx):
            return super().training_step((batch.x.mul_(2) if self.in_place else 2 * batch.x, batch.y), batch_idx)

    search = partial(RandomSearch, workers=2)
    assert_same(fit(partial(Doubling, True), search), fit(partial(Doubling, False), search))
