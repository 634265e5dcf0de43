"""Every cell of the Shards column in docs/compatibility.md is true."""

from functools import partial

import pytest
import torch

import lightning_dopt as dopt
from tests._engine.sharded.support import is_sharded, results_of_calls, whole_state
from tests.conformance.features import FEATURES, Skipping
from tests.conformance.test_compatibility import read_table
from tests.support.processes import on_processes
from tests.support.toys import fit, score, state_of

REFUSALS = {
    "Weights of several dtypes": "one dtype in a unit.*shard=",
    "`channels_last`": "not contiguous",
    "Sparse gradients": "dense.*sparse=False",
    "Closure optimizers (LBFGS)": "LBFGS needs whole matrices",
    "`sync_batchnorm`": "sync_batchnorm",
}


def assert_trains(feature):
    module, untrained = feature.module(), feature.module()
    before, first_score = state_of(untrained), score(untrained)
    fit(
        module,
        dopt.DiLoCo(period=2, group_size=2, shard=True),
        feature.data(),
        devices=2,
        max_epochs=2,
        **feature.options(),
    )
    module = getattr(module, "_orig_mod", module)
    assert is_sharded(module)
    assert {parameter.dtype for parameter in module.parameters()} == feature.dtypes
    assert score(module) < 0.9 * first_score
    moved = zip(whole_state(module).values(), before.values(), strict=True)
    assert all((now.double() - then).abs().max() > 1e-4 for now, then in moved)


def assert_refused(name, feature):
    module, steps = feature.module(), []
    module.head.register_forward_pre_hook(lambda *_: steps.append(1))
    # With one group, `sync_batchnorm` would work, and the table is about several.
    strategy = dopt.DiLoCo(group_size=1 if name == "`sync_batchnorm`" else 2, shard=True)
    with pytest.raises((ValueError, TypeError), match=REFUSALS.get(name, feature.refusal)):
        fit(module, strategy, feature.data(), devices=2, **feature.options())
    assert not steps


def test_a_feature_trains_or_is_refused_as_the_table_says():
    cells = {name: row["Shards"] for name, row in read_table().items()}
    calls = {name: partial(assert_trains, FEATURES[name]) for name, cell in cells.items() if cell == "yes"}
    calls |= {name: partial(assert_refused, name, FEATURES[name]) for name, cell in cells.items() if cell == "no"}
    assert cells.keys() - calls.keys() == {"A step that returns `None`"}
    results_of_calls(2, calls)


def test_a_worker_that_skips_a_batch_alone_is_named():
    def run():
        torch.manual_seed(0)
        fit(Skipping(), dopt.AllReduceSGD(shard=True, timeout=4), devices=2)

    failures = on_processes(2, run, check=False)
    assert "Worker 1's `training_step` returned None" in failures[1].message
