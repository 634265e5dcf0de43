"""LightningCLI: the shipped configs, and every public class from YAML and from the command line."""

import inspect
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import cli
import lightning.pytorch as pl
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_dopt as dopt
from lightning_dopt import topologies
from tests.examples.conftest import EXAMPLES

CONFIGS = EXAMPLES / "configs"
NAMES = {path.stem for path in CONFIGS.glob("*.yaml")}
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]


def fit(*arguments):
    named = [f"--config={CONFIGS / word}.yaml" if word in NAMES else word for word in arguments]
    return cli.main(["fit", *QUIET, *named])


def weights(study):
    return torch.nn.utils.parameters_to_vector(study.model.parameters())


@pytest.mark.parametrize(
    ("configs", "kind", "epochs"),
    [
        ("allreduce", dopt.AllReduceSGD, 3),
        ("gossip", dopt.DecentralizedSGD, 10),
        ("choco", dopt.ChocoSGD, 10),
        ("local_sgd", dopt.LocalSGD, 3),
        ("diloco", dopt.DiLoCo, 4),
        ("sparse_loco", dopt.SparseLoCo, 8),
        ("speeds", dopt.LocalSGD, 4),
        ("push_sum", dopt.PushSumSGD, 3),
        ("fedbuff", dopt.FedBuff, 20),
        ("elastic", dopt.ElasticAveraging, 5),
        ("parle", dopt.Parle, 3),
        ("fedavg", dopt.FedAvg, 15),
        ("quasi_global", dopt.QuasiGlobalSGD, 10),
        ("gradient_tracking", dopt.GradientTracking, 10),
        ("scaffold", dopt.Scaffold, 15),
        ("fedavg robust", dopt.FedAvg, 10),
        ("private", dopt.PrivateFedAvg, 12),
        ("random_search", dopt.RandomSearch, 12),
        ("gem", dopt.GEM, 2),
        ("gem agem", dopt.AGEM, 2),
    ],
)
def test_each_algorithms_config_learns_the_digits(configs, kind, epochs):
    trainer = fit(*configs.split(), f"--trainer.max_epochs={epochs}").trainer
    assert type(trainer.strategy) is kind
    assert next(value for name, value in trainer.callback_metrics.items() if name.startswith("test_acc")) > 0.5
    if "gem" in configs:
        assert len(trainer.strategy.memory) == 2
        assert next(c for c in trainer.callbacks if isinstance(c, dopt.ContinualMonitor)).scores.shape == (2, 5)


def test_replay_keeps_the_first_of_the_split_tasks():
    trainer = fit("split", "--data.dataset=digits", "--model.optimizer.lr=0.1").trainer
    scores = next(c for c in trainer.callbacks if isinstance(c, dopt.ContinualMonitor)).scores
    assert scores[-1, 0] > 0.5 and scores[0, 1:].max() == 0
    assert list(map(len, trainer.strategy.memory.tasks)) == [100] * 5


def test_the_federated_studys_three_rules_share_cohorts_and_differ_in_weights():
    small = ["--data.dataset=digits", "--trainer.max_epochs=2", "--data.batch_size=4"]
    studies = [fit("federated_study", *extra, *small) for extra in ([], ["fedprox"], ["fedadam"])]
    cohorts = [next(c.cohorts for c in s.trainer.callbacks if isinstance(c, dopt.ClientMonitor)) for s in studies]
    assert cohorts[0] == cohorts[1] == cohorts[2]
    assert [len(cohort) for cohort in cohorts[0]] == [10, 10]
    assert len({weights(study).sum().item() for study in studies}) == 3
    assert {file.parts[1] for file in Path().glob("lightning_logs/*/*/metrics.csv")} == {"fedavg", "fedprox", "fedadam"}


