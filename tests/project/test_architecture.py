"""Imports run one way, our algorithms have no privileges, and the public surface is what was promised."""

import ast
import graphlib
import importlib
import re
import statistics
import tokenize
from pathlib import Path

import pytest
from lightning.pytorch.strategies import StrategyRegistry

import lightning_dopt

PACKAGE = Path(lightning_dopt.__file__).parent
# A layer may import itself and those after it. Any other module is plain maths or a tool, and comes last.
LAYERS = [
    "pytorch_lightning",
    "status",
    "check",
    "__init__",
    "plotting",
    "callbacks",
    "strategies",
    "base",
    "_lightning",
    "_engine",
]
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
ON_THE_PUBLIC_API = [module for module in MODULES if module.parts[0] in ("strategies", "callbacks")]


def depth(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def nodes_of(module):
    return list(ast.walk(ast.parse((PACKAGE / module).read_text(encoding="utf-8"))))


def imports_of(module):
    """Wherever they stand, so also those for type checking and those inside functions."""
    for node in nodes_of(module):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_run_down_the_layers_and_the_lower_ones_do_without_lightning(module):
    own = depth(module.parts[0].removesuffix(".py"))
    for package, *rest in imports_of(module):
        assert package != "lightning_dopt" or own <= depth("check") or depth(rest[0]) >= own, rest
        is_lightning = package in ("lightning", "lightning_utilities", "pytorch_lightning")
        assert not is_lightning or own == depth("check") or depth("callbacks") <= own <= depth("_lightning"), rest


def test_there_is_no_import_cycle():
    def file_of(parts):
        candidates = [Path(*parts[:length]) for length in range(len(parts), 0, -1)] + [Path("__init__")]
        return next(f for each in candidates for f in (each.with_suffix(".py"), each / "__init__.py") if f in MODULES)

    graph = {m: {file_of(rest) for package, *rest in imports_of(m) if package == "lightning_dopt"} for m in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_nothing_inspects_frames_or_chooses_by_the_name_of_a_module():
    attributes = {m: {node.attr for node in nodes_of(m) if isinstance(node, ast.Attribute)} for m in MODULES}
    assert not [m for m, names in attributes.items() if names & {"_getframe", "currentframe", "f_back", "f_code"}]
    assert not [m for m, names in attributes.items() if m.parts[0] == "_lightning" and "__module__" in names]


@pytest.mark.parametrize("module", ON_THE_PUBLIC_API, ids=str)
def test_strategies_and_callbacks_import_only_public_names(module):
    for parts in imports_of(module):
        assert not any(map(is_private, parts)), parts
        assert parts[:2] != ["lightning_dopt", "base"] or parts[2] in lightning_dopt.base.__all__, parts


@pytest.mark.parametrize("module", ON_THE_PUBLIC_API, ids=str)
def test_strategies_and_callbacks_touch_no_private_name_but_their_own(module):
    nodes = nodes_of(module)
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
    assert [ast.unparse(node) for node in attributes if ast.unparse(node.value) != "self"] == []
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef) and is_private(node.name)}
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    assert {node.attr for node in attributes} | {s for s in strings if s[1:].isidentifier() and is_private(s)} <= own

    loaded = importlib.import_module(".".join(["lightning_dopt", *module.with_suffix("").parts]))
    kinds = [kind for kind in vars(loaded).values() if isinstance(kind, type) and kind.__module__ == loaded.__name__]
    foreign = {base for kind in kinds for base in kind.__mro__ if base.__module__ != loaded.__name__}
    instances = [base() for base in foreign & {lightning_dopt.WorkerStrategy, lightning_dopt.base.Monitor}]
    assert own & {name for each in (*foreign, *instances) for name in vars(each)} == set()


LOWER = [module for module in MODULES if module.parts[0] in ("_engine", "_lightning")]


def texts_of(modules):
    return {module.as_posix(): (PACKAGE / module).read_text(encoding="utf-8") for module in modules}


def test_the_engines_folders_are_those_that_the_manual_describes():
    folders = {module.parts[1] for module in MODULES if module.parts[0] == "_engine" and len(module.parts) > 2}
    manual = (PACKAGE.parent / "docs/architecture.md").read_text(encoding="utf-8")
    expected = "checkpoint comm continual data exchanges federated module sharded sites vectorized workers"
    assert sorted(folders) == expected.split()
    assert [folder for folder in folders if f"| `{folder}/` |" not in manual] == []


@pytest.mark.parametrize(
    ("home", "words"),
    [
        ("_engine/federated/", r"federat|cohort|client|(?<![a-z])server"),
        ("_engine/vectorized/", r"vectoriz|vmap|BatchedStep"),
        ("_engine/continual/", r"replay|episodic|continual"),
        ("_engine/workers/storage.py", r"(?-i:SharedModel)|OneGroup\b(?!\()|stays_in_module|has_one_model"),
    ],
)
def test_at_most_three_files_know_of_a_mode_outside_its_home(home, words):
    """Any mention counts, also one in a comment or a message."""
    knowing = [name for name, text in texts_of(LOWER).items() if re.search(words, text, re.IGNORECASE)]
    outside = [name for name in knowing if not name.startswith(home)]
    assert len(outside) < len(knowing)
    assert len(outside) <= 3, outside


