"""RandomSearch against autograd and a plain loop, which reads the directions off the weights that the module saw."""

import math
from collections import Counter, defaultdict
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dopt import RandomSearch, SearchMonitor
from tests.strategies.problem import (
    ADAM,
    BATCH,
    DECAY,
    PLAIN_SGD,
    SHARD,
    Regression,
    assert_same,
    everywhere,
    fit,
    flat,
    samples,
    shards_of,
)
from tests.support.training import quiet_trainer

pytestmark = pytest.mark.shares_processes

WORKERS, DIRECTIONS, SIGMA = 3, 2, 0.01


class Watched(Regression):
    """Notes the weights and the batch of every pass."""

    def __init__(self, optimizer=PLAIN_SGD):
        super().__init__(optimizer, batch_norm=False)
        self.passes = defaultdict(list)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        assert not loss.requires_grad
        self.passes[self.trainer.strategy.current_worker].append((flat(self), batch))
        return loss


class PlainSearch:
    def __init__(self, passes, optimizer, top=None, normalize=False, **_):
        self.model, self.top, self.normalize = Regression(batch_norm=False), top, normalize
        self.theta = nn.Parameter(flat(self.model))
        self.optimizer = optimizer([self.theta])
        self.passes = [iter(passes[worker]) for worker in range(WORKERS)]
        self.norms = []

    def loss(self, theta, batch):
        nn.utils.vector_to_parameters(theta.detach().clone(), self.model.parameters())
        return self.model.loss(batch).item()

    def estimate(self):
        theta, trials, self.batches = self.theta.detach(), [], []
        for passes in self.passes:
            for _ in range(DIRECTIONS):
                (plus, batch), (minus, _) = next(passes), next(passes)
                assert_same((plus + minus) / 2, theta)
                delta = (plus - minus) / (2 * SIGMA)
                trials.append((delta, self.loss(theta + SIGMA * delta, batch), self.loss(theta - SIGMA * delta, batch)))
            self.batches.append(batch)
        kept = sorted(trials, key=lambda trial: min(trial[1:]))[: self.top]
        losses = torch.tensor([trial[1:] for trial in kept], dtype=torch.float64)
        scale = losses.std(correction=0) if self.normalize else 2 * SIGMA
        return sum(delta * (plus - minus) / scale for delta, plus, minus in kept) / len(kept)

    def step(self, accumulate_grad_batches=1, gradient_clip_val=math.inf):
        self.theta.grad = sum(self.estimate() for _ in range(accumulate_grad_batches)) / accumulate_grad_batches
        self.norms.append(nn.utils.clip_grad_norm_([self.theta], gradient_clip_val).item())
        self.optimizer.step()
        self.optimizer.param_groups[0]["lr"] *= DECAY

    def assert_no_pass_is_left(self):
        assert [len(list(passes)) for passes in self.passes] == [0] * WORKERS


def search(processes, optimizer, options, **trainer_options):
    """Each process's final weights, passes and monitor history."""

    def run():
        shards, monitor = shards_of([SHARD] * WORKERS), SearchMonitor()
        strategy = RandomSearch(
            workers=WORKERS, partition=shards, directions=DIRECTIONS, sigma=SIGMA, seed=2, **options
        )
        data, module = samples(WORKERS * SHARD), partial(Watched, optimizer)
        model, _ = fit(strategy, data, processes, module, callbacks=[monitor], log_every_n_steps=1, **trainer_options)
        return flat(model), model.passes, monitor.history

    return everywhere(processes, run)


