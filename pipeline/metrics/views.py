"""A view as tensors: who asks, what is relevant to them, and what it is ranked against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from tqdm import tqdm

from pipeline.metrics import ranking
from pipeline.scoring.query import Update
from pipeline.scoring.ragged import PADDING, Ragged
from pipeline.scoring.ranker import mask, queries_per_chunk, top_k
from pipeline.scoring.scorer import Scorer


class Chunk(NamedTuple):
    """`candidates` are the `offered` items, with `PADDING` for those that the scorer does not know."""

    queries: Tensor
    users: Tensor
    candidates: Tensor | None
    offered: Tensor | None


@dataclass(frozen=True)
class View:
    """A query is a user, or in the `slate` view a slate: `owner` gives its user, and `queries` those in play.

    Items are ranked among the query's `candidates` if there are any, and else in the catalogue. The user's `seen`
    items and the `hidden` ones are never listed.

    In a period of a backtest, the scorer first gets the `update`. The catalogue that it then knows has `items` items.
    Higher numbers are items that came later: they cannot be listed, except last among candidates, as in serving.

    The `randomised` view has a twin, `catalogue`, which looks for the same users' relevant items in the catalogue.
    """

    items: int
    queries: Tensor
    owner: Tensor
    relevant: Ragged
    candidates: Ragged | None = None
    seen: Ragged | None = None
    hidden: Tensor | None = None
    update: Update | None = None
    catalogue: "View | None" = None

    def current(self, scorer: Scorer) -> Scorer:
        """The trained scorer as it would be served to this view's users."""
        return scorer.refreshed(self.update) if self.update else scorer

    def chunks(self, doing: str = "rank") -> Iterator[Chunk]:
        # A blend reads the whole catalogue even for a slate, so the catalogue bounds every chunk.
        width = self.items
        if self.candidates is not None:
            width = max(width, 32 * int(self.candidates.lengths(self.queries).max()))
        for queries in tqdm(self.queries.split(queries_per_chunk(width)), doing, leave=False, disable=None, delay=2):
            offered = self.candidates.padded(queries) if self.candidates else None
            known = None if offered is None else offered.masked_fill(offered >= self.items, PADDING)
            yield Chunk(queries, self.owner[queries], known, offered)

    def sample(self, users: int) -> Self:
        """The queries of a fixed random sample of users."""
        everyone = self.owner[self.queries].unique()
        if len(everyone) <= users:
            return self
        order = torch.randperm(len(everyone), generator=torch.Generator("cpu").manual_seed(0), device="cpu")
        chosen = everyone[order[:users].to(everyone.device)]
        return replace(self, queries=self.queries[torch.isin(self.owner[self.queries], chosen)])

    def lists(self, chunk: Chunk, scores: Tensor, k: int) -> Tensor:
        """The top `k` items of each query. Masks `scores` in place."""
        return top_k(self.masked(chunk, scores), chunk.users, k, chunk.offered).items

    def auc(self, chunk: Chunk, scores: Tensor, only: Tensor | None = None) -> Tensor:
        """AUC among the candidates. `only` marks the items that may count as positives. Masks `scores` in place."""
        assert chunk.offered is not None
        relevant = self.relevant.holds(chunk.queries, chunk.offered)
        positive = relevant if only is None else relevant & only[chunk.offered]
        scores = self.masked(chunk, scores)
        return ranking.auc(scores, positive, ~relevant & (scores != -torch.inf))

    def labels(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """Which of the candidates are relevant, and which of them a scorer's opinion can move."""
        assert chunk.offered is not None
        scores = self.masked(chunk, torch.zeros_like(chunk.offered, dtype=torch.float32))
        return self.relevant.holds(chunk.queries, chunk.offered), scores == 0

    def masked(self, chunk: Chunk, scores: Tensor) -> Tensor:
        """The scores, changed in place, with −∞ for what may not be listed."""
        if self.hidden is not None:
            scores.masked_fill_(self.hidden if chunk.candidates is None else self.hidden[chunk.candidates], -torch.inf)
        if chunk.offered is not None:
            scores.masked_fill_(chunk.offered >= self.items, torch.finfo(scores.dtype).min)
        return mask(scores, chunk.users, chunk.offered, self.seen)

    def per_user(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The users, and the mean over each one's queries of `values` (queries, columns), leaving out NaN."""
        users, position = self.owner[self.queries].unique(return_inverse=True)
        sums, counts = (
            values.new_zeros(len(users), values.shape[1]).index_add_(0, position, terms)
            for terms in (values.nan_to_num(), (~values.isnan()).to(values.dtype))
        )
        return users, sums / counts
