"""The codecs and runs on which compression is tried."""

from functools import partial

import pytest
import torch

import lightning_dopt as dopt
from tests.strategies.own_rules import Signs
from tests.strategies.plain import START, Stepper, mean, mix_statistics, named, outcome_of, sent_statistics
from tests.strategies.plain_codecs import Feedback
from tests.strategies.problem import SHARD, STEPS, train

CODECS = {"int8": "int8", "int4": "int4", "top": dopt.TopK(0.3), "signs": Signs()}
NESTEROV = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
RING = [[1 / 3 * ((j - k) % 4 != 2) for j in range(4)] for k in range(4)]
SHARDS = [SHARD] * 4
layouts = pytest.mark.parametrize(("codec", "processes"), [("int8", 1), ("int4", 3), ("top", 2), ("signs", 3)])
NESTEROV_DILOCO = partial(dopt.DiLoCo, outer_optimizer=partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True))


def ours(kind, codec, processes, **arguments):
    return train(partial(kind, compression=CODECS.get(codec), **arguments), SHARDS, processes)


def mask_of(names):
    return torch.cat([torch.full([t.numel()], float(name in names)).double() for name, t in named(START).items()])


def plain_streaming(replicas, period, fragments, delay, codec=None, warmup_steps=0):
    """Each fragment has an outer optimizer of its own, and the last takes the buffers."""
    for _ in range(warmup_steps):
        gradient = mean(replica.gradient() for replica in replicas)
        for replica in replicas:
            replica.step(gradient)
    masks, feedback, centre, due = [mask_of(names) for names in fragments], Feedback(codec), replicas[0].x, None
    outers = [Stepper(NESTEROV) for _ in masks]
    for step in range(1, STEPS - warmup_steps + 1):
        for replica in replicas:
            replica.step()
        for f, (mask, outer) in enumerate(zip(masks, outers, strict=True), 1):
            if step % period == f * period // len(masks) % period:
                sent, statistics, due = [r.x for r in replicas], sent_statistics(replicas), (step + delay, mask)
                changes, outer.x = [x - centre for x in sent], centre
                outer.descend(-(feedback.mean(changes, mask) if codec else mean(changes) * mask))
                centre = outer.x
        if due and step == due[0]:
            for replica, x in zip(replicas, sent, strict=True):
                replica.x = replica.x + (centre - x) * due[1]
            if due[1] is masks[-1]:
                mix_statistics(replicas, statistics)
            due = None
    return outcome_of(replicas, mean(r.x for r in replicas) + (0 if due is None else (centre - mean(sent)) * due[1]))


NAMES = list(named(START))
