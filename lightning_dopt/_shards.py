"""Tensors whose rows are spread over the processes of a group, as FSDP2 leaves them."""

from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

_ROWS = "__rows__"


def is_sharded(value: Any) -> TypeGuard[DTensor]:
    return isinstance(value, DTensor)


def local_of(tensor: Tensor) -> Tensor:
    """This process's rows, in the same memory. Any other tensor is returned as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


@dataclass(frozen=True)
class Cut:
    """How one tensor of this ``shape`` is spread. Only one dimension of the mesh has more than one process."""

    shape: torch.Size
    mesh: DeviceMesh
    placements: tuple[Placement, ...] = (Shard(0),)

    @classmethod
    def of(cls, tensor: DTensor) -> "Cut":
        return cls(tensor.shape, tensor.device_mesh, tuple(tensor.placements))

    @property
    def _dimension(self) -> int:
        return self.mesh.shape.index(self.mesh.size())

    @property
    def line(self) -> DeviceMesh:
        """That dimension alone."""
        return self.mesh if self.mesh.ndim == 1 else self.mesh[(self.mesh.mesh_dim_names or ())[self._dimension]]

    def rows_of(self, shard: int) -> slice:
        """As ``torch.chunk`` deals them. The last processes may have none."""
        rows = self.shape[0]
        each = -(-rows // self.mesh.size())
        return slice(min(shard * each, rows), min((shard + 1) * each, rows))

    def own_rows(self, whole: Tensor) -> Tensor:
        return whole[self.rows_of(self.mesh.get_local_rank(self._dimension))]

    def spread(self, local: Tensor) -> DTensor:
        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(local, self.mesh, self.placements, shape=self.shape, stride=stride)

    def sum_(self, tensor: Tensor) -> None:
        """Over the processes that hold the tensor's shards."""
        on_mesh = tensor.to(self.mesh.device_type)
        dist.all_reduce(on_mesh, group=self.mesh.get_group(self._dimension))
        tensor.copy_(on_mesh)


def as_piece(local: Tensor, rows: int) -> dict[str, Any]:
    """A shard in plain values, as a checkpoint holds it until it is joined with the others."""
    return {_ROWS: rows, "value": local}


def is_piece(value: Any) -> bool:
    return isinstance(value, dict) and _ROWS in value


def cut_of_piece(piece: dict[str, Any], mesh: DeviceMesh) -> Cut:
    return Cut(torch.Size([piece[_ROWS], *piece["value"].shape[1:]]), mesh)


def assign(tensor: Tensor, value: Any) -> None:
    """Copy in a ``value`` that is whole, or else sharded as ``tensor`` is."""
    if is_piece(value):
        value = value["value"]
    elif is_sharded(tensor) and not is_sharded(value):
        value = Cut.of(tensor).own_rows(value)
    local_of(tensor).data.copy_(local_of(value))


def spread_like(weight: DTensor, whole: Tensor) -> Tensor:
    """Sharded as ``weight`` is if it has that shape, and otherwise the same in every process."""
    if whole.shape == weight.shape:
        cut = Cut.of(weight)
        return cut.spread(cut.own_rows(whole).clone())
    return DTensor.from_local(whole, weight.device_mesh, [Replicate()] * weight.device_mesh.ndim)


def spread_state(weight: Any, state: Any) -> Any:
    """An optimizer's ``state`` for one weight, from whole tensors. Single numbers stay plain."""
    if not (is_sharded(weight) and isinstance(state, dict)):
        return state
    return {key: spread_like(weight, v) if isinstance(v, Tensor) and v.ndim else v for key, v in state.items()}
