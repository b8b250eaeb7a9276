"""MMGCN (Wei et al., ACM MM 2019), the graph network on which `mmgcn`, CR and HCR are built.

Each item feature has a network of its own. It runs over the graph of clicks, with self-loops, whose nodes v are the
users and then the items. An item starts from its feature vector f_i, and a user from a vector p_u:

    x_i = normalise(P·f_i + b)      x_u = normalise(p_u)

Each layer then does this, where φ is LeakyReLU, and the id embedding e_v is shared by the networks:

    h_v = φ(normalise(mean over neighbours w of W1·x_w + b1))
    x_v ← φ(W3·h_v + b3 + φ(W2·x_v + b2) + e_v)

A node's vector z_v is the mean of the networks' last layers.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, leaky_relu_

from pipeline.config.method_settings import TrainingSettings, Width
from pipeline.config.profile import Profile
from pipeline.methods.backbones.unit_length import to_unit_length
from pipeline.methods.method import FLOAT_BYTES
from pipeline.training import TrainingData, table

_ROW_PENALTY_WITH_TRAINED_IDS = 0.01
_STEPS_PER_EPOCH_OF_A_LARGE_LOG = 32
_BYTES_PER_CLICK = 250
# `Mmgcn.is_on_plateau` looks at this many users' lists, of up to this length. They are one list if together they hold
# at most this many lists' worth of items. It waits for at most this many times the patience.
_PLATEAU_USERS = 100
_PLATEAU_LIST_LENGTH = 20
_PLATEAU_LISTS = 3
_PLATEAU_PATIENCES = 3


class GraphSettings(TrainingSettings):
    """The settings of every method that is built on MMGCN. `row_penalty` weighs the L2 penalty on z.

    Attributes:
        dim: The width of every layer, and so of z.
        layers: The number of layers in each feature's network.
        train_ids: If it is false, e_v and p_u keep their random initial values.
    """

    dim: Width = 64
    layers: Annotated[int, Field(ge=1, le=8)] = 2
    train_ids: bool = True

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        defaults = super().defaults_for(profile)
        defaults["row_penalty"] = _ROW_PENALTY_WITH_TRAINED_IDS if self.train_ids else 0.0
        if profile.large:
            # A step runs the whole graph whatever the batch, so a large log takes few large steps.
            defaults["batch_size"] = profile.clicks // _STEPS_PER_EPOCH_OF_A_LARGE_LOG
        return defaults


def choose_every_feature(profile: Profile, settings: GraphSettings) -> list[str]:
    """Return the names of all the study's features, for a method that gives each one a network."""
    return profile.named()


def estimate_mmgcn_bytes(profile: Profile, settings: GraphSettings) -> int:
    """Return about how much memory it takes to train one MMGCN over all the study's features."""
    # Each layer of each network keeps about ten arrays of a row per node for the backward pass.
    arrays_per_network = 10 * settings.layers + 6
    arrays = len(profile.features) * arrays_per_network + 6
    nodes = profile.users + profile.items
    bytes_per_array = nodes * settings.dim * FLOAT_BYTES
    return arrays * bytes_per_array + profile.clicks * _BYTES_PER_CLICK


class MmgcnVectors(NamedTuple):
    """MMGCN's output z.

    Attributes:
        users: z_u, of shape (users, dim).
        items: z_i, of shape (items, dim).
    """

    users: Tensor
    items: Tensor


