"""The mixing matrices, written out entry by entry from their definitions."""

import math

import torch


def _filled(n, weight):
    """Off the diagonal `weight(k, j)`, and the rest on self."""
    rows = [[weight(k, j) if j != k else 0 for j in range(n)] for k in range(n)]
    matrix = torch.tensor(rows, dtype=torch.float64)
    return matrix + torch.diag(1 - matrix.sum(1))


def _shift(n, by):
    return torch.eye(n, dtype=torch.float64).roll(by, dims=1)


def _shape(n):
    rows = max(r for r in range(1, n + 1) if n % r == 0 and r * r <= n)
    return rows, n // rows


def ring(n):
    return [(_shift(n, -1) + _shift(n, 0) + _shift(n, 1)) / 3]


def meshgrid(n):
    columns = _shape(n)[1]

    def adjacent(k, j):
        return abs(k // columns - j // columns) + abs(k % columns - j % columns) == 1

    degree = [sum(adjacent(k, j) for j in range(n)) for k in range(n)]
    return [_filled(n, lambda k, j: adjacent(k, j) / (1 + max(degree[k], degree[j])))]


def torus(n):
    rows, columns = _shape(n)
    moves = [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]
    return [sum(torch.kron(_shift(rows, down), _shift(columns, right)) for down, right in moves) / 5]


def exponential(n):
    hops = [0] + [2**i for i in range(n) if 2**i < n]
    return [sum(_shift(n, hop) for hop in hops) / len(hops)]


def star(n):
    return [_filled(n, lambda k, j: (0 in (k, j)) / n)]


def complete(n):
    return [_filled(n, lambda k, j: 1 / n)]


def one_peer(n):
    return [(_shift(n, 0) + _shift(n, 2**t)) / 2 for t in range(max(1, math.ceil(math.log2(n))))]


def _pairs(n, pairs, weight):
    return _filled(n, lambda k, j: weight * ((k, j) in pairs or (j, k) in pairs))


def base2_of_five():
    """Average the block 0-3, trade 4/5 between workers 0 and 4, and average the block again."""
    block = [_pairs(5, [(0, 1), (2, 3)], 1 / 2), _pairs(5, [(0, 2), (1, 3)], 1 / 2)]
    return [*block, _pairs(5, [(0, 4)], 4 / 5), *block]


WRITTEN_OUT = {graph.__name__: graph for graph in (ring, meshgrid, torus, exponential, star, complete, one_peer)}
NAMES = [*WRITTEN_OUT, "base2"]
