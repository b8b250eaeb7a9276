"""Scoring rules that are sums of products."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from .query import Query
from .ragged import Ragged
from .scorer import Scorer, among, dots, per_item

_WEIGHTS_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False)
class ItemScores(Scorer):
    """The same score of each item for every user.

    Args:
        items: A score for each item.
    """

    items: Tensor

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        return per_item(self.items, candidates).expand(len(users), -1).clone()


@dataclass(frozen=True, eq=False)
class Dot(Scorer):
    """The dot product of a user's and an item's vector.

    Args:
        users: A row for each user.
        items: A row for each item, as wide as the users' rows.
        parts: A name and a width for each consecutive run of columns, by which a score is explained.
    """

    users: Tensor
    items: Tensor
    parts: tuple[tuple[str, int], ...] = ()

    per_user = ("users",)

    @classmethod
    def of_parts(cls, **parts: tuple[Tensor | None, Tensor]) -> "Dot":
        """A sum of named dot products. A part without user vectors is an item bias."""
        known = next(users for users, _ in parts.values() if users is not None)
        return cls(
            torch.cat([known.new_ones(len(known), 1) if users is None else users for users, _ in parts.values()], 1),
            torch.cat([items for _, items in parts.values()], 1),
            tuple((name, items.shape[1]) for name, (_, items) in parts.items()),
        )

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        return dots(self.users[users], self.items, candidates)

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        if not self.parts:
            return {}
        names, widths = zip(*self.parts, strict=True)
        pieces = zip(names, self.users[users].split(widths, 1), self.items.split(widths, 1), strict=True)
        return {name: dots(queries, items, candidates) for name, queries, items in pieces}

    def item_vectors(self) -> Tensor:
        # A column on which all users agree is an item bias, and says nothing of who likes the item.
        return self.items * self.users.std(0, correction=0)


@dataclass(frozen=True, eq=False)
class ItemToItem(Scorer):
    """The sum, over the items that a user clicked, of their weights for each other item.

    Args:
        history: Each user's clicked items, as in `data.clicked`.
        weights: A square matrix. Row i holds what a click on item i adds to every item's score.
        scale: A factor for each item's score.
    """

    history: Ragged
    weights: Tensor
    scale: Tensor

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        distinct, inverse = users.unique(return_inverse=True)
        return among(self.history.take(distinct).sum_of(self.weights).mul_(self.scale)[inverse], candidates)

    def answering(self, query: Query) -> Scorer:
        return ScoreMatrix(query.sum_of(self.weights).mul_(self.scale))

    def likeness(self, items: Tensor) -> Tensor:
        # One direction alone favours popular items, or rare ones.
        return (self.weights[items] + self.weights[:, items].T) / 2


@dataclass(frozen=True, eq=False)
class SparseItemToItem(Scorer):
    """An `ItemToItem` with few weights. A click on item i adds to the items in row i of `targets`, by `weights`."""

    history: Ragged
    targets: Ragged
    weights: Tensor
    scale: Tensor

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        return among(self._sums(self.history.take(users), None), candidates)

    def answering(self, query: Query) -> Scorer:
        return ScoreMatrix(self._sums(*query.trained_clicks()))

    def likeness(self, items: Tensor) -> Tensor:
        alike = self._sums(Ragged(torch.arange(len(items) + 1, device=items.device), items), None) / self.scale
        row, places = (self.targets.values == items[:, None]).nonzero().T
        sources = torch.searchsorted(self.targets.offsets, places, right=True) - 1
        return alike.index_put_((row, sources), self.weights[places], accumulate=True) / 2

    def _sums(self, clicks: Ragged, shares: Tensor | None) -> Tensor:
        """The product of the clicks, which have these `shares`, and the scaled weights."""
        items, weights = len(self.scale), self.weights
        shares = torch.ones_like(clicks.values, dtype=weights.dtype) if shares is None else shares
        scores = weights.new_zeros(len(clicks.offsets) - 1, items)
        rows = torch.repeat_interleave(clicks.offsets.diff())
        # A popular item has many targets, so the clicks are taken a bounded number of weights at a time.
        turns = self.targets.lengths(clicks.values).cumsum(0) // _WEIGHTS_AT_ONCE
        sizes = turns.unique_consecutive(return_counts=True)[1].tolist()
        for row, item, share in zip(*(each.split(sizes) for each in (rows, clicks.values, shares)), strict=True):
            click, places = self.targets.places(item)
            cells = (row * items).index_select(0, click).add_(self.targets.values.index_select(0, places))
            scores.view(-1).index_add_(0, cells, weights.index_select(0, places).mul_(share.index_select(0, click)))
        return scores.mul_(self.scale)


@dataclass(frozen=True, eq=False)
class HistoryDot(Scorer):
    """A `Dot` whose user is the sum of the `clicked` vectors of their history, at length 1 if `normalised`.

    If `items` is a column wider than `clicked`, that last column is an item bias.
    """

    history: Ragged
    clicked: Tensor
    items: Tensor
    parts: tuple[tuple[str, int], ...]
    normalised: bool

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        return self._of(users).score(torch.arange(len(users), device=users.device), candidates)

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        return self._of(users).explain(torch.arange(len(users), device=users.device), candidates)

    def answering(self, query: Query) -> Scorer:
        return self._dot(query.sum_of(self.clicked))

    def item_vectors(self) -> Tensor:
        return self.items[:, : self.clicked.shape[1]]

    def _of(self, users: Tensor) -> Dot:
        return self._dot(self.history.take(users).sum_of(self.clicked))

    def _dot(self, sums: Tensor) -> Dot:
        users = normalize(sums) if self.normalised else sums
        return Dot(pad(users, (0, self.items.shape[1] - users.shape[1]), value=1.0), self.items, self.parts)


@dataclass(frozen=True, eq=False)
class ScoreMatrix(Scorer):
    """Scores that have been worked out already, with a row for each query."""

    scores: Tensor

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        return among(self.scores.index_select(0, users), candidates)
