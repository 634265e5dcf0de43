"""Drawn combinations of a strategy, its options, a module's habits, a layout, and a break or `vectorize`.

For more of them, set the range of seeds: `DRAWS=100:1100 pytest -n 2 tests/conformance/test_random_runs.py`.
"""

import copy
import os
import random
from functools import partial

import pytest
import torch
from torch import nn

import lightning_dopt as dopt
from tests.conformance.cases import Case
from tests.strategies.own_rules import Choco, Dithered, Restless, Scaffold, Signs
from tests.support.processes import first_of
from tests.support.toys import ADAM, MOMENTUM, SGD, SaveAfterBatches, Scored, assert_same, fit, loader, state_of

pytestmark = pytest.mark.shares_processes

SEEDS = range(*map(int, os.environ.get("DRAWS", "0:17").split(":")))
GROUPS = {"group_size": [1, 1, 2]}
WIRES = {"compression": [None, None, None, "int8", "int4", Signs(), Dithered()]}
ROUNDS = {"period": [4, 6], "delay": [0, 1], "fragments": [1, 1, 2], "warmup_steps": [0, 0, 2]} | GROUPS | WIRES
ROUNDS |= {"evaluate": ["mean", "global"]}
GRAPHS = ["ring", "one_peer", "star", "complete", "base2"]
OPTIONS = {
    dopt.AllReduceSGD: WIRES,
    dopt.ChocoSGD: {"topology": ["ring", "star", "complete"], "compression": [dopt.TopK(0.3), "bf16", Signs()]}
    | GROUPS,
    dopt.DecentralizedSGD: {"topology": GRAPHS, "overlap": [True, False], "period": [1, 2], "permute": [True, False]}
    | GROUPS
    | WIRES,
    dopt.LocalSGD: ROUNDS,
    dopt.DiLoCo: ROUNDS,
    dopt.ElasticAveraging: {"period": [1, 3]} | GROUPS | WIRES,
    dopt.Parle: {"period": [2, 3], "outer_lr": [None, 0.3]} | GROUPS | WIRES,
    dopt.FedAvg: WIRES
    | {
        "workers_per_round": [None, 2],
        "local_steps": [None, 2],
        "personal": [None, ["head.bias"]],
        "reset_optimizer": [True, False],
        "server_optimizer": [None, partial(MOMENTUM, lr=0.7)],
        "server_data": [None, 0.2],
    },
    dopt.RandomSearch: {"sigma": [0.05], "directions": [1, 2], "normalize": [False, True], "keep_best": [False, True]},
    dopt.GEM: {"margin": [0.0, 0.3]},
    dopt.AGEM: {},
    dopt.ExperienceReplay: {},
    dopt.GradientTracking: {"topology": GRAPHS} | GROUPS | WIRES,
    dopt.Scaffold: {"workers_per_round": [None, 2], "dropout": [0, 0.3]},
    Choco: GROUPS,
    Restless: GROUPS,
    Scaffold: {"workers_per_round": [None, 3]},
}
HABITS = ["hidden", "counter", "cache", "teacher", "skips", "clamps", "tied", "thaws", "restarts"]