def test_exchanges_take_rows_and_a_link_and_know_nothing_of_the_module_or_the_step():
    allowed = {"comm", "exchanges", "position"} | {f"workers.{name}" for name in ("budget", "rows", "state", "stores")}
    for module in (each for each in MODULES if each.parts[:2] == ("_engine", "exchanges")):
        for parts in (each[2:] for each in imports_of(module) if each[:2] == ["lightning_dopt", "_engine"]):
            assert {parts[0], ".".join(parts[:2])} & allowed, (module, parts)


def test_the_strategy_is_typed_wherever_it_is_used_and_nobody_reaches_its_private_names():
    [adapter] = [each for each in lightning_dopt.WorkerStrategy.__mro__ if "._lightning." in each.__module__]
    private = set(filter(is_private, (*vars(adapter), *vars(lightning_dopt.WorkerStrategy()))))
    for module in MODULES:
        for node in nodes_of(module):
            if isinstance(node, ast.AnnAssign | ast.arg) and node.annotation is not None:
                assert not re.match(r"(self\.)?_?strategy: Any\b", ast.unparse(node)), (module, node.lineno)
            if isinstance(node, ast.Attribute) and re.search(r"(strategy|rule)$", ast.unparse(node.value)):
                assert node.attr not in private and not is_private(node.attr), (module, node.lineno)


def test_lower_layers_name_no_argument_of_a_single_rule():
    rules = [getattr(lightning_dopt.strategies, name) for name in lightning_dopt.strategies.__all__]
    taken = {name for rule in rules for name in lightning_dopt.arguments.parameters_of(rule)}
    # What the engine asks of any rule, and the words that it also has for things of its own.
    common = {
        *dir(lightning_dopt.WorkerStrategy),
        *lightning_dopt.arguments.parameters_of(lightning_dopt.WorkerStrategy),
    }
    common |= {"decay", "directions", "fragments", "memory", "period", "personal", "weight"}
    own = "|".join(sorted(taken - common))
    assert {"keep_best", "offload", "local_steps"} <= taken - common
    # The migration has to name what format 1 saved.
    texts = texts_of(module for module in LOWER if module.stem != "migration")
    found = {name: re.findall(rf"[`\"']({own})[`\"'=]|(AGEM)", text) for name, text in texts.items()}
    assert {name: words for name, words in found.items() if words} == {}


def test_no_statement_is_packed_into_an_expression():
    """Such as `for x in xs if condition else ():` and `a() if condition else b()`."""
    for module in MODULES:
        for node in nodes_of(module):
            if isinstance(node, ast.For | ast.comprehension) and isinstance(node.iter, ast.IfExp):
                assert "()" not in map(ast.unparse, (node.iter.body, node.iter.orelse)), (module, node.iter.lineno)
            assert not (isinstance(node, ast.Expr) and isinstance(node.value, ast.IfExp)), (module, node.lineno)


def lines_of_code(module):
    docstrings = [
        node for node in nodes_of(module) if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    ]
    layout = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)
    with tokenize.open(PACKAGE / module) as file:
        tokens = [token for token in tokenize.generate_tokens(file.readline) if token.type not in layout]
    lines = {line for token in tokens for line in range(token.start[0], token.end[0] + 1)}
    return len(lines - {line for node in docstrings for line in range(node.lineno, node.end_lineno + 1)})


def test_a_strategy_is_one_short_file():
    sizes = {m.stem: lines_of_code(m) for m in MODULES if m.parts[0] == "strategies" and m.stem != "__init__"}
    print(sizes)
    assert statistics.median(sizes.values()) <= 80
    assert max(sizes.values()) <= 200


def test_tests_mirror_the_source():
    tests = PACKAGE.parent / "tests"
    folders = {module.parent for module in MODULES}
    assert [folder for folder in folders if not any((tests / folder).glob("test_*.py"))] == []
    rules = [module for module in ON_THE_PUBLIC_API if module.stem not in ("__init__", "graph")]
    assert [rule for rule in rules if not (tests / rule.parent / f"test_{rule.name}").exists()] == []


def test_the_public_names_are_all_there():
    strategies = "AllReduceSGD DecentralizedSGD LocalSGD DiLoCo ElasticAveraging Parle FedAvg RandomSearch GEM AGEM"
    strategies += " ChocoSGD QuasiGlobalSGD GradientTracking Scaffold PrivateFedAvg ExperienceReplay"
    strategies += " FedBuff PushSumSGD SparseLoCo"
    monitors = "ConsensusMonitor TrafficMonitor ClientMonitor SearchMonitor ContinualMonitor RuleMonitor"
    callbacks = "ExchangeCallback GradientProjection BatchNormRecalibration WorkerValidation"
    others = "WorkerStrategy Vector EpisodicMemory Partition Dirichlet LabelShards Topology load_workers Codec TopK"
    others += " ByKey Aggregator Median TrimmedMean Krum Sites read_rounds"
    modules = "arguments topologies"
    assert sorted(lightning_dopt.__all__) == sorted(f"{strategies} {monitors} {callbacks} {others} {modules}".split())


def test_the_registry_names_are_all_there():
    graphs = "ring meshgrid torus exponential star complete one_peer base2 none"
    others = "allreduce local_sgd diloco elastic parle fedavg random_search gem agem choco"
    others += " quasi_global gradient_tracking scaffold experience_replay sparse_loco"
    ours = {name for name in StrategyRegistry.available_strategies() if name.startswith("dopt_")}
    assert ours == {f"dopt_{name}" for name in f"{graphs} {others}".split()}
    assert all(isinstance(StrategyRegistry.get(name), lightning_dopt.WorkerStrategy) for name in ours)
    assert type(StrategyRegistry.get("ddp")).__name__ == "DDPStrategy"
