"""What can be known about the NCCL path without a GPU: that every process's calls pair up, in order."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_dopt as dopt
from benchmarks.chaos import STRATEGIES, Classifier, run, train, trainer_for
from tests.cluster.calls import Call, Record, as_under_nccl, check_nccl_rules, recording
from tests.cluster.runs import assert_same

GRAPHS = ["ring", "meshgrid", "torus", "exponential", "star", "complete", "one_peer", "base2"]
# Processes, workers, group size. In the last, groups span processes, and a process has a part in two groups.
LAYOUTS = [(3, 7, 1), (4, 4, 1), (4, 10, 2)]


def check(processes, cases, model=Classifier, steps=6):
    """Each case makes a strategy. Saves fall at steps 3 and 6, where delayed exchanges are in flight."""

    def fit(case, *callbacks):
        return train(cases[case](), model(), max_steps=steps, callbacks=list(callbacks))

    def recorded(rank):
        results = {}
        for index, case in enumerate(cases):
            with as_under_nccl(), recording() as record:
                results[case] = fit(case, ModelCheckpoint(str(index), every_n_train_steps=3)), record
        return results

    by_rank = run(processes, recorded)
    expected = [fit(case) for case in cases]
    for case, weights in zip(cases, expected, strict=True):
        try:
            check_nccl_rules([results[case][1] for results in by_rank])
            assert_same(by_rank[0][case][0], weights)
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from error
    return {case: [call for results in by_rank for call in results[case][1].calls] for case in cases}


@pytest.mark.parametrize(("processes", "workers", "group_size"), LAYOUTS)
def test_every_graph_pairs_up_and_gives_the_weights_of_one_process(processes, workers, group_size):
    def gossip(graph, **options):
        return lambda: dopt.DecentralizedSGD(graph, workers=workers, group_size=group_size, seed=0, **options)

    cases = {graph: gossip(graph) for graph in GRAPHS}
    cases["permuted"] = gossip("one_peer", permute=True, overlap=False, compression="bf16")
    calls = check(processes, cases, steps=4)
    assert any(call.kind == "send" and call.batched for call in calls["ring"])


def test_every_strategy_pairs_up():
    check(3, {name: lambda make=make: make(workers=6, seed=0) for name, make in STRATEGIES.items()}, steps=7)


class Wide(Classifier):
    """Large enough for its gradients to leave in several buckets, during the backward pass."""

    def __init__(self):
        super().__init__(width=8_000)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def test_gradient_buckets_pair_up_while_an_exchange_between_groups_is_in_flight():
    groups = {"workers": 6, "group_size": 3, "seed": 0}
    groups_of_two = groups | {"workers": 10, "group_size": 2}
    cases = {
        "gossip": lambda: dopt.DecentralizedSGD("ring", **groups | {"workers": 9}),
        "local_sgd": lambda: dopt.LocalSGD(period=2, delay=1, **groups_of_two),
        "diloco": lambda: dopt.DiLoCo(period=2, delay=1, warmup_steps=1, **groups | {"workers": 9}),
        "elastic": lambda: dopt.ElasticAveraging(period=2, **groups),
        "parle": lambda: dopt.Parle(period=2, **groups),
    }
    check(4, cases, Wide, steps=4)


def test_a_save_sends_the_workers_in_parcels_smaller_than_a_model():
    def messages(rank):
        trainer = trainer_for(dopt.LocalSGD(period=4, workers=12), max_steps=2)
        model = Classifier(width=2000)
        with as_under_nccl():
            trainer.fit(model)
            with recording() as record:
                trainer.save_checkpoint("all.ckpt")
        return [call.nbytes for call in record.calls], sum(tensor.nbytes for tensor in model.state_dict().values())

    # The other process has six workers, each with its weights and their momentum.
    sizes, model_bytes = run(2, messages)[0]
    assert max(sizes) < model_bytes / 2 < 10 * model_bytes < sum(sizes)
    assert len(dopt.load_workers("all.ckpt")) == 12


def made(kind, peer=None, ranks=(0, 1), size=4):
    return Call(kind, ranks, peer, payload=((size, "torch.uint8"),), batched=peer is not None, waits=1)


@pytest.mark.parametrize(
    ("first", "second", "complaint"),
    [
        ([[made("send", 1)], [made("recv", 1)]], [[made("send", 0)], [made("recv", 0)]], "deadlock"),
        ([[made("send", 1)], [made("allreduce")]], [[made("allreduce")], [made("recv", 0)]], "deadlock"),
        ([[made("send", 1)]], [], "deadlock"),
        ([[made("send", 1)]], [[made("recv", 0, size=8)]], "sizes or dtypes differ"),
        ([[made("send", 1, ranks=(0, 1, 2))]], [[made("recv", 0, ranks=(0, 1, 2))]], "first use"),
    ],
)
def test_the_replay_finds_what_nccl_would_not_stand(first, second, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_nccl_rules([Record([[made("barrier")], *launches]) for launches in (first, second)])


def test_the_record_shows_a_write_to_a_tensor_in_flight():
    def swap(rank):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        with recording() as record:
            dist.barrier()
            tensor = torch.zeros(4)
            [request] = dist.batch_isend_irecv([dist.P2POp((dist.isend, dist.irecv)[rank], tensor, 1 - rank)])
            tensor += 1
            request.wait()
        return record

    with pytest.raises(AssertionError, match="process 0 wrote to a tensor in flight"):
        check_nccl_rules(run(2, swap))
