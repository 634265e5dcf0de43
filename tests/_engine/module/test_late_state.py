"""State is a worker's own whatever it is made of, however deep it lies, and whenever it first changes."""

import random
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_dopt import AllReduceSGD, FedAvg, LocalSGD, RandomSearch
from tests._engine.module.support import (
    Net,
    all_reduce,
    assert_any_layout,
    assert_refused,
    assert_same,
    assert_warned_once,
    fit,
    loader,
    local_sgd,
    plain_local_sgd,
    ring,
    run,
    stock_ddp,
    trainer,
)

pytestmark = pytest.mark.shares_processes


@dataclass(slots=True)
class Slotted:
    total: float = 0.0


def deep():
    state = SimpleNamespace(total=0.0)
    for _ in range(20):
        state = {"inner": (state,)}
    return state


def innermost(state):
    return innermost(state["inner"][0]) if isinstance(state, dict) else state


def add_to(helper, x):
    helper.total += x
    return helper.total


def add_at(holder, key, x):
    holder[key] += x
    return float(holder[key])


def with_view():
    whole = torch.zeros(2, 2)
    return whole[0], whole


def through_view(pair, x):
    pair[0].add_(x)
    return float(pair[1].sum())


def slide(window, x):
    window.append(x)
    window.pop(0)
    return sum(window)


class Registry(dict):
    def __init__(self):
        self.total = 0.0


KINDS = {
    "an attribute of a dict's subclass": (Registry, add_to),
    "a generator's method": (lambda: random.Random(0).random, lambda draw, x: draw()),
    "a sparse tensor": (lambda: torch.ones(2).to_sparse(), lambda state, x: float(state.mul_(1 + x / 4).sum())),
    "a number in a helper": (lambda: SimpleNamespace(total=0.0), add_to),
    "a class with slots": (Slotted, add_to),
    "twenty levels deep": (deep, lambda state, x: add_to(innermost(state), x)),
    "a tensor": (lambda: torch.zeros(()), lambda state, x: float(state.add_(x))),
    "a tensor's data": (lambda: torch.zeros(()), lambda state, x: float(state.data.add_(x))),
    "a view of a tensor": (with_view, through_view),
    "an array": (lambda: np.zeros(3), lambda state, x: add_at(state, 1, x)),
    "a long list": (lambda: [0.0] * 5000, lambda state, x: add_at(state, 4999, x)),
    "a counter with new keys": (Counter, lambda state, x: add_at(state, int(x > 0), x)),
    "a set": (set, lambda state, x: state.add(round(x, 1)) or len(state)),
    "a window": (lambda: deque(maxlen=3), lambda state, x: state.append(x) or sum(state)),
    "a full list as a window": (lambda: [0.0, 0.0], slide),
    "a list that is used up": (lambda: list(range(40)), lambda state, x: state.pop() / 40),
    "torch's generator": (lambda: torch.Generator().manual_seed(0), lambda g, x: float(torch.rand((), generator=g))),
    "NumPy's generator": (lambda: np.random.default_rng(0), lambda state, x: state.random()),
    "NumPy's old generator": (lambda: np.random.RandomState(0), lambda state, x: state.normal()),
    "a seed sequence": (lambda: np.random.SeedSequence(0), lambda state, x: state.spawn(1)[0].spawn_key[0] / 4),
    "Python's generator": (lambda: random.Random(0), lambda state, x: state.random()),
}
every_kind = pytest.mark.parametrize(("make", "change"), KINDS.values(), ids=KINDS)


class Late(Net):
    """Its state first changes in the second epoch."""

    def __init__(self, make, change):
        super().__init__()
        self.state, self.change = make(), change

    def features(self, x):
        shift = self.change(self.state, float(x.mean())) if self.current_epoch else 0
        return super().features(x + shift / 4)


@every_kind
def test_state_that_first_changes_in_a_later_epoch_is_as_under_ddp_also_after_a_resume(make, change):
    build, saver = partial(Late, make, change), ModelCheckpoint(".", "{step}", every_n_train_steps=6)
    expected = fit(build, stock_ddp, 2)
    assert_same(fit(build, all_reduce, callbacks=[saver]), expected)
    assert_same(fit(build, all_reduce, resume="step=6.ckpt"), expected)


