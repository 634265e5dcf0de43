"""Refusing what can't work, before the first step and before allocating."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dopt import _plain, arguments
from lightning_dopt._changes import digests
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.swaps import Swap
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.modes import Modes
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.workers.budget import Budget, free_memory
from lightning_dopt._shards import is_sharded, local_of

_MAY_DIFFER = ("cluster_environment", "timeout", "start_method", "process_group_backend")


def layout_for(rule: Rule, transport: Transport, nodes: int, saved: Mapping[str, Any], shards: int = 1) -> Layout:
    """The workers and groups. What the rule leaves open is as it was ``saved``, or else follows the machines."""
    workers = rule.workers or max(saved.get("workers", 0), transport.size)
    group_size = rule.group_size
    if rule.sites is not None:
        if group_size not in (1, workers) and (group_size != "node" or nodes > 1):
            raise ValueError(f"A site's {workers} workers are one group, so leave out `group_size={group_size!r}`.")
        return Layout(workers, transport.size, transport.rank, workers, shards)
    if rule.workers is None and workers == 1 and rule.needs_peers:
        transport.warn(
            f"{type(rule).__name__} has one worker, as there is one device, so there is nothing to exchange. Pass"
            " `workers=`, for example `workers=8`, to run several on this device."
        )
    if isinstance(group_size, str):
        resumed = saved.get("workers") == workers
        if not resumed and workers % nodes:
            raise ValueError(f'`group_size="node"` needs `workers={workers}` to be a multiple of the {nodes} nodes.')
        group_size = saved["group_size"] if resumed else workers // nodes
    if workers % int(group_size):
        raise ValueError(f"`group_size={group_size}` does not divide the {workers} workers. Pass `workers=`.")
    return Layout(workers, transport.size, transport.rank, int(group_size), shards)


def check_module(module: nn.Module, rule: Rule, modes: Modes, layout: Layout, synchronises_batch_norm: bool) -> None:
    for entry, tensor in entries_of(module).items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{entry} belongs to a lazy module, and has no shape yet. Run one batch through the module before"
                " `fit`, or in its `setup` hook."
            )
        if tensor.requires_grad and tensor.layout != torch.strided:
            raise ValueError(
                f"The trainable weight {entry} is a sparse tensor. Make it dense; its gradient may be sparse."
            )
    like_ddp = (
        modes.schedule.held(layout).groups == 1
        and not rule.needs_automatic_optimization
        and layout.workers == layout.processes
    )
    if not like_ddp and (synchronises_batch_norm or any(isinstance(m, nn.SyncBatchNorm) for m in module.modules())):
        raise ValueError(
            "`sync_batchnorm` needs all workers in the same forward pass at once, as AllReduceSGD with one"
            " worker per process has them. Turn it off; BatchNormRecalibration gives the consensus fitting statistics."
        )


def check_manual_optimization(rule: Rule, modes: Modes, layout: Layout) -> None:
    if rule.needs_automatic_optimization:
        raise ValueError(
            f"{type(rule).__name__} must be in charge of each update, so it can't work with manual"
            " optimization. Set `automatic_optimization = True` and return the loss."
        )
    held = modes.schedule.held(layout, 0)
    for workers in map(held.workers_of, range(held.processes)):
        if len({worker // held.group_size for worker in workers}) < len(workers):
            raise ValueError(
                "Under manual optimization the module steps as soon as it has a gradient, so workers that share weights"
                f" can't take turns in one process. Run one worker per process ({layout.workers} workers are on"
                f" {layout.processes}), use automatic optimization, or give workers weights of their own, as"
                " `LocalSGD(period=1)` does."
            )


def check_optimizers(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        from_torch = any(kind.__module__.startswith("torch.distributed.") for kind in type(optimizer).__mro__)
        if from_torch or any(isinstance(value, dist.ProcessGroup) for value in vars(optimizer).values()):
            raise ValueError(
                f"{type(optimizer).__name__} talks to the other processes on its own, which would undo the strategy's"
                " rule, and its state can't be a worker's. Use the plain optimizer that it is made from."
            )


def check_schedulers_stepped_by_hand(optimizers: Sequence[Optimizer], layout: Layout) -> None:
    tensor_rates = any(isinstance(group.get("lr"), Tensor) for each in optimizers for group in each.param_groups)
    if tensor_rates and layout.workers > layout.processes:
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
    if isinstance(value, Tensor) and value.numel() > 4096:
        return f"{tuple(value.shape)} numbers (CRC {_plain.checksum(value):x})"
    if hasattr(value, "tolist"):
        value = value.tolist()
    if depth > 4 or value is None or isinstance(value, int | float | str | torch.dtype):
        return repr(value) if depth <= 4 else ""
    if isinstance(value, list | tuple):
        text = f"[{', '.join(_fingerprint(item, depth + 1) for item in value)}]"
    else:
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        inner = (f"{k}={_fingerprint(v, depth + 1)}" for k, v in fields.items() if k not in ("tasks", "_id_in_parent"))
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


def arguments_of(rule: Rule) -> dict[str, str]:
    names = (name for name in arguments.parameters_of(type(rule)) if name not in (*_MAY_DIFFER, *rule.seed_arguments))
    return {name: _fingerprint(getattr(rule, name, None)) for name in names}


def facts_of(rule: Rule, module: nn.Module, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What must be the same on all processes. ``settings`` are the training loop's."""
    given = arguments_of(rule) | {name: _fingerprint(value) for name, value in settings.items()}
    facts = {"the strategy": type(rule).__name__} | {f"`{name}`": text for name, text in given.items()}
    for name, tensor in entries_of(module).items():
        state = "trainable" if tensor.requires_grad else "not trained"
        facts[f"the shape of {name}"] = f"{tuple(tensor.shape)} {tensor.dtype}, {state}"
    return facts


