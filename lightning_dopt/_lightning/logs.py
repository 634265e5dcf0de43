"""``self.log`` from many workers, as one value per step."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor

from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.turns import Turn, Turns
from lightning_dopt._flat import on_device
from lightning_dopt._lightning import hooks
from lightning_dopt._patching import Patch

_REDUCTIONS = {"sum": torch.sum, "max": torch.max, "min": torch.min}


def as_it_is(value: Any, *_: Any, **__: Any) -> Any:
    """Stands in for a collective that is not needed."""
    return value


_SYNCED = {"sync_dist": True, "sync_dist_fn": as_it_is}
"""For a value that covers all processes already. Without `sync_dist`, Lightning would advise it."""


@dataclass
class _Entry:
    options: dict[str, Any]
    latest: dict[Any, Tensor] = field(default_factory=dict)
    """The values of one turn or of several, with a row for each, by the first one's key."""
    weighted: list[tuple[Tensor, int]] = field(default_factory=list)
    """All rows of values, with their batch size."""
    is_metric: bool = False

    def reduction(self) -> Any:
        given = self.options["reduce_fx"]
        return _REDUCTIONS.get(str(getattr(given, "__name__", given)).lower(), torch.mean)

    def without_weight(self) -> "_Entry":
        """Other processes' values, which must not count in this one's part of the epoch."""
        zero = self.reduction() is torch.sum
        weighted = [(torch.zeros_like(value) if zero else value, 0) for value, _ in self.weighted]
        return _Entry(self.options, self.latest, weighted, self.is_metric)

    def portable(self) -> "_Entry":
        """On the host, after one wait for the device."""
        blocks = [*self.latest.values(), *(block for block, _ in self.weighted)]
        parts = iter(torch.cat(blocks).detach().cpu().split([len(each) for each in blocks]) if blocks else ())
        latest = {key: next(parts).clone() for key in self.latest}
        weighted = [(next(parts).clone(), size) for _, size in self.weighted]
        return _Entry(self.options | {"sync_dist_fn": None, "sync_dist_group": None}, latest, weighted, self.is_metric)


def _portable(entries: dict[tuple[str, str], _Entry]) -> dict[tuple[str, str], _Entry]:
    return {key: entry.portable() for key, entry in entries.items()}


def _joined(blocks: Sequence[Tensor]) -> Tensor:
    rows = blocks[0] if len(blocks) == 1 else torch.cat(list(blocks))
    return rows if rows.dtype == torch.float64 else rows.float()


def _weighted_mean(weighted: Sequence[tuple[Tensor, int]], total: float) -> Tensor:
    rows = _joined([block for block, _ in weighted])
    if len({size for _, size in weighted}) == 1:
        return rows.mean()
    shares = [size / total for block, size in weighted for _ in range(len(block))]
    return (rows.view(-1) * on_device(shares, rows.dtype, rows.device)).sum()


