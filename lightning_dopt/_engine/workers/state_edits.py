"""Changes that epoch hooks make to the optimizer's state, of which they see only the first worker's."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt._changes import Watch
from lightning_dopt._engine.workers.state import ReplicaState

_Place = tuple[Optimizer, Tensor, str]


class StateEdits:
    """An entry that is removed or reset to one number is so for every worker. Any other change is refused."""

    def __init__(self, replicas: Sequence[ReplicaState]) -> None:
        self._first, *self._others = replicas
        self._watch_from_now()

    def _watch_from_now(self) -> None:
        self._values: dict[_Place, Any] = {}
        if self._others:
            for optimizer, states in self._first.states.items():
                for parameter, state in states.items():
                    if isinstance(state, dict):
                        self._values |= {(optimizer, parameter, name): value for name, value in state.items()}
        self._watch = Watch({place: value for place, value in self._values.items() if isinstance(value, Tensor)})

    def share(self) -> None:
        before = self._values
        written = set(self._watch.written())
        self._watch_from_now()
        for place, old in before.items():
            if place not in self._values:
                for state in self._states_of_others(place):
                    state.pop(place[2], None)
            elif place in written or self._values[place] is not old:
                self._pass_on(place, self._values[place])

    def _states_of_others(self, place: _Place) -> list[dict[str, Any]]:
        optimizer, parameter, _ = place
        return [each.states[optimizer].get(parameter, {}) for each in self._others if optimizer in each.states]

    def _pass_on(self, place: _Place, value: Any) -> None:
        name = place[2]
        if isinstance(value, Tensor) and value.numel() and not (value == value.flatten()[0]).all():
            raise RuntimeError(
                f"A hook changed the optimizer's `{name}`, and saw only that of one worker. A reset to one number"
                " reaches all. Make other changes in the module's `on_train_batch_start`, which runs for each."
            )
        for state in self._states_of_others(place):
            if name in state:
                state[name] = value.clone() if isinstance(value, Tensor) else value
