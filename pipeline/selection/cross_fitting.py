"""Cross-fitting, so that no combiner is measured on the validation rows that chose its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pipeline.fitting.trained import Component, CrossFit, Role, TrainedModel, Weights
from pipeline.storage.workspace import Record

FOLDS = 5

Rows = NDArray[np.bool_]
Numbers = NDArray[np.int64]


class LearntWeights(Record):
    """The weights from all of validation, and those of `CrossFit`."""

    weights: Weights
    cross_fitted: tuple[tuple[Weights, ...], ...]

    @classmethod
    def of(
        cls,
        period: NDArray[np.int64],
        user: NDArray[np.int64],
        periods: int,
        learn: Callable[[list[Rows]], Sequence[Weights]],
    ) -> Self:
        """From each validation row's period and user. `learn` gives weights for each of several choices of rows.

        A period is measured with what the earlier ones teach. Without any, each fold of its users has the others'.
        """
        choices = [
            [period < number]
            if (period < number).any()
            else [(period == number) & (user % FOLDS != fold) for fold in range(FOLDS)]
            for number in range(periods)
        ]
        learnt = iter(learn([np.ones(len(user), bool), *chain(*choices)]))
        return cls(weights=next(learnt), cross_fitted=tuple(tuple(islice(learnt, len(each))) for each in choices))

    @property
    def rows(self) -> list[Weights]:
        return [self.weights, *chain(*self.cross_fitted)]

    def changed(self, change: Callable[[Weights], Weights]) -> Self:
        folds = tuple(tuple(map(change, period)) for period in self.cross_fitted)
        return type(self)(weights=change(self.weights), cross_fitted=folds)

    def model(self, name: str, role: Role, components: Sequence[Component]) -> TrainedModel:
        """`components` are those that the weights are for, but for the last weight, which is popularity's."""
        *weights, popularity = self.weights
        chosen = [replace(each, weight=weight) for each, weight in zip(components, weights, strict=True) if weight]
        ordered = tuple(sorted(chosen, key=lambda each: -each.weight))
        return TrainedModel(name, role, ordered, -popularity or 0.0, CrossFit(tuple(components), self.cross_fitted))