class Logs:
    """Holds back what the workers log, and hands Lightning one value per name.

    As under DDP, a step's mean is the plain mean over workers, and an epoch's is weighted by batch size.
    """

    def __init__(self, trainer: pl.Trainer, rendezvous: Rendezvous, turns: Turns) -> None:
        self._trainer = trainer
        self._rendezvous = rendezvous
        self._turns = turns
        self._transport = rendezvous.transport
        self._recordings = 0
        self._posted: list[str] = []
        self._results: Any = trainer.fit_loop.epoch_loop._results
        self._entries: dict[tuple[str, str], _Entry] = {}
        self._synced = False
        self._has_dropped = False
        self._is_recording = False
        self._log = self._results.log
        self.is_handing_over = False
        """While it is set, the strategy must not reduce what Lightning asks it to: that has been done."""

    def patch(self) -> Patch:
        return self._results, "log", self._record

    @torch.compiler.disable
    def _record(self, fx: str, name: str, value: Any, batch_size: int | None = None, **options: Any) -> None:
        if not self._is_recording:
            if fx == "on_train_epoch_end" and self._turns.dropped:  # it would be made from nothing
                self._refuse_monitors({name})
            self._log(fx, name, value, batch_size=batch_size, **options)
            return
        entry = self._entries.get((fx, name))
        if entry is None:
            entry = self._entries[fx, name] = _Entry(options, is_metric=not isinstance(value, Tensor))
        turns: Sequence[Turn | None] = [self._turns.current]
        rows = None
        if self._turns.logged_rows is not None:
            turns, rows = self._turns.logged_rows
        value = value._forward_cache if entry.is_metric else value
        if not isinstance(value, Tensor):
            return
        if isinstance(rows, Tensor):
            block = rows.detach().to(value.dtype).reshape(len(turns), *value.shape)
        else:
            block = self._turns.kept(value).expand(len(turns), *value.shape)
        if options["on_epoch"] and not entry.is_metric:
            batch = turns[0].batch if turns[0] else None
            if batch_size is None:
                batch_size = 1 if batch is None or entry.reduction() is not torch.mean else extract_batch_size(batch)
            entry.weighted.append((block, batch_size))
        entry.latest[turns[0].key if turns[0] else ()] = block

    @contextmanager
    def recording(self, everywhere: bool = False, agrees: bool = True) -> Iterator[None]:
        """With ``everywhere``, all processes log the values of all workers. Unless it ``agrees``, one may be alone."""
        self._entries = {}
        self._recordings += agrees
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False
        if self._turns.drops_logs:
            self._drop()
        entries = self._entries
        synced = {key: e for key, e in entries.items() if e.options["sync_dist"] and e.options["on_step"]}
        synced = {key: e for key, e in synced.items() if not e.is_metric and not e.options["rank_zero_only"]}
        if self._transport.size > 1 and everywhere:
            entries = self._merge(self._transport.from_all(_portable(entries)))
            synced = {}
        elif self._transport.size > 1 and agrees and (synced or self._synced or self._turns.skipped):
            synced = self._with_others(synced)
        self.is_handing_over = True
        try:
            for key, entry in (synced | entries).items():
                own = entry if key in entries else entry.without_weight()
                self._hand_over(*key, own, synced.get(key, entry), sync=not everywhere)
        finally:
            self.is_handing_over = False
        self._entries = {}

    @property
    def _why_dropped(self) -> str:
        return f"{type(self._trainer.strategy).__name__} drops what training steps log or collect, which is private"

    def _drop(self) -> None:
        everyones = self._transport.from_all(({name for _, name in self._entries}, self._turns.dropped))
        self._entries = {}
        self._turns.dropped = set().union(*(collected for _, collected in everyones))
        names = self._turns.dropped.union(*(logged for logged, _ in everyones))
        self._refuse_monitors(names)
        if names and not self._has_dropped:
            self._has_dropped = True
            dropped = ", ".join(sorted(names))
            rank_zero_warn(f"{self._why_dropped}. It has dropped {dropped}. Log in `validation_step` instead.")

    def _refuse_monitors(self, names: set[str]) -> None:
        for watcher in (*hooks.callbacks_of(self._trainer), *self._trainer.lr_scheduler_configs):
            monitor = getattr(watcher, "monitor", None)
            if isinstance(monitor, str) and names & {monitor, re.sub("_(step|epoch)$", "", monitor)}:
                who = type(getattr(watcher, "scheduler", watcher)).__name__
                raise ValueError(f"{who} monitors {monitor!r}, but {self._why_dropped}. Monitor a value of validation.")

    @contextmanager
    def explaining_drops(self) -> Iterator[None]:
        """Around hooks that may sum up what the steps have collected."""
        try:
            yield
        except Exception as error:
            if not self._turns.dropped or self._why_dropped in str(error):
                raise
            raise RuntimeError(
                f"A hook at the end of the round has failed: {error}. {self._why_dropped}, so it has found"
                f" {', '.join(sorted(self._turns.dropped))} empty. Let it allow for that."
            ) from error

    def _with_others(self, synced: dict[tuple[str, str], _Entry]) -> dict[tuple[str, str], _Entry]:
        """Through the key-value store. A process that skipped its step can't know whether a collective is due."""
        topic = f"log/{self._recordings}"
        own = _portable(synced)
        self._rendezvous.post(topic, own)
        if not synced and not (self._synced and self._turns.skipped):
            self._posted.append(topic)
            return {}
        if not self._synced:
            self._synced = True
            rank_zero_warn(
                "`self.log(..., sync_dist=True)` on every training step ties all processes together, which"
                " undoes the gain of sparse or rare exchanges. Pass `on_step=False, on_epoch=True`, or drop"
                " `sync_dist`."
            )
        everyones = self._rendezvous.read(topic)
        for read_by_all in self._posted:
            self._rendezvous.withdraw(read_by_all)
        self._posted = [topic]
        return self._merge([*everyones[: self._transport.rank], own, *everyones[self._transport.rank :]])

    def _merge(self, everyones: list[dict[tuple[str, str], _Entry]]) -> dict[tuple[str, str], _Entry]:
        merged: dict[tuple[str, str], _Entry] = {}
        device = self._transport.device
        for theirs in everyones:
            for key, entry in theirs.items():
                options = entry.options | {"sync_dist_fn": self._trainer.strategy.reduce}
                total = merged.setdefault(key, _Entry(options, is_metric=entry.is_metric))
                total.latest |= {turn: value.to(device) for turn, value in entry.latest.items()}
                total.weighted += [(value.to(device), size) for value, size in entry.weighted]
        return merged

    def _hand_over(self, fx: str, name: str, entry: _Entry, whole: _Entry, sync: bool) -> None:
        """The epoch's value grows by ``entry``, and the step's value is that of ``whole``."""
        reduction = entry.reduction()
        options = entry.options
        blocks = [whole.latest[turn] for turn in sorted(whole.latest)]
        value: Any = None
        if blocks:
            value = blocks[0][0] if len(blocks) == len(blocks[0]) == 1 else reduction(_joined(blocks), dim=0)
        step = value = value[0] if isinstance(value, tuple) else value
        size: float = 1
        if entry.is_metric:
            value = self._trainer.lightning_module.get_submodule(options["metric_attribute"])
        elif entry.weighted:
            # A float, because Lightning averages the processes' sizes and would round whole numbers down.
            size = float(sum(len(block) * size for block, size in entry.weighted))
            if reduction is torch.mean and size:
                value = _weighted_mean(entry.weighted, size)
            else:
                value = reduction(_joined([block for block, _ in entry.weighted]))
        self._log(fx, name, value, batch_size=size, **options | ({} if sync else _SYNCED))
        if options["on_step"] and step is not None and step is not value:
            self._results[f"{fx}.{name}"]._forward_cache = step
