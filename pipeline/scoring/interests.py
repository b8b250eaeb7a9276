"""CWMI's scoring rule. Training calls the same formulas."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import linear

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


def weigh(s: Tensor, logits: list[Tensor], held: Tensor) -> Tensor:
    """ω_k·s_kj, with ω = σ(Σ logits) or 1 if there are none, and −∞ for an interest that the user does not hold."""
    weighted = torch.stack(logits).sum(0).sigmoid()[..., None] * s if logits else s
    return weighted.masked_fill(~held[..., None], -torch.inf)


@dataclass(frozen=True, eq=False)
class Interests(Scorer):
    """max over k of ω_k·μ_k·n_j, with ω_k = σ(ω_k^C + ω_k^T).

    `time_weight` is ω^T, and `mlp` holds the layers that give ω^C. With neither, ω is 1.
    """

    interests: Tensor
    held: Tensor
    items: Tensor
    time_weight: Tensor | None = None
    mlp: tuple[Tensor, ...] = ()
    effect: Effect = "scaled"

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        return self._weighted(users, candidates).amax(1)

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        return {"winning_interest": self._weighted(users, candidates).argmax(1)}

    def _weighted(self, users: Tensor, candidates: Tensor | None) -> Tensor:
        s = dots(self.interests[users], self.items, candidates)
        logits = [] if self.time_weight is None else [self.time_weight[users]]
        if self.mlp:
            s_star = per_item(self.items.sum(1), candidates)
            real = torch.ones_like(s_star, dtype=torch.bool) if candidates is None else candidates != PADDING
            logits.append(counterfactual_weight(s, s_star, real, self.effect, self.mlp))
        return weigh(s, logits, self.held[users])