CASES = {
    "defaults": (PLAIN_SGD, {}, {}),
    "adam": (ADAM, {}, {}),
    "top": (PLAIN_SGD, {"top": 2}, {}),
    "normalize": (PLAIN_SGD, {"normalize": True}, {}),
    "top and normalize": (ADAM, {"top": 4, "normalize": True}, {}),
    "in place": (PLAIN_SGD, {"in_place": True}, {}),
    "in place, top and normalize": (PLAIN_SGD, {"in_place": True, "top": 3, "normalize": True}, {}),
    "accumulation and clipping": (PLAIN_SGD, {}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_option_follows_the_equations_on_any_layout(case):
    optimizer, options, stepping = CASES[case]
    [(weights, passes, _)] = search(1, optimizer, options, max_steps=6, **stepping)
    plain = PlainSearch(passes, optimizer, **options)
    for _ in range(6):
        plain.step(**stepping)
    plain.assert_no_pass_is_left()
    assert_same(weights, plain.theta.detach())
    for spread, _, _ in search(2, optimizer, options, max_steps=6, **stepping):
        assert_same(spread, weights, 1e-12)


def test_every_worker_step_and_index_has_a_direction_of_its_own():
    [(_, passes, _)] = search(1, partial(PLAIN_SGD, lr=0), {}, max_steps=5)
    assert len({tuple(x.tolist()) for seen in passes.values() for x, _ in seen}) == 5 * WORKERS * DIRECTIONS * 2


def test_the_monitor_counts_passes_and_sizes_the_estimate():
    [(_, passes, history)] = search(1, PLAIN_SGD, {}, max_steps=3)
    plain = PlainSearch(passes, PLAIN_SGD)
    for _ in range(3):
        plain.step()
    assert [row["dopt/forward_passes"] for row in history] == [12, 24, 36]
    assert [row["dopt/estimate_norm"] for row in history] == pytest.approx(plain.norms, rel=1e-5)


def test_keep_best_ends_each_epoch_at_the_last_weights_that_beat_the_table():
    bold, epochs, steps = partial(PLAIN_SGD, lr=0.3), 4, SHARD // BATCH
    [(weights, passes, history)] = search(1, bold, {"keep_best": True}, max_epochs=epochs)
    plain, lowest, verdicts = PlainSearch(passes, bold), defaultdict(lambda: math.inf), []
    for _ in range(epochs):
        for _ in range(steps):
            plain.step()
            scores = {batch[1].sum().item(): plain.loss(plain.theta, batch) for batch in plain.batches}
            verdicts.append(sum(scores.values()) < sum(lowest[key] for key in scores))
            if verdicts[-1]:
                best = plain.theta.detach().clone()
            for key, score in scores.items():
                lowest[key] = min(lowest[key], score)
            for remaining in plain.passes:
                assert_same(next(remaining)[0], plain.theta.detach())
        plain.theta.data.copy_(best)
    assert set(verdicts[steps:]) == {True, False}
    assert not all(verdicts[steps - 1 :: steps]), "no epoch had to go back"
    assert_same(weights, best)
    assert history[-1]["dopt/kept_fraction"] == pytest.approx(sum(verdicts) / len(verdicts))
    for spread, _, _ in search(2, bold, {"keep_best": True}, max_epochs=epochs):
        assert_same(spread, weights, 1e-12)


@pytest.mark.parametrize("options", [{"prioritize": 0.5}, {"prioritize": 0.5, "keep_best": True}], ids=str)
def test_prioritized_search_is_the_same_on_any_layout(options):
    [(weights, passes, _)] = search(1, PLAIN_SGD, options, max_epochs=4)
    assert len(passes[0]) == 4 * 2 * (2 * DIRECTIONS + ("keep_best" in options))
    for spread, _, _ in search(2, PLAIN_SGD, options, max_epochs=4):
        assert_same(spread, weights, 1e-12)


class Scripted(Regression):
    """A batch's loss is its target in the epoch of its first visit, and 50 ever after."""

    def __init__(self):
        super().__init__()
        self.visits = defaultdict(set)

    def training_step(self, batch, batch_idx):
        epochs = self.visits[batch[0].item()]
        epochs.add(self.current_epoch)
        return batch[0].sum() if len(epochs) == 1 else batch[0].sum() * 0 + 50


def test_prioritize_draws_batches_in_proportion_to_their_lowest_loss():
    losses, epochs = [1.0, 2.0, 5.0, 12.0], 150
    data = TensorDataset(torch.tensor(losses))
    model, trainer = fit(
        RandomSearch(workers=1, prioritize=0.25), data, module=Scripted, batch_size=1, max_epochs=epochs
    )
    assert trainer.global_step == epochs
    shares = [len(model.visits[loss]) / epochs for loss in losses]
    assert shares == pytest.approx([loss / sum(losses) for loss in losses], abs=0.12)  # three deviations
    assert min(shares) > 0


@pytest.mark.parametrize("options", [{"prioritize": 0.5}, {"keep_best": True}], ids=str)
def test_batches_keep_their_members_under_a_shuffling_loader(options):
    model, loader = Watched(), DataLoader(samples(24), batch_size=BATCH, shuffle=True)
    quiet_trainer(RandomSearch(workers=2, **options), precision="64-true", max_epochs=4).fit(model, loader)
    batches = {frozenset(batch[1].flatten().tolist()) for seen in model.passes.values() for _, batch in seen}
    assert set(Counter(sample for batch in batches for sample in batch).values()) == {1}


class Linear(Regression):
    def __init__(self):
        super().__init__(partial(PLAIN_SGD, lr=1))
        self.net = nn.Linear(200, 1, bias=False).double()


@pytest.mark.parametrize("directions", [10, 100, 1000])
def test_the_estimate_approaches_the_gradient_at_the_rate_of_theory(directions):
    """For N Gaussian directions in d dimensions, E|ĝ − g|² = (d + 1)|g|²/N. Here N is four times `directions`."""
    model, batch = Linear(), (torch.randn(4, 200).double(), torch.randn(4, 1).double())
    start, (gradient,) = flat(model), torch.autograd.grad(model.loss(batch), model.net.weight)
    strategy = RandomSearch(workers=4, directions=directions, partition="replicate", seed=0)
    fit(strategy, TensorDataset(*batch), module=lambda: model, batch_size=4, max_steps=1)
    error = (start - flat(model) - gradient).norm() / gradient.norm()
    assert error.item() == pytest.approx(math.sqrt(201 / (4 * directions)), rel=0.3)
