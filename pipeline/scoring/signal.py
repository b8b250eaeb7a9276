"""Serving a model that has learnt from engaged or liked clicks alone."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .query import Mark, Query, Update
from .scorer import FromHistories, Scorer


@dataclass(frozen=True, eq=False)
class OnSignal(FromHistories):
    """Shows `trained` only the clicks that have the `mark`. A user who has none is read from all of their clicks."""

    trained: Scorer
    mark: Mark

    def answering(self, query: Query) -> Scorer:
        marked, rows = query.history.marked(self.mark), torch.repeat_interleave(query.lengths)
        has_none = rows[marked].bincount(minlength=len(query.users)) == 0
        return self.trained.answering(replace(query, history=query.history.only(marked | has_none[rows])))

    def refreshed(self, update: Update) -> Scorer:
        return OnSignal(update.history, update.seen, self.trained.refreshed(update.on(self.mark)), self.mark)

    def likeness(self, items: Tensor) -> Tensor | None:
        return self.trained.likeness(items)
