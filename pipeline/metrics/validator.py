"""The validator: one metric on one view, computed quickly for early stopping and for sweeps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.metrics import ranking
from pipeline.metrics.views import Chunk, View
from pipeline.scoring.ragged import Ragged
from pipeline.scoring.scorer import Scorer
from pipeline.scoring.wrappers import standardised

_MOST_SCORES = 5 * 10**7
_FEWEST_USERS = 2000


class Validator:
    """Call it with a scorer to get the metric. A large view is cut to a fixed sample of users, but never of items."""

    def __init__(self, view: View, metric: str) -> None:
        self._view = view.sample(max(_FEWEST_USERS, _MOST_SCORES // view.items))
        self._name, _, k = metric.partition("@")
        self._k = int(k or 0)

    def __call__(self, scorer: Scorer) -> float:
        values = [self._values(chunk, scorer.score(chunk.users, chunk.candidates)) for chunk in self._view.chunks()]
        return self._means(torch.cat(values)[:, None])[0]

    def blends(self, components: Sequence[Scorer], seen: Ragged, weights: Sequence[Sequence[float]]) -> list[float]:
        """The metric of the blend for each row of `weights`, with every component scored only once."""
        columns = []
        for chunk in self._view.chunks():
            terms = [standardised(component, seen, chunk.users, chunk.candidates) for component in components]
            values = []
            for row in weights:
                scores = torch.zeros_like(terms[0])
                for term, weight in zip(terms, row, strict=True):
                    if weight:
                        scores.add_(term, alpha=weight)
                values.append(self._values(chunk, scores))
            columns.append(torch.stack(values, 1))
        return self._means(torch.cat(columns))

    def _values(self, chunk: Chunk, scores: Tensor) -> Tensor:
        view = self._view
        if self._name == "auc":
            return view.auc(chunk, scores)
        hits = view.relevant.holds(chunk.queries, view.lists(chunk, scores, self._k))
        return ranking.at_k(self._name, self._k, hits, view.relevant.lengths(chunk.queries))

    def _means(self, values: Tensor) -> list[float]:
        return self._view.per_user(values)[1].nanmean(0).nan_to_num().tolist()
