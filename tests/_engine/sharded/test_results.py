"""Sharding changes nothing: the weights are those of the same workers without shards."""

from functools import partial

import lightning.pytorch as pl
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader

import lightning_dopt as dopt
from lightning_dopt import DecentralizedSGD, DiLoCo, LocalSGD, TopK
from tests._engine.sharded.support import (
    Awkward,
    Blocks,
    Case,
    Trusting,
    assert_same_as,
    assert_sharding_changes_nothing,
    results_of_calls,
)
from tests.support.processes import on_processes
from tests.support.toys import MOMENTUM, Stream, loader

diloco = partial(DiLoCo, period=2, group_size=2)
gossip = partial(DecentralizedSGD, group_size=2)
gentle = partial(Blocks, partial(MOMENTUM, lr=0.01))


class Signs(dopt.Codec):
    """It needs the whole tensor, in its shape."""

    def encode(self, tensor):
        return [tensor.sign().to(torch.int8), tensor.abs().mean(0)]

    def decode(self, parts, like):
        return parts[0] * parts[1]


def test_rounds():
    cases = {
        "local SGD": Case(partial(LocalSGD, period=3, group_size=2)),
        "delay and fragments": Case(partial(diloco, period=4, delay=1, fragments=2, evaluate="global"), Awkward),
        "warm-up": Case(partial(diloco, warmup_steps=2), Awkward),
        "offload": Case(partial(diloco, offload=True, delay=1, compression="int8")),
        "an outer optimizer of whole matrices": Case(partial(diloco, outer_optimizer=Trusting)),
        "clipping and accumulation": Case(
            diloco, Awkward, lambda: {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2, "max_steps": 5}
        ),
    }
    assert_sharding_changes_nothing(4, cases)


def test_codecs():
    codecs = ["bf16", "int8", "int4", TopK(1 / 32), Signs()]
    cases = {repr(codec): Case(partial(diloco, compression=codec, delay=1)) for codec in codecs}
    cases["SparseLoCo"] = Case(partial(dopt.SparseLoCo, **diloco.keywords | {"delay": 1, "decay": 0.5}))
    cases["speeds"] = Case(partial(diloco, speeds=[1, 2]))
    cases["fragments"] = Case(partial(diloco, compression="int4", fragments=2), Awkward)
    assert_sharding_changes_nothing(4, cases)


def test_gossip():
    cases = {
        "ring": Case(gossip, Awkward),
        "int8": Case(partial(gossip, compression="int8", mix_before_update=True), gentle),
        "a codec of the user's": Case(partial(gossip, compression=Signs(), overlap=False), gentle),
        "complete in bf16": Case(partial(gossip, "complete", compression="bf16"), Awkward),
    }
    assert_sharding_changes_nothing(4, cases)


class TwoHeads(Blocks):
    """The batch chooses the head, so the members of a group use different ones."""

    def __init__(self):
        super().__init__()
        self.other = nn.Linear(67, 1, dtype=torch.float64)

    def loss(self, batch):
        head = self.head if batch[0][0, 0] > 0 else self.other
        return (head(self.hidden(batch[0])).squeeze(1) - batch[1]).square().mean()


class ByHand(Blocks):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class SkippingTogether(Blocks):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 1 else self.loss(batch)


def test_all_reduce_on_three_processes():
    cases = {
        "awkward": Case(dopt.AllReduceSGD, Awkward, lambda: {"gradient_clip_val": 0.3}),
        "two heads": Case(dopt.AllReduceSGD, TwoHeads),
        "a batch that all skip": Case(dopt.AllReduceSGD, SkippingTogether),
        "the tail of a stream": Case(
            dopt.AllReduceSGD, Awkward, lambda: {"max_epochs": 2}, lambda: DataLoader(Stream(28), batch_size=4)
        ),
        "an optimizer of whole matrices": Case(dopt.AllReduceSGD, partial(Blocks, Trusting)),
    }
    if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        failures = on_processes(3, partial(cases.pop("two heads").run, 3, 3, True), check=False)
        assert all("ran different layers" in failure.message for failure in failures)
    assert_sharding_changes_nothing(3, cases)


class Damped(LocalSGD):
    """A user's rule that needs sums over whole vectors, noise, and a gather."""

    def start(self):
        super().start()
        self.everyone = self.world.gather("everyone", buffers=False, compression="int8")

    def adjust_gradients(self, worker, gradients):
        noise = worker.weights.clone().normal_(self.world.generator("noise", self.world.step, worker.index))
        gradients.add_(noise.map(lambda tensor: tensor / tensor.norm()), 0.1 / gradients.clone().norm().item())

    def after_step(self, step):
        super().after_step(step)
        vectors = self.everyone.start([worker.weights for worker in self.world.workers]).wait()
        for worker in self.world.workers:
            worker.weights.lerp_(vectors[0], 0.1)


class Meddling(pl.Callback):
    """Between epochs it writes to the consensus, and unfreezes a layer."""

    def on_train_epoch_end(self, trainer, module):
        with torch.no_grad():
            module.head.bias.mul_(0.5)
        if trainer.current_epoch == 0:
            module.blocks[0].down.requires_grad_(True)
            trainer.optimizers[0].add_param_group({"params": list(module.blocks[0].down.parameters())})


def test_rules_and_hooks_of_the_user():
    def looking():
        callbacks = [Meddling(), dopt.ConsensusMonitor(2), dopt.WorkerValidation(), dopt.BatchNormRecalibration(4)]
        return {"callbacks": callbacks, "validation": loader(16), "val_check_interval": 2}

    cases = {
        "a subclass": Case(partial(Damped, period=3, group_size=2), Awkward),
        "hooks": Case(partial(diloco, delay=1, compression="int8"), Awkward, looking, partial(loader, 48)),
    }
    assert_sharding_changes_nothing(4, cases)


def test_manual_optimization_gives_the_weights_of_automatic_optimization():
    sharded = Case(dopt.AllReduceSGD, ByHand)
    [results, _] = results_of_calls(2, {"by hand": partial(sharded.run, 2, 2, True)})
    assert_same_as("by hand", results["by hand"], Case(dopt.AllReduceSGD).run(2, 1, False))
