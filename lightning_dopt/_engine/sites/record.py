"""The run's record in the store: what it is, and the commit of each round. docs/sites.md has the format."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from lightning_dopt._engine.sites.store import Store, StoreError
from lightning_dopt.sites import NAME

FORMAT = 1
RUN = "run.json"
_LARGEST_JSON = 2**24
_SECONDS_FOR_A_READER = 10


def commit_file(number: int) -> str:
    return f"commits/{number:08d}.json"


def round_folder(number: int) -> str:
    return f"rounds/{number:08d}"


def _read_json(store: Store, name: str) -> dict[str, Any] | None:
    if (content := store.read(name, _LARGEST_JSON)) is None:
        return None
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise StoreError(f"{store.url}/{name} is damaged: it is not the JSON that this library writes.")
    return value


@dataclass(frozen=True)
class Plan:
    """A round is due at every multiple of ``stride`` steps after ``first_step``, and the fragments take turns."""

    stride: int
    fragments: int
    first_step: int
    max_steps: int

    @property
    def _regular(self) -> int:
        return self.max_steps // self.stride - self.first_step // self.stride

    @property
    def last(self) -> int:
        """If steps are left unposted, one more round takes all fragments."""
        return self._regular + (self.fragments > 1 or self.max_steps % self.stride > 0)

    def step_of(self, number: int) -> int:
        return min(max(self.first_step, (number + self.first_step // self.stride) * self.stride), self.max_steps)

    def fragments_of(self, number: int) -> list[int]:
        if number > self._regular:
            return list(range(self.fragments))
        return [(number + self.first_step // self.stride - 1) % self.fragments]


def read_run(store: Store) -> dict[str, Any] | None:
    run = _read_json(store, RUN)
    if run is not None and isinstance(run.get("format"), int) and run["format"] > FORMAT:
        raise StoreError(f"The run in {store.url} has format {run['format']}. Upgrade lightning_dopt.")
    kinds = {"format": int, "id": str, "facts": dict, "first_step": int, "snapshot": str}
    if run is not None and not all(isinstance(run.get(key), kind) for key, kind in kinds.items()):
        raise StoreError(f"{store.url}/{RUN} is damaged, or belongs to another program.")
    return run


@dataclass(frozen=True)
class Member:
    """A site's part in a round. ``life`` counts the starts of that site."""

    life: int
    checksum: str
    steps: int
    samples: int
    bytes: int
    loss: float | None

    def __post_init__(self) -> None:
        are_counts = all(
            type(each) is int and 0 <= each < 2**62 for each in (self.life, self.steps, self.samples, self.bytes)
        )
        if not (are_counts and isinstance(self.loss, float | None)):
            raise ValueError("its figures are not numbers")


@dataclass(frozen=True)
class Commit:
    """``fragment`` is None if the round takes several. ``absent`` says why each other expected site is no member."""

    round: int
    fragment: int | None
    step: int
    sites: dict[str, Member]
    absent: dict[str, str]
    final: bool

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def read(cls, store: Store, number: int) -> "Commit | None":
        if (value := _read_json(store, commit_file(number))) is None:
            return None
        try:
            value["sites"] = {name: Member(**value["sites"][name]) for name in sorted(value["sites"])}
            commit = cls(**value)
            are_names = all(re.fullmatch(NAME, name) for name in (*commit.sites, *commit.absent))
            are_words = all(reason.isprintable() for reason in commit.absent.values())
            if commit.round == number and type(commit.step) is int and commit.sites and are_names and are_words:
                return commit
        except (TypeError, KeyError, ValueError, AttributeError):
            pass
        raise StoreError(f"{store.url}/{commit_file(number)} is damaged: it is not the commit of a round.")


def read_record(url: str | os.PathLike[str], options: dict[str, Any] | None) -> tuple[dict[str, Any], list[Commit]]:
    store = Store(url, options, _SECONDS_FOR_A_READER)
    if (run := read_run(store)) is None:
        raise FileNotFoundError(f"{store.url} holds no run: no site has started there.")
    numbers = sorted(int(name[:8]) for name in store.list("commits") if re.fullmatch(r"\d{8}\.json", name))
    with ThreadPoolExecutor(16) as pool:
        return run, [commit for commit in pool.map(lambda number: Commit.read(store, number), numbers) if commit]


def read_rounds(url: str | os.PathLike[str], storage_options: dict[str, Any] | None = None) -> list[dict[str, Any]]:
    """The record of a run over several sites, with a dict for each round so far.

    It has the ``"round"``, counted from 1, its ``"fragment"`` (None for a last round that takes several) and the run's
    ``"step"``. ``"sites"`` has each member's ``"steps"``, ``"samples"``, ``"bytes"`` and mean ``"loss"``, ``"absent"``
    says why each other site that was expected is no member, and ``"final"`` is true in the run's last round.
    """
    rounds = [asdict(commit) for commit in read_record(url, storage_options)[1]]
    for member in (member for each in rounds for member in each["sites"].values()):
        del member["life"], member["checksum"]
    return rounds
