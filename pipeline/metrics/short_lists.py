"""A short list for each query, on which many blends of the same components are compared."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.metrics.views import Chunk, View
from pipeline.scoring.ragged import PADDING
from pipeline.scoring.ranker import largest

Row = Sequence[float]

_NOMINATORS = 8
_LEAST_DEPTH = 40


def nominators(weights: Sequence[Row]) -> list[Row]:
    """A few of the blends, each as unlike those before it as can be. The others then lie between them."""
    directions = torch.nn.functional.normalize(torch.tensor(weights, device="cpu"))
    chosen = [0]
    while len(chosen) < min(_NOMINATORS, len(weights) // 3):
        chosen.append(int((directions @ directions[chosen].T).amax(1).argmin()))
    return [weights[place] for place in chosen]


def depth_for(k: int) -> int:
    """How many items each nominator names for lists of k."""
    return max(_LEAST_DEPTH, 3 * k)


def short_listed(
    view: View, chunk: Chunk, terms: Sequence[Tensor], blends: Sequence[Row], depth: int
) -> tuple[Chunk, list[Tensor]]:
    """The chunk with the best items of these blends for its candidates, and each term's scores of those."""
    room = torch.empty_like(terms[0])
    nominated = [largest(view.masked(chunk, weighted_sum(terms, row, room)), depth) for row in blends]
    items = torch.cat([best.masked_fill(scores == -torch.inf, PADDING) for scores, best in nominated], 1).sort(1).values
    items = items.masked_fill(items.diff(dim=1, prepend=items[:, :1] - 1) == 0, PADDING).sort(1, descending=True).values
    items = items[:, : max(1, int((items != PADDING).sum(1).max()))]
    return chunk._replace(candidates=items, offered=items), [term.gather(1, items.clamp(min=0)) for term in terms]


def weighted_sum(terms: Sequence[Tensor], weights: Row, out: Tensor | None = None) -> Tensor:
    (first, factor), *others = [each for each in zip(terms, weights, strict=True) if each[1]] or [(terms[0], 0.0)]
    scores = torch.mul(first, factor, out=out)
    for term, weight in others:
        scores.add_(term, alpha=weight)
    return scores
