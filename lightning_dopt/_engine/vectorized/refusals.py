"""Under ``vmap`` Python runs once for all workers. These checks refuse a step for which that makes a difference."""

import inspect
import random
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_dopt import _seeds
from lightning_dopt._changes import Watch
from lightning_dopt._engine.comm.transport import is_device_error
from lightning_dopt._engine.module.contents import GENERATORS
from lightning_dopt._engine.module.reach import holder_of
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._structures import tensors_of

_LIBRARIES = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_utilities", "lightning_dopt")
_SIGNS_OF_READING = (".item()", "data-dependent", "have storage", "dynamic shape")
_TAKE_IN_A_HOOK = "Take the item in `on_train_batch_start`, and assign it to an attribute"


class NotVectorizable(RuntimeError):
    """Given the cause and what to do about it, the message adds the other way out."""


def refusal(cause: str, way_out: str) -> NotVectorizable:
    return NotVectorizable(
        f"`vectorize` can't run the workers' steps as one, because {cause}. {way_out}, or pass `vectorize=False`."
    )


def check_module(module: WorkerModule, automatic: bool) -> None:
    if not automatic:
        raise refusal("the module uses manual optimization", "Return the loss from `training_step`")
    if module.weights.ties:
        raise refusal(f"{min(module.weights.ties)} shares memory with another weight", "Tie the parameters themselves")
    for name, layer in module.root.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise refusal(f"`{name}` has sparse gradients", "Give it `sparse=False`")
        if isinstance(layer, nn.SyncBatchNorm):
            raise refusal(f"`{name}` is a SyncBatchNorm", "Turn `sync_batchnorm` off")


def _is_library(filename: str) -> bool:
    """Whether the file is torch's, Lightning's, ours or Python's own."""
    path = Path(filename)
    packages = [folder.name for folder in path.parents if (folder / "__init__.py").exists()]
    return (bool(packages) and packages[-1] in _LIBRARIES) or path.name == "contextlib.py"


def _users_line(error: BaseException, module: nn.Module) -> str:
    """The innermost that the error has passed. For what was found afterwards, it is where the step begins."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_library(frame.filename)]
    # A model from another package is not the user's to change, but the call of it is.
    frames = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    if frames:
        return f"`{frames[-1].line}` ({frames[-1].filename}, line {frames[-1].lineno})"
    step: Any = inspect.unwrap(getattr(module, "training_step", module.forward))
    if not hasattr(step, "__code__"):
        return "`training_step`"
    return f"`training_step` ({step.__code__.co_filename}, line {step.__code__.co_firstlineno})"


def is_from_recomputing(error: BaseException) -> bool:
    files = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
    return torch.utils.checkpoint.__file__ in files


def refusing_to_recompute() -> AbstractContextManager[None]:
    return torch.autograd.graph.disable_saved_tensors_hooks("activation checkpointing")


@contextmanager
def explaining(module: nn.Module) -> Iterator[None]:
    """Gives every refusal the user's own line, and makes one of what fails under ``vmap``."""
    try:
        yield
    except NotVectorizable as error:
        error.args = (f"{error} See {_users_line(error, module)}.",)
        raise
    except RuntimeError as error:
        if is_device_error(error):
            raise
        line = _users_line(error, module)
        if is_from_recomputing(error):
            raise refusal(f"{line} uses activation checkpointing", "Turn that off") from error
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        way_out = "Write that with other operations"
        if any(sign in str(error) for sign in _SIGNS_OF_READING):
            way_out = "It reads a tensor's value, as `.item()` and an `if` do, so keep to tensors and `torch.where`"
        raise refusal(f"{line} fails under `torch.func.vmap`: {reason}", way_out) from error


