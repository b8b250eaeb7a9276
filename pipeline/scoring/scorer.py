"""What every scoring rule answers, and how a trained one answers for today's users and items."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .frozen import Frozen
from .products import with_every_item
from .query import ClickHistory, Query, StandIns, Update
from .ragged import PADDING, Ragged


@dataclass(frozen=True, eq=False)
class Scorer(Frozen, ABC):
    """A scoring rule with its trained arrays. `per_user` names the fields that have a row for each user."""

    per_user: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        """A new matrix with a row per user, over that row's candidates or else over the whole catalogue.

        A row is one query with all of its candidates, and a score may depend on the others in its row. Short rows
        are filled with `PADDING`, where the score means nothing.
        """

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        """The named parts of the score, each of the same shape as it."""
        return {}

    def answering(self, query: Query) -> "Scorer":
        """A scorer whose users are these queries. A rule made of user arrays reads histories only inside `FoldIn`."""
        return self.map_users(lambda array: trained_rows(array, query.users))

    def refreshed(self, update: Update) -> "Scorer":
        """A scorer of today's users and items. Nothing is trained."""
        return Refreshed(update.history, update.seen, self, update.users, update.stand_ins)

    def influence(self, query: Query, items: Tensor) -> Tensor:
        """For one query, how far the score of each of `items` would fall without each click of its history."""
        copies = query.each_click_left_out()
        scores = self.answering(copies).score(copies.rows, items.expand(len(copies.users), -1))
        return scores[-1] - scores[:-1]

    def likeness(self, items: Tensor) -> Tensor | None:
        """How like each of `items` every item of the catalogue is, or None if the rule does not know."""
        return None if self._directions is None else self._directions[items] @ self._directions.T

    def item_vectors(self) -> Tensor | None:
        """The vectors by whose cosine two items are alike."""
        return None

    def map_users(self, change: Callable[[Tensor], Tensor]) -> Self:
        """This scorer with `change` applied to each array that has a row per user, always in the same order."""
        values = {name: value for name in self.per_user if (value := getattr(self, name)) is not None}
        changed = {
            name: each.map_users(change) if isinstance(each, Scorer) else change(each) for name, each in values.items()
        }
        return replace(self, **changed)

    @cached_property
    def _directions(self) -> Tensor | None:
        vectors = self.item_vectors()
        return None if vectors is None else normalize(vectors - vectors.mean(0))


@dataclass(frozen=True, eq=False)
class FromHistories(Scorer):
    """A scorer that answers its own users as it would a query."""

    history: ClickHistory
    seen: Ragged

    def _query(self, users: Tensor) -> Query:
        return Query(users, self.history.take(users), self.seen.take(users))

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        query = self._query(users)
        return self.answering(query).score(query.rows, candidates)

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        query = self._query(users)
        return self.answering(query).explain(query.rows, candidates)


@dataclass(frozen=True, eq=False)
class Refreshed(FromHistories):
    """A trained scorer with today's histories. `users` has each of today's users' row in it, or `PADDING`."""

    trained: Scorer
    users: Tensor
    stand_ins: StandIns

    def answering(self, query: Query) -> Scorer:
        users = self.users[query.users].masked_fill(query.users == PADDING, PADDING)
        return OverStandIns(
            self.trained.answering(replace(query, users=users, stand_ins=self.stand_ins)), self.stand_ins
        )

    def likeness(self, items: Tensor) -> Tensor | None:
        position, places = self.stand_ins.items.places(items)
        trained = self.trained.likeness(self.stand_ins.items.values[places]) if len(places) else None
        if trained is None:
            return None
        weighted = trained * self.stand_ins.weights[places, None]
        return self.stand_ins.scores(trained.new_zeros(len(items), trained.shape[1]).index_add_(0, position, weighted))


@dataclass(frozen=True, eq=False)
class OverStandIns(Scorer):
    """Scores today's items by the scores of the trained items that stand in for them."""

    trained: Scorer
    stand_ins: StandIns

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        if candidates is None:
            return self.stand_ins.scores(self.trained.score(users))
        items, weights = self._stand_ins_of(candidates)
        scores = (self.trained.score(users, items.flatten(1)).view_as(items) * weights).sum(2)
        unknown = (items[..., 0] == PADDING) & (candidates != PADDING)
        return (
            torch.where(unknown, self.trained.score(users).amin(1, keepdim=True), scores) if unknown.any() else scores
        )

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        """A part that numbers something, such as an interest, is that of the likest stand-in."""
        if candidates is None:
            nearest = self.stand_ins.items.padded(
                torch.arange(len(self.stand_ins.items.offsets) - 1, device=users.device)
            )
            parts = self.trained.explain(users).items()
            return {
                name: self.stand_ins.scores(part) if part.is_floating_point() else part[:, nearest[:, 0]]
                for name, part in parts
            }
        items, weights = self._stand_ins_of(candidates)
        shaped = {
            name: part.reshape(items.shape) for name, part in self.trained.explain(users, items.flatten(1)).items()
        }
        return {
            name: (part * weights).sum(2) if part.is_floating_point() else part[..., 0] for name, part in shaped.items()
        }

    def _stand_ins_of(self, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """The stand-ins and their weights, each (Q, C, most stand-ins)."""
        lists, flat = self.stand_ins.items, candidates.flatten().clamp(min=0)
        items = (
            lists.padded(flat).unflatten(0, candidates.shape).masked_fill((candidates == PADDING)[..., None], PADDING)
        )
        weights = Ragged(lists.offsets, self.stand_ins.weights).padded(flat).view_as(items)
        return items, weights.masked_fill(items == PADDING, 0)


def trained_rows(array: Tensor, users: Tensor) -> Tensor:
    """These users' rows of an array, and zeros for those who are `PADDING`."""
    return array[users].masked_fill((users == PADDING).view(-1, *[1] * (array.dim() - 1)), 0)


def dots(queries: Tensor, items: Tensor, candidates: Tensor | None) -> Tensor:
    """Dot products of `queries` (Q, d) or (Q, K, d) with item vectors: (Q, C) or (Q, K, C)."""
    if candidates is None:
        return with_every_item(queries, items)
    if queries.dim() == 2:
        return (queries[:, None] * items[candidates]).sum(2)
    return queries @ items[candidates].mT


def per_item(values: Tensor, candidates: Tensor | None) -> Tensor:
    """One number per item, shaped to combine with a matrix of scores."""
    return values[None] if candidates is None else values[candidates]


def among(scores: Tensor, candidates: Tensor | None) -> Tensor:
    """The candidates' columns of scores over the whole catalogue."""
    return scores if candidates is None else scores.gather(1, candidates.clamp(min=0))
