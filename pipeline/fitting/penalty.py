"""Choosing how far to push popular items down."""

from pipeline.dataset import held_out, tensors
from pipeline.dataset.assembly import Dataset
from pipeline.scoring.scorer import Scorer
from pipeline.scoring.wrappers import log_popularity
from pipeline.training.settings import MethodSettings

PENALTIES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0)


def best_penalty(dataset: Dataset, scorer: Scorer, settings: MethodSettings, device: str) -> tuple[float, float]:
    """The penalty that the settings give or validation prefers, and the objective under it."""
    options = PENALTIES if settings.popularity_penalty == "auto" else (settings.popularity_penalty,)
    components = [scorer, log_popularity(tensors.click_counts(dataset, device)[1])]
    validator = held_out.validator(dataset, device)
    values = validator.blends(components, tensors.seen_items(dataset, device), [(1.0, -penalty) for penalty in options])
    return options[values.index(max(values))], max(values)
