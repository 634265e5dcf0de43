"""Every algorithm's test accuracy on Fashion-MNIST, beside its target. The exit status is 1 if one is missed."""

import argparse
import logging
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_dopt as dopt
from benchmarks import report
from benchmarks.workloads import Batch, Samples, fashion_mnist, mlp


class Figure(NamedTuple):
    """A score in points for each seed. Their mean has to reach ``target``."""

    name: str
    points: list[float]
    target: float | None = None

    @property
    def mean(self) -> float:
        return statistics.fmean(self.points)

    @property
    def missed(self) -> bool:
        return self.target is not None and not self.mean >= self.target

    def line(self) -> list[str]:
        target = "" if self.target is None else f"≥ {self.target:.1f}: {'MISSED' if self.missed else 'met'}"
        return [self.name, f"{self.mean:.1f}", ", ".join(f"{value:.1f}" for value in self.points), target]


class Learner(pl.LightningModule):
    def __init__(self, network: nn.Module, optimizer: Callable[..., Any], cosine: bool = False) -> None:
        super().__init__()
        self.network, self.make_optimizer, self.cosine = network, optimizer, cosine

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]).float(), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(self.parameters())
        if not self.cosine:
            return optimizer
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(self.trainer.estimated_stepping_batches))
        return [optimizer], [{"scheduler": decay, "interval": "step"}]

    @torch.no_grad()
    def score(self, samples: Samples) -> float:
        """Found without the library's monitors, so that it does not rest on them."""
        guesses = self.network(samples.inputs.to(next(self.parameters()).dtype)).argmax(1)
        return 100 * (guesses == samples.labels).float().mean().item()


@dataclass
class Bench:
    train: Samples
    test: Samples
    seeds: list[int]
    scale: float

    def scaled(self, count: int) -> int:
        return max(1, round(self.scale * count))

    def each_seed(self, run: Callable[[], Any]) -> list[Any]:
        results = []
        for seed in self.seeds:
            pl.seed_everything(seed, verbose=False)
            results.append(run())
        return results


def fit(model: Learner, samples: Samples, batch_size: int, strategy: Any, devices: int = 1, **options: Any) -> Learner:
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=devices, **quiet, **options)
    trainer.fit(model, DataLoader(samples, batch_size, shuffle=True, collate_fn=tuple))
    return model


def three_epochs(bench: Bench, kind: type, workers: int, devices: int = 1, **arguments: Any) -> list[float]:
    def run() -> float:
        model = Learner(mlp(), partial(torch.optim.SGD, lr=0.05 if workers == 16 else 0.02, momentum=0.9), cosine=True)
        strategy = kind(workers=workers, start_method="fork", **{"partition": "iid"} | arguments)
        return fit(model, bench.train, 32, strategy, devices, max_epochs=3).score(bench.test)

    return bench.each_seed(run)


def gossip(bench: Bench) -> Iterator[Figure]:
    run = partial(three_epochs, bench, dopt.DecentralizedSGD, 16)
    yield Figure("AllReduceSGD", three_epochs(bench, dopt.AllReduceSGD, 16))
    yield Figure("ring", run(topology="ring"), 85)
    yield Figure("ring, on two processes", run(topology="ring", devices=2), 85)
    yield Figure("one_peer", run(topology="one_peer"))
    yield Figure("one_peer in bf16", run(topology="one_peer", compression="bf16"))


def rounds(bench: Bench) -> Iterator[Figure]:
    yield (baseline := Figure("AllReduceSGD", three_epochs(bench, dopt.AllReduceSGD, 4)))
    for kind, arguments in [
        (dopt.LocalSGD, {"period": 8}),
        (dopt.LocalSGD, {"period": 8, "delay": 4}),
        (dopt.DiLoCo, {"period": 50}),
        (dopt.DiLoCo, {"period": 50, "delay": 5}),
        (dopt.ElasticAveraging, {}),
        (dopt.Parle, {}),
    ]:
        name = ", ".join([kind.__name__, *(f"{key} {value}" for key, value in arguments.items())])
        yield Figure(name, three_epochs(bench, kind, 4, **arguments), baseline.mean - 1.3)


