"""A ridge regression of each item on its nearest neighbours, without the matrix of items by items.

Of G = XᵀX we keep the whole block of the most clicked items, where counts are large, and each item's largest entries.
A regression takes any other entry for 0.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.config.progress import counted
from pipeline.training.native import Floats, Numbers, compiled, in_parallel, inlined, prefetch

Items = NDArray[np.int32]
Lists = tuple[Numbers, Numbers, Floats]

HEAD = 4096
_SHRINK = 20
_ITEMS_AT_ONCE = 8192
_MOST_STEPS = 30
_TOLERANCE = 1e-2


class Gram(NamedTuple):
    """Row i of `near` has i's neighbours, the best predictors first and then −1, and `values` their entries of G.

    `rank` orders the items from the most clicked, and `head` is the block of the first few.
    """

    near: Tensor
    values: Tensor
    diagonal: Tensor
    rank: Tensor
    head: Tensor


def sparse_gram(x: Tensor, width: int, label: str) -> Gram:
    """From X in compressed rows, on the CPU."""
    items, by_item = x.shape[1], x.to_sparse_csc()
    diagonal = x.values().new_zeros(items).index_add_(0, x.col_indices(), x.values().square())
    rank, head = diagonal.argsort(descending=True, stable=True).argsort(), min(HEAD, items)
    near = rank.new_full((items, width), -1, dtype=torch.int32)
    gram = Gram(near, diagonal.new_zeros(items, width), diagonal, rank, diagonal.new_zeros(head, head))
    rows = x.crow_indices(), x.col_indices(), x.values()
    columns = by_item.ccol_indices(), by_item.row_indices(), by_item.values()
    for some in _in_turns(rank, f"{label} neighbours"):
        in_parallel(_gram_rows, len(some), 1000 * len(some), some, rows, columns, tuple(gram))
    return gram


def regressions(gram: Gram, count: int, ridges: Sequence[float], label: str) -> Tensor:
    """Under each ridge, the weights of each item's first `count` neighbours. The ridges share the dearest work."""
    weights, penalties = gram.values.new_zeros(len(ridges), len(gram.near), count), gram.values.new_tensor(ridges)
    for some in _in_turns(gram.rank, f"{label} weights"):
        in_parallel(_regress, len(some), count**2 * len(some), some, tuple(gram), penalties, weights)
    return weights


def _in_turns(rank: Tensor, label: str) -> Iterator[Tensor]:
    turns = torch.arange(len(rank), device=rank.device).split(_ITEMS_AT_ONCE)
    return counted(turns, label)


@compiled
def _gram_rows(
    start: int,
    end: int,
    some: Numbers,
    rows: Lists,
    columns: Lists,
    gram: tuple[Items, Floats, Floats, Numbers, Floats],
) -> None:
    near, values, diagonal, rank, head = gram
    sums, met = np.zeros(len(near), np.float32), np.empty(len(near) + 1, np.int64)
    for item in some[start:end]:
        count = 0
        for place in range(columns[0][item], columns[0][item + 1]):
            user, weight = columns[1][place], columns[2][place]
            for other_place in range(rows[0][user], rows[0][user + 1]):
                other, product = rows[1][other_place], weight * rows[2][other_place]
                met[count] = other
                count += (sums[other] == 0) & (product > 0) & (other != item)
                sums[other] += product
        others = met[:count]
        if rank[item] < len(head):
            for other in others[rank[others] < len(head)]:
                head[rank[item], rank[other]] = sums[other]
        # What each alone would explain of this item. A pair that one user shares says little.
        worth = -sums[others] / np.sqrt(diagonal[others] + _SHRINK)
        if count > near.shape[1]:
            kept = np.argpartition(worth, near.shape[1])[: near.shape[1]]
            best = others[kept[np.argsort(worth[kept])]]
        else:
            best = others[np.argsort(worth)]
        near[item, : len(best)], values[item, : len(best)] = best, sums[best]
        sums[others], sums[item] = 0, 0


@compiled
def _regress(
    start: int,
    end: int,
    some: Numbers,
    gram: tuple[Items, Floats, Floats, Numbers, Floats],
    ridges: Floats,
    out: Floats,
) -> None:
    near, values, diagonal, rank, head = gram
    place, room = np.full(len(near), -1, np.int32), np.empty(out.shape[2] ** 2, np.float32)
    for item in some[start:end]:
        size = (near[item, : out.shape[2]] >= 0).sum()
        # From the most clicked, so that the head is read in its own order.
        order = np.argsort(rank[near[item, :size]])
        chosen = near[item][order]
        ranks, system = rank[chosen], room[: size * size].reshape(size, size)
        place[chosen], system[:] = np.arange(size), 0
        for row in range(size):
            prefetch(near, chosen[min(row + 1, size - 1)])
            if ranks[row] < len(head):
                for column in range(row):
                    system[row, column] = head[ranks[row], ranks[column]]
            else:
                for at in range(near.shape[1]):
                    other = near[chosen[row], at]
                    if other < 0:
                        break
                    if 0 <= place[other] < row:
                        system[row, place[other]] = values[chosen[row], at]
        place[chosen] = -1
        for number, ridge in enumerate(ridges):
            out[number, item][order] = _solve(system, diagonal[chosen] + ridge, values[item][order])


@compiled
def _solve(lower: Floats, diagonal: Floats, wanted: Floats) -> Floats:
    """Preconditioned conjugate gradients, which stop if the missing entries have left the system indefinite."""
    solution, residual, product = np.zeros_like(wanted), wanted.copy(), np.empty_like(wanted)
    direction = residual / diagonal
    size = first = (residual * direction).sum()
    for _ in range(_MOST_STEPS):
        _multiply(lower, diagonal, direction, product)
        curvature = (direction * product).sum()
        if size <= _TOLERANCE**2 * first or curvature <= 0:
            break
        solution += size / curvature * direction
        residual -= size / curvature * product
        size, before = (residual * residual / diagonal).sum(), size
        direction = residual / diagonal + size / before * direction
    return solution


@inlined
def _multiply(lower: Floats, diagonal: Floats, vector: Floats, product: Floats) -> None:
    for row in range(len(vector)):
        total, value = diagonal[row] * vector[row], vector[row]
        for column in range(row):
            total += lower[row, column] * vector[column]
            product[column] += lower[row, column] * value
        product[row] = total
