"""Message passing over the training graph, whose nodes are the users and then the items.

Importing torch-geometric takes seconds, so methods import this module only when they build a graph model.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import add_self_loops, degree, spmm, to_undirected

from pipeline.training import TrainingData
from pipeline.training.sparse import csr


def click_graph(data: TrainingData, *, self_loops: bool) -> EdgeIndex:
    """An undirected edge for each clicked pair, sorted by row."""
    nodes = data.users + data.items
    edges = torch.stack([data.user, data.item + data.users])
    with data.device:
        if self_loops:
            edges, _ = add_self_loops(edges, num_nodes=nodes)
        edges = to_undirected(edges, num_nodes=nodes)
    return EdgeIndex(edges, sparse_size=(nodes, nodes), sort_order="row", is_undirected=True)


class Propagation(MessagePassing):
    """Sums each node's neighbours, as `SimpleConv` does, or with `normalised` applies D^−½ A D^−½, as `LGConv` does.

    Unlike those, it works out the weights once, and never makes a vector for each edge.
    """

    def __init__(self, graph: EdgeIndex, *, normalised: bool) -> None:
        super().__init__(aggr="sum")
        (offsets, _), _ = graph.get_csr()
        row, column = graph.as_tensor()
        degrees = degree(row, graph.num_rows, torch.float32)
        weights = (degrees[row] * degrees[column]).rsqrt() if normalised else degrees.new_ones(len(row))
        self.matrix = csr(offsets, column, weights, len(degrees))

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