@every_kind
@pytest.mark.parametrize("strategy", [partial(FedAvg, workers=3), partial(RandomSearch, workers=2)])
def test_late_state_is_alike_on_any_layout(make, change, strategy):
    assert_any_layout(partial(Late, make, change), strategy, max_epochs=3)


@every_kind
def test_vectorize_refuses_late_state(make, change):
    class Batched(Late):
        def features(self, x):
            return Net.features(self, x + (self.change(self.state, 0.5) if self.current_epoch else 0))

    # Reading what torch's generator has drawn is refused first.
    assert_refused(fit(partial(Batched, make, change), partial(ring, vectorize=True)), "`state|generator=g")


def test_a_list_that_is_appended_to_and_then_cut_is_the_workers_own():
    class Recent(Net):
        recent = None

        def on_fit_start(self):
            self.recent = []

        def features(self, x):
            self.recent.append(x.mean())
            self.recent = self.recent[-3:]
            return super().features(x + sum(self.recent))

    assert_same(fit(Recent, all_reduce), fit(Recent, stock_ddp, 2))


def growing_window(window, x):
    window.append(x)
    if len(window) > 2:
        window.pop(0)
    return sum(window)


def pool(items, x):
    if len(items) < 3:
        items.append(x)
        return x
    old, items[1] = items[1], x
    return old


def refill(scratch, x):
    scratch.clear()
    scratch.extend([x, 2 * x])
    return sum(scratch)


def flush(items, x):
    items.append(x)
    total = sum(items)
    if len(items) == 2:
        items.clear()
    return total


def lazy_sums(state, x):
    sums = state.setdefault("a", [0.0, 0])
    sums[0] += x
    sums[1] += 1
    return sums[0] / sums[1]


def lazy_pair(state, x):
    state["h"] = [x, sum(state.get("h", ())) / 2]
    return state["h"][1]


def lazy_average(averages, x):
    if not averages:
        averages.extend(torch.zeros(()) for _ in range(2))
    return sum(float(each.data.lerp_(torch.tensor(x), 0.5)) for each in averages)


def lazy_helpers(helpers, x):
    if not helpers:
        helpers.append(SimpleNamespace(total=0.0))
    return add_to(helpers[0], x)


def numbered_window(window, x):
    window[max(window, default=0) + 1] = x
    if len(window) > 2:
        del window[min(window)]
    return sum(window.values())


LISTS = [
    *((list, change) for change in (growing_window, pool, refill, flush, lazy_average, lazy_helpers)),
    *((dict, change) for change in (lazy_sums, lazy_pair, numbered_window)),
]


@pytest.mark.parametrize(("make", "change"), LISTS)
def test_a_list_that_first_grows_and_then_turns_out_to_be_state_is_as_under_ddp(make, change):
    build, saver = partial(Late, make, change), ModelCheckpoint(".", "{step}", every_n_train_steps=9)
    expected = fit(build, stock_ddp, 2, max_epochs=3)
    assert_same(fit(build, all_reduce, callbacks=[saver], max_epochs=3), expected)
    if change is not lazy_helpers:
        assert_same(fit(build, all_reduce, resume="step=9.ckpt", max_epochs=3), expected)
    assert_any_layout(build, partial(FedAvg, workers=3, workers_per_round=2, local_steps=1), max_epochs=9)


class Collecting(Net):
    def __init__(self):
        super().__init__()
        self.ranks, self.by_name, self.in_steps, self.in_hooks = [], {}, [], []

    def on_train_batch_end(self, *_):
        self.ranks.append(self.global_rank)
        self.by_name.setdefault("ranks", []).append(self.global_rank)
        self.in_steps.append((list(self.ranks), list(self.by_name["ranks"])))

    def on_train_epoch_end(self):
        self.in_hooks.append((list(self.ranks), list(self.by_name["ranks"])))
        self.ranks.clear()
        self.by_name.clear()


def test_a_step_finds_its_own_items_in_a_list_and_an_epoch_hook_those_of_all():
    def collected():
        trainer(ring()).fit(module := Collecting(), loader())
        return module.in_steps, module.in_hooks

    in_steps, in_hooks = run(collected).result
    assert in_hooks == [([0, 1] * 4, [0, 1] * 4)] * 2
    assert in_steps == [([rank] * count,) * 2 for count in (1, 2, 3, 4) for rank in (0, 1)] * 2


