"""Refusing what can't work, before the first step and before allocating."""

import functools
import inspect
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from lightning_dopt import _plain
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.layout import Layout
from lightning_dopt._lightning.algorithm import Algorithm

_TRAINER_SETTINGS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "limit_train_batches",
    "limit_val_batches",
    "max_epochs",
    "max_steps",
    "precision",
    "val_check_interval",
)


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def check_module(trainer: pl.Trainer, algorithm: Algorithm, layout: Layout) -> None:
    module, name = trainer.lightning_module, type(algorithm).__name__
    for entry, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{entry} belongs to a lazy module, and has no shape yet. Run one batch through the module before"
                " `fit`, or in its `setup` hook."
            )
        if tensor.requires_grad and tensor.layout != torch.strided:
            raise ValueError(
                f"The trainable weight {entry} is a sparse tensor. Make it dense; its gradient may be sparse."
            )
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        raise ValueError(
            f"{name} hands each worker its own batch, so it can't run `training_step(dataloader_iter)`. Use"
            " `training_step(batch, batch_idx)`."
        )
    like_ddp = (
        algorithm._one_model and not algorithm._needs_automatic_optimization and layout.workers == layout.processes
    )
    synchronised = trainer.strategy._layer_sync or any(isinstance(m, nn.SyncBatchNorm) for m in module.modules())  # type: ignore[attr-defined]
    if synchronised and not like_ddp:
        raise ValueError(
            "`sync_batchnorm` needs all workers in the same forward pass at once, which only AllReduceSGD with one"
            " worker per process has. Turn it off; BatchNormRecalibration gives the consensus fitting statistics."
        )
    if module.automatic_optimization:
        return
    if algorithm._needs_automatic_optimization:
        raise ValueError(
            f"{name} runs `training_step` several times for one update, so it can't work with manual optimization. Set"
            " `automatic_optimization = True` and return the loss."
        )
    held = algorithm._layout_at(layout, 0)
    for workers in map(held.workers_of, range(held.processes)):
        if len({worker // held.group_size for worker in workers}) < len(workers):
            raise ValueError(
                "Under manual optimization the module steps as soon as it has a gradient, so workers that share weights"
                f" can't take turns in one process. Run one worker per process ({layout.workers} workers are on"
                f" {layout.processes}), use automatic optimization, or give workers weights of their own, as"
                " `LocalSGD(period=1)` does."
            )


def check_optimizers(trainer: pl.Trainer, layout: Layout) -> None:
    tensor_rates = any(
        isinstance(group.get("lr"), Tensor) for each in trainer.optimizers for group in each.param_groups
    )
    by_hand = trainer.lr_scheduler_configs and not trainer.lightning_module.automatic_optimization
    if tensor_rates and by_hand and layout.workers > layout.processes:
        raise ValueError(
            "A scheduler changes a tensor `lr` in place, so under manual optimization every worker of a process would"
            " step the same one. Give the rate as a float."
        )


def _fingerprint(value: Any, depth: int = 0) -> str:
    """A short text that is the same on processes that were given the same argument."""
    if isinstance(value, functools.partial):
        return f"{_fingerprint(value.func)}({_fingerprint(value.keywords, depth + 1)})"
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if hasattr(value, "toarray"):
        value = value.toarray()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if depth > 4 or value is None or isinstance(value, int | float | str | torch.dtype):
        return repr(value) if depth <= 4 else ""
    if isinstance(value, list | tuple):
        text = f"[{', '.join(_fingerprint(item, depth + 1) for item in value)}]"
    else:
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        inner = (f"{k}={_fingerprint(v, depth + 1)}" for k, v in fields.items() if k not in ("tasks", "_origin"))
        text = f"{type(value).__name__}({', '.join(inner)})"
    return text if len(text) < 80 else f"{text[:60]}... (CRC {_plain.checksum(text):x})"


def agree(transport: Transport, facts: dict[str, Any]) -> None:
    """Refuse on all processes if any of ``facts`` differs between them."""
    first, *others = transport.from_all(facts)
    for rank, theirs in enumerate(others, 1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise ValueError(
                    f"The processes differ in {name}: process 0 has {first.get(name, 'none')}, and process {rank} has"
                    f" {theirs.get(name, 'none')}. Start them all with the same arguments, model and data."
                )


def argument_names(strategy: type) -> list[str]:
    constructors = (vars(kind).get("__init__") for kind in strategy.__mro__ if issubclass(kind, Algorithm))
    parameters = (p for each in constructors if each for p in list(inspect.signature(each).parameters.values())[1:])
    return list(dict.fromkeys(p.name for p in parameters if p.kind is not p.VAR_KEYWORD))


def facts_of(trainer: pl.Trainer, algorithm: Algorithm) -> dict[str, Any]:
    names = argument_names(type(algorithm))
    local = ("seed", "cluster_environment", "timeout", "start_method", "process_group_backend")
    facts = {"the strategy": type(algorithm).__name__}
    facts |= {f"`{name}`": _fingerprint(getattr(algorithm, name, None)) for name in names if name not in local}
    facts |= {f"`{name}`": _fingerprint(getattr(trainer, name)) for name in _TRAINER_SETTINGS}
    for name, tensor in entries_of(trainer.lightning_module).items():
        facts[f"the shape of {name}"] = f"{tuple(tensor.shape)} {tensor.dtype}{' trainable' * tensor.requires_grad}"
    return facts


def entries_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def copy_from_first(module: nn.Module, transport: Transport) -> None:
    """Give all processes process 0's weights. Those that they have already, such as pretrained ones, are not sent."""
    if not transport.alone():
        tensors = [tensor.data for tensor in entries_of(module).values() if tensor.layout == torch.strided]
        sums = zip(*transport.from_all([_plain.checksum(tensor) for tensor in tensors]), strict=True)
        transport.broadcast([tensor for tensor, theirs in zip(tensors, sums, strict=True) if len(set(theirs)) > 1])


def free_memory(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [float("inf")]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError, IndexError):
        limits.append(int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024)
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def memory_for_workers(trainer: pl.Trainer, algorithm: Algorithm, layout: Layout) -> int:
    """An estimate for this process, which is refused if it is more than there is."""
    module, device = trainer.lightning_module, trainer.strategy.root_device
    weights = sum(parameter.nbytes for parameter in module.parameters() if parameter.requires_grad)
    buffers = sum(buffer.nbytes for buffer in module.buffers() if not buffer.is_sparse)
    local = algorithm._layout_at(layout, 2**62).local
    replicas = 1 if algorithm._one_model else -(-len(local) // layout.group_size)
    states = 0
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            slots = bool(group.get("momentum")) if isinstance(optimizer, torch.optim.SGD) else 2
            states += slots * sum(parameter.nbytes for parameter in group["params"] if parameter.requires_grad)
    each, shared = algorithm._copies()
    pending = trainer.accumulate_grad_batches > 1 or not module.automatic_optimization
    needed = replicas * ((1 + each) * weights + states) + len(local) * (buffers + pending * weights) + shared * weights
    neighbours = trainer.num_devices if device.type == "cpu" else 1
    available = free_memory(device) / neighbours + weights
    if needed > available and len(local) > 1:
        raise MemoryError(
            f"{len(local):,} workers in this process need about {size_text(needed)} of memory for their weights and"
            f" optimizer state, and {size_text(available)} is free on {device}. Use fewer workers or more devices, or"
            " freeze part of the model."
        )
    return int(needed)
