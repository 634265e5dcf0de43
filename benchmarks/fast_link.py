"""What the library costs where the link is no limit: one worker beside a plain Trainer, and loopback beside DDP."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial

from lightning.pytorch.strategies import DDPStrategy

from benchmarks import contenders, report
from benchmarks.jobs import Job, take_turns
from benchmarks.report import Row
from benchmarks.workloads import Samples, Workload, lenet, mlp
from lightning_dopt import AllReduceSGD, DecentralizedSGD, LocalSGD

OURS = {
    "AllReduceSGD": partial(contenders.lightning, strategy=AllReduceSGD),
    "one_peer": partial(contenders.lightning, strategy=DecentralizedSGD, topology="one_peer"),
    "LocalSGD": partial(contenders.lightning, strategy=LocalSGD, period=8),
}
DDP = {
    "DDP": partial(contenders.lightning, strategy=DDPStrategy, gradient_as_bucket_view=True),
    "DDP, bare loop": contenders.ddp,
}
MODELS = {"LeNet": (lenet, 8), "MLP": (mlp, 40)}


def measure(options: argparse.Namespace) -> Iterator[Row]:
    cases = {
        "one-worker": ("one worker", 1, {"Plain Trainer": contenders.lightning} | OURS),
        "loopback": (f"{options.processes} processes", options.processes, DDP | OURS),
    }
    for title, size, loops in (cases[case] for case in options.cases):
        for model, (network, steps) in MODELS.items():
            workload = Workload(network, Samples.random([1, 28, 28], 200_000))
            jobs = {
                name: Job(partial(loop, workload), options.accelerator, options.steps or steps, size=size)
                for name, loop in loops.items()
            }
            yield from take_turns(f"{model}, {title}", jobs, options.repeats, options.cpu_time)


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=51, cases=["one-worker", "loopback"])
    parser.add_argument("--processes", type=report.positive, default=2, help="on loopback")
    return report.run("fast_link", parser.parse_args(argv), measure, report.compare)


if __name__ == "__main__":
    main()
