"""A factor model's step on a CPU: the step of its torch loss and `RowAdam`, with the work on rows compiled.

The loss of the scores stays in torch. Only the way from rows to scores, and from their slopes back to rows, is here.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.training.batch import Batch
from pipeline.training.model import FactorModel
from pipeline.training.native import arrays, compiled, in_parallel
from pipeline.training.optimiser import BETAS, EPSILON, RowAdam

Floats = NDArray[np.float32]
Numbers = NDArray[np.int64]


class _Groups(NamedTuple):
    """The cells of a batch by their row in a table: `rows[g]` has `cells[starts[g]:starts[g + 1]]`.

    `partners` are those cells' rows on the other side, and `uses` is each row's share in the penalty.
    """

    rows: Tensor
    starts: Tensor
    cells: Tensor
    partners: Tensor
    uses: Tensor


class CompiledStep:
    def __init__(self, model: FactorModel[Any], optimiser: RowAdam) -> None:
        self._model, self._optimiser, self._buffers = model, optimiser, dict[int, Tensor]()
        model.unclicked.search = search_rows

    def __call__(self, batch: Batch) -> Tensor:
        model, (count, width) = self._model, batch.items.shape
        factors, sampled = model.factors, list[tuple[Tensor, Tensor, Tensor]]()

        def rows_of(table: Tensor, rows: Tensor) -> Tensor:
            sampled.append((table, rows, table.detach()[rows].requires_grad_()))
            return sampled[-1][2]

        scores = [_scores(*factor, batch).requires_grad_() for factor in factors]
        loss = model.ranking_loss(batch, scores) + model.row_loss(batch, rows_of)
        loss.backward()

        users, shares = batch.users.repeat_interleave(width), batch.users.new_ones(width, dtype=torch.float32)
        by_user = _grouped(users, batch.items.flatten(), shares / width, model.data.users, count)
        shares[1:] /= width - 1
        by_item = _grouped(batch.items.flatten(), users, shares, model.data.items, count * width)
        # Every gradient is taken before any row moves.
        steps, penalty, loss = [], model.row_penalty / count, loss.detach()
        for (user_table, item_table), each in zip(factors, scores, strict=True):
            assert each.grad is not None
            slopes = each.grad.flatten()
            for table, other, groups in ((user_table, item_table, by_user), (item_table, user_table, by_item)):
                if table is not None:
                    gradient, squares = self._gradient(table, other, groups, slopes, penalty)
                    loss += penalty / 2 * squares
                    steps.append((table, groups.rows, gradient))
        for table, rows, gradient in steps:
            for source, some, values in sampled:
                if source is table and values.grad is not None:
                    gradient.index_add_(0, torch.searchsorted(rows, some), values.grad)
            mean, square, number = self._optimiser.moments(table)
            corrections = [1 - beta ** float(number) for beta in BETAS]
            rate, root = self._optimiser.learning_rate / corrections[0], corrections[1] ** -0.5
            in_parallel(_adam, len(rows), 4 * gradient.numel(), table, mean, square, rows, gradient, rate, root)
        return loss

    def _gradient(
        self, table: Tensor, other: Tensor | None, groups: _Groups, slopes: Tensor, penalty: float
    ) -> tuple[Tensor, Tensor]:
        """That of each of the groups' rows, and the weighted sum of their squares."""
        count, dim = len(groups.rows), table.shape[1]
        # Fresh memory is slow to touch, so each table keeps its own.
        if len(self._buffers.get(id(table), ())) < count:
            self._buffers[id(table)] = table.new_empty(min(len(table), count + count // 8), dim)
        gradient, squares = self._buffers[id(table)][:count], table.new_empty(count)
        if other is None:
            other, groups = table.new_ones(1, dim), groups._replace(partners=torch.zeros_like(groups.partners))
        in_parallel(_gradients, count, len(slopes) * dim, table, other, *groups, slopes, penalty, gradient, squares)
        return gradient, squares.sum()


def _scores(users: Tensor | None, items: Tensor, batch: Batch) -> Tensor:
    """Stored by columns, on which torch's elementwise kernels are several times faster than on rows of five."""
    if users is None:
        return items.detach()[:, 0][batch.items.T.contiguous()].T
    scores = items.new_empty(batch.items.shape[::-1])
    cost = scores.numel() * items.shape[1]
    in_parallel(_products, len(batch.users), cost, users, items, batch.users, batch.items, scores)
    return scores.T


def _grouped(rows: Tensor, partners: Tensor, shares: Tensor, table_rows: int, looked_up: int) -> _Groups:
    """As in `lookup`, a table no larger than what is `looked_up` in it has all of its rows updated."""
    return _Groups(*map(torch.from_numpy, _group(*arrays(rows, partners, shares), table_rows, table_rows <= looked_up)))


def search_rows(keys: Tensor, offsets: Tensor, users: Tensor, wanted: Tensor) -> Tensor:
    """`sampling.search_rows`, looking only among each user's own keys."""
    found = torch.empty_like(wanted)
    in_parallel(_search, len(users), 32 * wanted.numel(), keys, offsets, users, wanted, found)
    return found


@compiled
def _search(
    start: int, end: int, keys: Numbers, offsets: Numbers, users: Numbers, wanted: Numbers, found: Numbers
) -> None:
    for row in range(start, end):
        first, count = offsets[users[row]], offsets[users[row] + 1] - offsets[users[row]]
        for column in range(wanted.shape[1]):
            low, left = first, count
            while left > 1:
                half = left >> 1
                low += half * (keys[low + half - 1] < wanted[row, column])
                left -= half
            found[row, column] = low - first + (left > 0 and keys[low] < wanted[row, column])


@compiled
def _group(
    rows: Numbers, partners: Numbers, shares: Floats, table_rows: int, every_row: bool
) -> tuple[Numbers, Numbers, Numbers, Numbers, Floats]:
    places = np.zeros(table_rows, np.int32)
    for row in rows:
        places[row] += 1
    used = np.arange(table_rows) if every_row else np.flatnonzero(places)
    starts = np.zeros(len(used) + 1, np.int64)
    for group, row in enumerate(used):
        starts[group + 1], places[row] = starts[group] + places[row], group
    cells, ordered, uses = np.empty_like(rows), np.empty_like(rows), np.zeros(len(used), np.float32)
    free, cell = starts.copy(), 0
    while cell < len(rows):
        for share in shares:
            group = places[rows[cell]]
            cells[free[group]], ordered[free[group]] = cell, partners[cell]
            free[group] += 1
            uses[group] += share
            cell += 1
    return used, starts, cells, ordered, uses


@compiled
def _products(
    start: int, end: int, user_table: Floats, item_table: Floats, users: Numbers, items: Numbers, scores: Floats
) -> None:
    for example in range(start, end):
        user = users[example]
        for column in range(items.shape[1]):
            item, total = items[example, column], np.float32(0)
            for at in range(user_table.shape[1]):
                total += user_table[user, at] * item_table[item, at]
            scores[column, example] = total


@compiled
def _gradients(
    start: int,
    end: int,
    table: Floats,
    other: Floats,
    rows: Numbers,
    starts: Numbers,
    cells: Numbers,
    partners: Numbers,
    uses: Floats,
    slopes: Floats,
    penalty: float,
    gradient: Floats,
    squares: Floats,
) -> None:
    dim = table.shape[1]
    for group in range(start, end):
        row, weight, total = rows[group], np.float32(penalty) * uses[group], np.float32(0)
        for at in range(dim):
            gradient[group, at] = weight * table[row, at]
            total += table[row, at] * table[row, at]
        squares[group] = uses[group] * total
        place, last = starts[group], starts[group + 1]
        # Four rows at a time, so that their reads from memory overlap.
        while place + 4 <= last:
            a, b, c, d = partners[place], partners[place + 1], partners[place + 2], partners[place + 3]
            p, q = slopes[cells[place]], slopes[cells[place + 1]]
            r, s = slopes[cells[place + 2]], slopes[cells[place + 3]]
            for at in range(dim):
                gradient[group, at] += p * other[a, at] + q * other[b, at] + r * other[c, at] + s * other[d, at]
            place += 4
        for rest in range(place, last):
            a, p = partners[rest], slopes[cells[rest]]
            for at in range(dim):
                gradient[group, at] += p * other[a, at]


@compiled
def _adam(
    start: int,
    end: int,
    table: Floats,
    mean: Floats,
    square: Floats,
    rows: Numbers,
    gradient: Floats,
    rate: float,
    root: float,
) -> None:
    first, second = np.float32(1 - BETAS[0]), np.float32(1 - BETAS[1])
    step, scale, epsilon = np.float32(rate), np.float32(root), np.float32(EPSILON)
    for group in range(start, end):
        row = rows[group]
        for at in range(table.shape[1]):
            slope = gradient[group, at]
            m = mean[row, at] + first * (slope - mean[row, at])
            v = square[row, at] + second * (slope * slope - square[row, at])
            mean[row, at], square[row, at] = m, v
            table[row, at] -= step * m / (np.sqrt(v) * scale + epsilon)
