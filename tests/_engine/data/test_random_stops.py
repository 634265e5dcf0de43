"""Drawn loaders, rules and layouts, with stops in between. `DRAWS=0:1000 pytest` tries more."""

import os
import random
from collections import Counter
from functools import partial

import pytest

import lightning_dopt as dopt
from tests._engine.data.support import INDEXED, LITDATA, LOADERS, SPLIT, Seen, train, write_litdata

pytestmark = pytest.mark.shares_processes

RULES = [
    dopt.AllReduceSGD,
    partial(dopt.DecentralizedSGD, "ring"),
    partial(dopt.LocalSGD, period=3),
    partial(dopt.DiLoCo, period=4, delay=1),
    partial(dopt.ElasticAveraging, period=2),
    partial(dopt.DiLoCo, period=2, checkpoints="local"),
]
EPOCHS = 2


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("DRAWS", "0:10").split(":"))))
def test_every_sample_is_seen_once_or_the_resume_is_refused(seed):
    draw = random.Random(seed)
    name, rule, size = draw.choice(list(LOADERS)), draw.choice(RULES), draw.randint(30, 60)
    if name in LITDATA:
        write_litdata(size)
    accumulation = draw.choice([1, 1, 2])
    stops = sorted(draw.sample(range(1, 12), draw.randint(1, 3)))
    seen, layouts = Seen(), []
    for stop in [*stops, -1]:
        processes = draw.randint(1, 3)
        workers = processes * draw.randint(1, 2) + draw.choice([0, 0, 1])
        options = {"max_steps": stop, "max_epochs": EPOCHS, "accumulate_grad_batches": accumulation, "check": False}
        attempt = partial(train, partial(LOADERS[name], size), resume="stop.ckpt" if layouts else None, **options)
        part = attempt(partial(rule, workers=workers), processes)
        if part.error:
            assert "allow_repeats" in part.error and not part.batches, (name, layouts, part.error)
            assert name in SPLIT | LITDATA and processes != layouts[-1][0], (name, layouts, part.error)
            processes, workers = layouts[-1]
            part = attempt(partial(rule, workers=workers), processes)
        assert not part.error, (name, layouts, part.error)
        layouts.append((processes, workers))
        seen += part

    for epoch in range(EPOCHS):
        counts = Counter(seen.samples(epoch))
        assert counts.keys() == set(range(size)), (name, layouts, stops)
        # As under DDP, the last step is filled up with a sample for each worker, or a batch from a batch sampler.
        most_workers = max(workers for _, workers in layouts)
        padding = (most_workers - 1) * (2 if name == "batch sampler" else 1) if name in INDEXED else 0
        assert counts.total() - size <= padding, (name, layouts, stops)
