"""Where a strategy's checkpoints go, and when one must not be written."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_warn

from lightning_dopt._engine.checkpoint import beside, files, local
from lightning_dopt._engine.checkpoint import format as _format
from lightning_dopt._engine.checkpoint.resume import Resume
from lightning_dopt._engine.checkpoint.runs import Names, newest, with_run, without_run
from lightning_dopt._engine.checkpoint.saving import Saved
from lightning_dopt._engine.checkpoint.undeclared import give_to_parent
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.rule import Rule
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.checkpoint_io import disk_of
from lightning_dopt._lightning.folders import Folders
from lightning_dopt._lightning.sharding import Sharding


class Checkpointer:
    """It lasts as long as its strategy, and does through ``DDPStrategy``'s own methods what needs no change.

    Attributes:
        resume: The checkpoint that the coming run goes on from.
        restoring: Whether a fit has begun to load a checkpoint, and has yet to give it to the workers.
        saved: The workers of the last run, for a save after it has ended.
        from_children: What else a checkpoint needs of a run that was in other processes.
        may_save: False in a parent while its children have the run.
        names: Where this run's local checkpoints go on a host that has another's.
        wants_last: Whether the latest call of the Trainer has asked for the last checkpoint.
        broken_off: Whether the callbacks' ``on_exception`` is running after a failure in mid-step.
    """

    def __init__(
        self, rule: Rule, strategy: DDPStrategy, transport: Callable[[], Transport], sharding: Sharding
    ) -> None:
        self._sharding = sharding
        self._rule = rule
        self._strategy = strategy
        self.transport = transport
        self._folders = Folders()
        self.names = Names()
        self.wants_last = False
        self._written: dict[str, tuple[str, bool]] = {}
        """For each local checkpoint, this process's file of workers, and whether it wrote the checkpoint itself."""
        self._samples: dict[str, str] = {}
        """For each checkpoint, the file of samples that this process has written beside it."""
        self.begin_call()
        self.forget_fit()

    def begin_call(self) -> None:
        """Before any of the Trainer's entry points."""
        self.resume: Resume | None = None
        self.restoring = False
        self.may_save = True
        self.broken_off = False

    def forget_fit(self) -> None:
        self.saved: Saved | None = None
        self.from_children: dict[str, Any] = {}
        self._cleared_folders: set[str] = set()

    @property
    def is_local(self) -> bool:
        return self._rule.checkpoints == "local"

    @property
    def is_spread(self) -> bool:
        """Whether several processes keep files of their own."""
        return self.is_local and not self.transport().alone()

    @property
    def _trainer(self) -> pl.Trainer:
        assert self._strategy.lightning_module is not None
        return self._strategy.lightning_module.trainer

    def give_to_rule(self, header: dict[str, Any]) -> None:
        """In a parent: what the rule has changed about itself in the children."""
        give_to_parent(self._rule, header["undeclared"])

    def note_folders(self) -> None:
        if self.is_spread:
            self._folders.note(self._trainer, self.transport())

    def _disk(self, *args: Any, **kwargs: Any) -> files.Disk:
        """With the arguments of ``load_checkpoint``."""
        strategy = self._strategy
        return disk_of(
            strategy.checkpoint_io, lambda path: DDPStrategy.load_checkpoint(strategy, path, *args, **kwargs)
        )

    # Loading

    def _prepare_resume(self, checkpoint: dict[str, Any], places: list[str], *args: Any, **kwargs: Any) -> None:
        if self._trainer.state.fn == "fit":
            trusted = kwargs.get("weights_only", args[0] if args else None) is False
            module = self._trainer.lightning_module
            self.resume = Resume.read(checkpoint, places, module, trusted, self._disk(*args, **kwargs))

    def load(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.restoring = self._trainer.state.fn == "fit"
        path = self._folders.here(path)
        checkpoint = self._disk(*args, **kwargs).load(path)
        self._prepare_resume(checkpoint, [path], *args, **kwargs)
        return checkpoint

    def load_newest(self, path: Any, *args: Any, **kwargs: Any) -> tuple[dict[str, Any] | None, str | None]:
        """For all processes at once. ``path`` is None in one that has found no checkpoint of its own."""
        transport = self.transport()
        self.restoring = self._trainer.state.fn == "fit"
        own = self._folders.here(path) if path else None
        host = self._trainer.node_rank
        module = self._trainer.lightning_module
        if (found := newest(own, host, module, transport, self._disk(*args, **kwargs))) is None:
            self.restoring = False
            return None, None
        checkpoint, there = found.checkpoint, found.path
        self.names.ignored |= found.ignored
        run = _format.run_of(checkpoint)
        namesakes = self._folders.namesakes(without_run(there, run))
        places = [own or there, *namesakes]
        self._prepare_resume(checkpoint, [*places, *(with_run(place, run) for place in places)], *args, **kwargs)
        self._folders.follow_move(self._trainer, transport, checkpoint, own)
        # All processes must agree on which file `ModelCheckpoint` may not remove.
        return checkpoint, transport.from_first(own or next(iter(namesakes), there))

    # Saving

    def _objection(self, path: str) -> str | None:
        if self.saved is not None and self.saved.broken:
            return "was not written: some weights are not finite."
        if self.restoring and self._trainer.interrupted:
            return "was not written: the run failed before it had loaded its checkpoint."
        if self.transport().isolated and self._sharding.is_sharded:
            return "was not written: after a failure, process 0 has only its own shards."
        if self.transport().isolated and files.exists(path):
            return "was kept as it is: after a failure, process 0 has only its own workers to save."
        if self.broken_off and self._trainer.interrupted and files.exists(path):
            callbacks = hooks.callbacks_of(self._trainer)
            if not any(isinstance(each, OnExceptionCheckpoint) and each.ckpt_path == path for each in callbacks):
                return "was kept as it is: the run failed in mid-step, so this save would be inexact."
        return None

    def _clear_folder(self, path: str) -> None:
        """Once in a fit."""
        if os.path.dirname(path) not in self._cleared_folders:
            self._cleared_folders.add(os.path.dirname(path))
            files.clear_partial_files(path)
            local.clear_abandoned(path)

    def save(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any) -> None:
        if not self.may_save:
            return
        path = self._folders.here(filepath)
        if self.is_local and _format.KEY in checkpoint:
            self._save_locally(checkpoint, path, storage_options)
        elif self._strategy.is_global_zero and (objection := self._objection(path)):
            rank_zero_warn(f"{path} {objection}")
        elif self._strategy.is_global_zero and (beside.has_any(checkpoint) or path in self._samples):
            self._clear_folder(path)
            self._save_with_samples(checkpoint, path, storage_options)
        elif self._strategy.is_global_zero:
            self._clear_folder(path)
            DDPStrategy.save_checkpoint(self._strategy, checkpoint, filepath, storage_options)

    def _disk_with(self, storage_options: Any) -> files.Disk:
        disk = self._disk()
        if storage_options is None:
            return disk
        return replace(disk, save=partial(disk.save, storage_options=storage_options))  # type: ignore[call-arg]

    def _save_with_samples(self, checkpoint: dict[str, Any], path: str, storage_options: Any) -> None:
        stamp = beside.new_stamp()
        beside.save(checkpoint, path, stamp, self._disk_with(storage_options))
        self._remove_own_samples(path)
        self._samples[path] = beside.path_of(path, stamp)

    def _remove_own_samples(self, path: str) -> None:
        """A plugin of the user's may keep them where no listing finds them."""
        if path in self._samples and not self._disk().is_plain:
            with suppress(FileNotFoundError):
                self._disk().remove(self._samples.pop(path))

    def _save_locally(self, checkpoint: dict[str, Any], path: str, storage_options: Any) -> None:
        transport = self.transport()
        disk = self._disk_with(storage_options)
        self._clear_folder(path)
        lone = "was not written, because the run was interrupted or a process was lost. Earlier ones are unchanged."
        objections = transport.from_all(lone if transport.isolated else self._objection(path))
        if objection := next(filter(None, objections), None):
            rank_zero_warn(f"{path} {objection}")
            return
        path = self.names.for_saving(path, self._trainer.node_rank, transport, disk)
        before = self._written.get(path)
        self._written[path] = local.save(checkpoint, path, transport, disk)
        if before is not None and not disk.is_plain:
            disk.remove(before[0])

    def link(self, by_lightning: Callable[..., None], trainer: pl.Trainer, target: str, name: str) -> None:
        """Lightning makes the link of ``save_last="link"`` only in the folder of process 0."""
        if not self.is_local or self.transport().isolated:
            by_lightning(trainer, target, name)
            return
        transport = self.transport()
        target = self.names.own(self._folders.here(target), self._disk())
        name = self.names.for_saving(self._folders.here(name), trainer.node_rank, transport, self._disk())
        _, wrote_target = self._written.get(target, ("", False))
        with local.together(transport):
            if wrote_target and target != name:
                files.link_atomically(target, name)

    def remove(self, filepath: Any) -> None:
        has_failed = self.transport().isolated or bool(self.saved and self.saved.broken)
        has_failed = has_failed or ((self.restoring or self.broken_off) and self._trainer.interrupted)
        if not self.may_save or has_failed:
            return
        path = self._folders.here(filepath)
        if self.is_local:
            path = self.names.own(path, self._disk()) if self.is_spread else path
            self.names.forget(path)
            files.mark_unfinished(path + _format.WORKERS)
            own = [self._written.pop(path)[0]] if path in self._written else []
            for each in (path, *own):
                with suppress(FileNotFoundError):  # the folder may be shared
                    self._disk().remove(each)
        else:
            DDPStrategy.remove_checkpoint(self._strategy, filepath)
        if self.is_local or self._strategy.is_global_zero:
            self._remove_own_samples(path)
            local.remove_workers(path)
