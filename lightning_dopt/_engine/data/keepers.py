"""What knows a stream's place, and what that knowledge is worth in each library."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_dopt._engine.data.inspecting import comes_from, parts_of, without_iterator


class Keeper:
    """The ``owner`` of a ``state_dict``: the loader, or its data set if that is read in this process.

    Attributes:
        is_exact: Whether a state from the middle of a pass brings back the rest of that pass.
        spans_epochs: Whether a pass may depend on how the one before it ended.
    """

    is_exact = True
    spans_epochs = True

    def __init__(self, owner: Any, loader: Any) -> None:
        self.owner = owner
        self._loader = loader

    @property
    def has_processes(self) -> bool:
        return bool(getattr(self._loader, "num_workers", 0))

    def state(self) -> Any:
        return copy.deepcopy(self.owner.state_dict())

    def load(self, state: Any) -> None:
        self.owner.load_state_dict(copy.deepcopy(state))

    def load_end(self, state: Any, is_exhausted: bool) -> None:
        """From the end of a pass. The next iteration would go on with that pass, and torchdata's even after its end."""
        self.load(state)
        if isinstance(self.owner, DataLoader) or not is_exhausted:
            iter(self._loader)

    def forget_loaded(self) -> None:
        """After the pass that a state was loaded for."""

    def for_other_readers(self, states: Sequence[Any], processes: int, rank: int) -> tuple[Any, int] | None:
        """From all processes' states in mid-pass: that of one of ``processes``, and the batches that it must skip."""
        return None

    def next_epoch_for_other_readers(self, state: Any) -> Any:
        """From one process's state in a pass that is over. None if the library has no such thing."""
        return None

    def _end_processes(self) -> None:
        if self.has_processes:
            vars(self._loader).update(without_iterator(self._loader))


class _HuggingFace(Keeper):
    """A loaded state applies to every later pass of the same epoch number, and lacks the buffer of ``shuffle``."""

    def __init__(self, owner: Any, loader: Any, streams: Sequence[Any]) -> None:
        super().__init__(owner, loader)
        self._streams = streams
        self.spans_epochs = not any(each is getattr(loader, "dataset", loader) for each in streams)
        self.is_exact = not any(map(_has_shuffle_buffer, streams))

    @override
    def load(self, state: Any) -> None:
        if any(each is self.owner for each in self._streams):
            self.owner.set_epoch(state["epoch"])  # or it would ignore the state
        super().load(state)

    @override
    def forget_loaded(self) -> None:
        for stream in self._streams:
            stream.load_state_dict(None)
        self._end_processes()


def _has_shuffle_buffer(value: Any) -> bool:
    """Each operation on a stream wraps the steps before it."""
    if isinstance(value, list):
        return any(map(_has_shuffle_buffer, value))
    inner = [getattr(value, name) for name in ("_ex_iterable", "ex_iterable", "ex_iterables") if hasattr(value, name)]
    return hasattr(value, "buffer_size") or _has_shuffle_buffer(inner)


class _LitData(Keeper):
    """A loaded state applies until a pass runs to its end, which an epoch with a length never asks for."""

    def __init__(self, owner: Any, loader: Any) -> None:
        super().__init__(owner, loader)
        self._drop_last = getattr(owner.dataset, "drop_last", None)

    @override
    def load(self, state: Any) -> None:
        if "drop_last" in state["dataset"]:  # its default follows the number of processes, and it must stay for a pass
            self.owner.dataset.drop_last = state["dataset"]["drop_last"]
        if state["dataset"].get("resume_mode") == "elastic":  # whose replay of the loader's processes loses their order
            state = state | {"dataset": state["dataset"] | {"num_samples_yielded": 0}}
        super().load(state)

    @override
    def load_end(self, state: Any, is_exhausted: bool) -> None:
        self.load(state)

    @override
    def forget_loaded(self) -> None:
        self.owner.restore = False
        if self._drop_last is not None:
            self.owner.dataset.drop_last = self._drop_last
        self._end_processes()

    @override
    def next_epoch_for_other_readers(self, state: Any) -> Any:
        return state if "sample_in_epoch" in state["dataset"] else None

    @override
    def for_other_readers(self, states: Sequence[Any], processes: int, rank: int) -> tuple[Any, int] | None:
        """It lines up the batches of all processes in turn, drops those that were read, and deals out the rest.

        It rounds their number down to whole turns. On a parallel file system it would drop a begun chunk.
        """
        first = states[0]["dataset"]
        by_chunks = getattr(getattr(self.owner.dataset, "posix_fast", None), "window_shuffle", False)
        if "sample_in_epoch" not in first or (by_chunks and first["shuffle"]):
            return None
        counts = [state["dataset"]["sample_in_epoch"] // len(states) for state in states]
        if counts != sorted(counts, reverse=True) or counts[0] - counts[-1] > first["batch_size"]:
            return None
        read = sum(counts)
        repeated, odd = divmod(read % (processes * self.owner.batch_size), self.owner.batch_size)
        if odd:
            return None
        return states[0] | {"dataset": first | {"sample_in_epoch": read, "resume_mode": "elastic"}}, int(
            rank < repeated
        )


def _has_state(value: Any) -> bool:
    if not (callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))):
        return False
    parameters = inspect.signature(value.state_dict).parameters.values()
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def keeper_of(loader: Any) -> Keeper | None:
    reads_here = isinstance(loader, DataLoader) and not loader.num_workers
    owner = next(filter(_has_state, (loader, loader.dataset) if reads_here else (loader,)), None)
    if owner is None:
        return None
    if comes_from(owner, "litdata") and isinstance(owner, DataLoader):
        return _LitData(owner, loader)
    parts = (part for _, part in parts_of(loader) if comes_from(part, "datasets"))
    streams = [part for part in parts if hasattr(part, "set_epoch")]
    return _HuggingFace(owner, loader, streams) if streams else Keeper(owner, loader)
