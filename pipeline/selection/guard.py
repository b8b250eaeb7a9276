"""The `natural` guard. Popular items are often simply better, so `balanced` alone can over-correct."""

from collections.abc import Sequence

from data_contracts.names import Parts, Views
from pipeline.config.study import Study
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation


def guard_metric(dataset: Dataset) -> str | None:
    """The metric that is guarded, if the objective calls for the guard."""
    applies = dataset.objective.view == Views.BALANCED and Views.NATURAL in dataset.views(Parts.VALIDATION)
    return dataset.objective.metric if applies else None


def natural_floor(study: Study, dataset: Dataset, eligible: Sequence[Evaluation]) -> float:
    """The least that a champion must reach on `natural` in validation."""
    metric = guard_metric(dataset)
    return (
        study.evaluation.min_natural_share * max(each.value(Views.NATURAL, metric) for each in eligible)
        if metric
        else 0.0
    )