@pytest.mark.parametrize(
    "variant",
    [
        "--trainer.strategy.workers=2 --trainer.strategy.permute=true --trainer.precision=32-true",
        "centralised --model.network=lenet_bn",
    ],
    ids=["resnet18", "centralised"],
)
def test_the_gossip_study_logs_to_tensorboard_and_saves_the_model_that_it_tested(variant):
    small = "--data.dataset=digits --data.limit=80 --data.batch_size=2 --data.probe=8"
    short = "--trainer.max_steps=2 --trainer.val_check_interval=1 --trainer.num_sanity_val_steps=0"
    study = fit("gossip_study", *f"{variant} {small} {short} --trainer.log_every_n_steps=1".split())
    folder = Path("lightning_logs/gossip_study/version_0")
    events = EventAccumulator(str(folder)).Reload()
    assert [len(events.Scalars(name)) for name in ("val_acc", "probe_acc", "train_loss", "lr-Lamb")] == [2] * 4
    saved = torch.load(folder / "final.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(saved, study.model.state_dict(), rtol=0, atol=0)


SGD = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.5}}
HALVES = [[0.75, 0.25], [0.25, 0.75]]


def spec(name, **arguments):
    module = "lightning_dopt.topologies" if name in topologies.__all__ else "lightning_dopt"
    return {"class_path": f"{module}.{name}"} | ({"init_args": arguments} if arguments else {})


# Each is a strategy and its callbacks, with every argument away from its default somewhere.
CASES = {
    "AllReduceSGD": [
        spec("AllReduceSGD", workers=2, compression="BF16", partition=[[0, 1, 2], [3, 4]], seed=3, timeout=90),
        spec("ExchangeCallback"),
        spec("TrafficMonitor"),
    ],
    "DecentralizedSGD": [
        spec("DecentralizedSGD", workers=4, topology=HALVES, permute=True, period=2, overlap=False, group_size=2),
        spec("ConsensusMonitor", every_n_steps=1),
        spec("BatchNormRecalibration", batches=2),
    ],
    "ChocoSGD": [spec("ChocoSGD", workers=3, topology="star", compression=spec("TopK", fraction=0.1), gamma=0.1)],
    "ChocoSGD by default": [spec("ChocoSGD", workers=3)],
    "fragments": [spec("LocalSGD", workers=2, period=2, fragments=[["*.bias"], ["*.weight"]], compression="int4")],
    "offloaded": [spec("DiLoCo", workers=2, period=4, fragments=2, evaluate="global", offload=True)],
    "LocalSGD": [
        spec("LocalSGD", workers=2, period=2, warmup_steps=1, delay=1, partition=spec("LabelShards", per_worker=1))
    ],
    "DiLoCo": [spec("DiLoCo", workers=2, period=2, outer_optimizer=SGD, partition="iid")],
    "SparseLoCo": [
        spec(
            "SparseLoCo",
            period=2,
            decay=0.5,
            outer_lr=0.5,
            speeds=[1, 2],
            compression=spec("TopK", fraction=0.1, bits=2),
        ),
        spec("TrafficMonitor", mbit=[1, 2], step_seconds=[2, 1]),
    ],
    "PushSumSGD": [
        spec("PushSumSGD", topology=spec("Graph", graph=[[0, 1], [1, 2], [2, 0], [0, 2]], directed=True)),
        spec("WorkerValidation", partition="iid"),
    ],
    "FedBuff": [spec("FedBuff", concurrency=2, buffer=3, speeds=[1, 2, 3], staleness_exponent=1)],
    "ElasticAveraging": [spec("ElasticAveraging", workers=2, period=2, moving_rate=0.5, partition="replicate")],
    "Parle": [
        spec("Parle", workers=2, period=2, gamma=0.1, rho=0.5, scoping=0.01, outer_lr=0.2, start_method="fork"),
        spec("RuleMonitor"),
    ],
    "FedAvg": [
        spec(
            "FedAvg",
            workers=4,
            workers_per_round=2,
            local_steps=2,
            weighting="Uniform",
            personal=["*.3.bias"],
            server_optimizer=SGD,
            server_data=0.1,
            proximal_mu=0.1,
            reset_optimizer=False,
            partition=spec("Dirichlet", alpha=0.5, min_size=4),
        ),
        spec("ClientMonitor"),
    ],
    "QuasiGlobalSGD": [spec("QuasiGlobalSGD", workers=3, mix_buffers=False)],
    "GradientTracking": [
        spec("GradientTracking", workers=3, topology=spec("Graph", graph=[[0, 1], [1, 2]]), vectorize=2),
        spec("WorkerValidation", matched=True, every_n_epochs=1),
    ],
    "Scaffold": [spec("Scaffold", partition=spec("ByKey", keys=["a", "b"] * 32), dropout=0.1)],
    "PrivateFedAvg": [
        spec("PrivateFedAvg", workers=4, clip=1.0, noise_multiplier=0.1, sampling_rate=0.5, noise_seed=1)
    ],
    "ExperienceReplay": [spec("ExperienceReplay", weight=0.5, memory=spec("EpisodicMemory", total=8))],
    "RandomSearch": [
        spec(
            "RandomSearch", workers=2, directions=2, sigma=0.01, normalize=True, top=3, prioritize=0.5, keep_best=True
        ),
        spec("SearchMonitor"),
    ],
    "GEM": [
        spec("GEM", workers=2, margin=0.1, memory=spec("EpisodicMemory", per_task=8)),
        spec("ContinualMonitor", metric="val_loss", mode="min"),
    ],
    "AGEM": [spec("AGEM", workers=2, memory=spec("EpisodicMemory", per_task=8, batch_size=4))],
    "stock": ["auto", spec("GradientProjection", memory=spec("EpisodicMemory", per_task=8), margin=0.1)],
}
SHORT = ["--data.limit=64", "--data.batch_size=4", "--trainer.max_steps=4", "--trainer.logger=false"]
SHORT += ["--model.optimizer=SGD", "--model.optimizer.lr=0.01", "--model.optimizer.momentum=0.9"]


