"""RandomSearch: its step beside the forward passes in it, its memory beside inference, and its traffic."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks import contenders, report
from benchmarks.hosts import hosts, missing_requirement
from benchmarks.jobs import Clock, Job, take_turns
from benchmarks.report import Row
from benchmarks.workloads import Samples, Workload, linear, mlp, narrow_lenet
from lightning_dopt import RandomSearch

DIRECTIONS = 8
search = partial(contenders.lightning, strategy=RandomSearch)


class LanguageModel(nn.Module):
    """With its defaults, the architecture of distilgpt2. Memory and traffic don't depend on the weights' values."""

    def __init__(self, layers: int, width: int) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.model = GPT2LMHeadModel(GPT2Config(n_layer=layers, n_embd=width, use_cache=False))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, logits_to_keep=1).logits[:, 0]


@torch.no_grad()
def forward_passes(workload: Workload, clock: Clock, passes: int = 1) -> None:
    model = workload.model().to(clock.device)
    for inputs, labels in workload.batches(clock.device):
        for _ in range(passes):
            cross_entropy(model(inputs), labels)
        clock.tick()


def memory_rows(workload: Workload, options: argparse.Namespace) -> Iterator[Row]:
    with torch.device("meta"):
        sizes = [parameter.nbytes / 1e6 for parameter in workload.model().parameters()]
    loops = {
        "Inference": (forward_passes, 0.0),
        "RandomSearch, in place": (partial(search, in_place=True), max(sizes)),
        "RandomSearch": (search, 2 * sum(sizes)),
        "Backprop, plain SGD": (contenders.lightning, None),
    }
    for name, (loop, allowance) in loops.items():
        job = Job(partial(loop, workload), options.accelerator, steps=1, warmup=1)
        [row] = take_turns("memory", {name: job}, repeats=2)
        yield row | {"allowance_mb": allowance}


def traffic_rows(workloads: dict[str, Workload], options: argparse.Namespace) -> Iterator[Row]:
    if reason := missing_requirement():
        print(f"Skipping the traffic: {reason}.", file=sys.stderr)
        return
    with hosts(2) as made:
        for name, workload in workloads.items():
            job = Job(partial(search, workload), options.accelerator, steps=1, warmup=1, size=2, hosts=made)
            yield from take_turns("traffic", {f"RandomSearch, {name}": job}, repeats=3)


def measure(options: argparse.Namespace) -> Iterator[Row]:
    small = partial(Workload, data=Samples.random([1, 28, 28], 60_000), batch_size=64, rate=1e-4, momentum=0.0)
    loops = {
        f"{2 * DIRECTIONS} forward passes": partial(forward_passes, passes=2 * DIRECTIONS),
        "RandomSearch": partial(search, directions=DIRECTIONS),
        "RandomSearch, vectorized": partial(search, directions=DIRECTIONS, vectorize=True),
    }
    for case, title, network, steps in (("linear", "Linear", linear, 40), ("step", "Convolutional", narrow_lenet, 3)):
        if case in options.cases:
            jobs = {
                name: Job(partial(loop, small(network)), options.accelerator, options.steps or steps, warmup=4)
                for name, loop in loops.items()
            }
            yield from take_turns(f"{title}, {DIRECTIONS} directions", jobs, options.repeats, options.cpu_time)
    workloads = {"MLP": small(mlp)}
    if {"memory", "traffic"} & set(options.cases) and report.installed("transformers", "transformers"):
        from transformers import GPT2LMHeadModel  # noqa: F401 - loaded before the forks, or it counts as their memory

        tokens = torch.randint(50_000, (256, 33), generator=torch.Generator().manual_seed(0))
        network = partial(LanguageModel, options.layers, options.width)
        workloads["GPT-2"] = Workload(network, Samples(tokens[:, :-1], tokens[:, -1]), 4, rate=1e-7, momentum=0.0)
        if "memory" in options.cases:
            yield from memory_rows(workloads["GPT-2"], options)
    if "traffic" in options.cases:
        yield from traffic_rows(workloads, options)


def present(rows: list[Row]) -> tuple[str, Figure]:
    cases, parts = report.grouped(rows), []
    figure, axes = report.panels(len(cases), 3, 4.6, 2.4)
    for panel, (case, group) in zip(axes, cases.items(), strict=True):
        if case == "memory":
            lines = []
            for row in group:
                bound = group[0]["growth_mb"] + row["allowance_mb"] if row["allowance_mb"] else None
                beside = [report.number(bound), f"{row['growth_mb'] / bound:.2f}"] if bound else ["", ""]
                lines.append([row["method"], report.number(row["growth_mb"]), *beside])
            parts.append(report.table(["GPT-2", "Added MB", "Inference + allowance, MB", "× that"], lines))
            report.bars(panel, {row["method"]: [row["growth_mb"]] for row in group}, "GPT-2", "MB added at the peak")
        elif case == "traffic":
            sent = {row["method"]: row["bytes"] for row in group}
            lines = [[method, report.spread(values)] for method, values in sent.items()]
            parts.append(report.table(["2 hosts", "Bytes per step on a host's link"], lines))
            report.bars(panel, sent, "2 hosts", "bytes per step")
        else:
            parts.append(report.compare(group)[0])
            report.bars(panel, {row["method"]: row["ms"] for row in group}, case, "ms per step")
    return "\n\n".join(parts), figure


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=21, cases=["linear", "step", "memory", "traffic"])
    parser.add_argument("--layers", type=report.positive, default=6, help="of the GPT-2")
    parser.add_argument("--width", type=report.positive, default=768, help="of the GPT-2, a multiple of 12")
    return report.run("random_search", parser.parse_args(argv), measure, present)


if __name__ == "__main__":
    main()
