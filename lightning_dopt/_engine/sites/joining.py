"""A site's arrival: it founds the run or matches it, and takes its name."""

import json
import uuid
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from lightning_dopt._engine.sites import record, snapshots
from lightning_dopt._engine.sites.store import Store
from lightning_dopt._seeds import derive
from lightning_dopt.sites import Sites


def lives_of(store: Store, site: str) -> list[int]:
    """The processes that have had this name, by their numbers."""
    return sorted(int(name) for name in store.list(f"sites/{site}") if name.isdecimal())


def key_of(sites: Sites, patience: float) -> int:
    """For the random streams of a site that has no checkpoint. It must not see the same data after each start."""
    store = Store(sites.url, sites.storage_options, patience)
    store.require_creating_once(tries=False)
    return derive(zlib.crc32(sites.name.encode()), *lives_of(store, sites.name)[-1:])


def take_name(store: Store, site: str) -> int:
    """Returns this process's life. An older one with the name learns of it at its next round."""
    while True:
        earlier = lives_of(store, site)
        life = max(earlier, default=0) + 1
        if store.create(f"sites/{site}/{life}", uuid.uuid4().hex.encode()):
            for each in earlier:
                store.remove(f"sites/{site}/{each}")
            return life


def found_or_match(
    store: Store, facts: Mapping[str, str], step: int, snapshot: Callable[[], bytes], unchecked: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the run's description. ``unchecked`` has, for a run's id, the start of the facts that may differ."""
    store.require_creating_once(tries=True)
    if (run := record.read_run(store)) is None:
        content = snapshot()
        name = snapshots.name_of(0, content)
        store.write(f"snapshots/{name}", content)
        own = {"format": record.FORMAT, "id": uuid.uuid4().hex, "facts": facts, "first_step": step, "snapshot": name}
        store.create(record.RUN, json.dumps(own).encode())
        run = record.read_run(store)
        assert run is not None
        if run["snapshot"] != name:
            store.remove(f"snapshots/{name}")
    for fact in {**facts, **run["facts"]}:
        theirs, ours = run["facts"].get(fact, "none"), facts.get(fact, "none")
        if theirs != ours and not (run["id"] in unchecked and fact.startswith(unchecked[run["id"]])):
            raise ValueError(
                f"This site differs from the run in {store.url} in {fact}: the run has {str(theirs)[:200]}, and this"
                f" site has {ours}. Give all sites the same model and arguments, or give this run a URL of its own."
            )
    return run


def claim_first_batch(store: Store, site: str, checksum: int) -> None:
    name = f"streams/{checksum:08x}"
    if not store.create(name, site.encode()):
        other = (store.read(name, 256) or b"").decode(errors="replace")
        raise ValueError(
            f"The training data of {site!r} begins with the same batch as that of {other!r}, so the two sites would do"
            " the same work. Give each site files of its own, or a shuffling seed of its own."
        )
