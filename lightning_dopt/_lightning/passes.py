"""A step made of forward passes alone."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor

from lightning_dopt._lightning.algorithm import Turn
from lightning_dopt._lightning.replay import loss_in, rehearsal
from lightning_dopt._lightning.run import Run
from lightning_dopt._patching import patched
from lightning_dopt._seeds import Stream


def autocasts(run: Run) -> bool:
    return isinstance(run.trainer.precision_plugin, MixedPrecision)


@contextmanager
def forward_only(run: Run) -> Iterator[None]:
    """No graph, and no autocast, whose rounding is as large as the difference between two losses."""
    plugin = run.trainer.precision_plugin
    with torch.no_grad(), patched(*[(plugin, "forward_context", nullcontext)] * autocasts(run)):
        yield


def _copy_of(batch: Any) -> Any:
    """A step may change its batch (``batch.pop("labels")``, ``x /= 255``), and the next pass needs it as it was."""
    if isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        batch.update({key: _copy_of(value) for key, value in batch.items()})
        return batch
    if type(batch) in (list, tuple):
        return type(batch)(map(_copy_of, batch))
    return batch.clone() if isinstance(batch, Tensor) else batch


def _forward(run: Run, turn: Turn) -> Any:
    if turn.batch is None:
        return None
    run.reseed(Stream.STEP, *turn.key)
    _, *index = run.stepper.arguments(turn)
    return run.stepper.calls.training_step(_copy_of(turn.batch), *index)


def _put(target: Tensor, output: Any) -> bool:
    """A skipped batch is NaN, and any loss that is not finite is infinite."""
    loss = loss_in(output)
    if loss is None:
        target.fill_(torch.nan)
    elif not isinstance(loss, Tensor) or loss.numel() != 1:
        raise TypeError(
            f"`training_step` must return one number as a tensor, a dict with a 'loss', or None, not {loss!r}."
        )
    else:
        target.copy_(loss.reshape(())).nan_to_num_(torch.inf, torch.inf, torch.inf)
    return loss is not None


def score(run: Run, turn: Turn, points: Iterator[None], losses: Tensor) -> bool:
    """Fill ``losses`` with the loss at each of ``points``. Says whether the step gave any.

    Every pass starts from the same random stream and module state, and only the last leaves a trace.
    """
    run.stepper.enter(turn, Stream.STEP)
    scored = False
    with ExitStack() as stack:
        snapshot = stack.enter_context(rehearsal(run.trainer))
        for index, target in enumerate(losses):
            next(points)
            if index + 1 == len(losses):
                stack.close()
            elif index:
                snapshot.restore()
            output = _forward(run, turn)
            scored |= _put(target, output)
    if (loss := loss_in(output)) is not None:
        mean = (
            torch.where(losses.isfinite(), losses, torch.nan)
            .nanmean()
            .to(loss.dtype if loss.is_floating_point() else torch.float32)
        )
        output = {**output, "loss": mean} if isinstance(output, Mapping) else mean
    run.stepper.take_output(turn, output)
    return scored


def score_again(run: Run, turn: Turn, loss: Tensor) -> None:
    run.stepper.enter(turn, Stream.STEP)
    with rehearsal(run.trainer):
        _put(loss, _forward(run, turn))
