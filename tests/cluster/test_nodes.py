"""`group_size="node"` on hosts whose links count the bytes."""

import os

import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import lightning_dopt as dopt
from benchmarks.chaos import STRATEGIES, Classifier, run, train
from benchmarks.hosts import hosts
from tests.cluster.runs import PERIODIC, STEPS, assert_same, needs_hosts

PER_NODE = 2


def on_nodes(count, function, network=None):
    """`function(host)` in two processes on each of `count` nodes."""

    def process(rank):
        node, local = divmod(rank, PER_NODE)
        os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(local), LOCAL_WORLD_SIZE=str(PER_NODE))
        if network:
            network[node].enter()
            os.environ["MASTER_ADDR"] = network[0].address
        return function(network and network[node])

    return run(count * PER_NODE, process)


def test_a_node_is_a_group_and_a_resume_on_other_nodes_keeps_the_groups():
    def fit(name, group_size, **options):
        return train(STRATEGIES[name](workers=6, group_size=group_size, seed=0), max_steps=STEPS, **options)

    def fits(_):
        saving = {name: ModelCheckpoint(name, "{step}", every_n_train_steps=9) for name in PERIODIC}
        return {name: fit(name, "node", num_nodes=2, callbacks=[saving[name]]) for name in PERIODIC}

    expected = {name: fit(name, 3) for name in PERIODIC}
    assert_same(on_nodes(2, fits)[0], expected)
    assert_same({name: fit(name, "node", resume=f"{name}/step=9.ckpt") for name in PERIODIC}, expected)


@needs_hosts
@pytest.mark.parametrize(
    ("nodes", "strategy", "models"),
    [
        (3, lambda: dopt.DecentralizedSGD("ring", group_size="node"), 8 * 2),
        (3, lambda: dopt.DecentralizedSGD("one_peer", group_size="node", workers=12), 8),
        (2, lambda: dopt.LocalSGD(period=4, group_size="node"), 2),
    ],
    ids=["ring", "one_peer", "local_sgd"],
)
def test_a_node_sends_one_model_per_peer_and_no_gradients(nodes, strategy, models):
    model = Classifier(width=4000).double()

    def fit(host):
        counts = []

        def count(trainer, *_):
            if trainer.global_step in (2, 10):
                trainer.strategy.barrier()
                counts.append(host.bytes_sent())
                trainer.strategy.barrier()

        train(strategy(), model, num_nodes=nodes, max_steps=10, callbacks=[LambdaCallback(on_train_batch_end=count)])
        return counts[1] - counts[0]

    with hosts(nodes) as network:
        sent = on_nodes(nodes, fit, network)
    payload = models * sum(tensor.nbytes for tensor in model.state_dict().values())
    assert all(0.99 < count / payload < 1.3 for count in sent), [count / payload for count in sent]


@needs_hosts
def test_nothing_crosses_the_link_between_exchanges():
    def fit(host):
        counts = []
        count = LambdaCallback(on_train_batch_end=lambda *_: counts.append(host.bytes_sent()))
        train(dopt.LocalSGD(period=40, group_size="node"), num_nodes=2, max_steps=45, callbacks=[count])
        return counts

    with hosts(2) as network:
        counts = on_nodes(2, fit, network)[0]
    # Less than one packet in two steps leaves room for the kernel's own: ARP, and late acknowledgements.
    assert counts[38] - counts[2] < 36 * 33
    assert counts[39] - counts[38] > 1000