@contextmanager
def drawing_only_from_torch(seed: int, module: WorkerModule) -> Iterator[None]:
    """It seeds the global streams."""
    _seeds.seed_globals(seed, module.device)
    yield
    after = random.random(), np.random.random()  # noqa: NPY002
    _seeds.seed_globals(seed)
    drawn = []
    if after[0] != random.random():
        drawn.append("Python's `random`")
    if after[1] != np.random.random():  # noqa: NPY002
        drawn.append("NumPy's `random` generator")
    if drawn:
        raise _drawing_from(drawn[0])


def _drawing_from(generator: str) -> NotVectorizable:
    return refusal(
        f"the step draws from {generator}, which would be one stream for all workers",
        "Draw from torch's global generator, or in the data set or `on_after_batch_transfer`",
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
def _keeping_settings(module: WorkerModule) -> Iterator[None]:
    """A change to the optimizer's settings would reach only the active worker."""
    groups = [group for optimizer in module.optimizers.all for group in optimizer.param_groups]
    before = [dict(group) for group in groups]
    yield
    if groups != before:
        raise refusal("the step changes a setting of the optimizer", "Change it in `on_train_batch_start`")


class _Tripwire(Iterator[Any]):
    def __init__(self, path: str, iterator: Iterator[Any]) -> None:
        self._path = path
        self._iterator = iterator

    def __next__(self) -> Any:
        raise refusal(f"the step takes from the iterator `{self._path}`", _TAKE_IN_A_HOOK)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


@contextmanager
def _withholding_iterators(module: WorkerModule) -> Iterator[None]:
    """An iterator, which all workers share, would move once and not once for each."""
    places = [(path, holder, key, holder[key]) for path, holder, key in module.iterator_places()]
    for path, holder, key, iterator in places:
        holder[key] = _Tripwire(path, iterator)
    try:
        yield
    finally:
        for _, holder, key, iterator in places:
            holder[key] = iterator


def _stands_for_all(value: Any) -> bool:
    return isinstance(value, Tensor) and torch.func.debug_unwrap(value) is not value


def _check_leftovers(module: WorkerModule) -> None:
    """Nothing that stands for all workers may outlive the step."""
    found = module.reachable()
    leftovers = [path for path, value in found.items() if _stands_for_all(value)]
    if not leftovers:
        return
    # Any further look at the module would stumble over them.
    module.searching = 0
    holder: Any
    for holder in filter(None, map(holder_of, found.values())):
        for key in list(holder if isinstance(holder, dict) else range(len(holder))):
            if _stands_for_all(holder[key]):
                holder[key] = torch.func.debug_unwrap(holder[key]).detach()
    raise refusal(
        f"the step keeps a tensor in `{leftovers[0]}`, which stands for all workers",
        "Return it from the step, and keep it in `on_train_batch_end`",
    )


@contextmanager
def checking_the_step(module: WorkerModule, index: int) -> Iterator[None]:
    """Around any mapped step on the ``index``-th batch of an epoch."""
    module.read_nested(module.active.index)
    with _keeping_settings(module), _withholding_iterators(module):
        yield
    changed, has_collected = module.nested.peek(may_wait=module.searching > 0)
    if changed or has_collected or module.searching or index == 0:
        _check_leftovers(module)
    for path, value in changed.items():
        if isinstance(value, GENERATORS):
            raise _drawing_from(f"`{path}`")
        raise refusal(
            f"the step changes `{path}` in place, which would happen once for all workers",
            "Keep it in a buffer or directly in an attribute of the module, or change it in a batch hook",
        )


@contextmanager
def changing_no_shared_state(module: WorkerModule, shared_weights: Mapping[str, Tensor]) -> Iterator[None]:
    """What the step changes in place is changed once, where each worker should have changed its own."""
    watch = Watch(shared_weights, by_value=False)
    before = set(module.frozen.originals)
    try:
        yield
    finally:  # the backward pass may have failed for it
        if written := watch.written():
            cause = f"the step writes to a weight that the workers share, `{written[0]}`"
            raise refusal(cause, "Write in a batch hook")
    module.capture()
    if changed := module.frozen.originals.keys() - before:
        raise refusal(f"the step changes `{min(changed)}` in place", "Register it as a buffer")
