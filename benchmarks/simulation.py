"""Many gossip workers in one process, beside the same steps in bare PyTorch and beside the usual research loop."""

import argparse
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import nn

from benchmarks import contenders, report, workloads
from benchmarks.jobs import Clock, Job, take_turns
from benchmarks.report import Row
from benchmarks.workloads import Samples, Workload
from lightning_dopt import DecentralizedSGD


class Model(NamedTuple):
    title: str
    network: Callable[[], nn.Module]
    shape: tuple[int, ...]
    steps: int
    workers: int = 16


MODELS = {
    "small": Model("64-64-10", workloads.small_mlp, (64,), 32),
    "small100": Model("64-64-10", workloads.small_mlp, (64,), 8, 100),
    "mlp": Model("MLP", workloads.mlp, (1, 28, 28), 32),
    "lenet": Model("LeNet", workloads.lenet, (1, 28, 28), 3),
    "resnet18": Model("ResNet-18", workloads.resnet18, (3, 32, 32), 1),
}
SPARSE_GRAPHS, WARMUP = ("ring", "one_peer"), 4


def bare_steps(workload: Workload, workers: int, clock: Clock) -> None:
    """As many steps on one model, with nothing to switch or mix."""
    model = workload.model().to(clock.device)
    optimizer, batches = workload.optimizer(model.parameters()), workload.batches(clock.device)
    while True:
        for batch in itertools.islice(batches, workers):
            contenders.step(model, optimizer, batch)
        clock.tick()


def bare_steps_by_index(workload: Workload, workers: int, clock: Clock) -> None:
    bare_steps(replace(workload, as_tensors=False), workers, clock)


def research_loop(workload: Workload, workers: int, clock: Clock) -> None:
    """A model and an optimizer for each worker, and a ring that is mixed tensor by tensor."""
    models = [workload.model().to(clock.device) for _ in range(workers)]
    optimizers = [workload.optimizer(model.parameters()) for model in models]
    states = [[value for value in model.state_dict().values() if value.is_floating_point()] for model in models]
    batches = workload.batches(clock.device)
    while True:
        for model, optimizer in zip(models, optimizers, strict=True):
            contenders.step(model, optimizer, next(batches))
        for values in zip(*states, strict=True):
            mixed = [(values[k - 1] + values[k] + values[(k + 1) % workers]) / 3 for k in range(workers)]
            torch._foreach_copy_(values, mixed)
        clock.tick()


def gossip(workload: Workload, workers: int, clock: Clock, topology: str = "ring", vectorize: bool = False) -> None:
    contenders.lightning(workload, clock, DecentralizedSGD, topology=topology, workers=workers, vectorize=vectorize)


def job_of(loop: Callable[..., None], model: Model, workers: int, steps: int, options: argparse.Namespace) -> Job:
    samples = Samples.random(model.shape, 32 * workers * steps)
    workload = Workload(model.network, samples, as_tensors=True)
    return Job(partial(loop, workload, workers), options.accelerator, steps, WARMUP)


def measure(options: argparse.Namespace) -> Iterator[Row]:
    fewest = min(options.workers)
    loops = {
        "Bare steps": bare_steps,
        "Bare steps, batches by one index": bare_steps_by_index,
        "Research loop": research_loop,
        "ring": gossip,
    }
    loops["ring, vectorized"] = partial(gossip, vectorize=True)
    for model in [MODELS[case] for case in options.cases if case in MODELS]:
        count = model.workers * fewest // 16
        jobs = {name: job_of(loop, model, count, options.steps or model.steps, options) for name, loop in loops.items()}
        yield from take_turns(f"{model.title}, {count} workers", jobs, options.repeats, options.cpu_time)
    for graph in SPARSE_GRAPHS if "scaling" in options.cases else ():
        model, loop = MODELS["mlp"], partial(gossip, topology=graph)
        jobs = {
            f"{graph}, {workers:,} workers": job_of(
                loop, model, workers, options.steps or max(1, model.steps * fewest // workers), options
            )
            for workers in sorted(options.workers)
        }
        rows = take_turns(f"MLP, more workers on {graph}", jobs, options.repeats, options.cpu_time)
        yield from (row | {"scaling": True} for row in rows)


def present(rows: list[Row]) -> tuple[str, Figure]:
    text, figure = report.compare(rows)
    lines = [
        [
            f"{fewer['method']} → {more['method']}",
            report.spread(report.ratios(more, fewer)),
            report.number(more["growth_mb"] / fewer["growth_mb"]) if fewer["growth_mb"] > 0 else "",
        ]
        for group in report.grouped(row for row in rows if "scaling" in row).values()
        for fewer, more in itertools.pairwise(group)
    ]
    return text + (
        "\n\n" + report.table(["More workers", "× the time", "× the memory"], lines) if lines else ""
    ), figure


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=7, cases=[*MODELS, "scaling"])
    parser.add_argument(
        "--workers", type=report.positive, nargs="+", default=[16, 160, 1600], help="only scaling goes past the first"
    )
    return report.run("simulation", parser.parse_args(argv), measure, present)


if __name__ == "__main__":
    main()
