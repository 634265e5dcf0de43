"""The few lines printed at the start of ``fit``."""

from collections.abc import Sequence

from lightning_dopt._lightning.preflight import size_text
from lightning_dopt._lightning.run import Run


def _span(values: Sequence[int]) -> str:
    return f"{min(values):,}" if min(values) == max(values) else f"{min(values):,} to {max(values):,}"


def summary(run: Run) -> str:
    layout, algorithm = run.layout, run.algorithm
    each = _span([len(layout.workers_of(rank)) for rank in range(layout.processes)])
    groups = f", in {layout.groups} groups of {layout.group_size}" * (layout.group_size > 1)
    sizes = [_span(source.plan.sizes) for source in run.feed.sources if source.plan and source.plan.sizes]
    lines = [
        f"{type(algorithm).__name__}: {layout.workers:,} worker{'s' * (layout.workers > 1)} on {layout.processes}"
        f" process{'es' * (layout.processes > 1)} ({each} per process){groups}",
        *algorithm._describe(),
        f"samples per worker: {' + '.join(sizes) or 'as the loader deals them'}",
        f"memory for worker state: about {size_text(run.setting.memory)} per process",
    ]
    return "\n  ".join(lines)
