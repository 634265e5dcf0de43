"""torch.distributed for the stand-in: gloo underneath, with NCCL's rules for where tensors must be."""

import functools
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.standin.memory import NAME, host_view, meter, on_device

_COLLECTIVES = ("all_reduce", "broadcast", "reduce", "all_gather", "all_gather_into_tensor", "gather", "scatter")
_COLLECTIVES += ("reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single")
_POINT_TO_POINT = ("send", "recv", "isend", "irecv")
_OF_OBJECTS = ("all_gather_object", "broadcast_object_list", "gather_object", "send_object_list", "recv_object_list")


def patch_distributed():
    real = SimpleNamespace(**vars(dist))
    claimed = {}  # the backend that each group was asked for; the default group is None

    def get_backend(group=None):
        return claimed.get(group, claimed[None])

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        claimed.clear()
        claimed[None] = str(backend or "nccl")
        real.init_process_group("gloo", *args, **kwargs)

    def new_group(*args, backend=None, device_id=None, **kwargs):
        group = real.new_group(*args, backend="gloo", **kwargs)
        claimed[group] = str(backend or claimed[None])
        return group

    def barrier(group=None, async_op=False, device_ids=None):
        if get_backend(group) == "nccl" and not async_op:
            meter.note_sync()
        return real.all_reduce(torch.zeros(1), group=group, async_op=async_op)

    def checked(name, *args, **kwargs):
        given = [*args, *kwargs.values()]
        backend = get_backend(next((each for each in given if isinstance(each, dist.ProcessGroup)), None))
        if name in _OF_OBJECTS:
            if backend == "nccl":
                meter.note_sync()
            return getattr(real, name)(*args, **kwargs)
        tensors = [each for each in tree_leaves(given) if isinstance(each, Tensor)]
        if backend == "nccl" and not all(on_device(each) and each.is_contiguous() for each in tensors):
            raise RuntimeError(f"NCCL's {name} takes only contiguous tensors on the device.")
        if backend == "gloo" and name in _POINT_TO_POINT and any(map(on_device, tensors)):
            raise RuntimeError(f"gloo's {name} takes only tensors on the host.")
        args, kwargs = tree_map(host_view, (args, kwargs))
        if name == "all_reduce" and kwargs.get("op") == dist.ReduceOp.AVG and not tensors[0].is_floating_point():
            mean = host_view(tensors[0]).double()  # NCCL averages whole numbers too, and gloo does not
            real.all_reduce(mean, op=dist.ReduceOp.AVG, group=kwargs.get("group"))
            host_view(tensors[0]).copy_(mean)
            return barrier(kwargs.get("group"), async_op=True) if kwargs.get("async_op") else None
        return getattr(real, name)(*args, **kwargs)

    def p2p_op(op, tensor, peer=None, group=None, tag=0):
        return functools.partial(op, tensor, peer, group=group, tag=tag)

    for name in (*_COLLECTIVES, *_POINT_TO_POINT, *_OF_OBJECTS):
        setattr(dist, name, functools.partial(checked, name))
    dist.get_backend, dist.init_process_group, dist.new_group = get_backend, init_process_group, new_group
    dist.barrier, dist.P2POp, dist.batch_isend_irecv = barrier, p2p_op, lambda batch: [start() for start in batch]
    dist.Backend.default_device_backend_map[NAME] = "nccl"
