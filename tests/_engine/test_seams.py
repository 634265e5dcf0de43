"""The engine's parts at their seams: exchanges on bare rows, another link, another storage, and the pure step."""

import gc
import weakref
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import lightning_dopt as dopt
from lightning_dopt import _plain
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.process_link import ProcessLink
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.exchanges.handle import Declaration
from lightning_dopt._engine.exchanges.ledger import Ledger
from lightning_dopt._engine.exchanges.mean import Mean
from lightning_dopt._engine.exchanges.mixing import Mixer, Pick
from lightning_dopt._engine.exchanges.participants import Participants
from lightning_dopt._engine.module.optimizers import Optimizers
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.vectorized.pure import Inputs, PureStep
from lightning_dopt._engine.workers.rows import Rows
from lightning_dopt._engine.workers.storage import FlatRows, SharedModel
from lightning_dopt._flat import Schema
from lightning_dopt._patching import nothing
from lightning_dopt.codecs import TopK
from tests.conformance.cases import every_case
from tests.support.toys import ADAM, Net, assert_same, fit, samples

CPU = _plain.CPU
ALONE = Transport(0, 1, CPU, timedelta(seconds=1))


def rows_of(storage, layout, weights):
    return Rows(layout, storage, Schema(weights, CPU), Schema({}, CPU), weights)


def test_flat_rows_are_copies_and_a_shared_model_is_the_modules_own_memory():
    weight = torch.ones(3)
    apart = rows_of(FlatRows(), Layout(4, group_size=2), {"w": weight})
    shared = rows_of(SharedModel(), Layout(4, group_size=4), {"w": weight})
    apart.workers[1].weights.mul_(5)
    shared.workers[0].weights.mul_(2)
    assert [worker.weights.named["w"].tolist() for worker in apart.workers] == [[1] * 3, [5] * 3]
    assert weight.tolist() == [2] * 3


class WithoutTheLast:
    """A link on which the last worker's term never counts, as on one whose sites may be late."""

    def __init__(self, link):
        self.link = link

    def model_sum(self, *arguments):
        self.inner = self.link.model_sum(*arguments)
        return self

    def begin(self, places):
        self.inner.begin(dict(list(places.items())[:-1]))

    def add(self, terms, errors, decay):
        self.counted = sum(term.share for term in terms[:-1])
        self.inner.add(terms[:-1], errors, decay=decay)

    def start(self):
        self.inner.start()

    def finish(self):
        return self.inner.finish()._replace(counted=self.counted)


