"""All workers on one set of weights for good."""

from typing_extensions import override

from lightning_dopt._describing import size_text
from lightning_dopt._engine.comm.coded import describe
from lightning_dopt._engine.comm.sums import Field, nbytes
from lightning_dopt._engine.groups import Groups


class OneGroup(Groups):
    """The mean of the gradients is the rule's own exchange, so even one worker's are compressed, shown and counted."""

    needed_from = 1

    @override
    def reduces(self) -> bool:
        is_watched = self._channel.compression is not None or self._scopes.are_read
        return super().reduces() or (is_watched and bool(self._rows.weights.entries))

    @override
    def _count_unreduced(self) -> None:
        self._scopes.count += 1

    @override
    def describe(self) -> list[str]:
        channel = self._channel
        layout = self._rows.layout
        if channel.codec is None:
            fields = [Field.of_weights(channel, part, size) for part, size in self._rows.weights.sizes.items()]
            what = f"an all-reduce of {size_text(nbytes(fields))}"
        else:
            what = describe(channel, self._rows.weights, len(layout.workers_of(0)), layout.processes)
        return [f"bytes per exchange: {what}, at every step"]
