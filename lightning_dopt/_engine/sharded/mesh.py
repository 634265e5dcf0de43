"""A group's processes as a device mesh, and what a module may do with it."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from lightning_dopt._engine.sharded.units import fsdp_units
from lightning_dopt._shards import is_sharded, local_of

_OWN_MESH = 'Pass `mesh=self.device_mesh["data_parallel"]` to `fully_shard` in `configure_model`'


def group_mesh(size: int, device: torch.device, timeout: timedelta) -> DeviceMesh:
    """With the dimensions of ``ModelParallelStrategy``. All processes must call it."""
    if not dist.is_initialized():
        backend = dist.Backend.default_device_backend_map[device.type]
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    groups = [dist.new_subgroups(each, timeout=timeout)[0] for each in (size, 1)]
    ranks = [[rank] for rank in dist.get_process_group_ranks(groups[0])]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("data_parallel", "tensor_parallel"))


def has_shards(module: nn.Module) -> bool:
    return bool(fsdp_units(module)) or any(map(is_sharded, module.parameters()))


def check_shards(module: nn.Module, group: range, device: torch.device) -> None:
    """Of a module that has sharded itself. ``group`` are the processes of this one's group."""
    units = fsdp_units(module)
    for unit in units:
        unit.reshard()
    held = {weight for unit in units for weight in unit.parameters()}
    for name, weight in module.named_parameters():
        if not is_sharded(weight):
            continue
        mesh = weight.device_mesh
        ranks = mesh.mesh.flatten().tolist()
        if ranks != list(group):
            raise ValueError(
                f"{name} is sharded over the processes {ranks}, and this group has {list(group)}. Groups train apart,"
                f" so a mesh must be one group's. {_OWN_MESH}, or set `group_size` to the size of your mesh."
            )
        spread = [placement for placement, size in zip(weight.placements, mesh.shape, strict=True) if size > 1]
        if weight not in held or len(spread) > 1:
            raise ValueError(f"{name} is split by tensor parallelism, which these strategies don't have. {_OWN_MESH}.")
        if spread and not (isinstance(spread[0], Shard) or hasattr(spread[0], "split_factor")):
            raise ValueError(f"{name} is replicated over the group, and not sharded. {_OWN_MESH}.")
        if spread and spread[0].dim:  # type: ignore[attr-defined]
            raise ValueError(f"{name} must be sharded along its first dimension. Leave out `shard_placement_fn`.")
        if local_of(weight).device.type not in (device.type, "meta"):
            raise ValueError(f"The shards of {name} must stay on the device. Leave out FSDP2's `offload_policy`.")