class Habitual(Scored):
    def __init__(self, habits, **options):
        super().__init__(**options)
        self.habits, self.hidden, self.counter, self.cache = habits, 0.0, torch.zeros(()), {}
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)
        self.mirror = nn.Linear(6, 4, bias=False, dtype=torch.float64)
        self.all_weights = [*self.body.parameters(), *self.head.parameters(), *self.mirror.parameters()]
        if "tied" in habits:
            self.mirror.weight.data = self.body[0].weight.data.T
        self.head.bias.requires_grad_("thaws" not in habits)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.all_weights)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def on_train_epoch_start(self):
        for state in self.trainer.optimizers[0].state.values() if "restarts" in self.habits else ():
            state.get("exp_avg", torch.zeros(())).zero_()

    def on_train_batch_start(self, batch, batch_idx):
        if "thaws" in self.habits and self.global_step >= 2:
            self.head.bias.requires_grad_(True)

    def training_step(self, batch, batch_idx):
        if "skips" in self.habits and (self.worker, batch_idx) == (1, 1):
            return None
        inputs, targets = batch
        hidden = self.body(inputs + self.hidden + self.cache.get("mean", 0))
        if "hidden" in self.habits:
            self.hidden = hidden.detach().mean() / 2
        if "counter" in self.habits:
            self.counter += 1
        if "cache" in self.habits:
            self.cache["mean"] = self.cache.get("mean", 0) / 2 + inputs.mean() / 4
        outputs = (self.head(hidden) + self.teacher(hidden) / 4).squeeze(1) + self.counter / 100
        return (outputs - targets).square().mean() / 2 + (self.mirror(hidden) - inputs).square().mean() / 4

    def on_train_batch_end(self, *_):
        if "teacher" in self.habits:
            self.teacher.weight.lerp_(self.head.weight.detach(), 0.1)
        if "clamps" in self.habits:
            self.head.weight.data.clamp_(-0.4, 0.4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_neither_the_layout_nor_a_break_nor_validating_changes_a_drawn_run(seed):
    draw = random.Random(seed)
    kind = list(OPTIONS)[seed % len(OPTIONS)]
    case = Case(kind, workers=draw.choice([4, 6]), **{name: draw.choice(each) for name, each in OPTIONS[kind].items()})
    habits = [habit for habit in HABITS if draw.random() < 0.3]
    module = partial(Habitual, habits, optimizer=draw.choice([SGD, MOMENTUM, ADAM]), noisy=draw.random() < 0.5)
    settings = {"max_epochs": 4 if case.in_rounds else 2, "accumulate_grad_batches": draw.choice([1, 1, 2])}
    settings["gradient_clip_val"] = draw.choice([None, 0.5])
    processes, broken_at = draw.choice([2, 3]), draw.randint(1, 3 if case.in_rounds else 9)
    print(kind.__name__, case.arguments, module.args, module.keywords, settings, processes, broken_at)

    def train(devices=1, **options):
        strategy, data = case(), loader(case.arguments["workers"] * 4 * 5, shuffle=True)
        trainer = partial(fit, strategy=strategy, data=data, devices=devices, **settings, **options)
        return first_of(devices, lambda: state_of(trainer(module()).lightning_module))

    expected = train()
    assert_same(train(processes, callbacks=[SaveAfterBatches(broken_at)]), expected, 1e-8)
    assert_same(train(resume=f"{broken_at}.ckpt"), expected, 1e-8)
    assert_same(train(validation=loader(8), val_check_interval=1.0 if case.in_rounds else 2), expected, 1e-8)


class Batchable(Habitual):
    """Without the habits that `vectorize` refuses. With a `width` of 300, its gradients fill several buckets."""

    def __init__(self, habits, width, **options):
        super().__init__(habits, **options)
        layers = [nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 6)]
        self.body.extend(layer.double() for layer in layers)
        self.all_weights += [weight for layer in layers for weight in layer.parameters()]
        for layer in self.body:
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0


# Where workers share weights, a batched pass meets the buckets of their gradients, so those rules come up more often.
KINDS = [kind for other in OPTIONS for kind in (other, dopt.AllReduceSGD, dopt.LocalSGD)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_run_that_is_vectorized_on_several_processes_gives_the_result_of_taking_turns(seed):
    draw = random.Random(f"vectorized {seed}")
    kind = KINDS[seed * 7 % len(KINDS)]
    workers = draw.choice([4, 6])
    arguments = {name: draw.choice(each) for name, each in OPTIONS[kind].items()}
    if "group_size" in arguments:
        arguments["group_size"] = draw.choice([1, 2, workers // 2])
    case = Case(kind, workers=workers, timeout=30, partition=draw.choice([None, "iid"]), **arguments)
    habits = [habit for habit in ("hidden", "teacher", "clamps", "thaws", "restarts") if draw.random() < 0.3]
    options = {"optimizer": draw.choice([SGD, MOMENTUM]), "noisy": draw.random() < 0.5}
    options["noisy"] &= not arguments.get("server_data")  # which leaves some client a batch of one sample
    module = partial(Batchable, habits, draw.choice([6, 300]), **options)
    settings = {"max_epochs": 2, "accumulate_grad_batches": draw.choice([1, 1, 2])}
    settings["gradient_clip_val"] = draw.choice([None, 0.5])
    # Some workers' last batches are shorter than the others'.
    data = loader(workers * 4 * 3 - draw.choice([0, 1, workers + 1]), shuffle=True)
    processes, vectorize = draw.choice([2, 3]), draw.choice([True, 2])
    print(kind.__name__, case.arguments, module.args, options, settings, len(data.dataset), processes, vectorize)

    def train(devices, vectorize):
        trainer = partial(fit, strategy=case(vectorize=vectorize), data=data, devices=devices, **settings)
        return first_of(devices, lambda: state_of(trainer(module()).lightning_module))

    assert_same(train(processes, vectorize), train(1, False), 1e-8)
