"""Every cell of the table in docs/compatibility.md is true."""

import re
from pathlib import Path

import pytest

import lightning_dopt
from tests.conformance.cases import CASES, RULES
from tests.conformance.features import FEATURES
from tests.support.toys import fit, score, state_of

WAYS_OUT = {"1 per process": {"workers": 1}, "`partition=None` and `scoping`": {"partition": None, "scoping": 0.1}}


def read_table():
    """{feature: {strategy or "Groups": cell}}"""
    page = (Path(__file__).parents[2] / "docs" / "compatibility.md").read_text(encoding="utf-8")
    lines = re.search(r"^\| Feature .*?\n\n", page, re.MULTILINE | re.DOTALL).group().strip().splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {
        row[0]: {name: cell for names, cell in zip(header[1:], row[1:], strict=True) for name in names.split(", ")}
        for row in rows
    }


def test_the_table_and_the_suite_cover_every_strategy_and_feature():
    base, exported = lightning_dopt.WorkerStrategy, [getattr(lightning_dopt, name) for name in lightning_dopt.__all__]
    strategies = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, base)} - {base}
    assert {case.strategy.__name__ for case in CASES.values()} >= {kind.__name__ for kind in strategies}
    assert list(read_table()) == list(FEATURES)
    for row in read_table().values():
        assert set(row) == {kind.__name__ for kind in strategies} | {"Groups", "Shards"}
        assert set(row.values()) <= {"yes", "no", "all or none", *WAYS_OUT}


def assert_trains(feature, strategy):
    module, untrained = feature.module(), feature.module()
    fit(module, strategy, feature.data(), max_epochs=2, **feature.options())
    assert {parameter.dtype for parameter in module.parameters()} == feature.dtypes
    assert score(module) < 0.9 * score(untrained)
    before = state_of(untrained)
    assert all((value.double() - before[name]).abs().max() > 1e-4 for name, value in module.state_dict().items())


def assert_refused(feature, strategy):
    module, steps = feature.module(), []
    module.head.register_forward_pre_hook(lambda *_: steps.append(1))
    with pytest.raises((ValueError, TypeError, RuntimeError), match=feature.refusal or "^$"):
        fit(module, strategy, feature.data(), **feature.options())
    assert not steps


@pytest.mark.parametrize(
    ("name", "rule"),
    [(name, rule) for name, feature in FEATURES.items() for rule in (CASES if feature.changes_tensors else RULES)],
)
def test_a_feature_trains_or_is_refused_as_the_table_says(name, rule):
    case = CASES[rule]
    row = read_table()[name]
    ours = (kind.__name__ for kind in case.strategy.__mro__ if kind.__module__.startswith("lightning_dopt.strategies"))
    cell = row["Groups" if "group_size" in case.arguments else next(ours, "DecentralizedSGD")]
    if name == "Manual optimization" and "warmup_steps" in case.arguments:  # a warm-up is AllReduceSGD
        assert_refused(FEATURES[name], case())
        assert_trains(FEATURES[name], case(warmup_steps=0))
        return
    if cell == "yes" and not (name == "`IterableDataset`" and "speeds" in case.arguments):
        assert_trains(FEATURES[name], case())
        return
    assert_refused(FEATURES[name], case())
    if cell in WAYS_OUT and "group_size" not in case.arguments:  # test_manual_optimization.py has groups on processes
        assert_trains(FEATURES[name], case(**WAYS_OUT[cell]))
