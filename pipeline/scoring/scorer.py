"""What every scoring rule answers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from .frozen import Frozen


@dataclass(frozen=True, eq=False)
class Scorer(Frozen, ABC):
    @abstractmethod
    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        """A new matrix with a row per user, over that row's candidates or else over the whole catalogue.

        A row is one query with all of its candidates, and a score may depend on the others in its row. Short rows
        are filled with `PADDING`, where the score means nothing.
        """

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        """The named parts of the score, each of the same shape as it."""
        return {}


def dots(queries: Tensor, items: Tensor, candidates: Tensor | None) -> Tensor:
    """Dot products of `queries` (Q, d) or (Q, K, d) with item vectors: (Q, C) or (Q, K, C)."""
    if candidates is None:
        return queries @ items.T
    if queries.dim() == 2:
        return (queries[:, None] * items[candidates]).sum(2)
    return queries @ items[candidates].mT


def per_item(values: Tensor, candidates: Tensor | None) -> Tensor:
    """One number per item, shaped to combine with a matrix of scores."""
    return values[None] if candidates is None else values[candidates]


def among(scores: Tensor, candidates: Tensor | None) -> Tensor:
    """The candidates' columns of scores over the whole catalogue."""
    return scores if candidates is None else scores.gather(1, candidates.clamp(min=0))
