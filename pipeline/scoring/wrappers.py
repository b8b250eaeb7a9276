"""Scoring rules that wrap other scorers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .counts import Popularity
from .linear import ItemScores
from .query import Query, Update
from .ragged import PADDING, Ragged
from .ranker import mask, top_k
from .scorer import Scorer, per_item

PENALTY = "popularity_penalty"


class Standard(NamedTuple):
    """A scorer's standardised scores of the catalogue are `centred` × `scale`, with a row of each for each user.

    They have mean 0 and deviation 1 over the user's unseen items, and the scorer's own have this `mean` there.
    """

    centred: Tensor
    mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, scorer: Scorer, seen: Ragged, users: Tensor) -> "Standard":
        scores, at = scorer.score(users), seen.pairs(users)
        unseen = (scores.shape[1] - seen.lengths(users)).clamp(min=1)[:, None]
        seen_scores, zero = scores[at], scores.new_zeros(())
        mean = scores.index_put_(at, zero).sum(1, keepdim=True) / unseen
        deviation = scores.sub_(mean).index_put_(at, zero).norm(dim=1, keepdim=True) / unseen.sqrt()
        return cls(scores.index_put_(at, seen_scores - mean[at[0], 0]), mean, _scale(mean, deviation))


def _scale(mean: Tensor, deviation: Tensor) -> Tensor:
    """What spread equal scores show is rounding error, which must not be blown up to 1."""
    return torch.where(deviation > 1e-6 * mean.abs() + 1e-30, 1 / deviation, 0.0)


def moments(scorer: Scorer, seen: Ragged, users: Tensor) -> tuple[Tensor, Tensor]:
    """The `mean` and `scale` of `Standard`. Scores that are the same for all need no pass over the catalogue each."""
    if not isinstance(scorer, ItemScores):
        distinct, inverse = users.unique(return_inverse=True)
        _, mean, scale = Standard.of(scorer, seen, distinct)
        return mean[inverse], scale[inverse]
    middle = scorer.items.double().mean()
    centred, (row, item) = scorer.items - middle[None], seen.pairs(users)
    powers = torch.stack([centred, centred.square()], 1)
    unseen = (len(centred) - seen.lengths(users)).clamp(min=1)[:, None]
    first, second = (powers.sum(0).repeat(len(users), 1).index_add_(0, row, powers[item], alpha=-1) / unseen).split(
        1, 1
    )
    variance = second - first.square()
    deviation = variance.masked_fill(variance <= 1e-12 * powers[:, 1].sum() / unseen, 0).sqrt()
    return (middle + first).float(), _scale(middle + first, deviation).float()


def standardised(scorer: Scorer, seen: Ragged, users: Tensor, candidates: Tensor | None) -> Tensor:
    """Scores with mean 0 and deviation 1 over each user's unseen catalogue."""
    if candidates is None and not isinstance(scorer, ItemScores):
        centred, _, scale = Standard.of(scorer, seen, users)
        return centred.mul_(scale)
    mean, scale = moments(scorer, seen, users)
    return scorer.score(users, candidates).sub_(mean).mul_(scale)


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
        if candidates is not None:
            return torch.stack(self._terms(users, candidates)).sum(0)
        total = None
        for number, (member, weight) in enumerate(zip(self.members, self.weights, strict=True)):
            if isinstance(member, ItemScores) and total is not None:
                mean, scale = moments(member, self.seen, users)
                middle = member.items.mean()
                # One pass adds every user's scaled and shifted copy of the scores.
                rows = torch.stack([member.items - middle, torch.ones_like(member.items)])
                total.addmm_(torch.cat([scale, (middle - mean) * scale], 1), rows, alpha=weight)
                continue
            centred, mean, scale = Standard.of(member, self.seen, users)
            self._remember(number, users, mean, scale)
            total = centred.mul_(scale * weight) if total is None else total.addcmul_(centred, scale, value=weight)
        assert total is not None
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
            scale = moments(member.answering(query), query.seen, query.rows)[1]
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
        terms = []
        for number, (member, weight) in enumerate(zip(self.members, self.weights, strict=True)):
            if len(new := users[self._moments[number, users].isnan().any(1)]):
                self._remember(number, new, *moments(member, self.seen, new))
            mean, scale = self._moments[number, users].split(1, 1)
            terms.append((member.score(users, candidates) - mean).mul_(scale * weight))
        return terms

    def _remember(self, member: int, users: Tensor, mean: Tensor, scale: Tensor) -> None:
        self._moments[member, users] = torch.cat([mean, scale], 1).float()

    @cached_property
    def _moments(self) -> Tensor:
        """Each member's for each user, or NaN. Once they are known, ranking a few candidates reads only those."""
        shape = len(self.members), len(self.seen.offsets) - 1, 2
        return torch.full(shape, torch.nan, device=self.seen.offsets.device)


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
