"""What only a real device shows: the cost of a step under autocast, ``torch.compile``, codecs and NCCL."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from lightning.pytorch.strategies import DDPStrategy

from benchmarks import contenders, report
from benchmarks.jobs import Job, take_turns
from benchmarks.report import Row
from benchmarks.workloads import Samples, Workload, mlp, resnet18
from lightning_dopt import AllReduceSGD, ChocoSGD, DecentralizedSGD, DiLoCo

MODELS = {"MLP": (mlp, [1, 28, 28], 32), "ResNet-18": (resnet18, [3, 32, 32], 128)}
one_peer = partial(contenders.lightning, strategy=DecentralizedSGD, topology="one_peer")
diloco = partial(contenders.lightning, strategy=DiLoCo, period=8, delay=4)
WIRES = {
    "one_peer": one_peer,
    "one_peer, int8": partial(one_peer, compression="int8"),
    "ChocoSGD": partial(contenders.lightning, strategy=ChocoSGD),
    "DiLoCo": diloco,
    "DiLoCo, int4": partial(diloco, compression="int4"),
    "DiLoCo, int4, offloaded": partial(diloco, compression="int4", offload=True),
}
ONE_WORKER = {"Plain Trainer": contenders.lightning, "one_peer": one_peer}
FOUR_WORKERS = {"AllReduceSGD": partial(contenders.lightning, strategy=AllReduceSGD)} | WIRES
CASES = {
    "float32": (ONE_WORKER, {}),
    "autocast": (ONE_WORKER, {"precision": "bf16-mixed"}),
    "compiled": (ONE_WORKER, {"compile_mode": "default"}),
    "cuda-graphs": (ONE_WORKER, {"compile_mode": "reduce-overhead"}),
    "four-workers": (FOUR_WORKERS, {"workers": 4}),
    "processes": ({"DDP": partial(contenders.lightning, strategy=DDPStrategy)} | FOUR_WORKERS, {}),
}


def measure(options: argparse.Namespace) -> Iterator[Row]:
    """Two processes that share one GPU talk over gloo, and several GPUs over NCCL."""
    for case in options.cases:
        loops, common = CASES[case]
        size = max(2, torch.cuda.device_count()) if case == "processes" else 1
        for model in options.models:
            network, shape, batch_size = MODELS[model]
            workload = Workload(network, Samples.random(shape, 1_000_000), batch_size)
            jobs = {
                name: Job(partial(loop, workload, **common), options.accelerator, options.steps or 16, 8, size)
                for name, loop in loops.items()
            }
            yield from take_turns(f"{model}, {case}", jobs, options.repeats, options.cpu_time)


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=7, cases=list(CASES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="what to train")
    parser.set_defaults(accelerator="gpu")
    return report.run("gpu_features", parser.parse_args(argv), measure, report.compare)


if __name__ == "__main__":
    main()
