"""The dot products of each example's user with a few rows of the items' table, and their gradients, on a CPU.

torch would first copy an item's vector for each of its uses, which would take most of a step's time.
"""

from typing import Any

import torch
from torch import Tensor

from pipeline.training.native import Floats, Numbers, as_array, compiled, in_parallel


class SampledProduct(torch.autograd.Function):
    """Computes scores[e, c] = users[e] · items[rows[e, c]], for each example e and each of its columns c."""

    @staticmethod
    def forward(ctx: Any, users: Tensor, items: Tensor, rows: Tensor) -> Tensor:
        users = users.contiguous()
        items = items.contiguous()
        rows = rows.contiguous()
        ctx.save_for_backward(users, items, rows)
        scores = users.new_empty(rows.shape)
        cost = rows.numel() * users.shape[1]
        in_parallel(_multiply, len(users), cost, users, items, rows, scores)
        return scores

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        users, items, rows = ctx.saved_tensors
        user_gradient = torch.zeros_like(users)
        item_gradient = torch.zeros_like(items)
        # Many examples add to one item's gradient, so a single thread does them all.
        _add_gradients(*map(as_array, (users, items, rows, gradient.contiguous(), user_gradient, item_gradient)))
        return user_gradient, item_gradient, None


@compiled
def _multiply(start: int, end: int, users: Floats, items: Floats, rows: Numbers, scores: Floats) -> None:
    for example in range(start, end):
        for column in range(rows.shape[1]):
            item = rows[example, column]
            score = scores.dtype.type(0)
            for place in range(users.shape[1]):
                score += users[example, place] * items[item, place]
            scores[example, column] = score


@compiled
def _add_gradients(
    users: Floats, items: Floats, rows: Numbers, gradient: Floats, user_gradient: Floats, item_gradient: Floats
) -> None:
    """Add to each user's gradient a weighted sum of item vectors, and to each item's a weighted sum of user vectors."""
    for example in range(len(rows)):
        for column in range(rows.shape[1]):
            item = rows[example, column]
            weight = gradient[example, column]
            for place in range(users.shape[1]):
                user_gradient[example, place] += weight * items[item, place]
            for place in range(users.shape[1]):
                item_gradient[item, place] += weight * users[example, place]
