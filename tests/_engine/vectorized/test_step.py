"""A vectorized run is the one in which workers take turns, or is refused by name."""

import random
import re
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics import MeanSquaredError

import lightning_dopt as dopt
from tests.conformance.cases import WORKERS, every_case
from tests.support.toys import (
    ADAM,
    MOMENTUM,
    Manual,
    Net,
    SaveAfterBatches,
    Sparse,
    UnfreezeBody,
    assert_same,
    distance,
    fit,
    float16_with_scaler,
    loader,
    samples,
    shards,
    state_of,
    trained,
    warnings_about,
)

pytestmark = pytest.mark.shares_processes

gossip = partial(dopt.DecentralizedSGD, workers=4)


def steady(kind=Net, optimizer=ADAM):
    """With BatchNorm and a scheduler, and no dropout."""
    module = kind(optimizer=optimizer, noisy=True, decay=0.9)
    module.body[2].p = 0.0
    return module


def both(module, strategy=gossip, tolerance=1e-9, options=dict, **settings):
    """The two modules, once their weights have been found the same."""
    modules = module(), module()
    for each, vectorize in zip(modules, (False, True), strict=True):
        fit(each, strategy(vectorize=vectorize), **{"max_epochs": 2} | settings | options())
    assert distance(state_of(modules[0]), state_of(module())) > 1e-3
    assert_same(state_of(modules[1]), state_of(modules[0]), tolerance)
    return modules


@every_case
def test_a_strategy_gives_the_same_result_and_its_checkpoints_pass_between_the_modes(case):
    def run(vectorize, **options):
        module, data = steady(), loader(WORKERS * 4 * 5 - 8, shuffle=True)
        settings = {"max_epochs": 3 if case.in_rounds else 2, "accumulate_grad_batches": 2}
        return trained(module, case(vectorize=vectorize), data, **settings, **options)

    expected, tolerance = run(False, callbacks=[SaveAfterBatches(1)]), max(case.tolerance, 1e-9)
    assert_same(run(True, resume="1.ckpt", callbacks=[SaveAfterBatches(1)]), expected, tolerance)
    assert_same(run(False, resume="1.ckpt"), expected, tolerance)
    assert_same(run(True, devices=2), expected, tolerance)


class Counting(Net):
    calls = 0

    def training_step(self, batch, batch_idx):
        Counting.calls += 1
        return self.loss(batch)


@pytest.mark.parametrize(("vectorize", "calls"), [(False, 8), (True, 1), (3, 3), (1, 8)])
def test_the_step_runs_once_for_as_many_workers_as_were_asked(vectorize, calls):
    expected, Counting.calls = trained(Net(MOMENTUM), gossip(workers=8), max_steps=2), 0
    assert_same(trained(Counting(MOMENTUM), gossip(workers=8, vectorize=vectorize), max_steps=2), expected, 1e-12)
    assert Counting.calls == 2 * calls


class Normalised(torch.optim.SGD):
    """Its step depends on the whole of each gradient."""

    def step(self, closure):
        loss = closure()
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.05 * weight.grad / weight.grad.norm()
        return loss


OPTIMIZERS = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize(
    "optimizer",
    [
        *(partial(getattr(torch.optim, name), lr=0.02) for name in OPTIMIZERS),
        partial(MOMENTUM, nesterov=True, weight_decay=0.1),
        partial(ADAM, amsgrad=True, foreach=True),
        partial(ADAM, fused=True),
        partial(torch.optim.LBFGS, lr=0.1, max_iter=3),
        Normalised,
    ],
    ids=[*OPTIMIZERS, "nesterov", "foreach", "fused", "LBFGS", "the user's own"],
)
def test_any_optimizer_steps_each_worker_as_it_would_alone(optimizer):
    both(partial(steady, optimizer=optimizer))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (lambda: {"gradient_clip_val": 0.1}, 1e-9),
        (lambda: {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}, 1e-9),
        (lambda: {"accumulate_grad_batches": 4}, 1e-9),
        (lambda: {"callbacks": [UnfreezeBody()]}, 1e-9),
        (lambda: {"profiler": "simple"}, 1e-9),
    ],
    ids=["norm", "value", "accumulation", "unfreezing", "profiler"],
)
def test_the_trainers_options_hold(options, tolerance):
    both(partial(Net, MOMENTUM), tolerance=tolerance, options=options)


