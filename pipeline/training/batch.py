"""A batch of users, each with a positive item and some negatives, and the products that losses are made of."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag, softplus

from pipeline.training.sparse import csr


def lookup(table: Tensor, rows: Tensor) -> Tensor:
    """Rows of a table. A parameter larger than the batch gets a sparse gradient, so only these rows are updated."""
    return embedding(rows, table, sparse=isinstance(table, nn.Parameter) and len(table) > rows.numel())


def bpr(scores: Tensor) -> Tensor:
    """The BPR loss ℓ(positive, negative) = softplus(negative − positive), for each negative.

    Args:
        scores: A row for each example, with the positive's score first and then the negatives'.
    """
    return softplus(scores[:, 1:] - scores[:, :1])


class Batch:
    """Example b pairs `users[b]` with `items[b]`, of which the first is the positive.

    Losses take a vector per example from `user_rows`, but item vectors from `item_rows`, which are the whole
    catalogue when that is smaller than the batch. `columns` says where in them each of `items` is.
    """

    def __init__(self, examples: Tensor, users: Tensor, items: Tensor, catalogue: int) -> None:
        self.examples, self.users, self.items = examples, users, items
        self._whole = catalogue <= items.numel()
        self._row_count = min(catalogue, items.numel())
        self.columns = items if self._whole else torch.arange(items.numel(), device=items.device).view_as(items)

    def user_rows(self, table: Tensor) -> Tensor:
        return lookup(table, self.users)

    def item_rows(self, table: Tensor) -> Tensor:
        return table if self._whole else lookup(table, self.items.flatten())

    def dot(self, users: Tensor, item_rows: Tensor) -> Tensor:
        """Each example's user vector times each of its items' vectors."""
        if not self._whole:
            return (users[:, None] * item_rows.unflatten(0, self.items.shape)).sum(2)
        if users.is_cpu:
            return _SampledProduct.apply(users.contiguous(), item_rows.contiguous(), self)
        return (users[:, None] * embedding(self.columns, item_rows)).sum(2)

    def bias(self, item_rows: Tensor) -> Tensor:
        """Each example's entries of a table with one column."""
        return item_rows[:, 0].index_select(0, self.columns.flatten()).view_as(self.columns)

    def penalty(self, users: Tensor | None, item_rows: Tensor | None) -> Tensor:
        """½‖row‖² of the user, the positive and the negative, averaged over the triples."""
        total = self.users.new_zeros((), dtype=torch.float32)
        if users is not None:
            total = total + _SquaredNorms.apply(users, None)
        if item_rows is not None:
            total = total + _SquaredNorms.apply(item_rows, self._uses)
        return total / (2 * len(self.users))

    @cached_property
    def _uses(self) -> Tensor:
        share = torch.full_like(self.items, 1 / (self.items.shape[1] - 1), dtype=torch.float32)
        share[:, 0] = 1
        return share.new_zeros(self._row_count).index_add_(0, self.columns.flatten(), share.flatten())

    @cached_property
    def by_item(self) -> tuple[Tensor, Tensor, Tensor]:
        """The cells of `columns` in item order, the example of each, and where each item's cells start."""
        # Narrow integers sort twice as fast.
        ordered, cells = self.columns.flatten().int().sort(stable=True)
        starts = torch.searchsorted(ordered, torch.arange(self._row_count, dtype=ordered.dtype, device=cells.device))
        return cells, cells // self.columns.shape[1], starts


class _SampledProduct(torch.autograd.Function):
    """`Batch.dot` without a copy of an item's vector per use, which is most of a step's time on a CPU."""

    @staticmethod
    def forward(ctx: Any, users: Tensor, items: Tensor, batch: Batch) -> Tensor:
        ctx.save_for_backward(users, items)
        ctx.batch = batch
        # An example's items are unsorted and may repeat, which no sparse row may. So each column is a matrix.
        offsets, zeros = torch.arange(len(users) + 1, device=users.device), users.new_zeros(len(users))
        patterns = (csr(offsets, column, zeros, len(items)) for column in batch.columns.T.contiguous())
        return torch.stack([torch.sparse.sampled_addmm(each, users, items.T).values() for each in patterns], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        users, items = (saved.detach() for saved in ctx.saved_tensors)
        cells, examples, starts = ctx.batch.by_item
        of_users = embedding_bag(ctx.batch.columns, items, per_sample_weights=gradient.contiguous(), mode="sum")
        of_items = embedding_bag(examples, users, starts, per_sample_weights=gradient.flatten()[cells], mode="sum")
        return of_users, of_items, None


class _SquaredNorms(torch.autograd.Function):
    """Σ weight·‖row‖², in one pass over the rows each way where autograd would make three."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weights)
        squares = rows.norm(dim=1).square()
        return squares.sum() if weights is None else squares @ weights

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        rows, weights = ctx.saved_tensors
        return rows * (2 * gradient if weights is None else 2 * gradient * weights[:, None]), None
