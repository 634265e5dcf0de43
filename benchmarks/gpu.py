"""How fast a study runs on one GPU: 16 workers of four models, a federated round beside pfl, and GPT-2 under DiLoCo."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from matplotlib.figure import Figure

from benchmarks import contenders, federated, report, simulation, workloads
from benchmarks.jobs import Clock, Job, take_turns
from benchmarks.report import Row
from benchmarks.workloads import GPT, CharacterLSTM, Samples, Workload
from lightning_dopt import DiLoCo

LENGTH = 2**14
MODELS = {
    "lenet": ("LeNet", lambda: Workload(workloads.lenet, Samples.random([1, 28, 28], LENGTH))),
    "resnet18": ("ResNet-18", lambda: Workload(workloads.resnet18, Samples.random([3, 32, 32], LENGTH))),
    "gpt": ("Small GPT", lambda: Workload(partial(GPT, 256, 64, 128, 4), Samples.text(256, 64, LENGTH), 8)),
    "lstm": ("LSTM", lambda: Workload(partial(CharacterLSTM, 80), Samples.text(80, 80, LENGTH), 10)),
}
NOTE = "`vectorize=True` refuses `nn.LSTM`, which `vmap` lacks, so that model has no such row."

Loops = dict[str, Callable[[Clock], None]]


def one_large_batch(workload: Workload, workers: int, clock: Clock) -> None:
    """The same samples on one model, which no simulation of several can beat."""
    large = replace(workload, batch_size=workers * workload.batch_size, as_tensors=False)
    simulation.bare_steps(large, 1, clock)


def many_workers(model: str, is_small: bool) -> tuple[str, Loops]:
    title, make = MODELS[model]
    workload, workers = replace(make(), as_tensors=True), 16
    if is_small:
        workload, workers = replace(workload, batch_size=2), 2
    loops = {
        "Research loop": simulation.research_loop,
        "Bare steps": simulation.bare_steps,
        "One large batch": one_large_batch,
        "ring": simulation.gossip,
    }
    if model != "lstm":
        loops["ring, vectorized"] = partial(simulation.gossip, vectorize=True)
    return f"{title}, {workers} workers", {name: partial(loop, workload, workers) for name, loop in loops.items()}


def federated_round(is_small: bool) -> tuple[str, Loops]:
    """pfl's own CIFAR-10 benchmark, on random data of that shape: a client has five batches of 10."""
    clients, cohort = (4, 2) if is_small else (1000, 50)
    workload = Workload(workloads.cifar_cnn, Samples.random([3, 32, 32], 50 * clients), 10, rate=0.1, momentum=0.0)
    loops = {"pfl": federated.with_pfl} if report.installed("pfl", "pfl") else {}
    loops["Bare loop"] = federated.bare_loop
    loops["FedAvg"] = federated.fedavg
    loops["FedAvg, vectorized"] = partial(federated.fedavg, vectorize=True)
    title = f"A round of {cohort} of {clients:,} clients"
    return title, {name: partial(loop, workload, clients, cohort=cohort) for name, loop in loops.items()}


def language_model(is_small: bool, period: int) -> tuple[str, Loops]:
    """A lap has one round."""
    words, context, *size = (256, 16, 64, 1) if is_small else (50_257, 1024)
    data = Samples.text(words, context, LENGTH)
    workload = Workload(partial(GPT, words, context, *size), data, batch_size=4, rate=1e-4, adamw=True)
    stock = partial(contenders.lightning, workload, precision="bf16-mixed")
    return "GPT-2 in bf16", {"Stock Lightning": stock, "DiLoCo": partial(stock, strategy=DiLoCo, period=period)}


def measure(options: argparse.Namespace) -> Iterator[Row]:
    for case in options.cases:
        steps = options.steps or {"federated": 2, "gpt2": 50}.get(case, 16)
        if case == "federated":
            title, loops = federated_round(options.small)
        elif case == "gpt2":
            title, loops = language_model(options.small, steps)
        else:
            title, loops = many_workers(case, options.small)
        warmup = 1 if options.small else 4
        jobs = {name: Job(loop, options.accelerator, steps, warmup) for name, loop in loops.items()}
        yield from take_turns(title, jobs, options.repeats, options.cpu_time)


def present(rows: list[Row]) -> tuple[str, Figure]:
    text, figure = report.compare(rows, "ms per step or round")
    return f"{text}\n\n{NOTE}", figure


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=5, cases=[*MODELS, "federated", "gpt2"])
    parser.add_argument("--small", action="store_true", help="few workers and samples, to try it on a CPU")
    parser.set_defaults(accelerator="gpu")
    return report.run("gpu", parser.parse_args(argv), measure, present)


if __name__ == "__main__":
    main()
