"""Changes that epoch hooks make to the optimizer's state, of which they see only the first worker's."""

from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.workers.population import Population


def fingerprint(tensor: Tensor) -> Tensor:
    """It also tells a write through ``.data``, which no version counter sees."""
    return torch.linalg.vector_norm(tensor.detach(), 1, dtype=torch.promote_types(tensor.dtype, torch.float32))


def _mark(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_sparse and value.is_floating_point():
        return id(value), value._version, float(fingerprint(value))
    return id(value), getattr(value, "_version", None)


class StateEdits:
    """An entry that is removed or reset to one number is so for every worker. Any other change is warned of."""

    def __init__(self, population: Population) -> None:
        self._population = population
        self._marks = self._read()

    def _read(self) -> dict[tuple[Any, Any, str], Any]:
        replicas = self._population.replicas
        return {
            (optimizer, parameter, name): (_mark(value), value)  # the value is held so that its id stays its own
            for optimizer, states in (replicas[0].states.items() if len(replicas) > 1 else ())
            for parameter, state in states.items()
            if isinstance(state, dict)
            for name, value in state.items()
        }

    def share(self) -> None:
        before, self._marks = self._marks, self._read()
        for key, (mark, _) in before.items():
            optimizer, parameter, name = key
            new_mark, value = self._marks.get(key, (None, None))
            if new_mark == mark or repr(new_mark) == repr(mark):  # the second is for NaN
                continue
            if isinstance(value, Tensor) and value.numel() and not (value == value.flatten()[0]).all():
                self._population.warn(
                    f"A hook changed the optimizer's `{name}`, which reaches only the first worker of each process. A"
                    " reset to one number reaches all. Make other changes in the module's `on_train_batch_start`."
                )
                continue
            for replica in self._population.replicas[1:]:
                state: dict[str, Any] = replica.states.get(optimizer, {}).get(parameter, {})
                if new_mark is None:
                    state.pop(name, None)
                elif name in state:
                    state[name] = value.clone() if isinstance(value, Tensor) else value
