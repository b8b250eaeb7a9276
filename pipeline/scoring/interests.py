"""CWMI's scoring rule. Training calls the same formulas."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import linear, one_hot, pad, scaled_dot_product_attention

from .frozen import Frozen
from .query import Query
from .ragged import PADDING
from .scorer import Scorer, dots, per_item

Effect = Literal["scaled", "rank"]
EPSILON = 1e-6


def relative_ranks(scores: Tensor, real: Tensor) -> Tensor:
    """Ranks along the last axis among the `real` entries, from 0 (best) to 1. Equal scores share a rank."""
    ordered, order = scores.detach().masked_fill(~real, -torch.inf).sort(descending=True)
    place = torch.arange(scores.shape[-1], device=scores.device)
    first_of_equals = (place * (ordered != ordered.roll(1, -1))).cummax(-1).values
    return torch.empty_like(order).scatter_(-1, order, first_of_equals) / (real.sum(-1, keepdim=True) - 1).clamp(min=1)


def counterfactual_weight(s: Tensor, s_star: Tensor, real: Tensor, effect: Effect, mlp: tuple[Tensor, ...]) -> Tensor:
    """ω^C (Q, K) from each interest's scores `s` (Q, K, C) and the reference's `s_star` (Q or 1, C)."""
    s_star, real = s_star[:, None], real[:, None]
    r, r_star = relative_ranks(s, real), relative_ranks(s_star, real)
    e = (r - r_star) * s_star + EPSILON if effect == "scaled" else r_star - r
    mean = ((-r).exp() * e * real).sum(2) / real.sum(2).clamp(min=1)
    hidden_weight, hidden_bias, out_weight, out_bias = mlp
    return linear(linear(mean[..., None], hidden_weight, hidden_bias).tanh(), out_weight, out_bias)[..., 0]


def held_or_all(held: Tensor) -> Tensor:
    """A user without clicks is served by the fallback, but still has to get finite scores."""
    return held | ~held.any(1, keepdim=True)


def weigh(s: Tensor, logits: list[Tensor], held: Tensor) -> Tensor:
    """ω_k·s_kj, with ω = σ(Σ logits) or 1 if there are none, and −∞ for an interest that the user does not hold."""
    weighted = torch.stack(logits).sum(0).sigmoid()[..., None] * s if logits else s
    return weighted.masked_fill(~held[..., None], -torch.inf)


@dataclass(frozen=True, eq=False)
class InterestEncoder(Frozen):
    """From a user's last `length` clicks to `count` interests. `group` has each item's cluster.

    `attention` has the weight and bias of the joint query, key and value layer, and then those of the output layer.
    `gru` has a GRU cell's four arrays, and then the weight and bias of its output layer. Either may be empty.
    """

    group: Tensor
    count: int
    length: int
    heads: int
    attention: tuple[Tensor, ...]
    gru: tuple[Tensor, ...]

    def __call__(self, items: Tensor, n: Tensor, log_ages: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """μ (B, K, d), which groups each user holds, and ω^T, from padded histories and their items' vectors `n`."""
        # Padding is a group of its own, after the real ones.
        group = self.group[items].masked_fill(items == PADDING, self.count)
        if self.attention:
            q, k, v = linear(n, *self.attention[:2]).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            together = (group[:, :, None] == group[:, None])[:, None]
            n = scaled_dot_product_attention(q, k, v, together).transpose(1, 2).flatten(2)
        members = (group[:, None] == torch.arange(self.count, device=group.device)[:, None]).float()
        sizes = members.sum(2)
        mu = members @ n / sizes.clamp(min=1)[..., None]
        if self.attention:
            mu = linear(mu, *self.attention[2:])
        return mu, sizes > 0, self._time_weight(mu, group, log_ages, sizes.long()) if self.gru else None

    def _time_weight(self, mu: Tensor, group: Tensor, log_ages: Tensor, sizes: Tensor) -> Tensor:
        """Run every group's GRU in one pass: lay the groups end to end, and restart from μ where one begins."""
        order = log_ages.argsort(dim=1, descending=True, stable=True)
        order = order.gather(1, group.gather(1, order).argsort(dim=1, stable=True))
        group, log_ages = group.gather(1, order), log_ages.gather(1, order)
        begins = (group != pad(group, (1, -1), value=-1))[..., None]
        starts = (one_hot(group, mu.shape[1] + 1)[..., :-1].float() @ mu).unbind(1)
        state, states = starts[0], []
        for begin, start, age in zip(begins.unbind(1), starts, log_ages[..., None].unbind(1), strict=True):
            state = torch.gru_cell(age, torch.where(begin, start, state), *self.gru[:4])
            states.append(state)
        return linear(torch.stack(states, 1), *self.gru[4:])[..., 0].gather(1, (sizes.cumsum(1) - 1).clamp(min=0))


@dataclass(frozen=True, eq=False)
class Interests(Scorer):
    """max over k of ω_k·μ_k·n_j, with ω_k = σ(ω_k^C + ω_k^T), plus any `bias` of the item.

    `time_weight` is ω^T, and `mlp` holds the layers that give ω^C. With neither, ω is 1.
    """

    interests: Tensor
    held: Tensor
    items: Tensor
    time_weight: Tensor | None = None
    mlp: tuple[Tensor, ...] = ()
    effect: Effect = "scaled"
    encoder: InterestEncoder | None = None
    bias: Tensor | None = None

    def answering(self, query: Query) -> Scorer:
        assert self.encoder is not None
        length = max(1, min(self.encoder.length, int(query.lengths.max())))
        if len(query.history.items.values):
            places, real, log_ages = query.history.recent(query.rows, query.lengths, length)
            clicks = query.history.items.values[places]
            items, n = query.nearest(clicks).masked_fill(~real, PADDING), query.rows_of(self.items, clicks)
        else:
            items = query.users.new_full((len(query.users), 1), PADDING)
            n, log_ages = self.items[items], self.items.new_zeros(items.shape)
        mu, held, time_weight = self.encoder(items, n, log_ages)
        return replace(self, interests=mu, held=held_or_all(held), time_weight=time_weight)

    def item_vectors(self) -> Tensor:
        return self.items

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        scores = self._weighted(users, candidates).amax(1)
        return scores if self.bias is None else scores + per_item(self.bias, candidates)

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        winner = self._weighted(users, candidates).argmax(1)
        bias = {} if self.bias is None else {"item_bias": per_item(self.bias, candidates).expand_as(winner)}
        return {"winning_interest": winner, **bias}

    def _weighted(self, users: Tensor, candidates: Tensor | None) -> Tensor:
        s = dots(self.interests[users], self.items, candidates)
        logits = [] if self.time_weight is None else [self.time_weight[users]]
        if self.mlp:
            s_star = per_item(self.items.sum(1), candidates)
            real = torch.ones_like(s_star, dtype=torch.bool) if candidates is None else candidates != PADDING
            logits.append(counterfactual_weight(s, s_star, real, self.effect, self.mlp))
        return weigh(s, logits, self.held[users])
