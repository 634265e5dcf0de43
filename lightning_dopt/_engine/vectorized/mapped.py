"""The module's ``training_step`` under ``vmap``, with a row of its tensors for each worker or each direction."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_dopt._engine.host import Calls
from lightning_dopt._engine.steps.turns import Turns
from lightning_dopt._engine.structures import filled, map_tensors, rows_of, stack_of, tensors_of
from lightning_dopt._engine.vectorized import refusals
from lightning_dopt._engine.vectorized.layers import Layers
from lightning_dopt._engine.workers.overlay import Values
from lightning_dopt._engine.workers.population import Population


class _Outside(torch.autograd.Function):
    """Calls ``function`` outside ``vmap``, with all rows of the tensors at once. That is what a rule for it gets."""

    @staticmethod
    def forward(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> Any:
        raise NotImplementedError

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dimensions: Any, function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> Any:
        pairs = zip(tensors, dimensions[1:], strict=True)
        results = function(*(t.expand(info.batch_size, *t.shape) if d is None else t.movedim(d, 0) for t, d in pairs))
        return results, (0,) * len(results)


@dataclass
class Inputs:
    """Every tensor in here has a row for each of ``count``."""

    count: int
    tensors: dict[str, Tensor]
    """Parameters and buffers by name. The others are the same for all rows."""
    batch: Any
    attributes: Values
    shares_batch: bool = False
    """Whether the batch has no rows, since it is the same for all."""


class MappedStep:
    """Logs and metrics can't be mapped. Their calls are taken out of ``vmap``, and made for one row after another."""

    def __init__(self, population: Population, turns: Turns, calls: Calls) -> None:
        self._population, self._turns, self._calls = population, turns, calls
        self._results_of: dict[int, Any] = {}
        """By its id, what each metric's ``forward`` has last returned for all rows."""
        self._known: Any = None
        self._is_outside = False

    def _survey(self) -> None:
        population = self._population
        if self._known is population.weights:
            return
        refusals.check_module(population, self._calls.automatic)
        self._known, self._own = population.weights, population.parameters | population.buffers.named
        names, modules = {id(tensor): name for name, tensor in self._own.items()}, list(population.module.modules())
        self._slots: dict[str, list[tuple[Any, str]]] = {}
        for holder in (each for module in modules for each in (module._parameters, module._buffers)):
            for key, tensor in holder.items():
                if id(tensor) in names:
                    self._slots.setdefault(names[id(tensor)], []).append((holder, key))
        self._metrics = [module for module in modules if isinstance(module, Metric)]

    def _outside(self, function: Callable[[Any], Any], value: Any) -> Any:
        """``function`` gets ``value`` with all rows, and what it returns has all rows too."""
        box = []

        def call(row: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            self._is_outside = True
            try:
                box.append(function(filled(value, tensors)))
            finally:
                self._is_outside = False
            return row, *tensors_of(box[0])

        _, *results = _Outside.apply(call, self._row, *tensors_of(value))  # type: ignore[no-untyped-call]
        return filled(box[0], results)

    def _for_each_row(self, metric: Metric, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def in_turn(arguments: Any) -> Any:
            results = stack_of([method(*own, **named) for own, named in rows_of(arguments, self._count)])
            self._results_of[id(metric)] = results if results is not None else self._results_of.get(id(metric))
            return results

        return method(*args, **kwargs) if self._is_outside else self._outside(in_turn, (args, kwargs))

    def _log(self, log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """The first row's value goes through Lightning's checks, and the logs take all rows from the turns."""

        def once(values: Any) -> None:
            self._turns.logged_rows = values
            log(name, values[0] if isinstance(value, Tensor) else value, *args, **kwargs)
            self._turns.logged_rows = None

        if isinstance(value, Tensor):
            self._outside(once, value.detach())
        else:
            self._outside(lambda _: once(self._results_of.get(id(value))), None)

    @contextmanager
    def _bound(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        slots = [(holder, key, name) for name in tensors for holder, key in self._slots[name]]
        calls = [
            (m, name, partial(self._for_each_row, m, getattr(m, name)))
            for m in self._metrics
            for name in ("forward", "update")
        ]
        module: Any = self._population.module
        calls += [(module, "log", partial(self._log, module.log))] if hasattr(module, "log") else []
        # Straight into the dicts, since a module's `__setattr__` takes as long as a small layer.
        before = [vars(owner).get(name) for owner, name, _ in calls]
        for owner, name, call in calls:
            vars(owner)[name] = call
        for holder, key, name in slots:
            holder[key] = tensors[name]
        try:
            yield
            for holder, key, name in (slot for slot in slots if slot[0][slot[1]] is not tensors[slot[2]]):
                if name in self._population.parameters or getattr(holder[key], "shape", None) != tensors[name].shape:
                    raise refusals.refusal(f"the step replaces `{name}`", "Change it in place")
                tensors[name].copy_(holder[key].detach())
        finally:
            for holder, key, name in slots:
                holder[key] = self._own[name]
            for (owner, name, _), own in zip(calls, before, strict=True):
                vars(owner).pop(name) if own is None else vars(owner).update({name: own})

    def run(self, inputs: Inputs, index: int, randomness: str) -> tuple[Any, Values]:
        """The step's output, and the attributes that it was given or has assigned, each with all rows."""
        self._survey()
        population, box, self._count = self._population, [], inputs.count
        given = None if inputs.shares_batch else inputs.batch, list(inputs.attributes.values())
        swapped = {name: self._own[name] for name in inputs.tensors}

        def step(row: Tensor, tensors: dict[str, Tensor], others: list[Tensor]) -> list[Tensor]:
            (batch, values), self._row = filled(given, others), row
            with (
                population.attributes.trying(dict(zip(inputs.attributes, values, strict=True))) as attributes,
                self._bound(tensors),
                refusals.StaleReferences(swapped) if population.watching else nullcontext(),
                Layers(tensors, swapped, population.device),
            ):
                output = self._calls.training_step(inputs.batch if inputs.shares_batch else batch, index)
            box.append((output, attributes))
            return [row, *tensors_of(box[0])]

        with refusals.explaining(), refusals.keeping_settings(population), refusals.watching_helpers(population):
            rows = torch.arange(inputs.count)
            _, *results = torch.func.vmap(step, randomness=randomness)(rows, inputs.tensors, tensors_of(given))
        if population.watching or index == 0:
            refusals.check_leftovers(population)
        output, attributes = filled(box[0], results)
        return output, map_tensors(attributes, Tensor.detach)