def compressed(bench: Bench) -> Iterator[Figure]:
    """Each target is half a point below what a plain loop from the equations reaches."""
    gossip, top = partial(three_epochs, bench, dopt.DecentralizedSGD, 16, topology="one_peer"), dopt.TopK(1 / 32)
    choco, local, diloco = (
        partial(three_epochs, bench, kind, workers)
        for kind, workers in ((dopt.ChocoSGD, 16), (dopt.LocalSGD, 4), (dopt.DiLoCo, 4))
    )
    yield Figure("one_peer, int8", gossip(compression="int8"), 85.1)
    yield Figure("one_peer, int4", gossip(compression="int4"), 85.0)
    yield Figure("ChocoSGD, TopK(1/32), γ = 0.2", choco(compression=top, gamma=0.2), 84.2)
    yield Figure("ChocoSGD, int4, γ = 1", choco(compression="int4", gamma=1), 85.0)
    yield Figure("LocalSGD, period 8, int4", local(period=8, compression="int4"), 86.1)
    yield Figure("LocalSGD, period 8, TopK(1/32)", local(period=8, compression=top), 86.0)
    yield Figure("LocalSGD, period 50, TopK(1/32)", local(period=50, compression=top), 85.1)
    yield Figure("DiLoCo, period 50, int4", diloco(period=50, compression="int4"), 85.6)
    yield Figure("DiLoCo, period 50, two fragments", diloco(period=50, fragments=2), 85.8)
    yield Figure("DiLoCo, period 50, TopK(1/32)", diloco(period=50, compression=top), 85.1)
    yield Figure("ChocoSGD, TopK(1/32), γ = 0.5, which is warned of", choco(compression=top, gamma=0.5))


class ScoreEachRound(pl.Callback):
    def __init__(self, samples: Samples) -> None:
        self.samples, self.points = samples, []

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        self.points.append(pl_module.score(self.samples))


def federated(bench: Bench) -> Iterator[Figure]:
    def run(partition: Any, last: int) -> float:
        model, scores = Learner(mlp(), partial(torch.optim.SGD, lr=0.05)), ScoreEachRound(bench.test)
        strategy = dopt.FedAvg(workers=100, workers_per_round=10, partition=partition)
        fit(model, bench.train, 32, strategy, max_epochs=bench.scaled(50), callbacks=[scores])
        return statistics.fmean(scores.points[-last:])

    yield Figure("iid, the last round", bench.each_seed(partial(run, "iid", 1)), 83.5)
    yield Figure("Dirichlet 0.3, the last five rounds", bench.each_seed(partial(run, dopt.Dirichlet(0.3), 5)), 78)


def skewed(bench: Bench) -> Iterator[Figure]:
    skew = dopt.Dirichlet(0.1, min_size=32)
    for kind in (dopt.DecentralizedSGD, dopt.QuasiGlobalSGD, dopt.GradientTracking):
        yield Figure(kind.__name__, three_epochs(bench, kind, 16, partition=skew))


class Reversing(dopt.ExchangeCallback):
    """Clients 0 to 9 send −10 times their update."""

    def on_before_exchange(self, trainer: pl.Trainer, pl_module: Any, exchange: Any) -> None:
        server = trainer.strategy.world.clients.server.weights.named
        for tensors in (tensors for client, tensors in exchange.items() if client < 10):
            tensors.update({name: server[name] - 10 * (value - server[name]) for name, value in tensors.items()})


