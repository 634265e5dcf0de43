"""SparseLoCo and its codec against plain loops."""

from functools import partial

import pytest
import torch

from lightning_dopt import SparseLoCo, TopK
from tests.strategies.plain import START, mean, mix_statistics, outcome_of, replicas_of
from tests.strategies.plain_codecs import q, two_bits
from tests.strategies.problem import SHARD, assert_same, train


@pytest.mark.parametrize("size", [1, 7, 4096, 4097, 10_000])
@pytest.mark.parametrize("fraction", [1 / 32, 0.3, 1])
def test_two_bits_decode_to_the_sign_times_the_mean_of_their_half(size, fraction):
    tensor = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    tensor[size // 2 :: 2] = 0
    codec = TopK(fraction, bits=2)
    assert_same(codec.decode(codec.encode(tensor), tensor), two_bits(tensor, fraction), 0)


def test_two_bits_take_under_half_a_bit_for_each_weight():
    parts = TopK(1 / 32, bits=2).encode(torch.randn(8, 4096))
    assert 8 * sum(part.nbytes for part in parts) == 8 * (128 * 14 + 2 * 16)


@pytest.mark.parametrize(("processes", "decay", "rate"), [(1, 0.95, 1.0), (2, 0.5, 0.7), (3, 1.0, 1.0)])
def test_it_follows_its_equations(processes, decay, rate):
    replicas, errors, c = replicas_of(3), [0] * 3, START
    for step in range(1, 10):
        for replica in replicas:
            replica.step()
        if step % 2 == 0:
            owed = [decay * error + replica.x - c for error, replica in zip(errors, replicas, strict=True)]
            sent = [q(each, "two bits") for each in owed]
            errors = [each - part for each, part in zip(owed, sent, strict=True)]
            c = c + rate * mean(sent)
            for replica in replicas:
                replica.x = c
            mix_statistics(replicas)
    strategy = partial(SparseLoCo, period=2, compression="topk(0.4, bits=2)", decay=decay, outer_lr=rate)
    assert_same(train(strategy, [SHARD] * 3, processes), outcome_of(replicas))


def test_bad_values_are_refused():
    for make, message in [
        (partial(TopK, 0.1, bits=4), "`bits` must be 16 or 2"),
        (partial(SparseLoCo, decay=1.5), "`decay`"),
        (partial(SparseLoCo, compression="bf16"), "keeps no error"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
