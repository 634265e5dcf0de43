"""What each codec's receiver gets, block by block from the definitions. Nothing here uses the library."""

import math

import torch

from tests.strategies.plain import named


def integers(tensor, largest):
    blocks = []
    for block in tensor.reshape(-1).split(256):
        scale = (block.abs().max() / largest).float().to(block.dtype)
        blocks.append((block / scale).round() * scale if scale else block * 0)
    return torch.cat(blocks).view(tensor.shape)


def top(tensor, fraction):
    chunks = []
    for chunk in tensor.reshape(-1).split(4096):
        kept = chunk.abs().argsort(descending=True)[: math.ceil(fraction * len(chunk))]
        chunks.append(torch.zeros_like(chunk).index_put((kept,), chunk[kept].bfloat16().to(chunk.dtype)))
    return torch.cat(chunks).view(tensor.shape)


def two_bits(tensor, fraction):
    chunks = []
    for chunk in tensor.reshape(-1).split(4096):
        kept = chunk.abs().argsort(descending=True)[: math.ceil(fraction * len(chunk))]
        chunks.append(torch.zeros_like(chunk))
        for half in kept.split(math.ceil(len(kept) / 2)):
            chunks[-1][half] = chunk[half].sign() * chunk[half].abs().mean().bfloat16().to(chunk.dtype)
    return torch.cat(chunks).view(tensor.shape)


PLAIN = {
    "int8": lambda tensor: integers(tensor, 127),
    "int4": lambda tensor: integers(tensor, 7),
    "top": lambda tensor: top(tensor, 0.3),
    "two bits": lambda tensor: two_bits(tensor, 0.4),
    "signs": lambda tensor: 0.9 * tensor.sign() * tensor.abs().mean(),
}


def q(x, codec):
    """For the flat weights of `Regression`."""
    return torch.cat([PLAIN[codec](tensor).reshape(-1) for tensor in named(x).values()])


class Feedback:
    """The mean of what workers send, each keeping its error unless they are clients."""

    def __init__(self, codec, keeps=True):
        self.codec, self.keeps, self.errors = codec, keeps, {}

    def mean(self, vectors, mask=1):
        """Only the entries in `mask`, which holds whole tensors, take part."""
        owed = [(vector + self.errors.get(k, 0)) * mask for k, vector in enumerate(vectors)]
        sent = [q(vector, self.codec) for vector in owed]
        for k in range(len(vectors) if self.keeps else 0):
            self.errors[k] = owed[k] - sent[k] + self.errors.get(k, 0) * (1 - mask)
        mean = sum(sent) / len(sent)
        return q(mean, self.codec) if self.codec.startswith("int") else mean