def entries_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def copy_from_first(module: nn.Module, transport: Transport) -> None:
    """Give all processes process 0's weights. Those that they have already, such as pretrained ones, are not sent."""
    if transport.alone():
        return
    tensors = [each for each in entries_of(module).values() if each.layout == torch.strided and not each.is_meta]
    everyones = transport.from_all(digests(dict(enumerate(tensors))))
    for number, tensor in enumerate(tensors):
        shards = tensor.device_mesh.size() if is_sharded(tensor) else 1
        lacking = [rank for rank in transport.world if everyones[rank][number] != everyones[rank % shards][number]]
        if lacking:
            own = local_of(tensor).data
            sent = own.to(transport.device)
            if shards == 1:
                transport.broadcast([sent])
            else:
                raw = sent.view(-1).view(torch.uint8)
                sends = {rank: raw for rank in lacking if rank % shards == transport.rank}
                receives = {transport.rank % shards: raw} if transport.rank in lacking else {}
                transport.finish(transport.start_swap(Swap(sends, receives)))
            own.copy_(sent)


def budget_for(
    rule: Rule,
    modes: Modes,
    layout: Layout,
    module: nn.Module,
    optimizers: Sequence[Optimizer],
    device: torch.device,
    *,
    keeps_gradients: bool,
    processes_per_host: int,
) -> Budget:
    """With the workers' own state claimed, which is refused if it is more than there is. The rule adds to it."""
    weights = sum(local_of(parameter).nbytes for parameter in module.parameters() if parameter.requires_grad)
    buffers = sum(buffer.nbytes for buffer in module.buffers() if not buffer.is_sparse)
    states = 0
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            slots = 2 if not isinstance(optimizer, torch.optim.SGD) else 1 if group.get("momentum") else 0
            states += slots * sum(local_of(each).nbytes for each in group["params"] if each.requires_grad)
    held = modes.schedule.held(layout)
    workers = len(held.local)
    available = free_memory(device) / (processes_per_host if device.type == "cpu" else 1) + weights
    budget = Budget(workers, math.ceil(workers / held.group_size), available, device)
    gradients = weights * min(workers, modes.at_once) if rule.runs_backward else 0
    consensus = modes.storage.bytes_to_show(weights)
    budget.claim(weights + states, workers * (buffers + (weights if keeps_gradients else 0)) + gradients + consensus)
    return budget
