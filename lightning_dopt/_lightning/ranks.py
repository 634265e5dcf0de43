"""What ``world_size`` and ``global_rank`` mean to a module: workers where it trains, processes where it splits data."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_dopt._engine.data.plans import length_of
from lightning_dopt._lightning import hooks
from lightning_dopt._patching import patched

_SIZE = "world_size"
_RANK = "global_rank"
_ONCE_IN_A_PROCESS = ("val", "test", "predict", "checkpoint", "teardown", "prepare_data")
"""Parts of the names of hooks that work for a process, whatever its workers."""


def _overrides(callback: pl.Callback, hook: str) -> bool:
    method = getattr(callback, hook)
    return getattr(method, "__func__", method) is not getattr(pl.Callback, hook)


def _loaders_in(given: Any) -> list[Any]:
    given = getattr(given, "iterables", given)
    if isinstance(given, dict | list | tuple):
        found = [each for part in (given.values() if isinstance(given, dict) else given) for each in _loaders_in(part)]
        return found or [given]
    return [given] if isinstance(given, DataLoader) else []


def _batch_size(loader: Any) -> int | None:
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def _share(loader: Any) -> tuple[Any, ...]:
    """It differs between loaders that take different parts of the data."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    replicas = sampler.num_replicas if isinstance(sampler, DistributedSampler) else None
    return length_of(getattr(loader, "dataset", loader)), length_of(sampler), replicas


class Ranks:
    """``workers`` gives their number as far as it is known, and ``turn`` the worker whose code is running."""

    def __init__(
        self, trainer: pl.Trainer, processes: int, workers: Callable[[], int], turn: Callable[[], int | None]
    ) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._processes = processes
        self._workers = workers
        self._turn = turn
        self._actions: list[str] = []
        self._data_size: int | None = None
        """While a data hook runs, what it is told."""
        self._read_for_data: set[str] = set()
        self._told_in_setup: int | None = None
        self._first_use: dict[str, str] = {}
        """For each hook, whether it has first read the size or first gathered."""
        self._in_setup = ExitStack()
        self._stack = ExitStack()
        self._stack.enter_context(self._in_setup)
        self._watch_callbacks()
        for owner in (self._module, getattr(trainer, "datamodule", None)):
            if hooks.defines(owner, "setup"):
                self._in_setup.enter_context(patched((owner, "setup", self._watching_setup(owner.setup))))  # type: ignore[union-attr]

    def _watch_callbacks(self) -> None:
        """The module knows the running hook's name. Whose it is, Lightning tells only its profiler."""
        profiler: Any = self._trainer.profiler  # type: ignore[attr-defined]
        profile = profiler.profile

        @contextmanager
        def noting(action: str) -> Iterator[Any]:
            self._actions.append(action)
            try:
                with profile(action) as result:
                    yield result
            finally:
                self._actions.pop()

        own = [hook for hook in vars(pl.Callback) if not hook.startswith("_") and hooks.defines(self._module, hook)]
        own = [hook for hook in own if hook not in ("state_dict", "load_state_dict", "setup")]
        if any(_overrides(callback, hook) for callback in hooks.callbacks_of(self._trainer) for hook in own):
            self._stack.enter_context(patched((profiler, "profile", noting)))

    def _training_hook(self) -> str | None:
        """The running hook, if it is the module's own and has to do with training."""
        hook = self._module._current_fx_name
        if not hook or hook == "setup" or self._trainer.evaluating or any(part in hook for part in _ONCE_IN_A_PROCESS):
            return None
        if self._actions and self._actions[-1].startswith("[Callback]"):
            return None
        return hook if hook == "lr_scheduler_step" or hooks.defines(self._module, hook) else None

    def world_size(self) -> int:
        if self._data_size is not None:
            self._read_for_data.add(_SIZE)
            return self._data_size
        if (hook := self._training_hook()) is None or self._first_use.setdefault(hook, _SIZE) != _SIZE:
            return self._processes
        return self._workers()

    def global_rank(self, process: int) -> int:
        if self._data_size is not None:
            self._read_for_data.add(_RANK)
            return process
        if self._workers() == self._processes or self._training_hook() is None:
            return process
        worker = self._turn()
        return process if worker is None else worker

    def note_gathering(self, collective: str) -> None:
        """It covers the processes, so a ``world_size`` beside it must count those."""
        hook = self._training_hook()
        if hook and self._first_use.setdefault(hook, collective) == _SIZE and self._workers() != self._processes:
            raise RuntimeError(
                f"The module's `{hook}` reads `trainer.world_size`, which there counts the {self._workers()} workers,"
                f" and then calls `{collective}`, which covers the {self._processes} processes. For their number, use"
                " `trainer.num_devices * trainer.num_nodes`."
            )

    # Data

    @contextmanager
    def _telling(self, size: int) -> Iterator[None]:
        with patched((self, "_data_size", size)):
            yield

    def _watching_setup(self, setup: Callable[..., None]) -> Callable[..., None]:
        def watched(*args: Any, **kwargs: Any) -> None:
            with self._telling(self._workers()):
                setup(*args, **kwargs)
            if _SIZE in self._read_for_data:
                self._told_in_setup = self._workers()
            self._refuse_split_in_setup()

        return watched

    def _refuse_split_in_setup(self) -> None:
        if _RANK in self._read_for_data and self._told_in_setup not in (None, self._processes):
            raise RuntimeError(
                f"`setup` reads `trainer.world_size`, which there counts the {self._told_in_setup} workers, and the"
                " data hooks also read `global_rank`, which there counts processes. Data that is split by the two would"
                " be lost. Split it in `train_dataloader`, and guard other code with `trainer.is_global_zero`."
            )

    def end_setup(self) -> None:
        """Once the number of workers is settled."""
        self._in_setup.close()
        if self._told_in_setup not in (None, self._workers()):
            raise RuntimeError(
                f"`setup` was told a `world_size` of {self._told_in_setup}, before the checkpoint said that there are"
                f" {self._workers()} workers. Pass `workers={self._workers()}`."
            )

    def training_loaders(self, make: Callable[[], Any]) -> Any:
        """What ``make`` returns: with a worker's batch size, and a process's part of any data that it splits."""
        workers = self._workers()
        self._read_for_data.discard(_SIZE)
        with self._telling(workers):
            for_workers = make()
        self._refuse_split_in_setup()
        if _SIZE not in self._read_for_data or workers == self._processes:
            return for_workers
        with self._telling(self._processes):
            for_processes = make()
        pairs = list(zip(_loaders_in(for_workers), _loaders_in(for_processes), strict=False))
        if _RANK not in self._read_for_data and all(_share(one) == _share(other) for one, other in pairs):
            return for_workers
        for one, other in pairs:
            if (size := _batch_size(one)) == _batch_size(other):
                continue
            if type(other.batch_sampler) is not BatchSampler or size is None:
                raise ValueError(
                    "`train_dataloader` uses `world_size` both to split the data, where it counts processes, and for"
                    " the batches of its own sampler, where it counts workers. There, use `strategy.workers`."
                )
            other.batch_sampler.batch_size = size
            vars(other)["batch_size"] = other.batch_size and size
        return for_processes

    def close(self) -> None:
        self._stack.close()
