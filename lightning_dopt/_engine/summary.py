"""What is said at the start of a run, and at its end."""

from collections.abc import Sequence

from lightning_dopt._describing import size_text
from lightning_dopt._engine.run import Run


def _span(values: Sequence[int]) -> str:
    return f"{min(values):,}" if min(values) == max(values) else f"{min(values):,} to {max(values):,}"


def _engine_lines(run: Run) -> list[str]:
    if not run.rule.runs_backward:
        return ["forward passes run without autocast, whose rounding would drown them"] if run.loop.autocasts else []
    return run.groups.describe()


def summary(run: Run) -> str:
    layout = run.layout
    each = _span([len(layout.workers_of(rank)) for rank in range(layout.processes)])
    workers = "1 worker" if layout.workers == 1 else f"{layout.workers:,} workers"
    processes = "1 process" if layout.processes == 1 else f"{layout.processes} processes"
    groups = f", in {layout.groups} groups of {layout.group_size}" if layout.group_size > 1 else ""
    sizes = [_span(source.plan.sizes) for source in run.feed.sources if source.plan and source.plan.sizes]
    memory = run.budget.needed + sum(companion.nbytes for companion in run.companions.values())
    lines = [
        f"{type(run.rule).__name__}: {workers} on {processes} ({each} per process){groups}",
        *run.rule.describe(),
        *_engine_lines(run),
        *(run.sites or run.exchanges).describe(),
        f"samples per worker: {' + '.join(sizes) or 'not known in advance'}",
        f"memory for worker state: about {size_text(memory)} per process",
    ]
    return "\n  ".join(lines)


def warn_if_never_exchanged(run: Run) -> None:
    step = run.position.step
    together = run.rule.synchronous_steps
    first = together + run.exchanges.shortest_period()
    if run.sites is not None or not together < step < first:
        return
    what = f"its `period` brought the first exchange at step {first}: the workers trained apart"
    if run.exchanges.have_started:
        what = f"its first `period` was over at step {first}: some of the weights were never exchanged"
    run.transport.warn(f"The run ended at step {step}, before {what}. Use a shorter period, or train for longer.")
