"""The bytes that GEM and A-GEM send over five permuted Fashion-MNIST tasks on two processes, beside AllReduceSGD's."""

import argparse
from functools import partial

import lightning_dopt as dopt
from benchmarks import report
from benchmarks.accuracy import Bench, continual_learner, fit, hush, permuted_task, read_options


def bytes_sent(bench: Bench, kind: type) -> float:
    tasks = [permuted_task(bench)[0] for _ in range(5)]
    model, total = continual_learner(), 0.0
    arguments = {} if kind is dopt.AllReduceSGD else {"memory": dopt.EpisodicMemory(256, batch_size=128)}
    for task in tasks:
        monitor = dopt.TrafficMonitor()
        fit(model, task, 5, kind(start_method="fork", **arguments), devices=2, max_epochs=1, callbacks=[monitor])
        total += monitor.history[-1]["dopt/bytes_sent"]
    return total


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    _, bench = read_options(parser, argv)
    kinds = dopt.AllReduceSGD, dopt.GEM, dopt.AGEM
    sent = {kind.__name__: bench.each_seed(partial(bytes_sent, bench, kind)) for kind in kinds}
    lines = []
    for name, counts in sent.items():
        ratios = [count / plain for count, plain in zip(counts, sent["AllReduceSGD"], strict=True)]
        lines.append([name, report.spread([count / 1e6 for count in counts]), report.spread(ratios)])
    print(report.table(["Method", "MB sent by a process", "× the first"], lines))
    return sent


if __name__ == "__main__":
    hush()
    main()
