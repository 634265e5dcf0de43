"""Under ``vmap`` Python runs once for all workers. These checks refuse a step for which that makes a difference."""

import io
import os
import random
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_dopt import _seeds
from lightning_dopt._engine.comm.transport import is_device_error
from lightning_dopt._engine.structures import tensors_of
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.reach import holder_of

_TAKE_IN_A_HOOK = "Take the item in `on_train_batch_start`, and assign it to an attribute"


class NotVectorizable(RuntimeError):
    """Given the cause and what to do about it, the message adds the other way out."""


def refusal(cause: str, way_out: str) -> NotVectorizable:
    return NotVectorizable(
        f"`vectorize` can't run the workers' steps as one, because {cause}. {way_out}, or pass `vectorize=False`."
    )


def check_module(population: Population, automatic: bool) -> None:
    if not automatic:
        raise refusal("the module uses manual optimization", "Return the loss from `training_step`")
    if population.weights.ties:
        raise refusal(
            f"{min(population.weights.ties)} shares memory with another weight", "Tie the parameters themselves"
        )
    for name, layer in population.module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise refusal(f"`{name}` has sparse gradients", "Give it `sparse=False`")
        if isinstance(layer, nn.SyncBatchNorm):
            raise refusal(f"`{name}` is a SyncBatchNorm", "Turn `sync_batchnorm` off")


def _users_line(error: BaseException) -> str:
    """The innermost line that is not torch's, Lightning's or ours."""
    libraries = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_utilities", "lightning_dopt")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        folders = frame.filename.split(os.sep)[:-1]
        packages = [
            name for n, name in enumerate(folders, 1) if os.path.exists(os.sep.join([*folders[:n], "__init__.py"]))
        ]
        if not (packages and packages[0] in libraries) and os.path.basename(frame.filename) != "contextlib.py":
            return f"`{frame.line}` ({frame.filename}, line {frame.lineno})"
    return "the step"


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, NotVectorizable) or is_device_error(error):
            raise
        reason = str(error).partition("\n")[0].partition(". ")[0]
        way_out = "If it reads a tensor's value, as `.item()` and an `if` do, keep to tensors and `torch.where`"
        raise refusal(f"{_users_line(error)} fails under `torch.func.vmap`: {reason.rstrip('.')}", way_out) from error


def _state_of(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    return repr(generator.getstate() if isinstance(generator, random.Random) else generator.get_state()[1:3])


@contextmanager
def drawing_only_from_torch(seed: int, population: Population) -> Iterator[None]:
    """It seeds the global streams. In the first batches it also watches the module's own generators."""
    _seeds.seed_globals(seed, population.device)
    kinds = np.random.Generator | np.random.RandomState | random.Random
    reachable = population.reachable() if population.watching else {}
    own = {path: (each, _state_of(each)) for path, each in reachable.items() if isinstance(each, kinds)}
    yield
    after = random.random(), np.random.random()  # noqa: NPY002
    _seeds.seed_globals(seed)
    drawn = [f"`{path}`" for path, (generator, state) in own.items() if _state_of(generator) != state]
    drawn += ["Python's `random`"] if after[0] != random.random() else []
    drawn += ["NumPy's `random` generator"] if after[1] != np.random.random() else []  # noqa: NPY002
    if drawn:
        raise refusal(
            f"the step draws from {drawn[0]}, which would give all workers the same numbers",
            "Draw from torch, or in the data set or `on_after_batch_transfer`",
        )


def by_another_name(name: str) -> NotVectorizable:
    return refusal(
        f"the step uses `{name}` through a reference that it has kept, which is only one worker's",
        "Take it from the module in the step",
    )


class StaleReferences(TorchFunctionMode):
    """The module's own tensors have been swapped out, so any use of them is through a list or a closure."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in tensors.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in ("__get__", "__hash__"):
            for tensor in tensors_of([args, kwargs]):
                if id(tensor) in self._names:
                    raise by_another_name(self._names[id(tensor)])
        return func(*args, **kwargs or {})


@contextmanager
def keeping_settings(population: Population) -> Iterator[None]:
    """A change to the optimizer's settings would reach only the active worker."""
    groups = [group for optimizer in population.optimizers.all for group in optimizer.param_groups]
    before = [dict(group) for group in groups]
    yield
    if groups != before:
        raise refusal("the step changes a setting of the optimizer", "Change it in `on_train_batch_start`")


def _numbers_in(value: Any) -> dict[Any, float]:
    holder = holder_of(value) or {}
    entries = holder.items() if isinstance(holder, dict) else enumerate(holder)
    return {key: entry for key, entry in entries if isinstance(entry, int | float) and entry == entry}


@contextmanager
def watching_helpers(population: Population) -> Iterator[None]:
    """In the first batches: an iterator or a counter that all workers share moves once, and not once for each."""
    found = population.reachable() if population.watching else {}
    before = {path: _numbers_in(value) for path, value in found.items()}
    yield
    for path, value in found.items():
        now = _numbers_in(value)
        moved = [key for key, number in before[path].items() if now.get(key, number) != number]
        is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
        if is_iterator and moved:
            raise refusal(f"the step takes from the iterator `{path}`", _TAKE_IN_A_HOOK)
        if is_iterator and holder_of(value) is None:  # such as a generator, which does not show how far it is
            population.warn(
                f"If the step takes from `{path}`, `vectorize` gives all workers one item. {_TAKE_IN_A_HOOK}."
            )
        elif moved:
            population.warn(
                f"The step changes `{path}.{moved[0]}`. Under `vectorize` that happens once for all workers, and not"
                " once for each. If the loss depends on it, use `global_step` or an attribute of the module."
            )


def _stands_for_all(value: Any) -> bool:
    return isinstance(value, Tensor) and torch.func.debug_unwrap(value) is not value


def check_leftovers(population: Population) -> None:
    """Nothing that stands for all workers may outlive the step."""
    found = population.reachable()
    leftovers = [path for path, value in found.items() if _stands_for_all(value)]
    if not leftovers:
        return
    # Any further look at the module would stumble over them.
    population.watching = 0
    holder: Any
    for holder in filter(None, map(holder_of, found.values())):
        for key in list(holder if isinstance(holder, dict) else range(len(holder))):
            if _stands_for_all(holder[key]):
                holder[key] = torch.func.debug_unwrap(holder[key]).detach()
    raise refusal(
        f"the step keeps a tensor in `{leftovers[0]}`, which stands for all workers",
        "Return it from the step, and keep it in `on_train_batch_end`",
    )


def check_shared_state(population: Population) -> None:
    """What the step has changed in place was changed once, where each worker should have changed its own."""
    before = {*population.nested.places(), *population.frozen.originals}
    population.collect()
    for name in sorted({*population.nested.places(), *population.frozen.originals} - before):
        raise refusal(f"the step changes `{name}` in place", "Register it as a buffer")
