"""Everything is a shard. docs/gpus.md has the same figures."""

import gc
import time
import weakref
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import lightning_dopt as dopt
from tests._engine.sharded.support import Block, Blocks, results_of_calls
from tests._engine.test_costs import events_of, profiler
from tests.cluster.calls import recording
from tests.support.processes import on_processes
from tests.support.toys import fit, loader

DEPTH = 16
# What FSDP2 calls, by the names of new and old releases of torch.
COLLECTIVES = ("all_gather_single", "reduce_scatter_single", "all_gather_into_tensor", "reduce_scatter_tensor")
diloco = partial(dopt.DiLoCo, period=2, group_size=2)
gossip = partial(dopt.DecentralizedSGD, group_size=2)


class Deep(Blocks):
    def __init__(self):
        super().__init__(width=192, hidden=192)
        self.blocks = nn.ModuleList(Block(192, 192) for _ in range(DEPTH)).double()


def gloo_is_at_work():
    return any("(pt_gloo_runloop) R" in thread.read_text() for thread in Path("/proc/self/task").glob("*/stat"))


def outlasting_gloo(collective):
    """The profiler misses what a thread of gloo's frees, so this thread must be the last to hold the tensors."""

    def call(*arguments, async_op=False, **options):
        work = collective(*arguments, async_op=True, **options)
        work.wait()
        while gloo_is_at_work():
            time.sleep(0.001)
        return work if async_op else None

    return call


def peak_of(strategy):
    """The most memory in tensors, in models, with a validation between two rounds."""
    gc.collect()  # or the profiler would subtract what an earlier run has left
    with torch.device("meta"):
        module = Deep()
    collectives = {name: outlasting_gloo(getattr(dist, name)) for name in COLLECTIVES if hasattr(dist, name)}
    with mock.patch.multiple(dist, **collectives), profiler() as finished:
        fit(module, strategy(shard=True), None, loader(8), devices=4, max_steps=3, val_check_interval=3)
    return max(accumulate(size for _, size in events_of(finished))) / sum(8 * p.numel() for p in module.parameters())


# The strategy, its shards, and the models that it adds to Adam's four: the weights, the gradients and two moments.
SHARES = {
    "all-reduce": (dopt.AllReduceSGD, 4, 0),
    "gossip": (gossip, 2, 4),
    "DiLoCo": (diloco, 2, 4),
    "DiLoCo in int4": (partial(diloco, compression="int4"), 2, 5.5),
}


def test_a_process_holds_its_share_and_a_few_units():
    peaks = on_processes(4, lambda: {name: peak_of(case[0]) for name, case in SHARES.items()}, timeout=280)
    for name, (_, shards, added) in SHARES.items():
        assert 4 / shards <= max(each[name] for each in peaks) <= (4 + added) / shards + 6 / DEPTH, name


def test_the_link_between_groups_carries_what_it_does_without_shards():
    class Recording(pl.Callback):
        @dopt.base.ignores_weights
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                self.context = recording()
                self.record = self.context.__enter__()
            else:
                self.context.__exit__(None, None, None)
                self.simulated = trainer.strategy.world.traffic.bytes_per_worker

    def sent(shard):
        fit(Blocks(), diloco(compression="int4", shard=shard), devices=4, max_steps=2, callbacks=[seen := Recording()])
        group = dist.get_rank() // 2
        crossing = [call.nbytes for call in seen.record.calls if call.kind == "send" and call.peer // 2 != group]
        return sum(crossing), seen.simulated

    first, second, *_ = results_of_calls(4, {shard: partial(sent, shard) for shard in (False, True)})
    assert second[False][0] == 0 < second[True][0]
    assert first[True][0] + second[True][0] == pytest.approx(first[False][0], rel=0.03)
    assert first[True][1] == pytest.approx(first[False][1])


def test_a_save_gathers_one_tensor_at_a_time():
    def run():
        gathered, all_gather = [], DTensor.full_tensor

        def counted(tensor):
            assert all(earlier() is None for earlier in gathered)
            gathered.append(weakref.ref(whole := all_gather(tensor)))
            return whole

        trainer = fit(Blocks(), dopt.AllReduceSGD(shard=True), devices=2, max_steps=1)
        with mock.patch.object(DTensor, "full_tensor", counted):
            trainer.save_checkpoint("whole.ckpt")
        return len(gathered)

    assert on_processes(2, run) == [3 * len(list(Blocks().parameters()))] * 2
