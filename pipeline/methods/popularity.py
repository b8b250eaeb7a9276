"""The most clicked items, for everyone: the floor that any personal method should clear."""

from pipeline.scoring.rules.counts import Popularity
from pipeline.training import MAIN, Fit, FitContext, MethodSettings, TrainingData


def fit(data: TrainingData, settings: MethodSettings, context: FitContext) -> Fit:
    return Fit({MAIN: Popularity.of(data.popularity)})
