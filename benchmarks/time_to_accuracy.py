"""Seconds and bytes until a small CNN reaches a test accuracy on Fashion-MNIST, on two hosts with a slow link."""

import argparse
import contextlib
import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks import contenders, report
from benchmarks.hosts import hosts, missing_requirement
from benchmarks.jobs import Clock, Job
from benchmarks.report import Row
from benchmarks.workloads import Samples, Workload, fashion_mnist, small_cnn
from lightning_dopt import DecentralizedSGD, LocalSGD

LAP = 32
"""Steps between scores. A lap ends one step before a period does, so that no delayed exchange gains from the pause."""
RATES, TUNING_SEED = (0.025, 0.05, 0.1), 100
RATE = 0.05
"""By ``--tune``, no method needs fewer steps at another of ``RATES``."""

local_sgd = partial(contenders.lightning, strategy=LocalSGD, compression="bf16")
one_peer = partial(contenders.lightning, strategy=DecentralizedSGD, topology="one_peer", compression="bf16")
METHODS: dict[str, Callable[[Workload, Clock], None]] = {
    "DDP": contenders.ddp,
    "DDP, fp16 hook": partial(contenders.ddp, hook="fp16"),
    "DDP, PowerSGD": partial(contenders.ddp, hook="powersgd"),
    "Post-local SGD, period 16": partial(contenders.post_local_sgd, period=16),
    "Post-local SGD, period 32": partial(contenders.post_local_sgd, period=32),
    "Post-local SGD, period 64": partial(contenders.post_local_sgd, period=64),
    "Decent-DP": contenders.decent_dp,
    "one_peer, bf16": one_peer,
    "LocalSGD, period 16": partial(local_sgd, period=16, delay=8),
    "LocalSGD, period 32": partial(local_sgd, period=32, delay=8),
    "LocalSGD, int4, period 16": partial(local_sgd, period=16, delay=8, compression="int4"),
    "LocalSGD, int4, period 32": partial(local_sgd, period=32, delay=12, compression="int4"),
}


def accuracy(weights: np.ndarray, test: Samples) -> float:
    model = small_cnn()
    torch.nn.utils.vector_to_parameters(torch.from_numpy(weights), model.parameters())
    model.requires_grad_(False).to(memory_format=torch.channels_last)
    with ThreadPoolExecutor(2) as pool:  # the two hosts stand still meanwhile
        guesses = torch.cat(list(pool.map(model, test.inputs.split(100)))).argmax(1)
    return 100 * (guesses == test.labels).sum().item() / len(test)


def climb(job: Job, test: Samples, target: float, max_steps: int) -> Row:
    """Score the mean of the hosts' weights after every lap, with the clock stopped, until it reaches ``target``."""
    curve: Row = {"steps": [], "seconds": [], "megabytes": [], "accuracy": []}
    with job:
        # The first steps hold the start of the processes, so they count at the pace of the lap after them.
        share = 1 + job.warmup / LAP
        seconds = megabytes = 0.0
        for steps in range(job.warmup + LAP, max_steps + LAP, LAP):
            lap = job.lap()
            assert lap.weights is not None
            seconds, megabytes, share = seconds + share * lap.seconds, megabytes + share * lap.bytes_sent / 1e6, 1
            for values, value in zip(
                curve.values(), (steps, seconds, megabytes, accuracy(lap.weights, test)), strict=True
            ):
                values.append(value)
            if curve["accuracy"][-1] >= target:
                break
    return curve | {"reached": curve["accuracy"][-1] >= target, "target": target}


def measure(options: argparse.Namespace) -> Iterator[Row]:
    if not options.tune and (reason := missing_requirement()):
        sys.exit(f"Can't make hosts: {reason}.")
    if not (options.data / "train-images-idx3-ubyte.gz").exists():
        sys.exit(f"Fashion-MNIST's .gz files are not in {options.data}. Give their folder as --data.")
    train, test = fashion_mnist(options.data, "train"), fashion_mnist(options.data, "t10k")
    names = [name for name in options.methods if name != "Decent-DP" or report.installed("decent_dp", "decent-dp")]
    if options.tune:
        runs = [(name, rate, TUNING_SEED) for name, rate in itertools.product(names, RATES)]
    else:
        runs = [(name, RATE, seed) for seed, name in itertools.product(range(options.repeats), names)]
    with contextlib.nullcontext([]) if options.tune else hosts(2, options.mbit) as made:
        for name, rate, seed in runs:
            contender = partial(METHODS[name], Workload(small_cnn, train, 64, rate, seed=seed))
            job = Job(contender, options.accelerator, LAP, LAP - 1, 2, made, weights=True)
            curve = climb(job, test, options.target, options.max_steps)
            link = "loopback" if options.tune else f"{options.mbit} Mbit/s"
            label = f"{name}, rate {rate}" if options.tune else name
            yield {"case": f"2 hosts, {link}", "method": label, "rate": rate, "seed": seed} | curve


def at_target(runs: list[Row], key: str) -> list[float]:
    return [run[key][-1] if run["reached"] else math.inf for run in runs]


def present(rows: list[Row]) -> tuple[str, Figure]:
    methods, target, lines = report.grouped(rows, "method"), rows[0]["target"], []
    first = statistics.median(at_target(methods[rows[0]["method"]], "seconds"))
    figure, axes = report.panels(2, 2, 5.8, 4.4)
    for index, (method, runs) in enumerate(methods.items()):
        ratio = statistics.median(at_target(runs, "seconds")) / first
        seconds, steps, megabytes = (report.spread(at_target(runs, key)) for key in ("seconds", "steps", "megabytes"))
        lines.append([method, runs[0]["rate"], seconds, f"{ratio:.2f}", steps, megabytes])
        middle = sorted(runs, key=lambda run: (not run["reached"], run["seconds"][-1]))[len(runs) // 2]
        for panel, key in zip(axes, ("seconds", "megabytes"), strict=True):
            style = "-" if report.is_ours(method) else "--"
            panel.plot(
                middle[key], middle["accuracy"], style, color=f"C{index}", label=method, marker="o", markevery=[-1]
            )
    for panel, label in zip(axes, ("seconds", "MB sent by a host"), strict=True):
        panel.axhline(target, color="black", linestyle=":", linewidth=1)
        panel.set(xlabel=label, ylabel="test accuracy, %", ylim=(target - 10, target + 2))
    totals = [row["megabytes"][-1] for row in rows]
    if min(totals) > 0:  # loopback is not counted
        axes[1].set(xscale="log", xlim=(min(totals) / 10, 1.5 * max(totals)))
    axes[0].legend(fontsize="small", loc="lower right")
    figure.suptitle(f"Fashion-MNIST, {rows[0]['case']}: each method's median seed (solid: lightning_dopt)")
    header = ["Method", "Rate", f"Seconds to {target:g}%", "× the first", "Steps", "MB sent by a host"]
    return report.table(header, lines), figure


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=3)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the .gz files")
    parser.add_argument("--mbit", type=report.positive, default=100, help="link speed")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="what to measure")
    parser.add_argument("--target", type=float, default=87.0, help="test accuracy in percent")
    parser.add_argument("--max-steps", type=report.positive, default=1500, help="when to give up")
    parser.add_argument("--tune", action="store_true", help="count the steps at every rate, on loopback and a new seed")
    options = parser.parse_args(argv)
    return report.run("tuning" if options.tune else "time_to_accuracy", options, measure, present)


if __name__ == "__main__":
    main()
