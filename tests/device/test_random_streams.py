"""A device's random stream, which must differ between workers and steps without being given a new key."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import lightning_dopt as dopt
from lightning_dopt._engine.module import recurrent
from lightning_dopt._patching import patched
from tests.device.support import fit_there, on_standin
from tests.support import standin
from tests.support.wide import Wide, rows


class RecordedGenerator:
    """What CUDA's generator offers: a key, and a counter under it."""

    def __init__(self):
        self.key, self.offset, self.seedings = 0, 0, 0

    def initial_seed(self):
        return self.key

    def manual_seed(self, key):
        self.key, self.offset, self.seedings = key, 0, self.seedings + 1

    def set_offset(self, offset):
        assert offset % 4 == 0 and 0 <= offset < 2**63
        self.offset = offset

    def get_state(self):
        return self.key, self.offset

    def set_state(self, state):
        self.key, self.offset = state


def test_steps_move_the_devices_generator_and_do_not_seed_it_again():
    def run():
        generator, seen = RecordedGenerator(), []
        torch.get_device_module(standin.DEVICE).default_generators = [generator]

        class Watching(Wide):
            def training_step(self, batch, batch_idx):
                seen.append(SimpleNamespace(state=generator.get_state(), seedings=generator.seedings))
                return super().training_step(batch, batch_idx)

        fit_there(Watching(), dopt.DecentralizedSGD(workers=4), rows(200), max_steps=8)
        return seen

    [seen] = on_standin(1, run)
    assert len({step.state for step in seen}) == len(seen) == 32
    assert seen[-1].seedings == seen[0].seedings


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packed", [False, True])
def test_an_rnn_that_runs_layer_by_layer_gives_the_cpus_result(kind, packed):
    rnn = kind(3, 5, num_layers=3, dropout=0.5, bidirectional=True).double()
    values = torch.randn(4, 2, 3, dtype=torch.float64)
    if packed:
        values = nn.utils.rnn.pack_padded_sequence(values, [4, 2])

    def result():
        torch.manual_seed(0)
        output, state = rnn(values)
        return output.data, state

    expected = result()
    patches = recurrent.patches(rnn, torch.device("cuda"))
    with patched(*patches):
        torch.testing.assert_close(result(), expected)
    assert patches
