"""Every Python and YAML block in the manual runs, and every link in it leads somewhere."""

import re
import runpy
from pathlib import Path

import griffe
import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.cli import LightningArgumentParser
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dopt import DiLoCo, WorkerStrategy, arguments, base
from tests.strategies import plain, problem
from tests.support.toys import ADAM, Net, SaveAfterBatches, assert_same, trained

ROOT = Path(__file__).parents[2]
PAGES = {str(path.relative_to(ROOT)): path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def loader(count):
    inputs = torch.randn(count, 8)
    return DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), batch_size=8, shuffle=True)


def run_page(page):
    """A page's blocks as one script, given what a reader has: a module and two loaders."""
    Path("page.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    return runpy.run_path("page.py", {"model": Classifier(), "train_loader": loader(192), "val_loader": loader(32)})


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_python_blocks_run_and_train_the_model(page, monkeypatch):
    monkeypatch.setenv("PL_TRAINER_DEVICES", "1")
    before = Classifier().net[0].weight
    torch.manual_seed(0)
    after = run_page(page)["model"].net[0].weight
    assert after.isfinite().all()
    assert torch.equal(before, after) != any(".fit(" in block for block in blocks(page, "python"))


@pytest.mark.parametrize("block", [block for page in PAGES for block in blocks(page, "yaml")])
def test_a_yaml_block_makes_a_trainer_that_trains(block):
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_class_arguments(pl.Trainer, "trainer")
    parser.set_defaults({"trainer.max_steps": 2, "trainer.devices": 1})
    trainer = parser.instantiate_classes(parser.parse_string(block)).trainer
    trainer.fit(Classifier(), loader(192))
    assert isinstance(trainer.strategy, WorkerStrategy) and trainer.global_step == 2


def test_the_rule_with_rounds_follows_its_rule_on_any_layout_and_across_a_resume():
    kind = run_page("docs/new-algorithm.md")["SlowMomentum"]
    momentum = DiLoCo(period=2, workers=3, outer_optimizer=lambda weights: torch.optim.SGD(weights, 1, momentum=0.5))
    expected = trained(Net(ADAM), momentum)
    assert_same(
        trained(Net(ADAM), kind(period=2, workers=3), devices=2, callbacks=[SaveAfterBatches(5)]), expected, 1e-9
    )
    assert_same(trained(Net(ADAM), kind(period=2), resume="5.ckpt"), expected, 1e-9)


def test_the_gossip_rule_follows_its_equations_on_two_processes():
    kind, replicas, moves = run_page("docs/new-algorithm.md")["HeavyGossip"], plain.replicas_of(4), 0
    ring = (torch.eye(4) + torch.eye(4).roll(1, 0) + torch.eye(4).roll(-1, 0)).double() / 3
    for _ in range(problem.STEPS):
        x, sent = torch.stack([replica.x for replica in replicas]), plain.sent_statistics(replicas)
        moves = 0.3 * moves + ring @ x - x
        for replica, move in zip(replicas, moves, strict=True):
            replica.step()
            replica.x += 0.7 * move
        plain.mix_statistics(replicas, sent, ring)
    problem.assert_same(problem.train(kind, [problem.SHARD] * 4, 2), plain.outcome_of(replicas))


@pytest.mark.parametrize("processes", [1, 3])
def test_the_federated_rule_follows_its_equations(processes):
    kind, clients, c = run_page("docs/new-algorithm.md")["TrimmedRounds"], plain.replicas_of(5), plain.START
    for number in range(3):
        for client in clients:
            client.x, client.optimizer = c, problem.MOMENTUM([client._x], lr=0.05 * problem.DECAY**number)
            for _ in range(2 + number):
                client.descend(client.gradient())
        c = c + torch.stack([client.x - c for client in clients]).sort(0).values[1:-1].mean(0)
    consensus = problem.train(kind, [problem.SHARD] * 5, processes, max_steps=3).consensus
    assert_same({name: consensus[name] for name in plain.SHAPES}, plain.named(c), 1e-9)


def test_every_public_tool_has_a_docstring_for_the_reference():
    package = griffe.load("lightning_dopt", search_paths=[ROOT])
    tools = [package["base"][name] for name in base.__all__ if name != "WorkerStrategy"]
    tools += [package["_engine.rule.Rule"], package["_engine.federated.rule.FederatedRule"]]
    inherited = {*dir(pl.Callback), *dir(dict), *arguments.parameters_of(WorkerStrategy)}
    missing = [tool.name for tool in tools if not tool.docstring]
    for tool in tools:
        for name, member in tool.members.items():
            if not name.startswith("_") and name not in inherited and not member.docstring:
                missing += [] if f"{name}:" in tool.docstring.value else [f"{tool.name}.{name}"]
    assert missing == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            text = path.read_text(encoding="utf-8")
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            assert anchor in anchors | set(re.findall(r"^::: (.*)", text, re.MULTILINE)), anchor