def clients(bench: Bench) -> Iterator[Figure]:
    """The mean of the last five rounds, with ten local steps."""

    def run(kind: type, *callbacks: pl.Callback, **arguments: Any) -> float:
        model, scores = Learner(mlp(), partial(torch.optim.SGD, lr=0.05)), ScoreEachRound(bench.test)
        strategy = kind(workers=100, local_steps=bench.scaled(10), **arguments)
        try:
            fit(model, bench.train, 32, strategy, max_epochs=bench.scaled(50), callbacks=[scores, *callbacks])
        except RuntimeError as error:
            if "not finite" not in str(error):
                raise
            return 10.0  # a run that has diverged counts as guessing
        return statistics.fmean(scores.points[-5:])

    def figure(name: str, kind: type = dopt.FedAvg, *callbacks: pl.Callback, **arguments: Any) -> Figure:
        return Figure(name, bench.each_seed(partial(run, kind, *callbacks, **arguments)))

    ten = {"workers_per_round": 10}
    yield figure("iid", **ten)
    for kind in (dopt.FedAvg, dopt.Scaffold):
        yield figure(f"Dirichlet 0.1, {kind.__name__}", kind, partition=dopt.Dirichlet(0.1), **ten)
    for aggregator in (None, dopt.Median(), dopt.TrimmedMean(0.3), dopt.Krum(3)):
        yield figure(f"faulty, {aggregator or 'the mean'}", dopt.FedAvg, Reversing(), aggregator=aggregator, **ten)
    yield figure("private", dopt.PrivateFedAvg, sampling_rate=0.3, clip=0.3, noise_multiplier=1)


def sparse(bench: Bench) -> Iterator[Figure]:
    yield (baseline := Figure("LocalSGD, period 30", three_epochs(bench, dopt.LocalSGD, 4, period=30)))
    yield Figure("SparseLoCo", three_epochs(bench, dopt.SparseLoCo, 4), baseline.mean - 1)


def directed(bench: Bench) -> Iterator[Figure]:
    """A ring that runs one way, with edges from worker 0 to every fourth."""
    edges = [(k, (k + 1) % 16) for k in range(16)] + [(0, k) for k in (4, 8, 12)]
    yield (ring := Figure("ring", three_epochs(bench, dopt.DecentralizedSGD, 16)))
    graph = dopt.topologies.Graph(edges, directed=True)
    yield Figure("PushSumSGD", three_epochs(bench, dopt.PushSumSGD, 16, topology=graph), ring.mean - 1)


class StopAt(ScoreEachRound):
    def __init__(self, samples: Samples, target: float) -> None:
        super().__init__(samples)
        self.target = target

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        trainer.should_stop = self.points[-1] >= self.target


def stragglers(bench: Bench) -> Iterator[Figure]:
    """Simulated seconds to 80%, with steps of 0.05 to 0.5 s and links of 20 Mbit/s. Ten clients work at a time."""
    speeds = torch.logspace(0, 1, 100).tolist()

    def run(kind: type, **arguments: Any) -> float:
        model, scores = Learner(mlp(), partial(torch.optim.SGD, lr=0.05)), StopAt(bench.test, 80)
        traffic = dopt.TrafficMonitor(mbit=20, latency=0.02, step_seconds=[0.5 / speed for speed in speeds])
        strategy = kind(workers=100, local_steps=10, **arguments)
        fit(model, bench.train, 32, strategy, max_epochs=bench.scaled(200), callbacks=[scores, traffic])
        return traffic.history[-1]["dopt/simulated_seconds"] if scores.points[-1] >= 80 else float("inf")

    yield Figure("FedAvg, seconds", bench.each_seed(partial(run, dopt.FedAvg, workers_per_round=10)))
    buffered = partial(run, dopt.FedBuff, concurrency=10, buffer=5, speeds=speeds)
    yield Figure("FedBuff, seconds", bench.each_seed(buffered))


def search(bench: Bench) -> Iterator[Figure]:
    def run(strategy: Callable[[], Any], precision: str = "32-true") -> float:
        model = Learner(nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), partial(torch.optim.Adam, lr=0.002))
        fit(model, bench.train, 64, strategy(), max_steps=bench.scaled(1200), precision=precision)
        return model.score(bench.test)

    searcher = partial(dopt.RandomSearch, directions=8)
    yield Figure("backprop", bench.each_seed(partial(run, lambda: "auto")))
    yield Figure("fp32, σ = 0.001", bench.each_seed(partial(run, searcher)), 72)
    yield Figure("bf16, σ = 0.01", bench.each_seed(partial(run, partial(searcher, sigma=0.01), "bf16-true")), 72)


