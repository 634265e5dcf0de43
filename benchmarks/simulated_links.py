"""The bytes and seconds that one process simulates, beside those of real hosts on shaped links."""

import argparse
import itertools
import statistics
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import lightning.pytorch as pl
from matplotlib.figure import Figure

from benchmarks import contenders, report, slow_links
from benchmarks.hosts import hosts, missing_requirement
from benchmarks.jobs import Clock, Job, Lap, row_of
from benchmarks.report import Row
from benchmarks.workloads import Emulated, Samples, Workload
from lightning_dopt import TrafficMonitor

HOSTS = 4
METHODS = ["AllReduceSGD", "one_peer", "one_peer, no overlap", "ring, bf16", "LocalSGD", "LocalSGD, no delay"]


class Case(NamedTuple):
    """With ``has_slow_host``, the first host has half the rate and half the speed."""

    mbit: float
    round_trip_ms: float = 0
    has_slow_host: bool = False

    def rates(self) -> list[float]:
        return [self.mbit / (1 + (self.has_slow_host and host == 0)) for host in range(HOSTS)]

    def sleeps(self, seconds: float) -> list[float]:
        return [seconds * (1 + (self.has_slow_host and host == 0)) for host in range(HOSTS)]

    def __str__(self) -> str:
        return f"{self.mbit:g} Mbit/s, {self.round_trip_ms:g} ms" + ", a slow host" * self.has_slow_host


def simulate(method: str, case: Case, step_seconds: list[float]) -> tuple[float, float]:
    """A worker's bytes and milliseconds in a step, over the second sixteen."""
    arguments = dict(slow_links.METHODS[method].train.keywords)
    workload = Workload(partial(Emulated, itertools.repeat(0.0)), Samples.random([Emulated.WIDTH], 10_000))
    monitor = TrafficMonitor(mbit=case.rates(), latency=case.round_trip_ms / 2e3, step_seconds=step_seconds)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    strategy = arguments.pop("strategy")(workers=HOSTS, **arguments)
    trainer = pl.Trainer(
        strategy=strategy, accelerator="cpu", max_steps=32, log_every_n_steps=16, callbacks=[monitor], **quiet
    )
    trainer.fit(contenders.Classifier(workload), workload.loader())
    sent, seconds = (
        (monitor.history[1][name] - monitor.history[0][name]) / 16
        for name in ("dopt/bytes_per_worker", "dopt/simulated_seconds")
    )
    return sent, 1e3 * seconds


def train(method: slow_links.Method, sleeps: list[float], clock: Clock) -> None:
    slow_links.train(method, sleeps[clock.rank], False, clock)


def on_links(case: Case, options: argparse.Namespace) -> Iterator[Row]:
    names = [slow_links.NO_TRAFFIC, *options.methods]
    laps: dict[str, list[Lap]] = {name: [] for name in names}
    with hosts(HOSTS, case.rates(), delay_ms=case.round_trip_ms / 4) as made:
        for _, name in itertools.product(range(options.repeats), names):
            method = slow_links.METHODS[name]
            contender = partial(train, method, case.sleeps(options.compute_ms / 1e3))
            with Job(contender, options.accelerator, method.steps, method.warm_up, HOSTS, made, pause=False) as job:
                laps[name].append(job.lap())
    return (row_of(str(case), name, slow_links.METHODS[name].steps, laps[name]) for name in names)


def measure(options: argparse.Namespace) -> Iterator[Row]:
    cases = [Case(*each) for each in itertools.product(options.mbit, options.round_trip_ms)]
    cases += [cases[0]._replace(has_slow_host=True)] * options.slow_host
    if reason := missing_requirement(delays=any(options.round_trip_ms)):
        sys.exit(f"Can't make hosts: {reason}.")
    measured = [(case, *on_links(case, options)) for case in cases]
    for case, alone, *rows in measured:
        sleeps = case.sleeps(options.compute_ms / 1e3)
        overhead = max(0, statistics.median(alone["ms"]) / 1e3 - max(sleeps))
        for row in rows:
            yield row | {"simulated": simulate(row["method"], case, [each + overhead for each in sleeps])}


def present(rows: list[Row]) -> tuple[str, Figure]:
    lines, (figure, [panel]) = [], report.panels(1, 1, 5, 4)
    for row in rows:
        (sent, ms), real_sent, real_ms = row["simulated"], statistics.mean(row["bytes"]), statistics.median(row["ms"])
        figures = f"{real_sent / 1e6:.2f}", f"{sent / real_sent:.2f}", report.spread(row["ms"]), f"{ms / real_ms:.2f}"
        lines.append([row["method"], row["case"], *figures])
        panel.scatter(real_ms, ms, color=report.OURS)
    panel.axline((0, 0), slope=1, color="black", linestyle=":")
    panel.set(xlabel="ms per step on the links", ylabel="ms per step, simulated")
    header = ["Method", "Links", "MB per step", "Simulated, × that", "ms per step", "Simulated, × that"]
    return report.table(header, lines), figure


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=3)
    parser.add_argument("--mbit", type=report.positive, nargs="+", default=[50], help="link speeds")
    parser.add_argument("--round-trip-ms", type=float, nargs="+", default=[20, 0, 100], help="between two hosts")
    parser.add_argument(
        "--slow-host", action=argparse.BooleanOptionalAction, default=True, help="repeat the first case with one"
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=METHODS,
        default=["AllReduceSGD", "one_peer", "LocalSGD"],
        help="what to measure",
    )
    parser.add_argument("--compute-ms", type=report.positive, default=200, help="the sleep in a step")
    return report.run("simulated_links", parser.parse_args(argv), measure, present)


if __name__ == "__main__":
    main()
