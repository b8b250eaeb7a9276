"""Answering from a history, for any rule whose user side is arrays."""

from dataclasses import dataclass

from torch import Tensor

from .query import Query
from .ragged import PADDING, Ragged
from .scorer import Scorer, trained_rows


@dataclass(frozen=True, eq=False)
class FoldIn(Scorer):
    """A trained scorer, with a vector q_i per item such that a user's row is about mean + Σ q_i / √n over n clicks.

    A stranger gets that estimate. A trained user keeps their row, plus the change in the estimate since training, when
    they had `clicked`. `means` and `vectors` have an entry for each of the scorer's user arrays.
    """

    trained: Scorer
    clicked: Ragged
    means: tuple[Tensor, ...]
    vectors: tuple[Tensor, ...]

    def score(self, users: Tensor, candidates: Tensor | None = None) -> Tensor:
        return self.trained.score(users, candidates)

    def explain(self, users: Tensor, candidates: Tensor | None = None) -> dict[str, Tensor]:
        return self.trained.explain(users, candidates)

    def likeness(self, items: Tensor) -> Tensor | None:
        return self.trained.likeness(items)

    def answering(self, query: Query) -> Scorer:
        before, estimators = self.clicked.take(query.users.clamp(min=0)), zip(self.means, self.vectors, strict=True)
        users = query.users.masked_fill(before.offsets.diff() == 0, PADDING)
        known = (users != PADDING)[:, None]

        def rows(array: Tensor) -> Tensor:
            mean, q = next(estimators)
            now, then = _over_root(query.sum_of(q), query.lengths), _over_root(before.sum_of(q), before.offsets.diff())
            change = now - then * known + mean * ~known
            return trained_rows(array, users) + change.view(-1, *array.shape[1:])

        return self.trained.map_users(rows)


def _over_root(sums: Tensor, counts: Tensor) -> Tensor:
    return sums / counts.clamp(min=1).sqrt()[:, None]
