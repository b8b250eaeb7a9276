"""MMGCN (Wei et al., ACM MM 2019): one graph network per item feature, over the clicks with self-loops.

    x_i = normalise(P·f_i + b)      x_u = normalise(p_u)
    h_v = φ(normalise(mean over neighbours w of W1·x_w + b1))
    x_v ← φ(W3·h_v + b3 + φ(W2·x_v + b2) + e_v)

φ is LeakyReLU, and the id embedding e_v is shared by the networks. z_v is the mean of their last layers.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, normalize

from pipeline.methods.declarations.multimodal import GraphSettings
from pipeline.training import TrainingData, table


class _Layer(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.w1, self.w2, self.w3 = (nn.Linear(dim, dim) for _ in range(3))
        for linear in (self.w1, self.w2, self.w3):
            nn.init.xavier_normal_(linear.weight)

    def forward(self, x: Tensor, e: Tensor, sum_neighbours: Callable[[Tensor], Tensor]) -> Tensor:
        # Normalising makes the sum the same as the mean.
        h = leaky_relu(normalize(sum_neighbours(self.w1(x))))
        return leaky_relu(self.w3(h) + leaky_relu(self.w2(x)) + e)


class _Network(nn.Module):
    def __init__(self, users: int, f: Tensor, settings: GraphSettings) -> None:
        super().__init__()
        self.f = f
        self.p_u = table(users, settings.dim).requires_grad_(settings.train_ids)
        self.project = nn.Linear(f.shape[1], settings.dim)
        self.layers = nn.ModuleList(_Layer(settings.dim) for _ in range(settings.layers))

    def forward(self, e: Tensor, sum_neighbours: Callable[[Tensor], Tensor]) -> Tensor:
        x = normalize(torch.cat([self.p_u, self.project(self.f)]))
        for layer in self.layers:
            x = layer(x, e, sum_neighbours)
        return x


class Mmgcn(nn.Module):
    def __init__(self, data: TrainingData, settings: GraphSettings, features: Sequence[str]) -> None:
        from pipeline.methods.backbones.propagation import Propagation, click_graph

        super().__init__()
        self.sizes = [data.users, data.items]
        self.features = list(features)
        self.sum_neighbours = Propagation(click_graph(data, self_loops=True), normalised=False)
        self.e = nn.Parameter(nn.init.xavier_normal_(torch.empty(sum(self.sizes), settings.dim)), settings.train_ids)
        # An item without clicks gets no id embedding, and is left to its media.
        self.has_id = torch.cat([torch.ones(data.users), (data.popularity > 0).float()])[:, None]
        self.networks = nn.ModuleList(_Network(data.users, data.features[name].vectors, settings) for name in features)

    def forward(self) -> dict[str, Tensor]:
        """The last layer of each feature's network."""
        e = self.e * self.has_id
        return {name: net(e, self.sum_neighbours) for name, net in zip(self.features, self.networks, strict=True)}

    def z(self, layers: Iterable[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """z_u and z_i, over these last layers or else over every feature."""
        users, items = torch.stack(list(self().values() if layers is None else layers)).mean(0).split(self.sizes)
        return users, items
