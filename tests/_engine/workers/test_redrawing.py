"""`same_start=False`: each worker draws its trainable weights anew."""

from functools import partial

import pytest
import torch
from torch import nn

import lightning_dopt as dopt
from tests.support.toys import SGD, Net, SaveAfterBatches, assert_same, distance, state_of, trained

every_kind = pytest.mark.parametrize("kind", [dopt.DecentralizedSGD, dopt.ElasticAveraging, dopt.Parle])


class Varied(Net):
    def __init__(self):
        super().__init__(partial(SGD, lr=0), noisy=True)
        self.token, self.attention = nn.Parameter(torch.ones(3)), nn.MultiheadAttention(4, 1)
        self.head.bias.requires_grad_(False)
        self.body[1].eval().running_mean.fill_(7)


@pytest.mark.filterwarnings("ignore:The run ended")
@every_kind
def test_only_trainable_weights_are_drawn_and_those_out_of_reach_are_refused(kind):
    with pytest.raises(ValueError, match="reaches token, so"):
        trained(module := Varied(), kind(workers=3, same_start=False))
    module.token.requires_grad_(False)
    trained(module, kind(workers=3, same_start=False, period=50), max_steps=1, save="end.ckpt")
    first, second, _ = dopt.load_workers("end.ckpt")
    differing = {name for name in first if not torch.equal(first[name], second[name])}
    assert differing == {"body.0.weight", "head.weight", "attention.in_proj_weight", "attention.out_proj.weight"}
    assert_same(
        {n: first[n] for n in first.keys() - differing}, {n: state_of(Varied())[n] for n in first.keys() - differing}
    )
    assert first["body.0.weight"].abs().max() <= 0.5 < 2 * first["body.0.weight"].abs().max()  # 1 / √4


@every_kind
def test_the_layout_does_not_matter_and_a_resume_draws_nothing(kind):
    strategy = partial(kind, workers=4, same_start=False, period=2)
    expected = trained(Net(), strategy(), callbacks=[SaveAfterBatches(3)])
    assert distance(expected, trained(Net(), strategy(same_start=True))) > 0.01
    assert_same(trained(Net(), strategy(), devices=3), expected, 1e-12)
    assert_same(trained(Net(), strategy(), resume="3.ckpt"), expected)
    with pytest.warns(UserWarning, match="3.ckpt"):
        others = [trained(Net(), strategy(workers=2, same_start=same), resume="3.ckpt") for same in (True, False)]
    assert_same(*others)


def test_parles_anchors_start_where_their_workers_do():
    def start(**options):
        trained(
            Net(partial(SGD, lr=0)), dopt.Parle(workers=2, same_start=False, **options), max_steps=2, save="end.ckpt"
        )
        return dopt.load_workers("end.ckpt")

    assert_same(start(period=1, rho=0), start(period=1, rho=0, outer_lr=1e-30), 1e-15)
    assert distance(*start(period=1, rho=0)) > 0.1
