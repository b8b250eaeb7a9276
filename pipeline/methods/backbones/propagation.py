"""Message passing over the training graph, whose nodes are the users and then the items.

Importing torch-geometric takes seconds, so methods import this module only when they build a graph model.
"""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import spmm

from pipeline.training.data import TrainingData


class Propagation(MessagePassing):
    """Multiplies node vectors by a symmetric sparse matrix."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__(aggr="sum")
        self.matrix = matrix

    @classmethod
    def over(cls, data: TrainingData, *, self_loops: bool, normalised: bool) -> Self:
        """The adjacency A of the clicks, or D^−½ A D^−½."""
        nodes = data.users + data.items
        loops = torch.arange(nodes if self_loops else 0, device=data.device)
        item = data.item + data.users
        cells = torch.cat([data.user * nodes + item, item * nodes + data.user, loops * (nodes + 1)]).sort().values
        row, column = cells // nodes, cells % nodes
        offsets = torch.searchsorted(row, torch.arange(nodes + 1, device=data.device))
        degree = offsets.diff().float()
        weights = (degree[row] * degree[column]).rsqrt() if normalised else degree.new_ones(len(cells))
        return cls(torch.sparse_csr_tensor(offsets, column, weights, (nodes, nodes), device=data.device))

    def forward(self, x: Tensor) -> Tensor:
        return self.propagate(self.matrix, x=x)

    def message_and_aggregate(self, adj_t: Tensor, x: Tensor) -> Tensor:
        return _SymmetricProduct.apply(adj_t, x)


class _SymmetricProduct(torch.autograd.Function):
    """The matrix is its own transpose, so the backward pass is the same product and nothing is transposed."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, x: Tensor) -> Tensor:
        ctx.matrix = matrix
        return _product(matrix, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _product(ctx.matrix, gradient)


def _product(matrix: Tensor, x: Tensor) -> Tensor:
    if not x.is_cpu:
        return spmm(matrix, x, reduce="sum")
    # On a CPU this kernel is about three times as fast as the sparse product.
    starts, weights = matrix.crow_indices()[:-1], matrix.values()
    return embedding_bag(matrix.col_indices(), x.detach().contiguous(), starts, per_sample_weights=weights, mode="sum")
