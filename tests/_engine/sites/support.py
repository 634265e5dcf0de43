"""Sites that take all of their own data in each step, so that its order does not matter, and a plain loop of them."""

import time
from dataclasses import dataclass, field
from functools import partial

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_dopt as dopt
from tests._engine.sharded.support import is_sharded, whole_state
from tests.strategies.plain_codecs import PLAIN
from tests.support.processes import first_of
from tests.support.toys import MOMENTUM, Net, fit, samples, state_of

SIZES = {"lima": 8, "oslo": 12, "paris": 4}
CODECS = PLAIN | {None: lambda tensor: tensor, "bf16": lambda tensor: tensor.bfloat16().double()}
OUTER = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)


def data_of(name):
    return samples(SIZES.get(name, 4), seed=sum(name.encode()))


class Learner(Net):
    """`pause` is the seconds of a step. A newcomer's own first weights are `off`."""

    def __init__(self, pause=0.0, off=0.0):
        super().__init__(partial(MOMENTUM, lr=0.02), decay=0.99)
        self.pause = pause
        with torch.no_grad():
            self.head.weight += off

    def training_step(self, batch, batch_idx):
        time.sleep(self.pause)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        pass


class Diary(pl.Callback):
    """Each step's `global_step` and rate."""

    def __init__(self):
        self.steps, self.rates = [], []

    def on_train_batch_end(self, trainer, *_):
        self.steps.append(trainer.global_step)
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])


class At(pl.Callback):
    """Calls `action` once, after the first step that is at least `step`."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= self.step:
            self.step = float("inf")
            self.action()


@dataclass
class Outcome:
    state: dict
    steps: list
    rates: list
    metrics: dict = field(default_factory=dict)


def site(name, url="run", *, steps=12, rule=None, sites=None, module=Learner, devices=1, callbacks=(), **options):
    """One site's whole job."""
    rule = {"period": 4, "timeout": 40} | (rule or {})
    kind = rule.pop("kind", dopt.DiLoCo)

    def run():
        strategy = kind(sites=dopt.Sites(url, name=name, **{"grace": 20} | (sites or {})), **rule)
        data = options.pop("data", DataLoader(data_of(name), len(data_of(name)) // (strategy.workers or devices)))
        learner, diary = module(), Diary()
        trainer = fit(
            learner, strategy, data, devices=devices, max_steps=steps, callbacks=[diary, *callbacks], **options
        )
        assert trainer.global_step == steps or trainer.should_stop
        state = whole_state(learner) if is_sharded(learner) else state_of(learner)
        return Outcome(state, diary.steps, diary.rates, dict(trainer.callback_metrics))

    return first_of(devices, run)


def wait_until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)


def members(url="run", options=None):
    try:
        return [sorted(each["sites"]) for each in dopt.read_rounds(url, options)]
    except FileNotFoundError:
        return []


class PlainSite:
    def __init__(self, name):
        self.model, self.batch = Learner(), data_of(name).tensors
        self.x = dict(self.model.named_parameters())
        self.optimizer = MOMENTUM(self.x.values(), lr=0.02)
        self.error = dict.fromkeys(self.x, 0)

    def train(self, step):
        self.optimizer.param_groups[0]["lr"] = 0.02 * 0.99 ** (step - 1)
        self.optimizer.zero_grad()
        with torch.enable_grad():
            self.model.loss(self.batch).backward()
        self.optimizer.step()


@torch.no_grad()
def plain_run(names, steps, period=4, delay=0, fragments=None, codec=None, outer=OUTER, decay=1, late=()):
    """The shared model at the end. `fragments` are lists of names, and `late` has (site, round) for each late post."""
    sites = {name: PlainSite(name) for name in names}
    c = {key: nn.Parameter(value.clone()) for key, value in Learner().named_parameters()}
    fragments = fragments or [list(c)]
    optimizer, stride = outer(list(c.values())), period // len(fragments)
    unposted = dict.fromkeys(names, 0)

    def begin(keys, number):
        present = [name for name in names if (name, number) not in late]
        shares = {name: SIZES[name] * (unposted[name] if late else 1) for name in present}
        optimizer.zero_grad()
        sent = {}
        for key in keys:
            c[key].grad = torch.zeros_like(c[key])
            for name, each in sites.items():
                sent[name, key] = (each.x[key] if name in present else c[key]).clone()
                if name in present:
                    owed = each.x[key] - c[key] + (decay * each.error[key] if codec in PLAIN else 0)
                    each.error[key] = owed - CODECS[codec](owed)
                    c[key].grad -= CODECS[codec](owed) * shares[name] / sum(shares.values())
                    unposted[name] = 0
        optimizer.step()
        return sent

    def end(sent):
        for (name, key), value in sent.items():
            sites[name].x[key] += c[key] - value

    flying, due = {}, None
    for step in range(1, steps + 1):
        for name, each in sites.items():
            each.train(step)
            unposted[name] += 1
        if step % stride == 0:
            flying, due = begin(fragments[(step // stride - 1) % len(fragments)], step // stride), step + delay
        if step in (due, steps):
            end(flying)
            flying = {}
    if len(fragments) > 1 or steps % stride:
        begin(list(c), steps // stride + 1)
    return {key: value.detach() for key, value in c.items()}
