"""Scoring rules that wrap other scorers."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .counts import Popularity
from .query import Query, Update
from .ragged import PADDING, Ragged
from .ranker import mask, top_k
from .scorer import Scorer, per_item

PENALTY = "popularity_penalty"


def standardised(scorer: Scorer, seen: Ragged, users: Tensor, candidates: Tensor | None) -> Tensor:
    """Scores with mean 0 and deviation 1 over each user's unseen catalogue."""
    distinct, inverse = users.unique(return_inverse=True)
    centred, mean, scale = _centred(scorer.score(distinct), seen, distinct)
    if candidates is None:
        return centred.mul_(scale)[inverse]
    return (scorer.score(users, candidates) - mean[inverse]) * scale[inverse]


def _centred(scores: Tensor, seen: Ragged, users: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, changed in place, less their mean over the unseen catalogue; that mean; and 1 / their deviation."""
    at = seen.pairs(users)
    unseen = (scores.shape[1] - seen.lengths(users)).clamp(min=1)[:, None]
    seen_scores, zero = scores[at], scores.new_zeros(())
    mean = scores.index_put_(at, zero).sum(1, keepdim=True) / unseen
    deviation = scores.sub_(mean).index_put_(at, zero).norm(dim=1, keepdim=True) / unseen.sqrt()
    # What spread equal scores show is rounding error, which must not be blown up to 1.
    scale = torch.where(deviation > 1e-6 * mean.abs() + 1e-30, 1 / deviation, 0.0)
    return scores.index_put_(at, seen_scores - mean[at[0], 0]), mean, scale


def log_popularity(clicks: Tensor) -> Popularity:
    """What the popularity penalty subtracts."""
    return Popularity.of(clicks, logarithmic=True)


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

    def answering(self, query: Query) -> Scorer:
        return replace(self, members=tuple(member.answering(query) for member in self.members), seen=query.seen)

    def refreshed(self, update: Update) -> Scorer:
        return replace(self, members=tuple(member.refreshed(update) for member in self.members), seen=update.seen)

    def influence(self, query: Query, items: Tensor) -> Tensor:
        terms = []
        for member, weight in zip(self.members, self.weights, strict=True):
            scale = _centred(member.answering(query).score(query.rows), query.seen, query.rows)[2]
            terms.append(weight * scale * member.influence(query, items))
        return torch.stack(terms).sum(0)

    def likeness(self, items: Tensor) -> Tensor | None:
        terms = [
            weight * (alike - alike.mean(1, keepdim=True)) / alike.std(1, keepdim=True).clamp(min=1e-30)
            for member, weight in zip(self.members, self.weights, strict=True)
            if (alike := member.likeness(items)) is not None
        ]
        return torch.stack(terms).sum(0) if terms else None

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

    def answering(self, query: Query) -> Scorer:
        return replace(self, base=self.base.answering(query), seen=query.seen)

    def refreshed(self, update: Update) -> Scorer:
        quality = update.stand_ins.scores(self.quality[None])[0]
        return replace(self, base=self.base.refreshed(update), quality=quality, seen=update.seen)

    def influence(self, query: Query, items: Tensor) -> Tensor:
        return self.base.influence(query, items)

    def likeness(self, items: Tensor) -> Tensor | None:
        return self.base.likeness(items)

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