class _MmgcnLayer(nn.Module):
    """One layer of one feature's network."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.w1 = nn.Linear(dim, dim)
        self.w2 = nn.Linear(dim, dim)
        self.w3 = nn.Linear(dim, dim)
        for linear in (self.w1, self.w2, self.w3):
            nn.init.xavier_normal_(linear.weight)

    def forward(self, x: Tensor, e: Tensor, sum_neighbours: Callable[[Tensor], Tensor]) -> Tensor:
        # The formula has a mean, but a sum gives the same result once it is normalised.
        h = sum_neighbours(self.w1(x))
        h = leaky_relu(to_unit_length(h))
        # Writing to new memory costs as much as the products do, so the rest works in place.
        total = self.w3(h)
        total += leaky_relu_(self.w2(x))
        total += e
        return leaky_relu_(total)


class _FeatureNetwork(nn.Module):
    """The network of one feature, whose vectors are `f`, of shape (items, width)."""

    def __init__(self, user_count: int, f: Tensor, settings: GraphSettings) -> None:
        super().__init__()
        self.f = f
        self.p_u = table(user_count, settings.dim).requires_grad_(settings.train_ids)
        self.project = nn.Linear(f.shape[1], settings.dim)
        self.layers = nn.ModuleList(_MmgcnLayer(settings.dim) for _ in range(settings.layers))

    def forward(self, e: Tensor, sum_neighbours: Callable[[Tensor], Tensor]) -> Tensor:
        x = torch.cat([self.p_u, self.project(self.f)])
        x = to_unit_length(x)
        for layer in self.layers:
            x = layer(x, e, sum_neighbours)
        return x


class Mmgcn(nn.Module):
    """A graph network for each of the named features, with the id embedding `e` that they share."""

    def __init__(self, data: TrainingData, settings: GraphSettings, feature_names: Sequence[str]) -> None:
        # Importing torch-geometric takes seconds, so it waits until a graph model is built.
        from pipeline.methods.backbones.propagation import Propagation, click_graph

        super().__init__()
        self.longest_plateau = _PLATEAU_PATIENCES * (settings.patience or 0)
        self.user_count = data.users
        self.item_count = data.items
        self.feature_names = list(feature_names)
        self.sum_neighbours = Propagation(click_graph(data, self_loops=True), normalised=False)

        random_ids = nn.init.xavier_normal_(torch.empty(data.users + data.items, settings.dim))
        self.e = nn.Parameter(random_ids, requires_grad=settings.train_ids)
        # An item without clicks has an untrained id embedding. It is zeroed, so only its features score it.
        has_clicks = data.popularity > 0
        self.has_id = torch.cat([torch.ones(data.users), has_clicks.float()])[:, None]

        self.networks = nn.ModuleList()
        for name in feature_names:
            self.networks.append(_FeatureNetwork(data.users, data.features[name].vectors, settings))

    def forward(self) -> dict[str, Tensor]:
        """Return the last layer of each feature's network, by the feature's name, of shape (users + items, dim)."""
        e = self.e * self.has_id
        last_layers = {}
        for name, network in zip(self.feature_names, self.networks, strict=True):
            last_layers[name] = network(e, self.sum_neighbours)
        return last_layers

    def embed(self) -> MmgcnVectors:
        """Run every network over the whole graph, and return z."""
        last_layers = self()
        return self.average(last_layers, self.feature_names)

    def is_on_plateau(self, epochs_done: int) -> bool:
        """Return whether the network still gives nearly every user the same items.

        On a dense log, every user's neighbours average to much the same, so the first epochs learn only popularity.
        Validation is flat meanwhile, and early stopping would keep whichever of those epochs was luckiest.
        """
        if epochs_done > self.longest_plateau:
            return False
        z = self.embed()
        users = z.users[:: max(1, self.user_count // _PLATEAU_USERS)]
        # Lists must be short beside the catalogue, or they would overlap under any model.
        length = min(_PLATEAU_LIST_LENGTH, self.item_count // 15)
        lists = torch.stack([(z.items @ user).topk(length).indices for user in users])
        return 0 < len(lists.unique()) <= _PLATEAU_LISTS * length

    def average(self, last_layers: dict[str, Tensor], feature_names: Sequence[str]) -> MmgcnVectors:
        """Return z over these features alone, from the last layers that calling this module gave."""
        total = reduce(torch.add, [last_layers[name] for name in feature_names])
        z = total / len(feature_names)
        z_u, z_i = z.split([self.user_count, self.item_count])
        return MmgcnVectors(users=z_u, items=z_i)
