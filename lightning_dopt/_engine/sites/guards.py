"""Changes to the shared model that the other sites could not learn of are errors."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from lightning_dopt._engine.workers.rows import Rows
from lightning_dopt._engine.workers.workers import Workers


def guard(workers: Workers) -> None:
    workers.on_edit.append(partial(_refuse_edit, set(workers.rows.weights.names)))
    workers.around_changes.append(partial(_refusing_change, workers.rows))


def _refuse_edit(shared: Collection[str], edits: Mapping[str, Tensor]) -> None:
    if names := sorted(edits.keys() & shared):
        raise RuntimeError(
            f"A hook has changed {names[0]} in the shared model, which the other sites can't learn of. Change it in"
            " `on_train_batch_start` or `on_train_batch_end`, where that is part of this site's work."
        )


@contextmanager
def _refusing_change(rows: Rows) -> Iterator[None]:
    before = rows.weights.entries, rows.buffers.entries
    yield
    if before != (rows.weights.entries, rows.buffers.entries):
        raise RuntimeError(
            "The model's trainable weights or buffers have changed, and with `sites` they must stay those that the"
            " run began with. Unfreeze layers and register buffers before `fit`."
        )
