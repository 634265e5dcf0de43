"""Finds training samples in what a run has left."""

import torch

from lightning_dopt._plain import leaves
from tests.support.toys import samples


def holds_samples(value):
    tensors = [leaf.flatten().double() for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
    return bool(torch.isin(samples(96).tensors[0], torch.cat([torch.zeros(0), *tensors])).any())