@pytest.mark.parametrize(("compression", "first_mean"), [(None, [3, 1.5]), (TopK(0.5), [3, 0])])
def test_a_mean_is_over_the_terms_that_its_link_has_counted_and_leaves_the_others_errors(compression, first_mean):
    rows = rows_of(FlatRows(), Layout(3), {"w": torch.zeros(2, dtype=torch.float64)})
    for worker, values in zip(rows.workers, ([2, 1], [4, 2], [100, 50]), strict=True):
        worker.weights.named["w"].copy_(torch.tensor(values))
    link = ProcessLink(ALONE, seed=0)
    declaration = Declaration(rows, WithoutTheLast(link), link.channel("mean", compression), Ledger(ALONE), nothing)
    mean = Mean(declaration, Participants(rows, lambda: {"w"}))

    result = mean.start([worker.weights for worker in rows.workers]).wait()
    assert result.named["w"].tolist() == pytest.approx(first_mean)
    if compression is not None:
        assert [error.named["w"].tolist() for error in rows.stores["mean/error"].rows] == [[0, 1], [0, 2], [0, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("length", [32, 50_016])
def test_mixing_rows_at_once_gives_the_bits_of_mixing_each_alone_and_the_matrix_product(dtype, length):
    sent = torch.randn(6, length).to(dtype)
    takers, givers, weights = torch.tensor([0, 2, 5]), torch.tensor([[1, 3, 0], [4, 1, 2]]), [0.3, 0.2]
    mixer, at_once, alone = Mixer(CPU, sent.numel()), sent.clone(), sent.clone()
    mixer.add_differences(Pick(at_once, takers), Pick(sent, takers), [Pick(sent, each) for each in givers], weights, 1)
    matrix = torch.eye(6, dtype=torch.float64)
    for taker, own in zip(takers, givers.T, strict=True):
        mixer.add_differences(Pick(alone[taker]), Pick(sent[taker]), [Pick(sent[each]) for each in own], weights, 1)
        matrix[taker, [taker, *own]] = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)
    assert torch.equal(at_once, alone)
    assert_same(at_once.double(), matrix @ sent.double(), 8 * torch.finfo(dtype).eps)


class Habits(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer, self.seen = nn.BatchNorm1d(4).double(), nn.Linear(4, 1).double(), None

    def training_step(self, batch, index):
        loss = self.layer(self.norm(batch)).square().mean()
        self.log("loss", loss, prog_bar=True)
        self.seen = batch.mean()
        loss += 1
        return loss


def test_the_batched_step_changes_nothing_that_it_is_given_and_returns_what_each_row_would_have_done():
    root, batches = Habits(), samples(24).tensors[0].view(3, 8, 4)
    options = {"trained": (), "unwatched": ["log"], "outsiders": (), "takes_turns": True, "warn": pytest.fail}
    module = WorkerModule(root, Optimizers(lambda: ([], []), None), CPU, find_ties=FlatRows().ties, **options)
    weights = {name: torch.randn(3, *each.shape, dtype=each.dtype) for name, each in root.named_parameters()}
    state = {name: torch.stack([each] * 3) for name, each in root.named_buffers()}
    given = weights, state, root.state_dict()
    before = [{name: each.clone() for name, each in tensors.items()} for tensors in given]

    outputs = PureStep(module, root.training_step).forward_and_backward(Inputs(3, weights, state, {}, batches, 0), 1.0)
    assert_same(list(given), before)
    assert root.seen is None and not hasattr(root, "log")
    [log] = outputs.logs
    assert (log.name, log.kwargs) == ("loss", {"prog_bar": True})
    for row, batch in enumerate(batches):
        plain = Habits()
        plain.log = nothing
        plain.load_state_dict({name: rows[row] for name, rows in (weights | state).items()})
        loss = plain.training_step(batch, 0)
        loss.backward()
        assert_same((outputs.output[row], log.rows[row]), (loss.detach(), loss.detach() - 1), 1e-12)
        assert_same(outputs.attributes["", "seen"][row], plain.seen, 1e-12)
        assert_same({name: rows[row] for name, rows in outputs.state.items()}, dict(plain.named_buffers()), 1e-12)
        gradients = {name: each.grad for name, each in plain.named_parameters()}
        assert_same({name: rows[row] for name, rows in outputs.gradients.items()}, gradients, 1e-12)


@every_case
@pytest.mark.parametrize("vectorize", [False, True])
def test_the_end_of_a_fit_frees_the_workers_without_waiting_for_the_garbage_collector(case, vectorize):
    class Noting(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            world = trainer.strategy.world
            held.extend(weakref.ref(worker.weights) for worker in world.workers)
            held.append(weakref.ref(world))

    held = []
    gc.disable()
    try:
        trainer = fit(Net(ADAM), case(vectorize=vectorize), max_steps=4, callbacks=[Noting()])
        assert trainer.global_step == 4
        assert [each() for each in held if each() is not None] == []
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [dopt.FedAvg, dopt.LocalSGD])
def test_a_callback_that_keeps_the_world_and_an_exchange_keeps_no_model(kind):
    class Keeping(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            self.kept = trainer.strategy.world, trainer.strategy.mean
            held.extend(weakref.ref(worker.weights.tensors[0]) for worker in trainer.strategy.world.workers)
            held.extend(weakref.ref(error) for error in trainer.strategy.mean._errors or ())

    class Declaring(kind):
        def start(self):
            super().start()
            self.mean = self.world.mean("more", compression="int8")

    held, callback = [], Keeping()
    fit(Net(), Declaring(workers=2), max_steps=8, callbacks=[callback])
    gc.collect()
    assert held and [each() for each in held if each() is not None] == []
