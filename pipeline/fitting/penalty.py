"""Choosing how far to push popular items down."""

from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.criterion import combined, criterion_of
from pipeline.fitting.spec import MethodSpec
from pipeline.metrics.validator import means
from pipeline.scoring.rules.blend import log_popularity
from pipeline.scoring.scorer import Scorer

PENALTIES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0)


def best_penalty(dataset: Dataset, scorer: Scorer, spec: MethodSpec, device: str) -> tuple[float, float]:
    """The penalty that the settings give or validation prefers, and the method's criterion under it."""
    settings = spec.settings
    options = PENALTIES if settings.popularity_penalty == "auto" else (settings.popularity_penalty,)
    components = [scorer, log_popularity(tensors.click_counts(dataset, device)[1])]
    weights = [(1.0, -penalty) for penalty in options]
    validators = criterion_of(dataset, spec).validators(dataset, device)
    values = list(map(combined, zip(*(means(each.blends(components, weights)) for each in validators), strict=True)))
    return options[values.index(max(values))], max(values)
