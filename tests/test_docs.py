"""Every Python and YAML block in the manual runs, and every link in it leads somewhere."""

import re
import runpy
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.cli import LightningArgumentParser
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dopt import DiLoCo, WorkerStrategy
from tests.engine.toys import ADAM, Net, SaveAfterBatches, assert_same, trained

ROOT = Path(__file__).parents[1]
PAGES = {str(path.relative_to(ROOT)): path for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}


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


def test_the_new_algorithm_follows_its_rule_on_any_layout_and_across_a_resume():
    kind = run_page("docs/new-algorithm.md")["SlowMomentum"]
    momentum = DiLoCo(period=2, workers=3, outer_optimizer=lambda weights: torch.optim.SGD(weights, 1, momentum=0.5))
    expected = trained(Net(ADAM), momentum)
    assert_same(
        trained(Net(ADAM), kind(period=2, workers=3), devices=2, callbacks=[SaveAfterBatches(5)]), expected, 1e-9
    )
    assert_same(trained(Net(ADAM), kind(period=2), resume="5.ckpt"), expected, 1e-9)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}, anchor
