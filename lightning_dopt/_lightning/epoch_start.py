"""What ``on_train_epoch_start`` does to the training data. Lightning skips that hook when it resumes in mid-epoch.

Each hook is watched as it runs. A resume repeats the calls that made the data what it was, and undoes all else.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning.pytorch as pl

from lightning_dopt._engine.data.inspecting import outline, parts_of
from lightning_dopt._engine.module.sandbox import keeping_attributes, without_any_effect
from lightning_dopt._engine.run import Run
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.counters import in_epoch
from lightning_dopt._patching import Patch, patched
from lightning_dopt._seeds import Stream, preserved

HOOK = "on_train_epoch_start"
_MODULE = "module"


@dataclass(frozen=True)
class _Call:
    """One that has changed the data: each of its ``parts``, as it left them. ``batches`` is the seed of its draws."""

    owner: str
    epoch: int
    batches: int
    parts: dict[str, int]


class EpochStart:
    def __init__(self, trainer: pl.Trainer, run: Run) -> None:
        self._trainer = trainer
        self._run = run
        self._calls: list[_Call] = []
        self.has_hooks = bool(self._owners())

    def _owners(self) -> dict[str, Any]:
        callbacks = {each.state_key: each for each in hooks.callbacks_of(self._trainer)}
        owners = callbacks | {_MODULE: self._trainer.lightning_module}
        return {key: owner for key, owner in owners.items() if hooks.overrides(owner, HOOK)}

    def _data(self) -> tuple[list[Any], list[Any]]:
        """The loaders and the data module, and what they may refer to that is not data."""
        trainer = self._trainer
        loaders = [source.loader for source in self._run.feed.sources]
        return [getattr(trainer, "datamodule", None), *loaders], [trainer, trainer.strategy]

    def watching(self) -> AbstractContextManager[None]:
        """Around the hooks."""
        owners = self._owners().items()
        patches: list[Patch] = [(each, HOOK, partial(self._watched, key, getattr(each, HOOK))) for key, each in owners]
        return patched(*patches)

    def _watched(self, owner: str, hook: Callable[..., None], *args: Any) -> None:
        before = outline(*self._data())
        hook(*args)
        parts = {path: each for path, each in outline(*self._data()).items() if before.get(path) != each}
        if parts:
            position = self._run.position
            self._calls.append(_Call(owner, position.epoch, position.batches, parts))
            self._forget_overwritten()

    def _forget_overwritten(self) -> None:
        """The loaders were made from the data as it was then, so later calls don't make up for earlier ones."""
        loaded_in = self._trainer.fit_loop._last_train_dl_reload_epoch
        later: dict[bool, set[str]] = {True: set(), False: set()}
        kept = []
        for call in reversed(self._calls):
            overwritten = later[call.epoch < loaded_in]
            if not call.parts.keys() <= overwritten:
                kept.append(call)
            overwritten.update(call.parts)
        self._calls = kept[::-1]

    def state_dict(self) -> list[dict[str, Any]]:
        return [dict(vars(call)) for call in self._calls]

    def load_state_dict(self, calls: list[dict[str, Any]] | None) -> None:
        """None, from a checkpoint that does not tell, repeats all of the user's hooks of an epoch that has begun."""
        position = self._run.position
        self._calls = [_Call(**call) for call in calls or ()]
        if calls is None and position.stage != "between" and not position.last:
            owners = (key for key, owner in self._owners().items() if not hooks.is_lightnings(owner, HOOK))
            self._calls = [_Call(key, position.epoch, position.batches - position.batch, {"": -1}) for key in owners]

    def _due(self, epochs: range) -> list[_Call]:
        """Those whose changes the data lacks. The user's own ``load_state_dict`` may have brought them back."""
        calls = [call for call in self._calls if call.epoch in epochs]
        if not calls:
            return []
        now = outline(*self._data())
        wanted = {path: each for call in self._calls for path, each in call.parts.items()}
        lacking = {path for path, each in wanted.items() if now.get(path) != each}
        lacking = lacking.union(*self._run.transport.from_all(lacking))
        return [call for call in calls if not lacking.isdisjoint(call.parts)]

    def repeat(self, epochs: range) -> bool:
        """For all processes at once. Says whether there was anything to repeat."""
        trainer = self._trainer
        module = trainer.lightning_module
        run = self._run
        owners = self._owners()
        if not (due := self._due(epochs)):
            return False
        with (
            preserved(run.transport.device),
            run.view.glance(run_callbacks=False),
            patched((module, "_current_fx_name", HOOK)),
            hooks.without_loggers(trainer),
            self._keeping_data() as note_data,
            keeping_attributes([each for each in owners.values() if each is not module]),
            without_any_effect(run.loop, run.module),
        ):
            for call in (call for call in due if call.owner in owners):
                run.seeds.seed_globals(Stream.HOOKS, call.batches, len(HOOK))
                arguments = () if call.owner == _MODULE else (trainer, module)
                with in_epoch(trainer, call.epoch):
                    getattr(owners[call.owner], HOOK)(*arguments)
            note_data()
        return True

    @contextmanager
    def _keeping_data(self) -> Iterator[Callable[[], None]]:
        """The module or a callback may hold parts of the data, which undoing their changes would set back too."""
        kept: list[tuple[Any, Any]] = []

        def note() -> None:
            for _, part in parts_of(*self._data()):
                holder = part if type(part) in (dict, list) else getattr(part, "__dict__", None)
                if type(holder) in (dict, list) and not isinstance(part, pl.LightningModule):
                    kept.append((holder, copy.copy(holder)))

        yield note
        for holder, contents in kept:
            if isinstance(holder, list):
                holder[:] = contents
            else:
                holder.update(contents)