def in_python(value):
    """What a config stands for, built without LightningCLI."""
    if not isinstance(value, dict):
        return value
    if value is SGD:
        return lambda parameters: torch.optim.SGD(parameters, **SGD["init_args"])
    name = value["class_path"].rpartition(".")[2]
    kind = getattr(topologies if name in topologies.__all__ else dopt, name)
    return kind(**{key: in_python(argument) for key, argument in value.get("init_args", {}).items()})


def as_flags(key, value, append=""):
    if not isinstance(value, dict):
        return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}"]
    inner = [
        flag for name, argument in value.get("init_args", {}).items() for flag in as_flags(f"{key}.{name}", argument)
    ]
    short = value["class_path"].rpartition(".")[2]
    has_namesake = short in ("PrivateFedAvg", "QuasiGlobalSGD", "Scaffold")  # among the classes of other tests
    return [f"--{key}{append}={value['class_path'] if has_namesake else short}", *inner]


def printed(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        fit(*arguments, "--print_config")
    output = capsys.readouterr()
    assert stop.value.code == 0, output.err
    return output.out


def test_the_cases_cover_every_public_strategy_partition_and_callback():
    bases = (dopt.WorkerStrategy, dopt.Partition, pl.Callback)
    public = {name for name, kind in inspect.getmembers(dopt, inspect.isclass) if issubclass(kind, bases)}
    assert {name for name in public if f'.{name}"' not in json.dumps(CASES)} == {"WorkerStrategy", "Partition"}


@pytest.mark.parametrize("case", CASES)
def test_yaml_flags_and_the_printed_config_all_give_the_run_that_python_gives(capsys, case):
    strategy, *callbacks = CASES[case]
    Path("typed.yaml").write_text(yaml.safe_dump({"trainer": {"strategy": strategy, "callbacks": callbacks or None}}))
    flags = as_flags("trainer.strategy", strategy)
    flags += [flag for callback in callbacks for flag in as_flags("trainer.callbacks", callback, "+")]
    text = printed(capsys, *flags, *SHORT)
    assert printed(capsys, "--config=typed.yaml", *SHORT) == text
    Path("printed.yaml").write_text(text)

    study = fit("--config=printed.yaml")
    assert Path("config.yaml").read_text() == text
    assert {type(in_python(c)) for c in callbacks} <= {type(c) for c in study.trainer.callbacks}

    pl.seed_everything(0, workers=True)
    optimizer = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    data, model = cli.ImageData(limit=64, batch_size=4), cli.Classifier((1, 8, 8), 10, optimizer=optimizer)
    pl.Trainer(strategy=in_python(strategy), accelerator="cpu", devices=1, max_steps=4, logger=False).fit(model, data)
    assert torch.equal(weights(study), torch.nn.utils.parameters_to_vector(model.parameters()))


@pytest.fixture(scope="module")
def parser():
    """The Trainer's own arguments, as LightningCLI parses them."""
    parser = pl.cli.LightningArgumentParser(exit_on_error=False)
    parser.add_lightning_class_args(pl.Trainer, "trainer")
    return parser


GRAPHS = [name for name in topologies.__all__ if name not in ("Topology", "Matrices", "Graph")]


@pytest.mark.parametrize(
    ("topology", "expected"),
    [
        *((spec(name), getattr(topologies, name)()) for name in GRAPHS),
        ("One-Peer", topologies.OnePeer()),
        ([[[1, 0], [0, 1]], HALVES], topologies.Matrices([[[1, 0], [0, 1]], HALVES])),
        (spec("Matrices", matrices=[HALVES]), topologies.Matrices([HALVES])),
    ],
    ids=[*GRAPHS, "a name", "two matrices", "Matrices"],
)
def test_a_topology_survives_flags_and_then_yaml(parser, topology, expected):
    parsed = parser.parse_args(as_flags("trainer.strategy", spec("DecentralizedSGD", topology=topology)))
    built = parser.instantiate_classes(parser.parse_string(parser.dump(parsed))).trainer.strategy.topology
    assert type(built) is type(expected)
    assert torch.equal(built.matrix(2, exchange=1), expected.matrix(2, exchange=1))


@pytest.mark.filterwarnings("ignore:.*workers=")
def test_a_registry_name_is_a_strategy_on_the_command_line():
    strategy = fit("--trainer.strategy=dopt_one_peer", *SHORT).trainer.strategy
    assert (type(strategy), type(strategy.topology)) == (dopt.DecentralizedSGD, topologies.OnePeer)


@pytest.mark.parametrize("name", ["LocalSGD", "lightning_dopt.LocalSGD"])
def test_a_class_name_alone_is_a_strategy_in_any_command_line(parser, name):
    parsed = parser.instantiate_classes(parser.parse_args(["--trainer.strategy", name])).trainer
    assert type(pl.Trainer(strategy=parsed.strategy, accelerator="cpu").strategy) is dopt.LocalSGD


def test_switching_the_strategy_over_a_config_keeps_its_workers_or_says_that_it_does_not():
    strategy = fit("gossip", "--trainer.strategy", "LocalSGD", "--trainer.strategy.period=2", *SHORT).trainer.strategy
    assert (type(strategy), strategy.workers, strategy.period) == (dopt.LocalSGD, 16, 2)
    with pytest.warns(UserWarning, match="does not keep the config's `workers`"):
        fit("gossip", "--trainer.strategy=dopt_allreduce", *SHORT, "--trainer.default_root_dir=other")


def test_a_config_in_utf8_loads_under_an_ascii_locale():
    Path("typed.yaml").write_text(TYPED, encoding="utf-8")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, EXAMPLES / "cli.py", "fit", "--config=typed.yaml", "--print_config"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "topology: one_peer" in done.stdout, done.stderr
    assert "args parameter" not in done.stderr


TYPED = """# Läuft über Nacht
trainer:
  strategy:
    class_path: DecentralizedSGD
    init_args: {workers: 4, topology: one_peer, compression: bf16, partition: iid}
model:
  network: deep_mlp
  optimizer: {class_path: SGD, init_args: {lr: 0.001}}
"""


def test_configs_as_people_save_them_give_the_same_run():
    respelt = TYPED.replace("one_peer", "One-Peer").replace("bf16", "BF16").replace("iid", "IID")
    respelt = respelt.replace("0.001", "1e-3").replace("deep_mlp", "Deep_MLP")
    saved = [TYPED.encode(), respelt.replace("\n", "\r\n").encode("utf-8-sig")]
    results = []
    for index, content in enumerate(saved):
        Path("saved.yaml").write_bytes(content)
        results.append(weights(fit("--config=saved.yaml", *SHORT, f"--trainer.default_root_dir={index}")))
    assert all(torch.equal(results[0], result) for result in results[1:])


@pytest.mark.parametrize(
    ("typo", "cause"),
    [("topology: rnig", "Did you mean 'ring'"), ("num_workers: 4", "num_workers"), ("period: 0", "period")],
)
def test_a_slip_in_a_config_is_named(capsys, typo, cause):
    Path("slip.yaml").write_text(TYPED.replace("topology: one_peer", typo))
    with pytest.raises((SystemExit, ValueError, TypeError)) as refusal:
        fit("--config=slip.yaml", *SHORT)
    assert cause in f"{refusal.value} {capsys.readouterr().err}"
