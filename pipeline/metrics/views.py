"""A view as tensors: who asks, what is relevant to them, and what it is ranked against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from tqdm import tqdm

from pipeline.metrics import ranking
from pipeline.scoring.query import Known, Query
from pipeline.scoring.ragged import Ragged
from pipeline.scoring.ranker import Offer, make_lists, queries_per_chunk


class Chunk(NamedTuple):
    """A few of a view's queries, with what may be listed and what is relevant for each."""

    query: Query
    offer: Offer
    relevant: Ragged

    def lists(self, scores: Tensor, k: int) -> Tensor:
        """The top `k` items of each query. Masks `scores` in place."""
        return make_lists(scores, self.query, self.offer, k).items

    def auc(self, scores: Tensor, only: Tensor | None = None) -> Tensor:
        """AUC among the candidates. `only` marks the items that may count as positives. Masks `scores` in place."""
        assert self.offer.candidates is not None
        relevant, scores = self.relevant.holds(self.offer.candidates), self.offer.mask(scores)
        positive = relevant if only is None else relevant & only[self.offer.candidates]
        return ranking.auc(scores, positive, ~relevant & (scores != -torch.inf))

    def labels(self) -> tuple[Tensor, Tensor]:
        """Which of the candidates are relevant, and which of them a scorer's opinion can move."""
        assert self.offer.candidates is not None
        scores = self.offer.mask(torch.zeros_like(self.offer.candidates, dtype=torch.float32))
        return self.relevant.holds(self.offer.candidates), scores == 0


@dataclass(frozen=True)
class View:
    """A query is a user, or in the `slate` view a slate: `owner` gives its user, and `queries` those in play.

    Items are ranked among the query's `candidates` if there are any, and else in the catalogue. The user's `seen`
    items and the `hidden` ones are never listed.

    `known` is the period's record. An item that is numbered past its catalogue came later: it cannot be listed, except
    last among candidates, as in serving.

    The `randomised` view has a twin, `catalogue`, which looks for the same users' relevant items in the catalogue.
    """

    known: Known
    queries: Tensor
    owner: Tensor
    relevant: Ragged
    candidates: Ragged | None = None
    seen: Ragged | None = None
    hidden: Tensor | None = None
    catalogue: "View | None" = None

    def chunks(self, doing: str = "rank") -> Iterator[Chunk]:
        # A blend may read the whole catalogue even for a slate, so the catalogue bounds every chunk.
        width = self.known.items
        if self.candidates is not None:
            width = max(width, 32 * int(self.candidates.lengths(self.queries).max()))
        for queries in tqdm(self.queries.split(queries_per_chunk(width)), doing, leave=False, disable=None, delay=2):
            users, candidates = self.owner[queries], self.candidates.take(queries).padded() if self.candidates else None
            offer = Offer(self.known.items, candidates, self.seen and self.seen.take(users), self.hidden)
            yield Chunk(self.known.query(users), offer, self.relevant.take(queries))

    def sample(self, users: int) -> Self:
        """The queries of a fixed random sample of users."""
        everyone = self.owner[self.queries].unique()
        if len(everyone) <= users:
            return self
        order = torch.randperm(len(everyone), generator=torch.Generator("cpu").manual_seed(0), device="cpu")
        chosen = everyone[order[:users].to(everyone.device)]
        return replace(self, queries=self.queries[torch.isin(self.owner[self.queries], chosen)])

    def per_user(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The users, and the mean over each one's queries of `values` (queries, columns), leaving out NaN."""
        users, position = self.owner[self.queries].unique(return_inverse=True)
        sums, counts = (
            values.new_zeros(len(users), values.shape[1]).index_add_(0, position, terms)
            for terms in (values.nan_to_num(), (~values.isnan()).to(values.dtype))
        )
        return users, sums / counts