def test_a_very_long_list_goes_on_collecting_and_is_refused_once_a_step_rewrites_it():
    def collect(most, items, x):
        items.extend([x] * 3000)
        del items[:-most]
        return 0

    def length():
        trainer(ring()).fit(module := Late(list, partial(collect, 10**6)), loader())
        return len(module.state)

    assert run(length).result == 8 * 3000
    assert_refused(fit(partial(Late, list, partial(collect, 20_000)), ring), "The list `state` has grown past 10,000")


class Temperature:
    """A tensor that is no parameter, with an optimizer of its own and a gradient that it adds up."""

    def __init__(self):
        self.value = torch.zeros((), requires_grad=True)
        self.optimizer = torch.optim.Adam([self.value], lr=0.1)
        self.steps = 0

    def __call__(self, x):
        (self.value - x).square().backward()
        self.steps += 1
        if self.steps % 3 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return float(self.value.detach())


def test_a_helpers_gradient_and_optimizer_are_the_workers_own_also_after_a_resume():
    build = partial(Late, Temperature, Temperature.__call__)
    expected = fit(build, ring, 2, max_epochs=3)
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=8)
    assert_same(fit(build, ring, callbacks=[saver], max_epochs=3), expected)
    assert_same(fit(build, ring, resume="step=8.ckpt", max_epochs=3), expected)


@pytest.mark.parametrize("assigns", [False, True])
@pytest.mark.parametrize("strategy", [ring, partial(FedAvg, workers=2)])
def test_an_epoch_hook_that_scales_one_workers_tensor_in_place_is_refused(strategy, assigns):
    class Decaying(Net):
        def __init__(self):
            super().__init__()
            self.carry = torch.zeros(4)

        def on_train_epoch_end(self):
            self.carry.mul_(0.5)

        def features(self, x):
            self.carry = self.carry + x.mean(0) if assigns else self.carry.add_(x.mean(0))
            return super().features(x)

    assert_refused(fit(Decaying, strategy), "changed `carry` in place")


def test_an_epoch_hook_resets_a_helper_to_the_value_that_the_first_worker_has():
    class Flag:
        def __init__(self):
            self.is_set = False

    class Resetting(Net):
        def __init__(self):
            super().__init__()
            self.flag = Flag()

        def on_train_epoch_start(self):
            self.flag.is_set = False

        def features(self, x):
            shift, self.flag.is_set = self.flag.is_set, self.global_rank == 1
            return super().features(x + shift)

    assert_same(fit(Resetting, all_reduce), fit(Resetting, stock_ddp, 2))


def test_a_dict_collects_from_all_workers_and_an_epoch_hook_empties_it_for_all():
    class Collecting(Net):
        def __init__(self):
            super().__init__()
            self.losses, self.counts = {}, []

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.losses[self.current_epoch, batch_idx, self.global_rank] = outputs["loss"]

        def on_train_epoch_end(self):
            self.counts.append(len(self.losses))
            self.losses.clear()

    def counts():
        trainer(ring()).fit(module := Collecting(), loader())
        return module.counts, module.losses

    assert run(counts).result == ([8, 8], {})


def test_a_closure_stays_shared():
    def calls():
        seen, module = {"calls": 0}, Net()
        module.body.register_forward_hook(lambda *_: seen.update(calls=seen["calls"] + 1))
        trainer(ring()).fit(module, loader())
        return seen["calls"]

    assert run(calls).result == 2 * 8


def test_large_arrays_are_named_once_unless_they_are_read_only():
    def table(writeable):
        array = np.zeros(2**20)
        array.flags.writeable = writeable
        return array

    assert_warned_once(fit(partial(Late, partial(table, True), lambda *_: 0), ring), "8.39? MB.*`state`")
    assert not fit(partial(Late, partial(table, False), lambda *_: 0), ring).warnings_with("`state`")


class Registering(Net):
    def __init__(self, everywhere=True):
        super().__init__()
        self.everywhere, self.steps = everywhere, 0

    def features(self, x):
        self.steps += 1
        if self.steps == 5 and (self.everywhere or self.global_rank):
            self.register_buffer("centre", torch.zeros(4))
        if hasattr(self, "centre"):
            x = x - self.centre.lerp_(x.mean(0), 0.2)
        return super().features(x)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_buffer_that_a_later_step_registers_travels_like_any_other(processes):
    assert_same(fit(Registering, local_sgd, processes), plain_local_sgd(Registering))


