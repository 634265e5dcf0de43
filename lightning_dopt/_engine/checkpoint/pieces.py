"""Putting shards together again, so that a checkpoint holds whole tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_dopt._shards import cut_of_piece, is_piece, is_sharded, local_of


def gathered(value: Any, mesh: DeviceMesh, keeps: bool) -> Any:
    """``value`` with whole tensors on the host, if this process ``keeps`` them. It is a collective of the group.

    Only one tensor at a time is whole on the device.
    """
    known: dict[Any, Any] = {}

    def to_host(tensor: DTensor, otherwise: Any) -> Any:
        on_device = tensor.full_tensor()
        return on_device.detach().to("cpu", copy=True) if keeps else otherwise

    def whole(item: Any) -> Any:
        if is_piece(item):
            return to_host(cut_of_piece(item, mesh).spread(item["value"]), item)
        if is_sharded(item):
            key = local_of(item).untyped_storage(), item.shape  # tied weights stay one tensor
            if key not in known:
                known[key] = to_host(item, item)
            return known[key]
        if isinstance(item, dict):
            result = item.copy()
            result.update({key: whole(each) for key, each in item.items()})
            if hasattr(item, "_metadata"):
                result._metadata = item._metadata  # type: ignore[attr-defined]
            return result
        return type(item)(map(whole, item)) if type(item) in (list, tuple) else item

    return whole(value)


def _joined(first: Any, everyones: Sequence[Any]) -> Any:
    if is_piece(first):
        return torch.cat([each["value"] for each in everyones])
    if isinstance(first, dict):
        return {key: _joined(item, [each.get(key, item) for each in everyones]) for key, item in first.items()}
    if type(first) in (list, tuple):
        return type(first)(_joined(item, [each[index] for each in everyones]) for index, item in enumerate(first))
    return first


def _has_pieces(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else []
    return is_piece(value) or any(map(_has_pieces, items))


def joined(records: Mapping[int, Any], shards: int) -> dict[int, Any]:
    """The workers' records as a run without shards would have saved them. Each group must be there whole."""
    result = dict(records)
    for first in (worker for worker in records if worker % shards == 0 and _has_pieces(records[worker])):
        group = [records[worker] for worker in range(first, first + shards)]
        pending = {name: each for name, each in group[0]["gradients"].items() if is_piece(each)}
        gradients = _joined(pending, [record["gradients"] for record in group])
        for worker, record in enumerate(group, first):
            result[worker] = {key: value for key, value in record.items() if key != "replica"}
            result[worker]["gradients"] = record["gradients"] | gradients
        if "replica" in group[0]:
            result[first]["replica"] = _joined(group[0]["replica"], [record.get("replica", {}) for record in group])
    return result


def with_their_groups(workers: Sequence[int], shards: int) -> list[int]:
    return sorted({worker - worker % shards + shard for worker in workers for shard in range(shards)})
