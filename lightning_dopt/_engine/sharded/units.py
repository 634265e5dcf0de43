"""Handing a module to FSDP2, unit by unit. The module keeps its class."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from lightning_dopt._engine.module.ties import find_ties
from lightning_dopt.arguments import suggestion

Kinds = Sequence[type | str]


class Root(nn.Module):
    """Holds the weights that lie in no unit, and gathers them around any of the module's methods."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.is_running = False

    def forward(self, call: Callable[[], Any]) -> Any:
        self.is_running = True
        try:
            return call()
        finally:
            self.is_running = False

    def around(self, method: Callable[..., Any]) -> Callable[..., Any]:
        root: Any = self

        @wraps(method)
        def gathered(*args: Any, **kwargs: Any) -> Any:
            if root.is_running:
                return method(*args, **kwargs)
            output = root(partial(method, *args, **kwargs))
            if not torch.is_grad_enabled():
                root.reshard()
            return output

        gathered.root = root  # type: ignore[attr-defined]
        return gathered


def top_of(module: nn.Module) -> nn.Module:
    """Its ``Root``, or else itself."""
    return getattr(vars(module).get("forward"), "root", module)


def fsdp_units(module: nn.Module) -> list[Any]:
    return [each for each in top_of(module).modules() if isinstance(each, FSDPModule)]


def _is_of(layer: nn.Module, kind: type | str) -> bool:
    if isinstance(kind, type):
        return isinstance(layer, kind)
    package, _, name = kind.rpartition(".")
    return any(each.__name__ == name and each.__module__.startswith(package) for each in type(layer).__mro__)


def _named(module: nn.Module, kinds: Kinds) -> list[nn.Module]:
    layers = list(module.modules())[1:]
    for kind in kinds:
        if not any(_is_of(layer, kind) for layer in layers):
            name = kind if isinstance(kind, str) else kind.__name__
            hint = suggestion(name, {type(layer).__name__ for layer in layers})
            raise ValueError(f"`shard` names {name}, and the module has no such layer.{hint}")
    return [layer for layer in layers if any(_is_of(layer, kind) for kind in kinds)]


def _blocks(layer: nn.Module) -> Iterator[nn.Module]:
    """What a Hugging Face model declares, or else the outermost layers that stand in a list with others of a class."""
    declared = getattr(layer, "_no_split_modules", None) or ()
    if found := [each for each in layer.modules() if each is not layer and type(each).__name__ in declared]:
        yield from found
        return
    children = [child for child in layer.children() if list(child.parameters())]
    counts = Counter(map(type, children)) if isinstance(layer, nn.ModuleList | nn.Sequential) else Counter()
    for child in children:
        if counts[type(child)] > 1 and _can_be_called(child):
            yield child
        else:
            yield from _blocks(child)


def _can_be_called(layer: nn.Module) -> bool:
    return type(layer).forward is not nn.Module.forward


def units_of(module: nn.Module, kinds: Kinds) -> list[nn.Module]:
    """Inner ones first. A layer whose weight is tied to one outside it is no unit, since both must be in one."""

    def places(layer: nn.Module) -> Counter[int]:
        return Counter(id(weight) for each in layer.modules() for weight in each.parameters(recurse=False))

    everywhere = places(module)
    chosen = set(_named(module, kinds) if kinds else _blocks(module))
    units = [layer for layer in module.modules() if layer in chosen and _can_be_called(layer)]
    return [unit for unit in reversed(units) if all(everywhere[key] == count for key, count in places(unit).items())]


def _refuse_what_fsdp_lacks(module: nn.Module, units: Sequence[nn.Module]) -> None:
    weights = dict(module.named_parameters())
    for name, weight in weights.items():
        if not weight.is_contiguous():
            raise ValueError(
                f"FSDP2 can't shard {name}, which is not contiguous, as with `channels_last`. Convert only the inputs."
            )
    real = {name: weight for name, weight in weights.items() if not weight.is_meta}
    for name, tie in find_ties(real, real).items():
        raise ValueError(f"FSDP2 would part {name} from {tie.to}, whose memory it shares. Make them one parameter.")
    taken: set[nn.Parameter] = set()
    for unit in (*units, module):
        own = set(unit.parameters()) - taken
        taken |= own
        if len(dtypes := {str(weight.dtype) for weight in own if weight.requires_grad and weight.ndim}) > 1:
            raise ValueError(
                f"FSDP2 needs one dtype in a unit, and {type(unit).__name__} has {' and '.join(sorted(dtypes))}. Name"
                " the layers that differ in `shard=[...]`, which makes them units of their own."
            )


def shard(module: nn.Module, mesh: DeviceMesh, kinds: Kinds, methods: Collection[str], steps_by_hand: bool) -> None:
    """The ``methods`` of the module, and the ``forward`` of its children, may then use any weight outside a unit."""
    units = units_of(module, kinds)
    _refuse_what_fsdp_lacks(module, units)
    scalars = {weight for weight in module.parameters() if not weight.ndim}
    for unit in units:
        fully_shard(unit, mesh=mesh, ignored_params=scalars)
    root = Root(module)
    fully_shard(root, mesh=mesh, ignored_params=scalars, reshard_after_forward=steps_by_hand)
    for name in ("forward", *methods):
        setattr(module, name, root.around(getattr(module, name)))
    for child in module.children():
        if child not in units and list(child.parameters()) and _can_be_called(child):
            child.forward = root.around(child.forward)
