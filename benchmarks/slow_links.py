"""Step time on hosts with slow links. The compute is emulated: the model sleeps as if an accelerator worked."""

import argparse
import itertools
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks import contenders, report
from benchmarks.hosts import hosts, missing_requirement
from benchmarks.jobs import Clock, Job, Lap, row_of
from benchmarks.report import Row
from benchmarks.workloads import Emulated, Samples, Workload
from lightning_dopt import AllReduceSGD, ChocoSGD, DecentralizedSGD, LocalSGD, SparseLoCo, TopK

NO_TRAFFIC, STRAGGLERS = "No traffic", "stragglers"


class Method(NamedTuple):
    train: Callable[[Workload, Clock], None]
    steps: int
    """In a lap: few where every step waits for its own exchange, and else whole periods and cycles of the graph."""
    warm_up: int = 4
    """A delayed exchange must land in the lap that began it."""


gossip = partial(contenders.lightning, strategy=DecentralizedSGD)
rounds = partial(contenders.lightning, strategy=LocalSGD, period=8, delay=4)
METHODS = {
    NO_TRAFFIC: Method(contenders.alone, 6),
    "DDP": Method(contenders.ddp, 2),
    "DDP, small buckets": Method(partial(contenders.ddp, bucket_mb=0.5), 2),
    "DDP, fp16 hook": Method(partial(contenders.ddp, bucket_mb=0.5, hook="fp16"), 2),
    "DDP, PowerSGD": Method(partial(contenders.ddp, hook="powersgd"), 2),
    "Post-local SGD": Method(partial(contenders.post_local_sgd, period=8), 8),
    "Decent-DP": Method(contenders.decent_dp, 6),
    "AllReduceSGD": Method(partial(contenders.lightning, strategy=AllReduceSGD), 2),
    "one_peer": Method(partial(gossip, topology="one_peer"), 6),
    "one_peer, no overlap": Method(partial(gossip, topology="one_peer", overlap=False), 4),
    "one_peer, bf16": Method(partial(gossip, topology="one_peer", compression="bf16"), 6),
    "ring, bf16": Method(partial(gossip, topology="ring", compression="bf16"), 6),
    "one_peer, int8": Method(partial(gossip, topology="one_peer", compression="int8"), 6),
    "one_peer, int4": Method(partial(gossip, topology="one_peer", compression="int4"), 6),
    "ChocoSGD, TopK(1/32)": Method(partial(contenders.lightning, strategy=ChocoSGD), 6),
    "LocalSGD": Method(rounds, 8),
    "LocalSGD, no delay": Method(partial(rounds, delay=0), 8),
    "LocalSGD, bf16": Method(partial(rounds, compression="bf16"), 8),
    "LocalSGD, int4": Method(partial(rounds, compression="int4"), 8),
    "LocalSGD, TopK(1/32)": Method(partial(rounds, compression=TopK(1 / 32)), 8),
    "SparseLoCo": Method(partial(contenders.lightning, strategy=SparseLoCo, delay=10), 30, 10),
}
BY_DEFAULT = ["DDP", "DDP, small buckets", "DDP, fp16 hook", "DDP, PowerSGD", "Post-local SGD", "Decent-DP"]
BY_DEFAULT += ["AllReduceSGD", "one_peer", "one_peer, bf16", "ring, bf16", "LocalSGD, bf16"]
WITH_STRAGGLERS = [NO_TRAFFIC, "DDP", "Post-local SGD", "Decent-DP", "one_peer", "LocalSGD, bf16"]


def durations(seconds: float, uneven: bool, host: int) -> Iterator[float]:
    """If ``uneven``, one step in five takes twice as long. Every method meets the same slow steps."""
    draws = random.Random(host)
    while True:
        yield seconds * (2 if uneven and draws.random() < 0.2 else 1)


def train(method: Method, seconds: float, uneven: bool, clock: Clock) -> None:
    network = partial(Emulated, durations(seconds, uneven, clock.rank))
    method.train(Workload(network, Samples.random([Emulated.WIDTH], 100_000)), clock)


