"""What each host of ``benchmarks.sites`` runs. Every job writes a line with the time and its step after each step."""

import itertools
import logging
import os
import socket
import sys
import time
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks import contenders
from benchmarks.hosts import Host
from benchmarks.workloads import Emulated, Samples, Workload
from lightning_dopt import DiLoCo, Sites

PERIOD, DELAY, GRACE, ENDLESS = 30, 15, 1.0, 10**6
LIGHTHOUSE_PORT = 29510


def note_step(file: Path, step: int) -> None:
    with file.open("a") as lines:
        lines.write(f"{time.monotonic()} {step}\n")


class Steps(pl.Callback):
    def __init__(self, file: Path, pause: float = 0.0) -> None:
        self._file, self._pause = file, pause

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        time.sleep(self._pause)
        note_step(self._file, trainer.global_step)


def emulated(seconds: float) -> Workload:
    return Workload(partial(Emulated, itertools.repeat(seconds)), Samples.random([Emulated.WIDTH], 100_000))


def fit(module: contenders.Classifier, strategy: Any, callbacks: list[pl.Callback], **options: Any) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_steps": ENDLESS, "enable_checkpointing": saves} | quiet | options
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", callbacks=callbacks, **options)
    trainer.fit(module, module.workload.loader(), ckpt_path="last" if saves else None)


def site(host: Host, sites: Sites | None, seconds: float, file: Path) -> None:
    """Without ``sites`` it has no traffic."""
    host.enter()
    strategy = DiLoCo(period=PERIOD, delay=DELAY, compression="int4", sites=sites) if sites else "auto"
    fit(contenders.Classifier(emulated(seconds)), strategy, [Steps(file)])


def elastic(seconds: float, file: Path) -> None:
    """One job under torchrun, which saves after every round."""
    nodes = int(os.environ["GROUP_WORLD_SIZE"])
    strategy = DiLoCo(
        workers=nodes,
        period=PERIOD,
        delay=DELAY,
        compression="int4",
        evaluate="global",
        checkpoints="local",
        timeout=120,
    )
    saving = ModelCheckpoint(
        file.with_suffix(".disk"),
        every_n_train_steps=PERIOD,
        save_top_k=0,
        save_last=True,
        enable_version_counter=False,
    )
    fit(contenders.Classifier(emulated(seconds)), strategy, [Steps(file), saving], num_nodes=nodes)


def lighthouse(host: Host) -> None:
    host.enter()
    from torchft._torchft import LighthouseServer

    server = LighthouseServer(f"{host.address}:{LIGHTHOUSE_PORT}", min_replicas=2, join_timeout_ms=round(2000 * GRACE))
    while server:
        time.sleep(60)


def torchft_replica(host: Host, head: str, seconds: float, file: Path) -> None:
    """Its quantised messages need a GPU, so these are float32."""
    host.enter()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    socket.gethostname = lambda: host.address  # it tells its peers this name, which no host here could look up
    import torchft
    from torchft.local_sgd import DiLoCo as TheirDiLoCo

    workload = emulated(seconds)
    model = workload.model()
    inner = workload.optimizer(model.parameters())
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=10)),
        load_state_dict=lambda state: model.load_state_dict(state),
        state_dict=model.state_dict,
        min_replica_size=2,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=host.address,
        store_port=store.port,
        lighthouse_addr=f"http://{head}:{LIGHTHOUSE_PORT}",
        replica_id=file.stem,
        hostname=host.address,
    )
    with TheirDiLoCo(manager, [model], inner, outer, sync_every=PERIOD, pin_memory=False, fragment_sync_delay=DELAY):
        for step, batch in enumerate(workload.batches(torch.device("cpu")), 1):
            contenders.step(model, inner, batch)
            note_step(file, step)


if __name__ == "__main__":
    elastic(float(sys.argv[1]), Path(sys.argv[2]))
