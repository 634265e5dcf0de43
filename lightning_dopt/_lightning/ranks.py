"""What ``world_size`` and ``global_rank`` mean to a module: workers where it trains, processes where it splits data."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.plans import length_of
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.calls import watching_calls
from lightning_dopt._lightning.collectives import noting_collectives
from lightning_dopt._lightning.rank_uses import RankUses, sums_and_size_in
from lightning_dopt._patching import patched
from lightning_dopt._seeds import rewinder

_SIZE = "world_size"
_RANK = "global_rank"
_ONCE_IN_A_PROCESS = ("val", "test", "predict", "checkpoint", "teardown", "prepare_data")
"""Parts of the names of hooks that work for a process, whatever its workers."""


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
        self._data_size: int | None = None
        """While a data hook runs, what it is told."""
        self._read_for_data: set[str] = set()
        self._told_in_setup: int | None = None
        self._uses: dict[str, list[str]] = {}
        """For each hook, in their order: the size, a process's rank, and the collectives that it has used."""
        self._is_loading = False
        self._in_setup = ExitStack()
        self._stack = ExitStack()
        self._stack.enter_context(self._in_setup)
        self._calls = self._stack.enter_context(watching_calls(trainer))
        source = trainer.fit_loop.epoch_loop.val_loop._data_source
        self._stack.enter_context(patched((source, "dataloader", partial(self._validation_loaders, source.dataloader))))
        for owner in (self._module, getattr(trainer, "datamodule", None)):
            if hooks.defines(owner, "setup"):
                self._in_setup.enter_context(patched((owner, "setup", self._watching_setup(owner.setup))))  # type: ignore[union-attr]

    def _watched(self, rank: int, numbers: bool) -> int:
        if not self._calls:
            return rank
        call = self._calls[-1]
        if not isinstance(call.at_end, RankUses):
            call.at_end = RankUses(self._module, numbers)
        return call.at_end.watched(rank)

    def _training_hook(self) -> str | None:
        """The running hook, if it is the module's own and has to do with training."""
        hook = self._module._current_fx_name
        if not hook or hook == "setup" or self._is_loading or self._trainer.evaluating:
            return None
        if any(part in hook for part in _ONCE_IN_A_PROCESS):
            return None
        if self._calls and self._calls[-1].action.startswith("[Callback]"):
            return None
        return hook if hook == "lr_scheduler_step" or hooks.defines(self._module, hook) else None

    def world_size(self) -> int:
        if self._data_size is not None:
            self._read_for_data.add(_SIZE)
            return self._data_size
        if self._workers() == self._processes or (hook := self._training_hook()) is None:
            return self._processes
        if self._processes == 1 and hook not in self._uses:  # where a sum over the processes is usually skipped
            self._uses[hook] = sums_and_size_in(self._module, hook)
        uses = self._uses.setdefault(hook, [])
        if uses and uses[0] not in (_SIZE, _RANK):
            return self._processes
        self._note(hook, _SIZE)
        return self._workers()

    def global_rank(self, process: int) -> int:
        if self._data_size is not None:
            self._read_for_data.add(_RANK)
            is_in_setup = self._module._current_fx_name == "setup" and self._workers() != self._processes
            return self._watched(process, numbers=False) if is_in_setup else process
        if self._workers() == self._processes or (hook := self._training_hook()) is None:
            return process
        if (worker := self._turn()) is not None:
            return worker
        self._note(hook, _RANK)
        return self._watched(process, numbers=True)

    def note_local_rank(self) -> None:
        """Data may be split by it too."""
        if self._data_size is not None:
            self._read_for_data.add(_RANK)

    def note_gathering(self, collective: str) -> None:
        """It covers the processes, so a ``world_size`` that follows it counts those."""
        if self._workers() != self._processes and (hook := self._training_hook()) is not None:
            self._note(hook, collective)

    def _note(self, hook: str, use: str) -> None:
        uses = self._uses.setdefault(hook, [])
        if use not in uses:
            uses.append(use)
        if _SIZE in uses and len(uses) > 1 and uses[0] in (_SIZE, _RANK):
            other = next(each for each in uses if each != _SIZE)
            raise RuntimeError(
                f"The module's `{hook}` reads `trainer.world_size`, which there counts the {self._workers()} workers,"
                f" and also uses `{other}`, which there is about the {self._processes} processes. For their number, use"
                " `trainer.num_devices * trainer.num_nodes`, and for the first of them `trainer.is_global_zero`."
            )

    def watch_sums(self, transport: Transport) -> None:
        """From now on, notice the module's own calls of ``torch.distributed.all_reduce``."""
        if 1 < self._processes != self._workers():
            note = partial(self.note_gathering, "all_reduce")
            self._stack.enter_context(noting_collectives(note, ["all_reduce"], transport))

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
                " data hooks also read a rank, which there counts processes. Data that is split by the two would"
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

    def loading(self) -> AbstractContextManager[None]:
        """Around Lightning's own setting up of the data, which a hook of the module may have set off."""
        return patched((self, "_is_loading", True))

    def _validation_loaders(self, make: Callable[[], Any]) -> Any:
        with self._telling(self._processes):
            loaders = make()
        self._refuse_split_in_setup()
        return loaders

    def training_loaders(self, make: Callable[[], Any]) -> Any:
        """What ``make`` returns: with a worker's batch size, and a process's part of any data that it splits."""
        workers = self._workers()
        self._read_for_data.discard(_SIZE)
        rewind_streams = rewinder()
        with self._telling(self._processes):
            for_processes = make()
        self._refuse_split_in_setup()
        if _SIZE not in self._read_for_data or workers == self._processes:
            return for_processes
        shares = list(map(_share, _loaders_in(for_processes)))
        self._read_for_data.discard(_SIZE)
        rewind_streams()
        with self._telling(workers):
            for_workers = make()
        splits = _RANK in self._read_for_data or shares != list(map(_share, _loaders_in(for_workers)))
        is_cached = _SIZE not in self._read_for_data and not splits
        if is_cached or shares != list(map(_share, _loaders_in(for_processes))):
            raise RuntimeError(
                "`train_dataloader` reads `trainer.world_size`, and keeps or changes what it has made, so a second call"
                " can't tell what it means. Use `trainer.strategy.workers` for a batch size, and `trainer.num_devices *"
                " trainer.num_nodes` to split the data."
            )
        if not splits:
            return for_workers
        pairs = list(zip(_loaders_in(for_workers), _loaders_in(for_processes), strict=False))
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
