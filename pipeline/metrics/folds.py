"""Measuring a model that has learnt from validation rows, without letting it see the user whom it scores."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.scoring.query import Query, Update
from pipeline.scoring.scorer import Scorer


@dataclass(frozen=True, eq=False)
class ByFold(Scorer):
    """User u is scored by scorer number u modulo their count. It is for measuring alone, and is never stored.

    Once it is answering a query, `owners` has the user behind each of the query's rows.
    """

    scorers: tuple[Scorer, ...]
    owners: Tensor | None = None

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        owners = users if self.owners is None else self.owners[users]
        folds = ((owners % len(self.scorers) == fold).nonzero()[:, 0] for fold in range(len(self.scorers)))
        asked = [(scorer, rows) for scorer, rows in zip(self.scorers, folds, strict=True) if len(rows)]
        scores = [scorer.score(users[rows], None if candidates is None else candidates[rows]) for scorer, rows in asked]
        return torch.cat(scores)[torch.cat([rows for _, rows in asked]).argsort()]

    def answering(self, query: Query) -> Scorer:
        return ByFold(tuple(scorer.answering(query) for scorer in self.scorers), query.users)

    def refreshed(self, update: Update) -> Scorer:
        return ByFold(tuple(scorer.refreshed(update) for scorer in self.scorers))
