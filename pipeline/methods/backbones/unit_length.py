"""Scaling rows to length 1, with a gradient that costs a fraction of what that of torch's `normalize` does."""

from typing import Any

import torch
from torch import Tensor

_SHORTEST_LENGTH = 1e-12


def to_unit_length(rows: Tensor) -> Tensor:
    """Scale each row of a matrix to length 1. A row of zeros stays as it is."""
    return _UnitLength.apply(rows)


class _UnitLength(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        lengths = rows.norm(dim=1, keepdim=True).clamp(min=_SHORTEST_LENGTH)
        scales = lengths.reciprocal()
        unit_rows = rows * scales
        ctx.save_for_backward(unit_rows, scales)
        return unit_rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        """Return the gradient without its part along each row, since a step that way changes only the length."""
        unit_rows, scales = ctx.saved_tensors
        along = (gradient * unit_rows).sum(1, keepdim=True)
        across = gradient.addcmul(unit_rows, along, value=-1)
        return across.mul_(scales)
