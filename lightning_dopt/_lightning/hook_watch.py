"""Which hook is running. Lightning tells its profiler of each, and whose it is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl

from lightning_dopt._lightning import hooks
from lightning_dopt._patching import patched


class HookWatch:
    def __init__(self, trainer: pl.Trainer) -> None:
        profiler: Any = trainer.profiler  # type: ignore[attr-defined]
        self._module, self._profile, self.warned = trainer.lightning_module, profiler.profile, False
        self._actions: list[str] = []
        self._stack = ExitStack()
        self._stack.enter_context(patched((profiler, "profile", self._noting)))

    @contextmanager
    def _noting(self, action: str) -> Iterator[Any]:
        self._actions.append(action)
        try:
            with self._profile(action) as result:
                yield result
        finally:
            self._actions.pop()

    def module_hook(self) -> str | None:
        """The name of the running hook, if it is one that the module has written."""
        name = self._module._current_fx_name
        in_callback = bool(self._actions) and self._actions[-1].startswith("[Callback]")
        return name if name and not in_callback and hooks.defines(self._module, name) else None

    def close(self) -> None:
        self._stack.close()