def permuted_task(bench: Bench) -> tuple[Samples, Samples]:
    """Training and test samples in [0, 1], with one random order of the pixels."""
    order, chosen = torch.randperm(784), torch.randperm(len(bench.train))[: bench.scaled(10_000)]
    train, test = (
        Samples(part.inputs[rows].flatten(1)[:, order] * 0.353 + 0.286, part.labels[rows])
        for part, rows in ((bench.train, chosen), (bench.test, slice(None)))
    )
    return train, test


def continual_learner() -> Learner:
    network = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10))
    for layer in network[::2]:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    return Learner(network, partial(torch.optim.SGD, lr=0.03))


def continual(bench: Bench) -> Iterator[Figure]:
    def run(kind: type | None) -> tuple[float, float]:
        tasks = [permuted_task(bench) for _ in range(5)]
        model, memory = continual_learner(), dopt.EpisodicMemory(256, batch_size=256)
        fresh = [
            fit(model, train, 10, kind(memory=memory) if kind else "auto", max_epochs=1).score(test)
            for train, test in tasks
        ]
        final = [model.score(test) for _, test in tasks]
        return statistics.fmean(final), statistics.fmean(final[:-1]) - statistics.fmean(fresh[:-1])

    for name, kind in {"plain": None, "A-GEM": dopt.AGEM, "GEM": dopt.GEM}.items():
        acc, bwt = map(list, zip(*bench.each_seed(partial(run, kind)), strict=True))
        if kind is None:
            plain = statistics.fmean(acc)
        yield Figure(f"{name}, ACC", acc, max(76, plain + 4) if kind else None)
        yield Figure(f"{name}, BWT", bwt, -3 if kind else None)


def split(bench: Bench) -> Iterator[Figure]:
    """Five tasks of two classes each, with one head. The score is the accuracy on all ten classes at the end."""
    test = Samples(bench.test.inputs.flatten(1) * 0.353 + 0.286, bench.test.labels)

    def run(kind: type | None) -> float:
        model, memory = continual_learner(), dopt.EpisodicMemory(32, batch_size=32, total=500)
        for task in range(5):
            rows = (bench.train.labels // 2 == task).nonzero().squeeze(1)
            rows = rows[torch.randperm(len(rows))[: bench.scaled(2000)]]
            samples = Samples(bench.train.inputs[rows].flatten(1) * 0.353 + 0.286, bench.train.labels[rows])
            fit(model, samples, 10, kind(memory=memory) if kind else "auto", max_epochs=1)
        return model.score(test)

    for name, kind in {"plain": None, "A-GEM": dopt.AGEM, "ExperienceReplay": dopt.ExperienceReplay}.items():
        yield Figure(name, bench.each_seed(partial(run, kind)))


CASES = {
    case.__name__: case
    for case in (
        gossip,
        rounds,
        compressed,
        sparse,
        directed,
        skewed,
        federated,
        clients,
        stragglers,
        search,
        continual,
        split,
    )
}


def read_options(parser: argparse.ArgumentParser, argv: list[str] | None) -> tuple[argparse.Namespace, Bench]:
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the .gz files")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="a run for each")
    parser.add_argument("--scale", type=float, default=1.0, help="share of the data and the steps, for a quick try")
    options = parser.parse_args(argv)
    if not 0.005 <= options.scale <= 1:
        parser.error("--scale must be from 0.005 to 1")
    try:
        train, test = (fashion_mnist(options.data, part) for part in ("train", "t10k"))
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. Install Debian's dataset-fashion-mnist, or give --data.")
    train.length = round(options.scale * len(train))
    return options, Bench(train, test, options.seeds, options.scale)


def hush() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", pl.utilities.warnings.PossibleUserWarning)


def main(argv: list[str] | None = None) -> dict[str, list[Figure]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="what to measure")
    (options, bench), results = read_options(parser, argv), {}
    for case in options.cases:
        results[case] = list(CASES[case](bench))
        lines = [figure.line() for figure in results[case]]
        print(report.table([case, "Mean, %", "Each seed", "Target"], lines), end="\n\n", flush=True)
    return results


if __name__ == "__main__":
    hush()
    sys.exit(any(figure.missed for figures in main().values() for figure in figures))
