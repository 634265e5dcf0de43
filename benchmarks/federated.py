"""FedAvg on the MLP, with 10 clients of 600 samples in a round: beside a bare loop and pfl, and with more clients."""

import argparse
import multiprocessing
import os
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch.nn.functional import cross_entropy

from benchmarks import contenders, report
from benchmarks.jobs import Clock, Job, take_turns
from benchmarks.report import Row
from benchmarks.workloads import Samples, Workload, mlp
from lightning_dopt import FedAvg

COHORT, CLIENT_SIZE = 10, 600


def workload_of(clients: int) -> Workload:
    return Workload(mlp, Samples.random([784], clients * CLIENT_SIZE), rate=0.05, momentum=0.0)


def bare_loop(workload: Workload, clients: int, clock: Clock, cohort: int = COHORT) -> None:
    size = len(workload.data) // clients
    model = workload.model().to(clock.device)
    weights = [parameter.detach() for parameter in model.parameters()]
    while True:
        server, mean = [weight.clone() for weight in weights], [torch.zeros_like(weight) for weight in weights]
        for client in random.sample(range(clients), cohort):
            torch._foreach_copy_(weights, server)
            optimizer = workload.optimizer(model.parameters())
            for inputs, labels in workload.loader((torch.randperm(size) + client * size).tolist()):
                contenders.step(model, optimizer, (inputs.to(clock.device), labels.to(clock.device)))
            torch._foreach_add_(mean, weights, alpha=1 / cohort)
        torch._foreach_copy_(weights, mean)
        clock.tick()


def with_pfl(workload: Workload, clients: int, clock: Clock, cohort: int = COHORT) -> None:
    """pfl at its fastest: it slices each client's tensors in order, and evaluates nothing after the first round."""
    os.environ["PFL_PYTORCH_DEVICE"] = str(clock.device)
    multiprocessing.current_process().name = "MainProcess"  # pfl takes any other name for a loader's process
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset, get_user_sampler
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    class Ticks(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
            clock.tick()
            return False, Metrics()

    def client_data(client: int) -> Dataset:
        size = len(workload.data) // clients
        return Dataset(workload.data.__getitems__(range(client * size, (client + 1) * size)))

    network = workload.model()
    network.loss = lambda inputs, labels: cross_entropy(network(inputs), labels.long())
    network.metrics = lambda inputs, labels: {}
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0))
    data = FederatedDataset(client_data, get_user_sampler("random", list(range(clients))))
    FederatedAveraging().run(
        NNAlgorithmParams(sys.maxsize, sys.maxsize, train_cohort_size=cohort, val_cohort_size=None),
        SimulatedBackend(data, data),
        model,
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=workload.rate, local_batch_size=workload.batch_size),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Ticks()],
        send_metrics_to_platform=False,
    )


def fedavg(workload: Workload, clients: int, clock: Clock, cohort: int = COHORT, vectorize: bool = False) -> None:
    workload = replace(workload, as_tensors=True)
    contenders.lightning(workload, clock, FedAvg, workers=clients, workers_per_round=cohort, vectorize=vectorize)


def measure(options: argparse.Namespace) -> Iterator[Row]:
    def turns(case: str, entries: dict[str, tuple[Any, int]]) -> list[Row]:
        jobs = {
            name: Job(partial(loop, workload_of(clients), clients), options.accelerator, options.steps or 4, warmup=4)
            for name, (loop, clients) in entries.items()
        }
        return take_turns(case, jobs, options.repeats, options.cpu_time)

    if "baselines" in options.cases:
        optional = {"pfl": (with_pfl, 100)} if report.installed("pfl", "pfl") else {}
        ours = {"FedAvg": (fedavg, 100), "FedAvg, vectorized": (partial(fedavg, vectorize=True), 100)}
        yield from turns("100 clients", {**optional, "Bare loop": (bare_loop, 100), **ours})
    if "clients" in options.cases:
        yield from turns("More clients", {f"FedAvg, {clients:,} clients": (fedavg, clients) for clients in (100, 1000)})


def present(rows: list[Row]) -> tuple[str, Figure]:
    return report.compare(rows, "ms per round")


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=13, cases=["baselines", "clients"])
    return report.run("federated", parser.parse_args(argv), measure, present)


if __name__ == "__main__":
    main()
