"""A vector's arithmetic is that of its entries in one row."""

import operator

import pytest
import torch

from lightning_dopt import Vector


def entries(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"a.weight": (2, 3, 2, 2), "a.bias": (3,), "b.scale": (), "b.nothing": (0, 2)}
    named = {name: torch.rand(shape, dtype=torch.float64, generator=generator) + 1 for name, shape in shapes.items()}
    return named | {"a.weight": named["a.weight"].contiguous(memory_format=torch.channels_last)}


def row(seed):
    return torch.cat([tensor.flatten() for tensor in entries(seed).values()])


@pytest.fixture(params=["loose", "flat", "mixed"])
def pair(request):
    first, second = Vector(entries(0)), Vector(entries(1))
    return first if request.param == "loose" else first.clone(), second.clone() if request.param == "flat" else second


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_operators_work_entry_by_entry_and_leave_their_operands(pair, operation):
    x, y = pair
    torch.testing.assert_close(operation(x, y).flatten(), operation(row(0), row(1)))
    result = operation(x, 3)
    torch.testing.assert_close(result.flatten(), operation(row(0), 3))
    torch.testing.assert_close(result.norm(), operation(row(0), 3).norm())
    assert torch.equal(x.flatten(), row(0)) and torch.equal(y.flatten(), row(1))


@pytest.mark.parametrize("operation", [operator.iadd, operator.isub, operator.imul, operator.itruediv])
def test_an_augmented_assignment_changes_the_vector_itself(pair, operation):
    x, y = pair
    assert operation(x, y) is x
    torch.testing.assert_close(x.flatten(), operation(row(0), row(1)))


def test_methods_agree_with_a_tensors(pair):
    x, y = pair
    torch.testing.assert_close(x.dot(y), row(0) @ row(1))
    torch.testing.assert_close((2 - x).flatten(), 2 - row(0))
    torch.testing.assert_close(x.map(torch.sqrt).flatten(), row(0).sqrt())
    torch.testing.assert_close(x.unflatten(row(1)).named, entries(1))
    x.add_(y, alpha=torch.tensor(2.0)).lerp_(y, 0.25).sub_(y, alpha=0.5)
    torch.testing.assert_close(x.flatten(), (row(0) + 2 * row(1)).lerp(row(1), 0.25) - row(1) / 2)


def test_a_part_is_a_view_of_the_matching_entries(pair):
    x, y = pair
    x.part("a.*").copy_(y)
    torch.testing.assert_close(x.named, entries(0) | {name: entries(1)[name] for name in ("a.weight", "a.bias")})
    with pytest.raises(ValueError, match="b.scale"):
        x.add_(y.part("a.*"))


def test_noise_is_the_same_entry_by_entry_and_in_any_storage(pair):
    x, y = pair
    drawn = {name: noise.clone() for name, noise in y.noise(torch.Generator().manual_seed(3))}
    torch.testing.assert_close(x.normal_(torch.Generator().manual_seed(3)).named, drawn, rtol=0, atol=0)
    assert 0.5 < x.flatten().std() < 1.5


def test_complex_entries_count_as_pairs_of_numbers():
    x = Vector({"z": torch.tensor([3 + 4j]), "r": torch.tensor([12.0], dtype=torch.bfloat16)})
    assert x.norm() == x.clone().norm() == 13
