"""The module's ``training_step`` as a function of stacked tensors, with a row for each worker or each direction.

It reads no worker's state and changes none. What the step would log, assign or write is in the result, for the caller
to pass on. Only the module's metrics, which all workers share, are updated as it runs.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_dopt._engine.loop import loss_in
from lightning_dopt._engine.module.overlay import Values
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.vectorized import refusals
from lightning_dopt._engine.vectorized.layers import Layers
from lightning_dopt._engine.vectorized.metrics import MetricCalls
from lightning_dopt._structures import filled, map_tensors, tensors_of


@dataclass(frozen=True)
class Inputs:
    """Every tensor in here has a row for each of ``count``. Entries that it lacks are the module's own, for all."""

    count: int
    weights: dict[str, Tensor]
    state: dict[str, Tensor]
    """Buffers and frozen weights, which the step may write to."""
    attributes: Values
    batch: Any
    index: int
    shares_batch: bool = False
    """Whether all rows have the same batch, which then has no rows."""
    randomness: Literal["same", "different", "error"] = "different"


class Log(NamedTuple):
    """A call of ``self.log``. ``rows`` has each row's value, unless ``value`` is a number or there is none yet."""

    name: str
    value: Any
    rows: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Outputs:
    """Every tensor in here has rows too."""

    output: Any
    state: dict[str, Tensor]
    attributes: Values
    """Those that were given, and those that the step has assigned."""
    logs: list[Log]
    gradients: dict[str, Tensor] = field(default_factory=dict)


class PureStep:
    """For the module's structure as it is now."""

    def __init__(self, module: WorkerModule, training_step: Callable[[Any, int], Any]) -> None:
        self._module = module
        self._training_step = training_step
        self.weights = module.weights
        self._own = module.parameters | module.buffers.named
        names = {id(tensor): name for name, tensor in self._own.items()}
        layers = list(module.root.modules())
        self._slots: dict[str, list[tuple[Any, str]]] = {}
        for holder in (each for layer in layers for each in (layer._parameters, layer._buffers)):
            for key, tensor in holder.items():
                if id(tensor) in names:
                    self._slots.setdefault(names[id(tensor)], []).append((holder, key))
        self._metrics = [layer for layer in layers if isinstance(layer, Metric)]

    def forward(self, inputs: Inputs) -> Outputs:
        # BatchNorm's rule for vmap updates a copy of statistics that are not contiguous.
        state = {name: rows.clone(memory_format=torch.contiguous_format) for name, rows in inputs.state.items()}
        given = None if inputs.shares_batch else inputs.batch, list(inputs.attributes.values())
        swapped = {name: self._own[name] for name in (*inputs.weights, *state)}
        logs: list[Log] = []
        outline: Any = None

        def step(row: Tensor, tensors: dict[str, Tensor], others: list[Tensor]) -> list[Tensor]:
            nonlocal outline
            batch, values = filled(given, others)
            metric_calls = MetricCalls(row)
            logged: list[Tensor] = []

            def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
                if isinstance(value, Tensor):
                    logged.append(value.detach().clone())  # the step may go on to change it
                logs.append(Log(name, value, metric_calls.results.get(id(value)), args, kwargs))

            with (
                self._module.attributes.trying(dict(zip(inputs.attributes, values, strict=True))) as attributes,
                _replacing([(self._module.root, "log", log), *metric_calls.replacements(self._metrics)]),
                self._bound(tensors),
                refusals.StaleReferences(swapped) if self._module.searching else nullcontext(),
                Layers(tensors, swapped, self._module.device),
            ):
                output = self._training_step(inputs.batch if inputs.shares_batch else batch, inputs.index)
            outline = output, attributes, logged
            return [row, *tensors_of(outline)]

        mapped = torch.func.vmap(step, randomness=inputs.randomness)
        _, *results = mapped(torch.arange(inputs.count), inputs.weights | state, tensors_of(given))
        output, attributes, logged = filled(outline, results)
        for number, call in enumerate(logs):
            if isinstance(call.value, Tensor):
                rows = logged.pop(0)
                logs[number] = call._replace(value=rows[0], rows=rows)
        return Outputs(output, state, map_tensors(attributes, Tensor.detach), logs)

    @torch.enable_grad()
    def forward_and_backward(self, inputs: Inputs, factors: Tensor | float) -> Outputs:
        """With the gradients of each row's loss times its factor. A weight that the loss does not use has none."""
        trainable = [name for name in inputs.weights if self._own[name].requires_grad]
        leaves = {name: rows.detach().requires_grad_(name in trainable) for name, rows in inputs.weights.items()}
        inputs = replace(inputs, weights=leaves)
        outputs = self.forward(inputs)
        losses = loss_in(outputs.output)
        gradients = {}
        if isinstance(losses, Tensor) and losses.numel() == inputs.count:
            seed = (
                factors.view_as(losses).to(losses) if isinstance(factors, Tensor) else torch.full_like(losses, factors)
            )
            targets = [*(leaves[name] for name in trainable), *(self._own[name] for name in trainable)]
            try:
                found = torch.autograd.grad(losses, targets, seed, allow_unused=True)
            except RuntimeError as error:
                if refusals.is_from_recomputing(error):
                    with refusals.refusing_to_recompute():  # so that the error comes from the user's own line
                        self.forward(inputs)
                raise
            for name, stale in zip(trainable, found[len(trainable) :], strict=True):
                if stale is not None:
                    raise refusals.by_another_name(name)
            gradients = {name: rows for name, rows in zip(trainable, found, strict=False) if rows is not None}
        return replace(outputs, output=map_tensors(outputs.output, Tensor.detach), gradients=gradients)

    @contextmanager
    def _bound(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        slots = [(holder, key, name) for name in tensors for holder, key in self._slots[name]]
        for holder, key, name in slots:
            holder[key] = tensors[name]
        try:
            yield
            for holder, key, name in slots:
                if holder[key] is tensors[name]:
                    continue
                if name in self._module.parameters or getattr(holder[key], "shape", None) != tensors[name].shape:
                    raise refusals.refusal(f"the step replaces `{name}`", "Change it in place")
                tensors[name].copy_(holder[key].detach())
        finally:
            for holder, key, name in slots:
                holder[key] = self._own[name]


@contextmanager
def _replacing(methods: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Straight in the objects' dicts, since a module's ``__setattr__`` takes as long as a small layer."""
    before = [vars(owner).get(name) for owner, name, _ in methods]
    for owner, name, method in methods:
        vars(owner)[name] = method
    try:
        yield
    finally:
        for (owner, name, _), own in zip(methods, before, strict=True):
            if own is None:
                del vars(owner)[name]
            else:
                vars(owner)[name] = own
