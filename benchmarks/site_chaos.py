"""Faults at random moments in a run over three sites and a real S3 server. It fails if the run does.

It checks that nothing hangs, that no two sites ever have different models for one round, and that all end alike.
"""

import argparse
import contextlib
import hashlib
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import uuid
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks import buckets, contenders, report, workloads
from lightning_dopt import DiLoCo, Sites

FAULTS = ("kill", "freeze", "cut", "away", "errors")
NAMES = ("lima", "oslo", "paris")
STEP_SECONDS, SECONDS_APART, LONGEST_FAULT = 0.05, 1.0, 1.2


class Site:
    """A job of its own, in a forked process. It writes what ``job`` returns or raises to a file in ``folder``."""

    def __init__(self, job: Callable[[], Any], folder: Path) -> None:
        self._file = folder / f"{uuid.uuid4().hex}.result"
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=[job])
        self._process.start()

    def _run(self, job: Callable[[], Any]) -> None:
        os.setpgid(0, 0)
        buckets.end_with_parent()
        try:
            outcome = job(), None
        except BaseException:
            outcome = None, traceback.format_exc()
        torch.save(outcome, self._file)

    @property
    def is_running(self) -> bool:
        return self._process.is_alive()

    def signal(self, number: int) -> None:
        """To all its processes."""
        if self.is_running and self._process.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def outcome(self, seconds: float = 60) -> tuple[Any, str | None]:
        """Its result and its traceback, one of which is None."""
        self._process.join(seconds)
        if self.is_running:
            self.kill()
            raise TimeoutError(f"A site still ran after {seconds} s.")
        return torch.load(self._file, weights_only=False)

    def result(self, seconds: float = 60) -> Any:
        result, trace = self.outcome(seconds)
        if trace is not None:
            raise RuntimeError(trace)
        return result


def digest_of(tensors: dict[str, torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors.values())).hexdigest()


class Witness(pl.Callback):
    """Slows the steps down, and writes a line for each round with the shared model as this site has it."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._round = 0

    def on_train_start(self, trainer: pl.Trainer, *_: Any) -> None:
        """A resume brings back the metrics of the checkpoint, whose round the site has since left behind."""
        self._round = int(trainer.callback_metrics.get("dopt/round", 0))

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        time.sleep(STEP_SECONDS)
        number = int(trainer.callback_metrics.get("dopt/round", 0))
        if number > self._round:
            self._round = number
            with self._file.open("a") as file:
                file.write(f"{number} {digest_of(trainer.strategy.shared_model().named)}\n")


def train(url: str, name: str, options: dict[str, Any], folder: Path, steps: int) -> str:
    """Only the first site starts again without a checkpoint."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    workload = workloads.Workload(workloads.small_mlp, workloads.Samples.random([64], 1200), seed=NAMES.index(name))
    sites = Sites(url, name=name, grace=0.3, storage_options=options)
    saving = ModelCheckpoint(
        folder / name, every_n_train_steps=20, save_top_k=0, save_last=True, enable_version_counter=False
    )
    trainer = pl.Trainer(
        strategy=DiLoCo(period=8, delay=2, fragments=2, compression="int4", sites=sites, timeout=60),
        accelerator="cpu",
        max_steps=steps,
        callbacks=[Witness(folder / f"{name}.models"), saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = contenders.Classifier(workload)
    trainer.fit(module, workload.loader(), ckpt_path=None if name == NAMES[0] else "last")
    return digest_of(module.state_dict())


def one_run(port: int, faults: int, seed: int) -> Counter[str]:
    """Returns the faults that met a running site, and the rounds whose model several sites have witnessed."""
    draws = random.Random(seed)
    url = f"s3://{buckets.BUCKET}/chaos-{uuid.uuid4().hex}"
    steps = round(faults * (SECONDS_APART + LONGEST_FAULT) / 2 / STEP_SECONDS)
    counts = Counter[str]()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lines = {name: stack.enter_context(buckets.Line(port)) for name in NAMES}
        jobs = {name: partial(train, url, name, lines[name].options, folder, steps) for name in NAMES}
        sites = {name: Site(jobs[name], folder) for name in NAMES}
        stack.callback(lambda: [site.kill() for site in sites.values()])
        while counts.total() < faults and (running := [name for name in NAMES if sites[name].is_running]):
            time.sleep(draws.uniform(0, SECONDS_APART))
            fault, name = draws.choice(FAULTS), draws.choice(running)
            counts[fault] += 1
            affected = [lines[name]] if fault == "cut" else list(lines.values()) if fault in ("away", "errors") else []
            for line in affected:
                line.set(fault)
            if fault in ("kill", "freeze"):
                sites[name].signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            time.sleep(draws.uniform(0, LONGEST_FAULT))
            for line in affected:
                line.set("up")
            sites[name].signal(signal.SIGCONT)
            if fault == "kill":
                sites[name].kill()
                sites[name] = Site(jobs[name], folder)
        ends = {site.result(60 + 2 * steps * STEP_SECONDS) for site in sites.values()}
        models = defaultdict(list)
        for line in (line for file in folder.glob("*.models") for line in file.read_text().splitlines()):
            number, digest = line.split()
            models[int(number)].append(digest)
    if split := [number for number, digests in models.items() if len(set(digests)) > 1]:
        raise AssertionError(f"With seed {seed}, the rounds {split} had two models.")
    if len(ends) > 1:
        raise AssertionError(f"With seed {seed}, the sites ended with different models.")
    counts["rounds compared"] = sum(len(digests) > 1 for digests in models.values())
    return counts


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=report.positive, default=200, help="in all, over runs of 25 each")
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    options = parser.parse_args(argv)
    if reason := buckets.missing_requirement():
        sys.exit(f"Can't run: {reason}.")
    counts = Counter[str]()
    seed = options.seed
    with buckets.server() as port:
        while (left := options.faults - sum(counts[fault] for fault in FAULTS)) > 0:
            counts += one_run(port, min(25, left), seed)
            seed += 1
            print(dict(counts), flush=True)
    print("No run hung or split, and all sites of each ended with the same weights.")


if __name__ == "__main__":
    main()
