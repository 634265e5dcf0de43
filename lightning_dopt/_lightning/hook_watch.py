"""Telling the module's own reading of ``world_size`` from that of Lightning and of callbacks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn

from lightning_dopt._lightning import hooks
from lightning_dopt._patching import patched


def _overrides(callback: pl.Callback, hook: str) -> bool:
    method = getattr(callback, hook)
    return getattr(method, "__func__", method) is not getattr(pl.Callback, hook)


class HookWatch:
    """The module knows the running hook's name. Whose it is, Lightning tells only its profiler."""

    def __init__(self, trainer: pl.Trainer) -> None:
        profiler: Any = trainer.profiler  # type: ignore[attr-defined]
        self._module = trainer.lightning_module
        self._profile = profiler.profile
        self._has_warned = False
        self._actions: list[str] = []
        self._stack = ExitStack()
        own = [hook for hook in vars(pl.Callback) if not hook.startswith("_") and hooks.defines(self._module, hook)]
        own = [hook for hook in own if hook not in ("state_dict", "load_state_dict")]
        if any(_overrides(callback, hook) for callback in hooks.callbacks_of(trainer) for hook in own):
            self._stack.enter_context(patched((profiler, "profile", self._noting)))

    @contextmanager
    def _noting(self, action: str) -> Iterator[Any]:
        self._actions.append(action)
        try:
            with self._profile(action) as result:
                yield result
        finally:
            self._actions.pop()

    def warn_of_world_size(self, processes: int, workers: int) -> None:
        """Once, if the running hook is one that the module has written."""
        hook = self._module._current_fx_name
        in_callback = bool(self._actions) and self._actions[-1].startswith("[Callback]")
        if hook and not in_callback and not self._has_warned and hooks.defines(self._module, hook):
            self._has_warned = True
            rank_zero_warn(
                f"The module's `{hook}` reads `trainer.world_size`, which counts the processes ({processes}) and not"
                f" the {workers} workers, so its result depends on the layout. Use `trainer.strategy.workers`. Code"
                " that gathers from other workers needs one worker per process."
            )

    def close(self) -> None:
        self._stack.close()