def test_a_run_resumes_after_a_step_has_registered_a_buffer():
    unbroken = fit(Registering, local_sgd, callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=6)])
    assert_same(fit(Registering, local_sgd, resume="step=6.ckpt"), unbroken)


def test_a_buffer_that_clients_register_comes_back_on_any_layout():
    assert_any_layout(Registering, partial(FedAvg, workers=2))
    assert "centre" in fit(Registering, partial(FedAvg, workers=2)).result


@pytest.mark.parametrize("processes", [1, 2])
def test_a_buffer_that_only_some_workers_register_is_refused(processes):
    outcome = fit(partial(Registering, False), partial(LocalSGD, period=100, workers=2, timeout=3), processes)
    assert outcome.error is not None
    assert processes == 2 or "buffer `centre` in only some workers" in outcome.error


class Renormed(Net):
    def __init__(self, from_epoch=0):
        super().__init__()
        self.lookup, self.from_epoch = nn.Embedding(16, 4), from_epoch

    def features(self, x):
        self.lookup.max_norm = 0.5 if self.current_epoch >= self.from_epoch else None
        return super().features(x) + self.lookup((x[:, 0] * 100).long() % 16)


@pytest.mark.parametrize("from_epoch", [0, 1])
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("strategy", [all_reduce, partial(RandomSearch, workers=2)])
def test_a_write_that_differs_between_workers_who_share_the_weight_is_refused(strategy, processes, from_epoch):
    assert "weight `lookup.weight`" in fit(partial(Renormed, from_epoch), strategy, processes).error


def test_an_attribute_that_no_checkpoint_can_hold_is_named_by_a_resume_which_may_be_told_to_go_on():
    class Viewing(Net):
        def features(self, x):
            self.view = memoryview(b"")
            return super().features(x)

    def forgiving():
        strategy = AllReduceSGD(workers=2)
        strategy.unsaved_attributes = ["view"]
        return strategy

    unbroken = fit(Viewing, all_reduce, callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=6)])
    assert "unsaved_attributes = ['view']" in fit(Viewing, all_reduce, resume="step=6.ckpt").error
    assert_same(fit(Viewing, forgiving, resume="step=6.ckpt"), unbroken)


def test_an_epoch_hook_resets_in_place_what_the_steps_have_assigned():
    class Carrying(Net):
        def __init__(self):
            super().__init__()
            self.carry, self.cache = torch.zeros(4), {"carry": torch.zeros(4)}

        def on_train_epoch_start(self):
            self.carry.zero_()
            self.cache["carry"].zero_()

        def features(self, x):
            hidden = super().features(x + self.carry + self.cache["carry"])
            self.carry, self.cache["carry"] = hidden.detach().mean(0), x.mean(0)
            return hidden

    assert_same(fit(Carrying, all_reduce), fit(Carrying, stock_ddp, 2))


@pytest.mark.parametrize("through_data", [False, True])
def test_clipping_that_begins_late_in_the_step_is_as_under_ddp_and_a_write_that_differs_is_refused(through_data):
    class Writing(Net):
        def __init__(self, write):
            super().__init__()
            self.write = write

        def features(self, x):
            if self.current_epoch:
                self.write(self.body.weight.data if through_data else self.body.weight.detach(), x)
            return super().features(x)

    clipping = partial(Writing, lambda weight, _: weight.clamp_(-0.2, 0.2))
    assert_same(fit(clipping, all_reduce), fit(clipping, stock_ddp, 2))
    for processes in (1, 2):
        shifting = partial(Writing, lambda weight, x: weight.add_(x.mean()))
        assert_refused(fit(shifting, all_reduce, processes), "`body.weight`")


def test_a_helper_that_is_made_when_training_starts_gets_its_state_back_in_a_resume():
    class Starting(Late):
        def on_train_start(self):
            self.state = SimpleNamespace(total=0.0)

    build, saver = partial(Starting, dict, add_to), ModelCheckpoint(".", "{step}", every_n_train_steps=6)
    unbroken = fit(build, ring, callbacks=[saver])
    assert_same(fit(build, ring, resume="step=6.ckpt"), unbroken)
