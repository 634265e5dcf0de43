"""The bytes and seconds that one process simulates, beside those of real hosts on shaped links."""

import argparse
import itertools
import statistics
import sys
from collections.abc import Iterator, Sequence
from functools import partial

import lightning.pytorch as pl
from matplotlib.figure import Figure

from benchmarks import contenders, report, slow_links
from benchmarks.hosts import missing_requirement
from benchmarks.report import Row
from benchmarks.workloads import Emulated, Samples, Workload
from lightning_dopt import TrafficMonitor

HOSTS = 4
METHODS = ["AllReduceSGD", "one_peer", "one_peer, no overlap", "ring, bf16", "LocalSGD", "LocalSGD, no delay"]


def simulate(method: str, mbit: float, step_seconds: float) -> tuple[float, float]:
    """A worker's bytes and milliseconds in a step, over the second eight."""
    arguments = dict(slow_links.METHODS[method].train.keywords)
    workload = Workload(partial(Emulated, itertools.repeat(0.0)), Samples.random([Emulated.WIDTH], 10_000))
    monitor = TrafficMonitor(mbit=mbit, step_seconds=step_seconds)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    strategy = arguments.pop("strategy")(workers=HOSTS, **arguments)
    trainer = pl.Trainer(
        strategy=strategy, accelerator="cpu", max_steps=16, log_every_n_steps=8, callbacks=[monitor], **quiet
    )
    trainer.fit(contenders.Classifier(workload), workload.loader())
    sent, seconds = (
        (monitor.history[1][name] - monitor.history[0][name]) / 8
        for name in ("dopt/bytes_per_worker", "dopt/simulated_seconds")
    )
    return sent, 1e3 * seconds


def measure(options: argparse.Namespace) -> Iterator[Row]:
    if reason := missing_requirement():
        sys.exit(f"Can't make hosts: {reason}.")
    fixed = {"hosts": [HOSTS], "stragglers": False, "burst": None, "queue_ms": 400}
    rows = list(slow_links.measure(argparse.Namespace(**vars(options), **fixed)))
    compute = {row["mbit"]: statistics.median(row["ms"]) for row in rows if row["method"] == slow_links.NO_TRAFFIC}
    for row in (row for row in rows if row["method"] != slow_links.NO_TRAFFIC):
        yield row | {"simulated": simulate(row["method"], row["mbit"], compute[row["mbit"]] / 1e3)}


def present(rows: list[Row]) -> tuple[str, Figure]:
    lines, (figure, [panel]) = [], report.panels(1, 1, 5, 4)
    for row in rows:
        (sent, ms), real_sent, real_ms = row["simulated"], statistics.mean(row["bytes"]), statistics.median(row["ms"])
        figures = f"{real_sent / 1e6:.2f}", f"{sent / real_sent:.2f}", report.spread(row["ms"]), f"{ms / real_ms:.2f}"
        lines.append([row["method"], row["mbit"], *figures])
        panel.scatter(real_ms, ms, color=report.OURS)
    panel.axline((0, 0), slope=1, color="black", linestyle=":")
    panel.set(xlabel="ms per step on the links", ylabel="ms per step, simulated")
    header = ["Method", "Mbit/s", "MB per step", "Simulated, × that", "ms per step", "Simulated, × that"]
    return report.table(header, lines), figure


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=3)
    parser.add_argument("--mbit", type=report.positive, nargs="+", default=[400, 100], help="link speeds")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="what to measure")
    parser.add_argument("--compute-ms", type=report.positive, default=200, help="the sleep in a step")
    return report.run("simulated_links", parser.parse_args(argv), measure, present)


if __name__ == "__main__":
    main()
