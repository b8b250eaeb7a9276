"""The stack's learner: a logistic regression on a few of many standardised scores."""

from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.fitting.trained import Weights

# Akaike's rule: a term must lower the deviance by this much.
_WORTH = 2.0


class Examples(NamedTuple):
    """A row for each labelled user and item. The last column of `scores` is popularity.

    The scores are centred within each query, since only differences within one decide its order.
    """

    scores: NDArray[np.float64]
    label: NDArray[np.bool_]
    user: NDArray[np.int64]

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def where(self, kept: NDArray[np.bool_]) -> "Examples":
        return Examples(self.scores[kept], self.label[kept], self.user[kept])


def learn(examples: Examples, allowed: list[int], most: int | None, never_negative: Collection[int] = ()) -> Weights:
    """A weight for each column. At most `most` of the `allowed` ones get one, or all of them; and popularity.

    A column that is `never_negative` is left out if it would be, and the others are learnt without it.
    """
    from sklearn.linear_model import LogisticRegression

    weights = np.zeros(examples.scores.shape[1])
    if len(np.unique(examples.label)) == 2:
        columns = [*(allowed if most is None else _forward(examples, allowed, most)), len(weights) - 1]
        while columns:
            model = LogisticRegression(solver="newton-cholesky").fit(examples.scores[:, columns], examples.label)
            found = dict(zip(columns, model.coef_[0].round(3), strict=True))
            if all(found.get(column, 0) >= 0 for column in never_negative):
                weights[columns] = list(found.values())
                break
            columns = [column for column in columns if column not in never_negative or found[column] >= 0]
    if not weights[:-1].any():
        weights[allowed[0]] = 1.0
    return tuple(weights.tolist())


def _forward(examples: Examples, allowed: list[int], most: int) -> list[int]:
    """Add the column that explains most of what is left, while it is worth it. Least squares make that cheap."""
    residuals, label = examples.scores[:, allowed], examples.label - examples.label.mean()
    sizes = np.square(residuals).sum(0)
    chosen: list[int] = []
    while len(chosen) < most:
        left = np.square(residuals).sum(0)
        gains = np.where(left > 1e-4 * sizes, np.square(label @ residuals) / left.clip(1e-12), 0)
        best = int(gains.argmax())
        if gains[best] <= (_WORTH * label.var() if chosen else 0):
            break
        chosen.append(allowed[best])
        direction = residuals[:, best] / left[best] ** 0.5
        residuals = residuals - np.outer(direction, direction @ residuals)
    return chosen
