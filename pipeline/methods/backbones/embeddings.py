"""A vector per user and per item: plain (MF), or averaged over the graph (LightGCN; He et al., SIGIR 2020)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.methods.declarations.factors import BackboneSettings
from pipeline.training import Batch, Factor, TrainingData, table


class Vectors(NamedTuple):
    """A batch's user and item rows, and the penalty on the parameters behind them."""

    users: Tensor
    items: Tensor
    penalty: Tensor


class Embeddings(nn.Module):
    def __init__(self, data: TrainingData, settings: BackboneSettings, dim: int) -> None:
        super().__init__()
        self.users, self.items = table(data.users, dim, 0.01), table(data.items, dim, 0.01)
        self.layers = settings.layers if settings.backbone == "lightgcn" else 0
        if self.layers:
            from pipeline.methods.backbones.propagation import Propagation, click_graph

            self.propagate = Propagation(click_graph(data, self_loops=settings.self_loops), normalised=True)

    @property
    def factors(self) -> list[Factor]:
        return [] if self.layers else [Factor(self.users, self.items)]

    def forward(self, batch: Batch) -> Vectors:
        users, items = batch.user_rows(self.users), batch.item_rows(self.items)
        penalty = batch.penalty(users, items)
        if self.layers:
            all_users, all_items = self.whole()
            users, items = batch.user_rows(all_users), batch.item_rows(all_items)
        return Vectors(users, items, penalty)

    def whole(self) -> tuple[Tensor, Tensor]:
        """Every user's and every item's vector."""
        if not self.layers:
            return self.users, self.items
        total = layer = torch.cat([self.users, self.items])
        for _ in range(self.layers):
            layer = self.propagate(layer)
            total = total + layer
        users, items = (total / (self.layers + 1)).split([len(self.users), len(self.items)])
        return users, items
