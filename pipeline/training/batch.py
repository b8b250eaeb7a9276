"""A batch of users, each with a positive item and some negatives, and the lookups and products that a loss uses."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, softplus

from pipeline.training.device import can_compile


def lookup(table: Tensor, rows: Tensor) -> Tensor:
    """Return these rows of a table.

    A parameter that is larger than the batch gets a sparse gradient, so that only these rows are updated.
    """
    is_sparse = isinstance(table, nn.Parameter) and len(table) > rows.numel()
    return embedding(rows, table, sparse=is_sparse)


def bpr(scores: Tensor) -> Tensor:
    """Return the BPR loss ℓ(positive, negative) = softplus(negative − positive), for each negative.

    Args:
        scores: (examples, 1 + negatives). Each row has the positive's score first, and then the negatives'.

    Returns:
        The terms, (examples, negatives). Their mean is the usual loss.
    """
    negatives = scores[:, 1:]
    positive = scores[:, :1]
    return softplus(negatives - positive)


class Batch:
    """The examples of one step. Each is a user, an item that they clicked, and some negative items.

    A loss reads its embedding tables through `user_rows` and `item_rows`, and combines the vectors with `dot`, `bias`
    and `penalty`, which is the L2 penalty. For example, BPR with L2 regularisation is:

        users = batch.user_rows(user_table)
        items = batch.item_rows(item_table)
        loss = bpr(batch.dot(users, items)).mean() + l2_weight * batch.penalty(users, items)

    A *cell* is one entry of `items`. `item_rows` returns a row for each cell, or the whole table when that is no
    larger. So do not rely on the order of those rows: `row_indices` says which row belongs to each cell.

    Args:
        item_count: The number of items in the catalogue, and so of rows in a table of items.

    Attributes:
        examples: Each example's index among the model's examples, (examples,). For most models the examples are the
            clicked pairs, so these index `TrainingData.user` and `TrainingData.item`.
        users: Each example's user, (examples,).
        items: Each example's positive and then its negatives, (examples, 1 + negatives).
        row_indices: Each cell's index into the rows that `item_rows` returns, in the shape of `items`.
    """

    def __init__(self, examples: Tensor, users: Tensor, items: Tensor, item_count: int) -> None:
        self.examples = examples
        self.users = users
        self.items = items
        cell_count = items.numel()
        self._reads_whole_catalogue = item_count <= cell_count
        if self._reads_whole_catalogue:
            self._item_row_count = item_count
            self.row_indices = items
        else:
            self._item_row_count = cell_count
            self.row_indices = torch.arange(cell_count, device=items.device).view_as(items)

    def user_rows(self, table: Tensor) -> Tensor:
        """Return each example's row of a table of users, (examples, dim)."""
        return lookup(table, self.users)

    def item_rows(self, table: Tensor) -> Tensor:
        """Return the rows of a table of items that the batch needs, for `dot`, `bias` and `penalty`."""
        if self._reads_whole_catalogue:
            return table
        return lookup(table, self.items.flatten())

    def dot(self, users: Tensor, item_vectors: Tensor) -> Tensor:
        """Return the dot product of each example's user vector with each of its items' vectors.

        Args:
            users: A vector for each example, as from `user_rows`.
            item_vectors: Vectors of the same width, from `item_rows` or computed from its result row by row.

        Returns:
            The scores, (examples, 1 + negatives), as `bpr` takes them.
        """
        if can_compile(users.device):
            from pipeline.training.sampled_product import SampledProduct

            return SampledProduct.apply(users, item_vectors, self.row_indices)
        if not self._reads_whole_catalogue:
            return (users[:, None] * item_vectors.unflatten(0, self.items.shape)).sum(2)
        return (users[:, None] * embedding(self.row_indices, item_vectors)).sum(2)

    def bias(self, item_biases: Tensor) -> Tensor:
        """Return the bias of each example's items, (examples, 1 + negatives).

        `item_biases` is what `item_rows` returns for a table with one column.
        """
        biases = item_biases[:, 0].index_select(0, self.row_indices.flatten())
        return biases.view_as(self.row_indices)

    def penalty(self, users: Tensor | None, item_vectors: Tensor | None) -> Tensor:
        """Return the L2 penalty ½(‖user‖² + ‖positive‖² + ‖negative‖²), averaged over the batch's triples.

        An example has one (user, positive, negative) triple for each of its negatives. The caller multiplies the result
        by the setting `row_penalty`. It is unrelated to the setting `popularity_penalty`.

        Args:
            users: Rows from `user_rows`, or None to leave the users out.
            item_vectors: Rows from `item_rows`, or None to leave the items out.
        """
        total = self.users.new_zeros((), dtype=torch.float32)
        if users is not None:
            total = total + _SquaredNorms.apply(users, None)
        if item_vectors is not None:
            total = total + _SquaredNorms.apply(item_vectors, self._penalty_weights)
        return total / (2 * len(self.users))

    @cached_property
    def _penalty_weights(self) -> Tensor:
        """Each item row's weight in `penalty`. A positive is in all of its example's triples, a negative in one."""
        negative_count = self.items.shape[1] - 1
        cell_weights = torch.full_like(self.items, 1 / negative_count, dtype=torch.float32)
        cell_weights[:, 0] = 1
        row_weights = cell_weights.new_zeros(self._item_row_count)
        return row_weights.index_add_(0, self.row_indices.flatten(), cell_weights.flatten())


class _SquaredNorms(torch.autograd.Function):
    """Σ weight·‖row‖², with None for weights of 1. It reads the rows once each way, and autograd three times."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weights)
        squared_norms = rows.norm(dim=1).square()
        if weights is None:
            return squared_norms.sum()
        return squared_norms @ weights

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        rows, weights = ctx.saved_tensors
        scale = 2 * gradient
        if weights is not None:
            scale = scale * weights[:, None]
        return rows * scale, None
