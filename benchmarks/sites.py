"""Four sites with slow links to an S3 server: what a slow, lost or new site costs the others. Compute is emulated."""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks import buckets, contenders, report, site_jobs, workloads
from benchmarks.hosts import Host, hosts, missing_requirement
from benchmarks.report import Row
from benchmarks.site_chaos import Site
from benchmarks.site_jobs import PERIOD
from lightning_dopt import DiLoCo, Sites, read_rounds

SITES, MBIT, ROUND_TRIP_MS = 4, 50, 40
CASES = ("steady", "slow", "kill", "freeze", "cut", "kills", "newcomer", "torchrun", "torchft", "accuracy")
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@dataclass
class Run:
    """Sites by their numbers. Each writes its steps to a file in ``folder``."""

    folder: Path
    running: dict[int, Site] = field(default_factory=dict)

    def file(self, site: int) -> Path:
        return self.folder / f"site{site}.steps"

    def start(self, site: int, job: Callable[[], Any]) -> None:
        self.running[site] = Site(job, self.folder)

    def steps(self, site: int) -> np.ndarray:
        """A row with the time and the step for each step."""
        text = self.file(site).read_text() if self.file(site).exists() else ""
        return np.array(text.rpartition("\n")[0].split(), dtype=float).reshape(-1, 2)

    def reach(self, step: int, site: int = SITES - 1) -> float:
        """Returns when it did."""
        deadline = time.monotonic() + 600
        while not len(times := [when for when, done in self.steps(site) if done >= step]):
            if site in self.running and not self.running[site].is_running:
                self.running[site].result()
            if time.monotonic() > deadline:
                raise TimeoutError(f"Site {site} did not reach step {step}.")
            time.sleep(0.05)
        return times[0]

    def step_ms(self, first: int, last: int, sites: Sequence[int] = range(1, SITES)) -> float:
        return statistics.mean(1e3 * (self.reach(last, k) - self.reach(first, k)) / (last - first) for k in sites)

    def after_fault(self, since: float, sites: Sequence[int] = range(1, SITES)) -> dict[str, float]:
        """The longest that a survivor stood still, and the most steps that one skipped or took again."""
        gaps = [np.diff(steps, axis=0)[steps[1:, 0] > since] for steps in map(self.steps, sites)]
        stall = max(each[:, 0].max() - np.median(each[:, 0]) for each in gaps)
        return {"stall": stall, "lost": max(np.abs(each[:, 1] - 1).sum() for each in gaps)}


@contextlib.contextmanager
def new_run() -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder))
        try:
            yield run
        finally:
            for site in run.running.values():
                site.kill()


@dataclass
class Network:
    made: list[Host]
    port: int
    seconds: float
    """Of an emulated step."""

    def job(self, run: Run, site: int, slowness: float = 1) -> Callable[[], None]:
        options = buckets.options_for(self.made[-1].address, self.port)
        url = f"s3://{buckets.BUCKET}/{run.folder.name}"
        sites = Sites(url, name=f"site{site}", grace=site_jobs.GRACE, storage_options=options)
        return partial(site_jobs.site, self.made[site], sites, slowness * self.seconds, run.file(site))

    def rounds(self, run: Run) -> list[dict[str, Any]]:
        def read() -> list[dict[str, Any]]:
            self.made[-1].enter()
            options = buckets.options_for(self.made[-1].address, self.port)
            return read_rounds(f"s3://{buckets.BUCKET}/{run.folder.name}", options)

        return Site(read, run.folder).result()


def without_traffic(network: Network) -> float:
    with new_run() as run:
        for site in range(SITES):
            run.start(site, partial(site_jobs.site, network.made[site], None, network.seconds, run.file(site)))
        return run.step_ms(10, 10 + PERIOD)


def with_sites(network: Network, case: str, options: argparse.Namespace) -> Row:
    """The first site is the one that is slow, lost or new."""
    with new_run() as run:
        for site in range(case == "newcomer", SITES):
            run.start(site, network.job(run, site, 2 if case == "slow" and site == 0 else 1))
        first, last = 2 * PERIOD, (2 + options.rounds) * PERIOD
        if case in ("steady", "slow"):
            ms = run.step_ms(first, last)
            return {"ms": ms, "member": statistics.mean("site0" in each["sites"] for each in network.rounds(run)[1:])}
        began = run.reach(first - 5)
        if case == "newcomer":
            run.start(0, network.job(run, 0))
            run.reach(0, site=0)
            before = len(network.rounds(run))
            run.reach((before + 3) * PERIOD)
            rounds = ["site0" in each["sites"] for each in network.rounds(run)[before:]]
            return {"rounds": rounds.index(True) + 1 if any(rounds) else float("inf")}
        if case == "kills":
            for _ in range(options.kills):
                run.running[0].kill()
                run.start(0, network.job(run, 0))
                time.sleep(options.kill_every)
            return {"ms": run.step_ms(first - 5, int(run.steps(1)[-1, 1]))}
        if case == "cut":
            network.made[0].unplug()
        else:
            run.running[0].signal(signal.SIGKILL if case == "kill" else signal.SIGSTOP)
        run.step_ms(first, first + 2 * PERIOD)
        return run.after_fault(began)


