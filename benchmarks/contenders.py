"""A workload under a Lightning Trainer, and under the baselines, which run in bare PyTorch loops."""

import os
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from benchmarks.jobs import Clock
from benchmarks.workloads import Batch, Workload


class Classifier(pl.LightningModule):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload, self.network = workload, workload.model()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return cross_entropy(self.network(batch[0]), batch[1].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.workload.optimizer(self.parameters())


class Ticks(pl.Callback):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        self.clock.tick(pl_module)


def lightning(
    workload: Workload,
    clock: Clock,
    strategy: Callable[..., Any] | None = None,
    precision: Any = None,
    compile_mode: str | None = None,
    kind: type[Classifier] = Classifier,
    **arguments: Any,
) -> None:
    """``Trainer.fit`` with ``strategy(**arguments)``, or with none."""
    os.environ["PL_GLOBAL_SEED"] = str(workload.seed)
    trainer = pl.Trainer(
        strategy=strategy(process_group_backend=clock.backend, **arguments) if strategy else "auto",
        accelerator=clock.accelerator,
        devices=[clock.device.index] if clock.device.type == "cuda" else 1,
        num_nodes=clock.size,
        max_epochs=-1,
        precision=precision,
        callbacks=[Ticks(clock)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = kind(workload)
    if compile_mode:
        module.network.compile(mode=compile_mode)
    trainer.fit(module, workload.loader())


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    optimizer.zero_grad()
    cross_entropy(model(batch[0]), batch[1].flatten()).backward()
    optimizer.step()


def _train(workload: Workload, clock: Clock, model: nn.Module, after_step: Callable[[], Any] = lambda: None) -> None:
    optimizer = workload.optimizer(model.parameters())
    for batch in workload.batches(clock.device, clock.rank, clock.size):
        step(model, optimizer, batch)
        after_step()
        clock.tick(model)


def _join(workload: Workload, clock: Clock) -> nn.Module:
    dist.init_process_group(clock.backend, rank=clock.rank, world_size=clock.size)
    return workload.model().to(clock.device)


def alone(workload: Workload, clock: Clock) -> None:
    """The hosts start together, and then each trains on its own."""
    model = _join(workload, clock)
    dist.barrier()
    _train(workload, clock, model)


def ddp(workload: Workload, clock: Clock, bucket_mb: float | None = None, hook: str | None = None) -> None:
    if hook == "powersgd":
        bucket_mb = 1024  # it starts collectives from callbacks, in an order that differs between hosts for two buckets
    model = DistributedDataParallel(
        _join(workload, clock), bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, init_sync=False
    )
    if hook == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    _train(workload, clock, model)


def post_local_sgd(workload: Workload, clock: Clock, period: int) -> None:
    """torch's post-local SGD after its warm-up: the averager, without the cost of a DDP wrapper."""
    model, averager = _join(workload, clock), PeriodicModelAverager(period)
    averager.step = 1  # average after the period's last step, not its first
    _train(workload, clock, model, lambda: averager.average_parameters(model.parameters()))


def decent_dp(workload: Workload, clock: Clock, bucket_mb: int = 25) -> None:
    if clock.device.type == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # else it moves the model to a GPU
    from decent_dp.ddp import DecentralizedDataParallel
    from loguru import logger

    logger.disable("decent_dp")
    model = DecentralizedDataParallel(
        _join(workload, clock),
        lambda named: workload.optimizer([parameter for _, parameter in named]),
        topology="one-peer-exp",
        bucket_size_in_mb=bucket_mb,
    )
    for inputs, labels in workload.batches(clock.device, clock.rank, clock.size):
        cross_entropy(model(inputs), labels).backward()  # its hooks step the optimizers
        clock.tick(model)