@pytest.mark.parametrize(
    "options", [lambda: {"precision": "bf16-mixed"}, lambda: {"plugins": [float16_with_scaler(2.0**15)]}]
)
def test_mixed_precision_agrees_to_its_rounding(options):
    both(lambda: steady(optimizer=MOMENTUM).float(), tolerance=2e-2, options=options)


class Classifying(Net):
    def __init__(self, **options):
        super().__init__()
        self.head, self.options = nn.Linear(6, 5).double(), options

    def training_step(self, batch, batch_idx):
        classes = torch.where(torch.arange(3) == 1, self.options.get("ignore_index", -100), batch[1].long().clamp(0, 4))
        return nn.functional.cross_entropy(self.head(self.body(batch[0])).view(-1, 5), classes, **self.options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ignore_index": 7},
        {"reduction": "sum"},
        {"label_smoothing": 0.1},
        {"weight": torch.arange(1.0, 6).double()},
    ],
    ids=str,
)
def test_cross_entropy_is_torchs_with_any_options(options):
    both(partial(Classifying, **options), data=loader(96, 3))


class Logging(Net):
    def __init__(self):
        super().__init__()
        self.error, self.updated, self.seen = MeanSquaredError(), MeanSquaredError(), []

    def training_step(self, batch, batch_idx):
        guesses, loss = self(batch[0]), self.loss(batch)
        self.updated.update(guesses, batch[1])
        self.error(guesses, batch[1])
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.log("worst", loss, reduce_fx="max")
        self.log_dict({"loss": loss, "constant": 3.0}, on_step=True, on_epoch=True)
        return {"loss": loss, "guesses": guesses.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append((self.worker, outputs["guesses"], batch[1]))


def test_logs_metrics_and_batch_hooks_see_every_worker():
    turns, together = both(Logging)
    assert {"error_step", "error_epoch", "worst", "loss_epoch"} <= set(turns.trainer.callback_metrics)
    assert_same(together.trainer.callback_metrics, turns.trainer.callback_metrics, 1e-6)
    assert_same(together.updated.compute(), turns.updated.compute(), 1e-6)
    assert_same(together.seen, turns.seen, 1e-9)
    assert [worker for worker, *_ in together.seen[:4]] == [0, 1, 2, 3]


class Remembering(Net):
    hidden = 0.0

    def training_step(self, batch, batch_idx):
        hidden = self.body(batch[0] + self.hidden)
        self.hidden = hidden.detach().mean()
        return (self.head(hidden).squeeze(1) - batch[1]).square().mean()


class Teaching(Net):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(6, 1).double().requires_grad_(False)
        self.register_buffer("level", torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        self.level = 0.9 * self.level + 0.1 * batch[1].mean()
        return self.loss(batch) + (self.teacher(self.body(batch[0])) - self.level).square().mean()

    def on_train_batch_end(self, *_):
        self.teacher.weight.lerp_(self.head.weight.detach(), 0.2)


class Mixing(Net):
    """Mixup where it belongs under `vectorize`."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        share = np.random.beta(2, 2)  # noqa: NPY002
        return [share * each + (1 - share) * each.roll(1, 0) for each in batch]


class Scaling(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.factor = 1.0 + self.worker // 2

    def training_step(self, batch, batch_idx):
        return self.factor * self.loss(batch) / 2


class Masking(Net):
    def on_after_backward(self):
        self.head.weight.grad[0, self.worker] = 0


class Skipping(Net):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self.loss(batch)


class Asking(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) + sum(p.square().sum() for p in self.parameters() if p.requires_grad) / 10
        return loss if loss.requires_grad and loss.grad_fn is not None else None


class Padding(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 1, padding_idx=-1).double()

    def training_step(self, batch, batch_idx):
        return self.loss([batch[0] + self.table((batch[0] > 0).long()).squeeze(2), batch[1]])


class Replacing(Net):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0] = batch[0] / 2


@pytest.mark.parametrize(
    "kind", [Remembering, Teaching, Mixing, Scaling, Masking, Skipping, Asking, Padding, Replacing]
)
@pytest.mark.parametrize("strategy", [gossip, partial(dopt.FedAvg, workers=4)], ids=["gossip", "FedAvg"])
def test_a_modules_habits_give_the_same_result(kind, strategy):
    both(kind, strategy)


class Wide(Net):
    """Its gradients fill several buckets."""

    def __init__(self, width=300, **options):
        super().__init__(**options)
        layers = nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 6)
        self.body = nn.Sequential(*layers).double()


@pytest.mark.parametrize(
    ("strategy", "vectorize", "width", "size"),
    [
        (partial(dopt.AllReduceSGD, workers=6), 2, 300, 48),
        (partial(dopt.AllReduceSGD, workers=6, compression="int8"), 2, 6, 48),
        (partial(dopt.AllReduceSGD, workers=4), True, 300, 47),
        (partial(dopt.LocalSGD, workers=6, group_size=2, period=2), 1, 300, 47),
    ],
    ids=["two buckets", "int8", "a short last batch", "a group across processes"],
)
def test_shared_weights_on_two_processes_give_the_result_of_taking_turns(strategy, vectorize, width, size):
    def run(vectorize):
        each = strategy(seed=15, partition="iid", vectorize=vectorize, timeout=20)
        return trained(Wide(width), each, loader(size), devices=2, max_steps=6)

    assert_same(run(vectorize), run(False), 1e-9)


class Thawing(Net):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def on_train_batch_start(self, batch, batch_idx):
        self.body.requires_grad_(True)


@pytest.mark.parametrize("strategy", [gossip, partial(dopt.FedAvg, workers=4)], ids=["gossip", "FedAvg"])
def test_a_weight_that_a_batch_hook_unfreezes_is_trained_at_once(strategy):
    _, together = both(Thawing, strategy, max_epochs=1)
    assert not torch.equal(together.body[0].weight, Net().body[0].weight)


def test_a_callback_may_replace_an_item_of_the_first_batch():
    def halve(trainer, module, batch, batch_idx):
        batch[0] = batch[0] / 2

    both(Net, options=lambda: {"callbacks": [pl.callbacks.LambdaCallback(on_train_batch_start=halve)]})


def test_a_warning_comes_only_if_no_workers_at_all_can_run_together():
    for sizes, expected in (([1, 2, 3, 4], 1), ([1, 2, 3, 4, 8, 8], 0)):
        with warnings_about("no two workers alike") as found:
            fit(Net(), dopt.FedAvg(partition=[range(size) for size in sizes], vectorize=True), max_epochs=1)
        assert len(found) == expected


def test_clients_of_unequal_length_train_side_by_side():
    sizes = [[*range(5)], [*range(5, 34)], [*range(34, 46)], [*range(46, 48)], [*range(48, 96)]]
    strategy = partial(dopt.FedAvg, partition=sizes, workers_per_round=4, reset_optimizer=False, proximal_mu=0.1)
    both(partial(Net, ADAM), strategy, max_epochs=4)
    assert_same(
        trained(Net(ADAM), strategy(vectorize=3), max_epochs=4), trained(Net(ADAM), strategy(), max_epochs=4), 1e-9
    )


@pytest.mark.parametrize("options", [{}, {"top": 2, "normalize": True}, {"keep_best": True}])
def test_a_search_runs_its_directions_as_one_with_the_same_dropout(options):
    Counting.calls = 0
    both(partial(Net, noisy=True), partial(dopt.RandomSearch, workers=2, directions=3, sigma=0.05, **options))
    fit(Counting(), dopt.RandomSearch(directions=8, vectorize=True), max_steps=1)
    assert Counting.calls == 2  # and once more for the logs and the buffers


def test_dropout_differs_between_workers_and_a_run_repeats_and_resumes():
    def run(**options):
        strategy = gossip("none", partition=[[*range(24)]] * 4, vectorize=True)
        return trained(Net(ADAM, noisy=True), strategy, save="end.ckpt", **options)

    unbroken = run(callbacks=[SaveAfterBatches(2)])
    assert distance(*dopt.load_workers("end.ckpt")[:2]) > 1e-3
    assert_same((run(), run(resume="2.ckpt")), (unbroken, unbroken))


def with_step(step, kind=Net):
    module = kind()
    module.kept, module.weights, module.numbers = [], [module.head.weight], np.random.default_rng(0)
    module.second, module.latest = iter(loader()), {"calls": 0}
    module.training_step = lambda batch, batch_idx: step(module, module.loss(batch))
    return module


RECURRENT = nn.GRU(1, 1).double()
REFUSED = {
    "item": (lambda self, loss: loss / loss.item(), r"`.*loss\.item\(\).*test_step\.py, line \d+"),
    "a branch": (lambda self, loss: loss if loss > 0 else -loss, "`.*if loss > 0.*torch.where"),
    "the worker": (lambda self, loss: loss * self.worker, "reads `current_worker`"),
    "recomputing": (
        lambda self, loss: checkpoint(self.head, loss.expand(6), use_reentrant=False).sum(),
        r"`lambda.* checkpoint\(self.head.* uses activation checkpointing",
    ),
    "reentrant recomputing": (
        lambda self, loss: checkpoint(self.head, loss.expand(6), use_reentrant=True).sum(),
        r"`lambda.* checkpoint\(self.head.* uses activation checkpointing",
    ),
    "a layer that vmap lacks": (
        lambda self, loss: RECURRENT(loss.view(1, 1))[0].sum(),
        r"`lambda.* RECURRENT.* fails under `torch.func.vmap`",
    ),
    "NumPy": (lambda self, loss: loss * np.random.beta(2, 2), "NumPy's `random`"),  # noqa: NPY002
    "Python": (lambda self, loss: loss * random.random(), "Python's `random`"),
    "its own generator": (lambda self, loss: loss * self.numbers.random(), "draws from `numbers`"),
    "a list": (lambda self, loss: self.kept.append(loss.detach()) or loss, "keeps a tensor in `kept"),
    "a dict": (lambda self, loss: self.latest.update(loss=loss) or loss, "keeps a tensor in `latest.loss"),
    "a second loader": (lambda self, loss: loss + self.loss(next(self.second)), "the iterator `second`"),
    "the rate": (lambda self, loss: self.optimizers().param_groups[0].update(lr=1) or loss, "a setting of the optim"),
    "a gradient": (lambda self, loss: loss * (self.head.weight.grad is None), "reads a weight's `grad`"),
    "a kept weight": (lambda self, loss: loss + self.weights[0].sum(), "uses `head.weight` through a reference"),
}


@pytest.mark.parametrize(("step", "message"), REFUSED.values(), ids=REFUSED)
def test_a_step_that_cannot_be_batched_is_refused_before_any_weight_changes(step, message):
    module = with_step(step)
    with pytest.raises(RuntimeError, match=f"{message}.*`vectorize=False`") as raised:
        fit(module, gossip(vectorize=True))
    assert re.search(r"(test_step|toys)\.py, line \d+", str(raised.value))
    assert (".item()` and an `if`" in str(raised.value)) == (step in (REFUSED["item"][0], REFUSED["a branch"][0]))
    assert_same(state_of(module), state_of(Net()))


def test_a_tensor_that_is_first_kept_in_a_later_epoch_is_refused():
    module = with_step(lambda self, loss: (self.current_epoch and self.kept.append(loss.detach())) or loss)
    with pytest.raises(RuntimeError, match="keeps a tensor in `kept"):
        fit(module, gossip(vectorize=True), max_epochs=2)


@pytest.mark.parametrize("strategy", [dopt.AllReduceSGD, partial(dopt.LocalSGD, group_size=2)])
def test_a_write_to_a_weight_that_workers_share_is_refused(strategy):
    module = with_step(lambda self, loss: (self.head.weight.detach().clamp_(-0.1, 0.1), loss)[1])
    with pytest.raises(RuntimeError, match="writes to a weight that the workers share, `head.weight`"):
        fit(module, strategy(workers=4, vectorize=True))


@pytest.mark.parametrize("from_step", [0, 4])
def test_a_generator_that_would_move_once_for_all_is_refused_when_the_step_takes_from_it(from_step):
    module = with_step(lambda self, loss: loss * next(self.noise["a"]) if self.global_step >= from_step else loss)
    module.noise = {"a": (number for number in range(100))}
    with pytest.raises(RuntimeError, match="takes from the iterator `noise.a`"):
        fit(module, gossip(vectorize=True))
    assert module.global_step == from_step and next(module.noise["a"]) == 0


@pytest.mark.parametrize(
    ("kind", "message"), [(Manual, "manual optimization"), (Sparse, "`body` has sparse gradients")]
)
def test_a_module_that_cannot_be_batched_is_refused(kind, message):
    with pytest.raises(RuntimeError, match=message):
        fit(kind(), gossip(vectorize=True))


@pytest.mark.parametrize("value", [0, -1, 2.5, "yes", None])
def test_vectorize_is_a_flag_or_a_count(value):
    with pytest.raises((TypeError, ValueError), match="`vectorize`"):
        gossip(vectorize=value)


# The data path, in both modes


class OneByOne(TensorDataset):
    reads = 0

    def __getitem__(self, index):
        OneByOne.reads += 1
        return super().__getitem__(index)


class Together(TensorDataset):
    def __getitems__(self, indices):
        return [(inputs, -target) for inputs, target in map(self.__getitem__, indices)]


@pytest.mark.parametrize("strategy", [gossip, partial(gossip, partition=shards(4, 9)), partial(dopt.FedAvg, workers=4)])
def test_tensors_are_taken_with_one_index_and_give_the_loaders_batches(strategy, monkeypatch):
    def run(dataset):
        nested = Subset(Subset(dataset, torch.arange(-1, -81, -1)), list(range(0, 78, 2)))
        return trained(Net(noisy=False), strategy(), DataLoader(nested, 4, shuffle=True), max_epochs=2)

    OneByOne.reads, tensors = 0, samples(96).tensors
    expected = run(OneByOne(*tensors))
    assert OneByOne.reads >= 72
    assert_same(run(Together(tensors[0], -tensors[1])), expected)
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    assert_same(run(TensorDataset(*tensors)), expected)


def test_a_step_may_change_its_batch_without_changing_the_data():
    class Changing(Net):
        def training_step(self, batch, batch_idx):
            batch[0].mul_(2)
            return self.loss(batch)

    data = loader()
    both(Changing, data=data)
    assert_same(data.dataset.tensors, samples(96).tensors)


def test_a_callback_sees_the_first_workers_batch_and_gradients():
    class Watching(pl.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            seen.append((outputs["loss"], batch[0], pl_module.head.weight.grad.clone()))

    seen = []
    both(Net, options=lambda: {"callbacks": [Watching()]})
    assert_same(seen[: len(seen) // 2], seen[len(seen) // 2 :], 1e-9)
