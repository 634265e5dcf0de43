"""One sharded group of two processes, beside Lightning's ModelParallelStrategy on the same module."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial

from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from benchmarks import contenders, report
from benchmarks.jobs import Job, take_turns
from benchmarks.report import Row
from benchmarks.workloads import GPT, Samples, Workload
from lightning_dopt import AllReduceSGD, DiLoCo

PROCESSES = 2


class ShardingItself(contenders.Classifier):
    def configure_model(self) -> None:
        for layer in (*self.network.blocks, self.network):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def measure(options: argparse.Namespace) -> Iterator[Row]:
    network = partial(GPT, 256, 64, options.width, options.layers)
    workload = Workload(network, Samples.text(256, 64, 2**16), batch_size=8, rate=1e-4, adamw=True)
    train = partial(contenders.lightning, workload)
    steps = options.steps or 4
    theirs = partial(ModelParallelStrategy, PROCESSES, 1)
    loops = {
        "ModelParallelStrategy": partial(train, strategy=theirs, kind=ShardingItself),
        "AllReduceSGD, the same module": partial(train, strategy=AllReduceSGD, kind=ShardingItself),
        "AllReduceSGD, shard=True": partial(train, strategy=AllReduceSGD, shard=True),
        "DiLoCo, shard=True": partial(train, strategy=DiLoCo, shard=True, group_size=PROCESSES, period=4 * steps),
    }
    jobs = {name: Job(loop, options.accelerator, steps, warmup=4, size=PROCESSES) for name, loop in loops.items()}
    yield from take_turns(f"GPT, {PROCESSES} processes", jobs, options.repeats, options.cpu_time)


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=11, cases=["gpt"])
    parser.add_argument("--layers", type=report.positive, default=4, help="of the GPT")
    parser.add_argument("--width", type=report.positive, default=256, help="of the GPT")
    return report.run("sharding", parser.parse_args(argv), measure, report.compare)


if __name__ == "__main__":
    main()
