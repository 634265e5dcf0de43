"""Values and faults that get an error with their cause."""

import pytest
import torch

import lightning_dopt as dopt
from tests.support.toys import Net, fit, warnings_about


def test_a_batch_of_one_sample_under_batch_norm_names_the_ways_out():
    with pytest.raises(ValueError, match="Worker 1 has a batch of one sample.*drop_last.*min_size"):
        fit(Net(noisy=True), dopt.FedAvg(partition=[[0, 1], [2, 3, 4, 5, 6]]))


def test_a_nan_on_the_server_is_called_the_servers():
    class Spoiling(dopt.ExchangeCallback):
        def on_after_exchange(self, trainer, pl_module, exchange):
            exchange[3]["head.bias"].fill_(torch.nan)

    with pytest.raises(RuntimeError, match="of the server are not finite"):
        fit(Net(), dopt.FedAvg(workers=3), callbacks=[Spoiling()])


def test_an_overflow_on_the_wire_points_to_bf16():
    module = Net()
    module.body[0].weight.data[0, 0] = 1e5
    with pytest.raises(RuntimeError, match='compression="fp16".*65,504.*bf16'):
        fit(module, dopt.DecentralizedSGD(workers=2, compression="fp16"))


def test_a_new_memory_for_a_module_that_has_learnt_a_task_is_warned_of():
    module, memory = Net(), dopt.EpisodicMemory(8)
    with warnings_about("empty memory") as found:
        for strategy in (dopt.GEM(memory=memory), dopt.GEM(memory=memory), dopt.GEM(memory=dopt.EpisodicMemory())):
            fit(module, strategy, max_steps=1)
        fit(Net(), dopt.GEM(), max_steps=1)
    assert len(found) == 1


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (dopt.LocalSGD, {"timeout": 1e30}),
        (dopt.RandomSearch, {"sigma": 1e300}),
        (dopt.LocalSGD, {"fragments": 10**9, "period": 10**9, "workers": 2}),
        (dopt.LocalSGD, {"cluster_environment": "slurm"}),
        (dopt.DiLoCo, {"outer_optimizer": torch.optim.LBFGS}),
        (dopt.FedAvg, {"server_optimizer": torch.optim.LBFGS}),
    ],
)
def test_an_impossible_value_is_refused_by_its_name(kind, arguments):
    with pytest.raises((ValueError, TypeError), match=f"`{next(iter(arguments))}"):
        fit(Net(), kind(**arguments))


def test_words_are_flags_and_a_graph_sets_the_workers():
    strategy = dopt.DecentralizedSGD([[0.5, 0.5], [0.5, 0.5]], vectorize="true", overlap="False", group_size=2)
    assert (strategy.vectorize, strategy.overlap, strategy.workers) == (True, False, 4)
    assert dopt.ChocoSGD(dopt.topologies.Graph([(0, 1), (1, 2), (2, 3)])).workers == 4
