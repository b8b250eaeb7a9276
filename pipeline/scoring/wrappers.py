"""Scoring rules that wrap other scorers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .linear import ItemScores
from .ragged import PADDING, Ragged
from .ranker import mask, top_k
from .scorer import Scorer, per_item

PENALTY = "popularity_penalty"


def standardised(scorer: Scorer, seen: Ragged, users: Tensor, candidates: Tensor | None) -> Tensor:
    """Scores with mean 0 and deviation 1 over each user's unseen catalogue."""
    distinct, inverse = users.unique(return_inverse=True)
    scores = scorer.score(distinct)
    at = seen.pairs(distinct)
    unseen = (scores.shape[1] - seen.lengths(distinct)).clamp(min=1)[:, None]
    seen_scores, zero = scores[at], scores.new_zeros(())
    mean = scores.index_put_(at, zero).sum(1, keepdim=True) / unseen
    deviation = scores.sub_(mean).index_put_(at, zero).norm(dim=1, keepdim=True) / unseen.sqrt()
    # What spread equal scores show is rounding error, which must not be blown up to 1.
    scale = torch.where(deviation > 1e-6 * mean.abs() + 1e-30, 1 / deviation, 0.0)
    if candidates is None:
        return scores.index_put_(at, seen_scores - mean[at[0], 0]).mul_(scale)[inverse]
    return (scorer.score(users, candidates) - mean[inverse]) * scale[inverse]


def log_popularity(clicks: Tensor) -> ItemScores:
    """What the popularity penalty subtracts."""
    return ItemScores(clicks.float().log1p())


@dataclass(frozen=True, eq=False)
class Blend(Scorer):
    """A weighted sum of standardised scores. A popularity penalty is a component with a negative weight."""

    members: tuple[Scorer, ...]
    names: tuple[str, ...]
    weights: tuple[float, ...]
    seen: Ragged

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        total, *others = self._terms(users, candidates)
        for term in others:
            total += term
        return total

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        parts = dict(zip(self.names, self._terms(users, candidates), strict=True))
        for name, member in zip(self.names, self.members, strict=True):
            parts |= {f"{name}.{part}": values for part, values in member.explain(users, candidates).items()}
        return parts

    def _terms(self, users: Tensor, candidates: Tensor | None) -> list[Tensor]:
        members = zip(self.members, self.weights, strict=True)
        return [standardised(member, self.seen, users, candidates).mul_(weight) for member, weight in members]


@dataclass(frozen=True, eq=False)
class Reranked(Scorer):
    """The first `depth` items of `base`, reordered by their rank plus their rank in `quality`."""

    base: Scorer
    quality: Tensor
    seen: Ragged
    depth: int

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        scores = self.base.score(users, candidates)
        top = top_k(
            mask(scores.clone(), users, candidates, self.seen if candidates is None else None),
            users,
            self.depth,
            candidates,
        )
        real = top.items != PADDING
        quality = per_item(self.quality, top.items).masked_fill(~real, -torch.inf)
        quality_rank = (quality[:, None] > quality[:, :, None]).sum(2)
        order = (torch.arange(real.shape[1], device=users.device) + quality_rank).argsort(dim=1, stable=True)
        # The items trade scores, which keeps the scale of `base` for a blend.
        return scores.scatter_(1, top.columns.gather(1, order), scores.gather(1, top.columns))
