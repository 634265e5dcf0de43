"""The engine under a plain training loop, against the equations."""

import os
import subprocess
import sys
from contextlib import nullcontext
from datetime import timedelta
from operator import itemgetter
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import lightning_dopt
from lightning_dopt._engine.checkpoint import saving
from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.feed import Loaders
from lightning_dopt._engine.data.sources import Context
from lightning_dopt._engine.modes import modes_of
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.preflight import budget_for, layout_for
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.run import Run, Setting, Surroundings
from lightning_dopt.base.world import World
from tests.strategies.plain import mean, mix_statistics, outcome_of, replicas_of, sent_statistics
from tests.strategies.problem import BATCH, DECAY, MOMENTUM, SHARD, assert_same, everywhere, network, samples, shards_of

CPU = torch.device("cpu")


class PlainCalls:
    automatic, scaler_holder, autocasts = True, None, False
    has_transfer_hook = has_start_hook = has_end_hook = keeps_gradients = False
    delaying_after_backward = nullcontext

    def __init__(self):
        self.module = torch.nn.ModuleDict({"net": network()})
        self.optimizer = MOMENTUM(self.module.parameters())
        self.begin_update = self.end_update = self.after_backward = lambda *_: None

    def optimizers_and_schedulers(self):
        return [self.optimizer], []

    def accumulation(self):
        return 1

    def to_device(self, batch):
        return batch

    def training_step(self, batch, index):
        return torch.nn.functional.mse_loss(self.module.net(batch[0]), batch[1])

    def read_output(self, output):
        return output, {"loss": output.detach()}

    def zero_grad(self, index):
        self.optimizer.zero_grad()

    def backward(self, loss):
        loss.backward()

    def optimizer_step(self, index, closure, adjust):
        self.optimizer.step(closure)


class Late(Rule):
    """After each step, every worker adds mean(x) − x_k, with x as it was sent a step ago."""

    workers, partition = 6, shards_of([SHARD] * 6)

    def start(self):
        self.mean, self.sent = self.world.mean("mean"), self.world.per_worker("sent")

    def after_step(self, step):
        if self.mean.in_flight:
            result = self.mean.wait()
            for worker in self.world.workers:
                worker.weights += result - self.sent[worker]
        self.mean.start([self.sent[worker].copy_(worker.weights) for worker in self.world.workers])


def train(processes, group_size, steps, saved=None):
    """The consensus, and the engine's part of a checkpoint."""
    rank = int(os.environ["LOCAL_RANK"]) if processes > 1 else 0
    if processes > 1:
        torch.distributed.init_process_group("gloo", rank=rank)
    rule, calls, transport = Late(), PlainCalls(), Transport(rank, processes, CPU, timedelta(seconds=30))
    rule.group_size = group_size
    modes = modes_of(rule)
    layout = layout_for(rule, transport, 1, {})
    source = modes.schedule.source(
        DataLoader(samples(6 * SHARD), BATCH), Context(layout, transport, 0, 0, 0, False, False), 0
    )
    budget = budget_for(rule, modes, layout, calls.module, [], CPU, keeps_gradients=False, processes_per_host=processes)
    around = Surroundings(lambda: Loaders([source], steps, [steps], itemgetter(0)), budget)
    position = Position(**saved["position"] | {"last": False}) if saved else Position(0, 0, 0, 0, 0)
    run = Run(
        rule, calls, around, Setting(modes, layout, transport, Rendezvous(transport), 0, 0, "run"), position, saved
    )
    rule.world = World(run)
    run.start()
    if saved:
        saving.restore(run, saved)
    for row, last in run.training.batches():
        calls.optimizer.param_groups[0]["lr"] = 0.05 * DECAY**position.step
        turns = run.begin_batch(row)
        run.train(turns, ends_step=True, ends_epoch=last)
        run.end_batch(turns, ends_step=True, ends_epoch=last)
    run.view.show_consensus()
    saved = saving.keep(run).collect(transport, local=False)
    run.close()
    return calls.module.state_dict(), saved


@pytest.mark.parametrize(("processes", "group_size"), [(1, 1), (2, 1), (1, 3), (4, 3)])
def test_a_rule_trains_and_resumes_on_another_layout_with_an_exchange_in_flight(processes, group_size):
    replicas, sent, statistics = replicas_of(6, group_size), None, None
    for _ in range(7):
        for k, replica in enumerate(replicas):
            replica.step()
            replica.x += mean(sent) - sent[k] if sent else 0
        if sent:
            mix_statistics(replicas, statistics)
        sent, statistics = [replica.x for replica in replicas], sent_statistics(replicas)

    (_, saved), *_ = everywhere(processes, lambda: train(processes, group_size, 3))
    for consensus, _ in everywhere(3, lambda: train(3, group_size, 7, saved | {"fresh": []})):
        assert_same(dict(consensus), outcome_of(replicas).consensus)


def test_the_engine_loads_where_lightning_is_missing():
    package = Path(lightning_dopt.__file__).parent
    names = [
        ".".join(path.relative_to(package.parent).with_suffix("").parts) for path in package.glob("_engine/**/*.py")
    ]
    script = f"""
import importlib, sys, types
sys.modules["lightning"] = sys.modules["pytorch_lightning"] = None
sys.modules["lightning_dopt"] = types.ModuleType("lightning_dopt")
sys.modules["lightning_dopt"].__path__ = [{str(package)!r}]
print(len([importlib.import_module(name) for name in {names!r}]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == str(len(names)), done.stderr
