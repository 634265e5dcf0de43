"""The stand-in's operators, which check devices as CUDA does and run the CPU's kernels."""

import functools
import weakref
from numbers import Number

import torch
from torch import Tensor

from tests.support.standin.memory import (
    CPU_KERNEL,
    DEVICE,
    NAME,
    device_storage,
    device_view,
    follow,
    host_view,
    meter,
    on_device,
)

_aten = torch.ops.aten
_Generator, _is_cow, _data_ptr = torch.Generator, torch._C._is_cow_tensor, Tensor.data_ptr
_libraries = []  # a registration lasts as long as its library
_device_generators = weakref.WeakValueDictionary()  # by address, since a kernel is handed another Python object

_METADATA_ONLY = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_NO_KERNEL = {"empty", "empty_strided", "set_", "resize_", "_local_scalar_dense"}
_COPIES = {"copy_", "_to_copy"}
_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
_WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}
# torch would build these from other operators, and so round differently or look for a kernel of the device's own.
_ALSO_WHOLE = {*_COPIES, "clone", "_lazy_clone", "convolution", "convolution_backward"}


def _leaves(value):
    """Operators take only lists, tuples and dicts. torch's pytrees would double the time of a run."""
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in _leaves(each)]
    return _leaves(list(value.values())) if isinstance(value, dict) else [value]


def _map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, each) for each in value])
    if isinstance(value, dict):
        return {key: _map_tensors(function, each) for key, each in value.items()}
    return function(value) if isinstance(value, Tensor) else value


class _Signature:
    """What an operator's schema says, which is slow to ask."""

    def __init__(self, op):
        arguments = op._schema.arguments
        self.name = op._schema.name.partition("::")[2]
        self.written = {each.name: each.alias_info is not None and each.alias_info.is_write for each in arguments}
        self.tensors = [place for place, each in enumerate(arguments) if str(each.type) == "Tensor"]


_signature_of = functools.cache(_Signature)


def _check_devices(op, signature, args, kwargs):
    name = signature.name
    for argument, given in (*zip(signature.written, args, strict=False), *kwargs.items()):
        for value in _leaves(given):
            if isinstance(value, _Generator) and value._cdata not in _device_generators:
                raise RuntimeError(f"{op} on {DEVICE} got a generator of the cpu.")
            if isinstance(value, Tensor) and name in _HOST_INDICES and argument == "indices":
                if on_device(value) and value.dtype == torch.bool:
                    meter.note_sync()
                if on_device(args[0]):
                    continue
            if isinstance(value, Tensor) and not on_device(value) and (value.dim() or signature.written[argument]):
                raise RuntimeError(f"{op} got tensors on two devices: `{argument}` is on cpu, not on {DEVICE}.")


def _run(op, *args, **kwargs):
    """Any operator that involves the device."""
    signature = _signature_of(op)
    name = signature.name
    if name in _METADATA_ONLY or name == "set_" and len(args) > 1:
        return op.redispatch(CPU_KERNEL, *args, **kwargs)
    if name not in _COPIES:
        _check_devices(op, signature, args, kwargs)
    if meter.kernels is not None and name not in _NO_KERNEL:
        meter.note_kernel()
    target = kwargs.get("device") or (args[0].device if name in _COPIES else torch.device(DEVICE))
    if name in _WAITS or target.type == "cpu":
        meter.note_sync()
    if "device" in kwargs and target.type == NAME:
        kwargs["device"] = torch.device("cpu")

    views = {id(each): (each, host_view(each)) for each in _leaves((args, kwargs)) if on_device(each)}
    args, kwargs = _map_tensors(lambda each: views[id(each)][1] if id(each) in views else each, (args, kwargs))
    # The 2 of `x % 2` arrives as a number, where this overload wants a tensor.
    unwrapped = any(isinstance(args[place], Number) for place in signature.tensors if place < len(args))
    result = (op.overloadpacket if unwrapped else op)(*args, **kwargs)
    for tensor, host in views.values():
        follow(tensor, host)

    def back(output):
        for tensor, host in views.values():
            if output is host:
                return tensor
            if output.untyped_storage() is host.untyped_storage():
                return device_view(output, tensor.untyped_storage())
            if name == "_lazy_clone":
                source = tensor.untyped_storage()
                source.shared = True
                return device_view(output, device_storage(output.untyped_storage(), source.block))
        return device_view(output) if target.type == NAME else output

    return _map_tensors(back, result)


def _operators():
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, full = qualified.partition("::")
        name, _, overload = full.partition(".")
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
        if space == "aten" and (has("CPU") or full in _ALSO_WHOLE) and not has("CompositeImplicitAutograd"):
            yield full, getattr(getattr(_aten, name), overload or "default")


_OPERATORS = dict(_operators())  # looked up once, and not in every forked process


def register_operators():
    fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([fallback, kernels])
    fallback.fallback(_run, "PrivateUse1")
    for name, op in _OPERATORS.items():
        kernels.impl(name, functools.partial(_run, op), "PrivateUse1")


# What torch does not send through its dispatcher


class _DeviceGenerator(_Generator):
    device = property(lambda self: torch.device(DEVICE))


class _GeneratorType(type):
    def __call__(cls, device="cpu"):
        if torch.device(device).type != NAME:
            return _Generator(device)
        generator = _DeviceGenerator()
        _device_generators[generator._cdata] = generator
        return generator

    def __instancecheck__(cls, instance):
        return isinstance(instance, _Generator)


def _pointer(tensor):
    """Taking a pointer is asking for write access, which parts copy-on-write twins."""
    if on_device(tensor) and tensor.untyped_storage().shared:
        _data_ptr(host := host_view(tensor))
        follow(tensor, host)
    return _data_ptr(tensor)


def _unpinned(factory):
    return functools.wraps(factory)(lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs))


def patch_torch():
    torch.Generator = _GeneratorType("Generator", (), {})
    torch._C._is_cow_tensor = lambda tensor: _is_cow(host_view(tensor))
    Tensor.data_ptr = _pointer
    Tensor.pin_memory = lambda tensor, device=None: tensor
    for name in ("empty", "empty_like", "zeros", "zeros_like"):
        setattr(torch, name, _unpinned(getattr(torch, name)))
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda s: device_storage(clone(s.host)) if s.device.type == NAME else clone(s)
    torch.serialization.register_package(
        0, lambda _: None, lambda host, place: device_storage(host) if place.startswith(NAME) else None
    )
