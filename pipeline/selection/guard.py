"""The guard: a floor on a second view, for an objective that is blind to something that matters."""

from collections.abc import Sequence

from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation


def guarded_value(dataset: Dataset, evaluation: Evaluation) -> float:
    """A model's value on the guard's view, or 0 if there is no guard."""
    return evaluation.value(dataset.guard.on.view, dataset.guard.on.metric) if dataset.guard else 0.0


def keeps_guard(dataset: Dataset, evaluation: Evaluation, rivals: Sequence[Evaluation]) -> bool:
    share = dataset.guard.share if dataset.guard else 0.0
    return guarded_value(dataset, evaluation) >= share * max(guarded_value(dataset, each) for each in rivals)
