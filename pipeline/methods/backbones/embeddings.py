"""A vector per user and per item: plain (MF), or averaged over the graph (LightGCN; He et al., SIGIR 2020)."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from pipeline.config.profile import Profile
from pipeline.methods.method import embedding_bytes
from pipeline.training import Batch, Factor, TrainingData, TrainingSettings, table


class BackboneSettings(TrainingSettings):
    """`layers` and `self_loops` shape LightGCN's propagation."""

    backbone: Literal["mf", "lightgcn"] = "mf"
    layers: Annotated[int, Field(ge=1, le=8)] = 2
    self_loops: bool = False

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        defaults = super().defaults_for(profile)
        if self.backbone == "lightgcn":
            # Averaging over neighbours already regularises.
            defaults["row_penalty"] = round(defaults["row_penalty"] / (10 if profile.large else 20), 5)
            if profile.large:
                # A step propagates over the whole graph whatever the batch, so few large steps are best.
                defaults |= {"batch_size": profile.clicks // 16, "patience": 8}
        return defaults


def backbone_bytes(profile: Profile, settings: BackboneSettings) -> int:
    graph = (profile.users + profile.items) * settings.dim * 4 * 5 + profile.clicks * 150
    return embedding_bytes(profile, settings) + (graph if settings.backbone == "lightgcn" else 0)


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
