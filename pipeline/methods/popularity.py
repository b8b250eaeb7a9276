"""The most clicked items, for everyone: the floor that any personal method should clear."""

from pipeline.methods.method import Method
from pipeline.scoring.linear import ItemScores
from pipeline.training.context import MAIN, Fit, FitContext
from pipeline.training.data import TrainingData
from pipeline.training.settings import MethodSettings


def fit(data: TrainingData, settings: MethodSettings, context: FitContext) -> Fit:
    return Fit({MAIN: ItemScores(data.popularity.float())})


METHODS = [Method("popularity", MethodSettings, fit, role="baseline", seeded=False)]
