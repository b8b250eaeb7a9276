"""The lists that a scorer would have given to logged requests, as serving makes them but many at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.scoring.query import ClickHistory, Query
from pipeline.scoring.ragged import PADDING, Ragged
from pipeline.scoring.ranker import mask, queries_per_chunk, top_k
from pipeline.scoring.scorer import Scorer


@dataclass(frozen=True)
class Requests:
    """Request q is from `users[q]`, which is `PADDING` for a user without earlier clicks, who has sent `fresh` ones.

    It never lists its row of `excluded`, nor the items that row `filters[q]` of `hidden` marks. If it `offers`
    any, it ranks only its `candidates`. `history` and `seen` are what the scorer was given about its users.
    """

    users: Tensor
    fresh: Ragged
    excluded: Ragged
    offers: Tensor
    candidates: Ragged
    filters: Tensor
    hidden: Tensor
    history: ClickHistory
    seen: Ragged

    def lists(self, scorer: Scorer, k: int) -> Tensor:
        """The first k items of each request, filled out with `PADDING`."""
        lists = self.users.new_full((len(self.users), k), PADDING)
        kinds = 2 * (self.fresh.offsets.diff() > 0) + self.offers
        for kind in kinds.unique():
            alike = (kinds == kind).nonzero()[:, 0]
            width = max(self.hidden.shape[1], 32 * int(self.candidates.lengths(alike).max()))
            for some in alike.split(queries_per_chunk(width)):
                top = self._top(scorer, some, k)
                lists[some, : top.shape[1]] = top
        return lists

    def _top(self, scorer: Scorer, some: Tensor, k: int) -> Tensor:
        users, fresh = self.users[some], self.fresh.take(some)
        candidates, rows = self.candidates.padded(some) if self.offers[some[0]] else None, users
        if len(fresh.values):
            query = Query.of(users, fresh, self.history, self.seen, self.history.moments.max())
            scorer, rows = scorer.answering(query), query.rows
        scores, hidden = (
            mask(scorer.score(rows, candidates), some, candidates, self.excluded),
            self.hidden[self.filters[some]],
        )
        scores.masked_fill_(hidden if candidates is None else hidden.gather(1, candidates.clamp(min=0)), -torch.inf)
        return top_k(scores, users, k, candidates).items