def with_torchrun(network: Network) -> Row:
    """The second host is killed, since the job would not survive the first."""
    root = Path(__file__).parents[1]
    survivors = [0, 2, 3]
    with new_run() as run:
        agents = []
        for site, host in enumerate(network.made[:SITES]):
            variables = {"HEAD": network.made[0].address, "ADDRESS": host.address, "NODES": f"{SITES - 1}:{SITES}"}
            variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
            script = [str(root / "examples/cluster/torchrun.sh"), "-m", "benchmarks.site_jobs"]
            command = host.command([*script, str(network.seconds), str(run.file(site))])
            quiet = subprocess.DEVNULL
            agents.append(subprocess.Popen(command, cwd=root, env=os.environ | variables, stdout=quiet, stderr=quiet))
        try:
            ms = run.step_ms(PERIOD + 5, 2 * PERIOD + 5, survivors)
            began = run.reach(3 * PERIOD - 5)
            network.made[1].kill()
            run.step_ms(PERIOD, 3 * PERIOD + 5, survivors)
            return {"ms": ms} | run.after_fault(began, survivors)
        finally:
            for host, agent in zip(network.made, agents, strict=False):
                host.kill()
                agent.wait()


def with_torchft(network: Network) -> Row:
    with new_run() as run:
        run.start(SITES, partial(site_jobs.lighthouse, network.made[-1]))
        for site, host in enumerate(network.made[:SITES]):
            run.start(
                site,
                partial(site_jobs.torchft_replica, host, network.made[-1].address, network.seconds, run.file(site)),
            )
        ms = run.step_ms(2 * PERIOD + 5, 4 * PERIOD + 5)
        began = run.reach(5 * PERIOD - 20)
        run.running[0].kill()
        run.step_ms(PERIOD, 7 * PERIOD)
        return {"ms": ms} | run.after_fault(began)


def accuracy(has_faults: bool, seed: int, steps: int) -> float:
    """The MLP on Fashion-MNIST, through a folder, with all times a twentieth as long."""
    train, test = (workloads.fashion_mnist(FASHION_MNIST, part) for part in ("train", "t10k"))

    def job(site: int) -> float:
        sites = Sites(run.folder / "run", name=f"site{site}", grace=site_jobs.GRACE / 10)
        strategy = DiLoCo(period=PERIOD, delay=site_jobs.DELAY, compression="int4", sites=sites, seed=seed)
        module = Decaying(workloads.Workload(workloads.mlp, train, rate=0.005, seed=seed))
        pause = 0.022 if has_faults and site == 1 else 0.01
        site_jobs.fit(module, strategy, [site_jobs.Steps(run.file(site), pause)], max_steps=steps)
        return 100 * (module.network(test.inputs).argmax(1) == test.labels).float().mean().item()

    with new_run() as run:
        for site in range(SITES):
            run.start(site, partial(job, site))
        for step in range(300, steps, 300) if has_faults else []:
            run.reach(step)
            run.running[0].kill()
            run.start(0, partial(job, 0))
        return run.running[SITES - 1].result(600)


class Decaying(contenders.Classifier):
    def configure_optimizers(self) -> Any:
        optimizer = super().configure_optimizers()
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


@contextlib.contextmanager
def new_network(seconds: float) -> Iterator[Network]:
    with (
        hosts(SITES + 1, [*[MBIT] * SITES, None], delay_ms=[*[ROUND_TRIP_MS / 2] * SITES, 0]) as made,
        buckets.server(made[-1].address, made[-1].command([]), made[-1].enter) as port,
    ):
        yield Network(made, port, seconds)


def measure(options: argparse.Namespace) -> Iterator[Row]:
    if reason := missing_requirement(delays=True) or buckets.missing_requirement():
        sys.exit(f"Can't run: {reason}.")
    # A link that was cut stays so, which is why that case comes last.
    cases = sorted(set(options.cases) - {"accuracy"}, key=lambda case: (case == "cut", CASES.index(case)))
    if "torchft" in cases and not report.installed("torchft", "torchft"):
        cases.remove("torchft")
    if cases:
        with new_network(options.compute_ms / 1e3) as network:
            alone = without_traffic(network)
            for case in cases:
                peer = {"torchrun": with_torchrun, "torchft": with_torchft}.get(case)
                figures = peer(network) if peer else with_sites(network, case, options)
                yield {"case": case, "method": case if peer else "Sites", "alone": alone} | figures
    if "accuracy" in options.cases:
        for has_faults in (False, True):
            scores = [accuracy(has_faults, seed, options.steps or 1500) for seed in range(options.repeats)]
            yield {"case": "accuracy, with faults" if has_faults else "accuracy", "method": "Sites", "scores": scores}


def present(rows: list[Row]) -> tuple[str, Figure]:
    forms: dict[str, tuple[str, Callable[[Any], str]]] = {
        "ms": ("ms per step", report.number),
        "ratio": ("× no traffic", "{:.3f}".format),
        "member": ("The first site's share of the rounds", "{:.0%}".format),
        "stall": ("Longest stall, s", "{:.1f}".format),
        "lost": ("Steps lost", "{:.0f}".format),
        "rounds": ("A member in its round", "{:.0f}".format),
        "scores": ("Accuracy, %", report.spread),
    }
    rows = [row | {"ratio": row["ms"] / row["alone"]} if "ms" in row else row for row in rows]
    lines = [[row["case"], *(form(row[key]) if key in row else "" for key, (_, form) in forms.items())] for row in rows]
    figure, [axes] = report.panels(1, 1, 5.6, 3.0)
    report.bars(
        axes, {row["case"]: [row["stall"]] for row in rows if "stall" in row}, "After a site is lost", "seconds"
    )
    return report.table(["Case", *(title for title, _ in forms.values())], lines), figure


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=3, cases=CASES)
    parser.add_argument("--compute-ms", type=report.positive, default=200, help="the sleep in a step")
    parser.add_argument("--rounds", type=report.positive, default=6, help="that are timed")
    parser.add_argument("--kills", type=report.positive, default=2, help="in the case of that name")
    parser.add_argument("--kill-every", type=report.positive, default=60, help="seconds")
    return report.run("sites", parser.parse_args(argv), measure, present)


if __name__ == "__main__":
    main()