def measure(options: argparse.Namespace) -> Iterator[Row]:
    if reason := missing_requirement():
        sys.exit(f"Can't make hosts: {reason}.")
    chosen = [name for name in METHODS if name in (NO_TRAFFIC, *options.methods)]
    if "Decent-DP" in chosen and not report.installed("decent_dp", "decent-dp"):
        chosen.remove("Decent-DP")
    settings = [(count, mbit, False) for count, mbit in itertools.product(options.hosts, options.mbit)]
    settings += [(options.hosts[0], max(options.mbit), True)] if options.stragglers else []
    for count, mbit, uneven in settings:
        case = f"{count} hosts, {mbit} Mbit/s" + f", {STRAGGLERS}" * uneven
        names = [name for name in chosen if not uneven or name in WITH_STRAGGLERS]
        if "Decent-DP" in names and count.bit_count() > 1:
            print(f"Skipping Decent-DP on {count} hosts: it needs a power of two.", file=sys.stderr)
            names.remove("Decent-DP")
        steps = {name: 24 if uneven else METHODS[name].steps for name in names}
        laps: dict[str, list[Lap]] = {name: [] for name in names}
        with hosts(count, mbit, options.burst, options.queue_ms) as made:
            # The methods take turns, so that a drift of the machine meets all alike.
            for _, name in itertools.product(range(options.repeats), names):
                contender = partial(train, METHODS[name], options.compute_ms / 1e3, uneven)
                # No pauses, which would let messages catch up.
                with Job(
                    contender, options.accelerator, steps[name], METHODS[name].warm_up, count, made, pause=False
                ) as job:
                    laps[name].append(job.lap())
        for name in names:
            yield row_of(case, name, steps[name], laps[name]) | {"hosts": count, "mbit": mbit, "uneven": uneven}


def floor_ms(row: Row, compute_ms: float) -> float:
    """No step is shorter than its compute, or than its bytes take on the link."""
    return max(compute_ms, statistics.mean(row["bytes"]) * 8 / (row["mbit"] * 1e3))


def present(rows: list[Row]) -> tuple[str, Figure]:
    compute = {row["case"]: statistics.median(row["ms"]) for row in rows if row["method"] == NO_TRAFFIC}
    parts = ["Emulated compute. ms per step: median (least–greatest) / floor."]
    blocks = report.grouped([row | {"block": (row["hosts"], row["uneven"])} for row in rows], "block")
    for (count, uneven), block in blocks.items():
        rates, lines = sorted({row["mbit"] for row in block}, reverse=True), []
        for method, group in report.grouped(block, "method").items():
            cells = {
                row["mbit"]: f"{report.spread(row['ms'])} / {floor_ms(row, compute[row['case']]):,.0f}" for row in group
            }
            megabytes = statistics.median(statistics.mean(row["bytes"]) for row in group) / 1e6
            lines.append([method, f"{megabytes:.2f}", *(cells.get(rate, "") for rate in rates)])
        title = f"{count} hosts" + f", {STRAGGLERS}" * uneven
        parts.append(report.table([title, "MB per step", *(f"{rate} Mbit/s" for rate in rates)], lines))

    first = [row for row in rows if row["hosts"] == rows[0]["hosts"] and not row["uneven"]]
    cases = report.grouped(sorted(first, key=lambda row: -row["mbit"]))
    figure, axes = report.panels(len(cases), 2, 5.6, 3.7)
    for panel, (case, group) in zip(axes, cases.items(), strict=True):
        report.bars(panel, {row["method"]: row["ms"] for row in group}, case, "ms per step")
        panel.axvline(compute[case], color="black", linestyle=":", linewidth=1)
    figure.suptitle("Step time of a 4.7 MB model, with emulated compute (blue: lightning_dopt; orange: baselines)")
    return "\n\n".join(parts), figure


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=3)
    parser.add_argument(
        "--hosts", type=int, nargs="+", choices=range(2, 65), default=[4, 8], metavar="N", help="counts"
    )
    parser.add_argument("--mbit", type=report.positive, nargs="+", default=[200, 100, 50, 1000], help="link speeds")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=BY_DEFAULT, help="beside no traffic")
    parser.add_argument("--burst", type=report.positive, help="bytes in a link's token bucket, if not 70,000 or more")
    parser.add_argument("--queue-ms", type=report.positive, default=400, help="the length of a link's queue")
    parser.add_argument("--compute-ms", type=report.positive, default=200, help="the sleep in a step")
    parser.add_argument(
        "--stragglers", action=argparse.BooleanOptionalAction, default=True, help="add a case of uneven step times"
    )
    return report.run("slow_links", parser.parse_args(argv), measure, present)


if __name__ == "__main__":
    main()
