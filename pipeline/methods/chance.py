"""Items in random order: the chance level of every view."""

import torch

from pipeline.scoring.rules.linear import ItemScores
from pipeline.training import MAIN, Fit, FitContext, MethodSettings, TrainingData


def chance_scorer(items: int, device: torch.device | str) -> ItemScores:
    """Equal scores. The ranker orders ties by a hash of user and item, and AUC counts a tie as half."""
    return ItemScores(torch.zeros(items, device=device))


def fit(data: TrainingData, settings: MethodSettings, context: FitContext) -> Fit:
    return Fit({MAIN: chance_scorer(data.items, data.device)})
