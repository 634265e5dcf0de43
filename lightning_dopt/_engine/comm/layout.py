"""Which process runs which workers, and which workers form a group."""

from dataclasses import dataclass, replace
from functools import cached_property


@dataclass(frozen=True)
class Layout:
    """Consecutive workers, spread as evenly as they go. A group's first worker leads it.

    With ``shards``, that many consecutive processes hold one set of weights between them. Leaders and holders are then
    those of this process's shard.
    """

    workers: int
    processes: int = 1
    rank: int = 0
    group_size: int = 1
    shards: int = 1

    @cached_property
    def shard(self) -> int:
        return self.rank % self.shards

    @cached_property
    def sharers(self) -> tuple[int, ...]:
        """The processes that hold the shards of this one's weights."""
        return tuple(range(self.rank - self.shard, self.rank - self.shard + self.shards))

    @cached_property
    def unsharded(self) -> "Layout":
        """For what every process has whole, such as buffers."""
        return replace(self, shards=1)

    def for_each_shard(self) -> list["Layout"]:
        return [replace(self, rank=shard) for shard in range(self.shards)]

    @cached_property
    def groups(self) -> int:
        return self.workers // self.group_size

    @cached_property
    def local(self) -> range:
        return self.workers_of(self.rank)

    @cached_property
    def local_groups(self) -> range:
        """Those that have a member in this process."""
        return range(self.local[0] // self.group_size, self.local[-1] // self.group_size + 1)

    def workers_of(self, rank: int) -> range:
        first, last = (-(-r * self.workers // self.processes) for r in (rank, rank + 1))
        return range(first, last)

    def process_of(self, worker: int) -> int:
        return worker * self.processes // self.workers

    def leader_of(self, group: int) -> int:
        """The process that speaks for ``group`` in exchanges."""
        return self.process_of(group * self.group_size) + self.shard

    def holders_of(self, group: int) -> tuple[int, ...]:
        """The processes that hold a copy of ``group``'s weights."""
        return tuple(range(self.leader_of(group), self.process_of((group + 1) * self.group_size - 1) + 1, self.shards))

    @cached_property
    def places(self) -> dict[int, int]:
        """The leading process of each group."""
        return {group: self.leader_of(group) for group in range(self.groups)}

    @cached_property
    def leaders(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.places.values())))
