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
GramArrays = tuple[Items, Floats, Floats, Numbers, Floats]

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
    # What each alone would explain of an item is its entry times this. A pair that one user shares says little.
    scale = (diagonal + _SHRINK).rsqrt()
    for some in _in_turns(rank, f"{label} neighbours"):
        in_parallel(_gram_rows, len(some), 1000 * len(some), some, rows, columns, scale, tuple(gram))
    return gram


def regressions(gram: Gram, count: int, ridges: Sequence[float], label: str) -> Tensor:
    """Under each ridge, the weights of each item's first `count` neighbours. The ridges share the dearest work."""
    weights, penalties = gram.values.new_zeros(len(ridges), len(gram.near), count), gram.values.new_tensor(ridges)
    for some in _in_turns(gram.rank, f"{label} weights"):
        # From the most clicked, so that the head is read in its own order.
        near = gram.near[some, :count]
        order = gram.rank[near].masked_fill_(near < 0, len(gram.rank)).argsort(1)
        in_parallel(_regress, len(some), count**2 * len(some), some, order, tuple(gram), penalties, weights)
    return weights


def _in_turns(rank: Tensor, label: str) -> Iterator[Tensor]:
    turns = torch.arange(len(rank), device=rank.device).split(_ITEMS_AT_ONCE)
    return counted(turns, label)


@compiled
def _gram_rows(
    start: int, end: int, some: Numbers, rows: Lists, columns: Lists, scale: Floats, gram: GramArrays
) -> None:
    near, values, _, rank, head = gram
    sums, met = np.zeros(len(near), np.float32), np.empty(len(near) + 1, np.int64)
    worths = np.empty(near.shape[1], np.float32)
    for item in some[start:end]:
        count = 0
        for place in range(columns[0][item], columns[0][item + 1]):
            user, weight = columns[1][place], columns[2][place]
            for other_place in range(rows[0][user], rows[0][user + 1]):
                other, product = rows[1][other_place], weight * rows[2][other_place]
                met[count] = other
                count += (sums[other] == 0) & (product > 0) & (other != item)
                sums[other] += product
        best = near[item, : min(count, near.shape[1])]
        _choose_best(met[:count], sums, scale, best, worths)
        for at in range(len(best)):
            values[item, at] = sums[best[at]]
        for other in met[:count]:
            if max(rank[item], rank[other]) < len(head):
                head[rank[item], rank[other]] = sums[other]
            sums[other] = 0
        sums[item] = 0


@inlined
def _choose_best(others: Numbers, sums: Floats, scale: Floats, best: Items, worths: Floats) -> None:
    """Fill `best` with the others of most worth, in that order. This is a heapsort, with the least worth on top."""
    for at in range(len(best)):
        worths[at] = -1
    for other in others:
        worth = sums[other] * scale[other]
        if worth > worths[0]:
            _replace_top(best, worths, len(best), np.int32(other), worth)
    for size in range(len(best) - 1, 0, -1):
        least = best[0]
        _replace_top(best, worths, size, best[size], worths[size])
        best[size] = least


@inlined
def _replace_top(items: Items, worths: Floats, size: int, item: np.int32, worth: np.float32) -> None:
    at = 0
    while 2 * at + 1 < size:
        left = 2 * at + 1
        child = left + (worths[min(left + 1, size - 1)] < worths[left])
        if worths[child] >= worth:
            break
        items[at], worths[at], at = items[child], worths[child], child
    items[at], worths[at] = item, worth


@compiled
def _regress(
    start: int, end: int, some: Numbers, order: Numbers, gram: GramArrays, ridges: Floats, out: Floats
) -> None:
    """`order` has a row for each of `some`: the places of its neighbours from the most clicked, and then the empty."""
    near, values, diagonal, rank, _ = gram
    most = order.shape[1]
    room, vectors = np.empty((most, most), np.float32), np.empty((5, most), np.float32)
    chosen, ranks, place = np.empty(most, np.int64), np.empty(most, np.int64), np.zeros(len(near), np.int32)
    for turn in range(start, end):
        item, size = some[turn], 0
        for at in range(most):
            other = near[item, order[turn, at]]
            chosen[at], ranks[at], size = other, rank[other], size + (other >= 0)
        _fill_system(room, chosen[:size], ranks, place, gram)
        for number in range(len(ridges)):
            ridged, wanted, solution = vectors[0, :size], vectors[1, :size], vectors[2, :size]
            for at in range(size):
                ridged[at], wanted[at] = diagonal[chosen[at]] + ridges[number], values[item, order[turn, at]]
            _solve(room, ridged, wanted, solution, vectors[3:])
            for at in range(size):
                out[number, item, order[turn, at]] = solution[at]


@inlined
def _fill_system(lower: Floats, chosen: Numbers, ranks: Numbers, place: Items, gram: GramArrays) -> None:
    """The entries of G among the chosen items, below the diagonal. `place` is all zeros before and after."""
    near, values, _, _, head = gram
    for row in range(len(chosen)):
        prefetch(near, chosen[min(row + 1, len(chosen) - 1)])
        is_head = ranks[row] < len(head)
        for column in range(row):
            lower[row, column] = head[ranks[row], ranks[column]] if is_head else np.float32(0)
        for at in range(0 if is_head else near.shape[1]):
            other = near[chosen[row], at]
            if other < 0:
                break
            if place[other]:
                lower[row, place[other] - 1] = values[chosen[row], at]
        place[chosen[row]] = row + 1
    for item in chosen:
        place[item] = 0


@inlined
def _solve(lower: Floats, diagonal: Floats, residual: Floats, solution: Floats, room: Floats) -> None:
    """Preconditioned conjugate gradients, which stop if the missing entries have left the system indefinite.

    `residual` comes as the right-hand side, and is used up.
    """
    count, size = len(residual), np.float32(0)
    direction, product = room[0, :count], room[1, :count]
    for at in range(count):
        solution[at], direction[at] = 0, residual[at] / diagonal[at]
        size += residual[at] * direction[at]
    enough = _TOLERANCE**2 * size
    for _ in range(_MOST_STEPS):
        curvature = _multiply(lower, diagonal, direction, product) if size > enough else np.float32(0)
        if curvature <= 0:
            break
        step, before, size = size / curvature, size, np.float32(0)
        for at in range(count):
            solution[at] += step * direction[at]
            residual[at] -= step * product[at]
            size += residual[at] * residual[at] / diagonal[at]
        for at in range(count):
            direction[at] = residual[at] / diagonal[at] + size / before * direction[at]


@inlined
def _multiply(lower: Floats, diagonal: Floats, vector: Floats, product: Floats) -> np.float32:
    """Put the system times the vector in `product`, and return the dot product of the two."""
    for row in range(len(vector)):
        total, value = diagonal[row] * vector[row], vector[row]
        for column in range(row):
            total += lower[row, column] * vector[column]
            product[column] += lower[row, column] * value
        product[row] = total
    total = np.float32(0)
    for row in range(len(vector)):
        total += vector[row] * product[row]
    return total
