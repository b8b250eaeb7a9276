"""The blend: a weighted sum of a few methods' standardised scores, less a popularity penalty, chosen on validation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from data_contracts.names import Parts, Views
from pipeline.dataset import held_out, tensors
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation
from pipeline.fitting.plan import BlendSettings
from pipeline.fitting.trained import Component, TrainedModel
from pipeline.metrics.objective import Objective
from pipeline.scoring.wrappers import log_popularity
from pipeline.selection.guard import guard_metric, natural_floor
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record

SHORTLIST = 5
WEIGHTS = (0.25, 0.5, 1.0, 2.0)
PENALTIES = (0.0, 0.2, 0.4, 0.7, 1.0, 1.5)

Weights = tuple[float, ...]


class BlendRecord(Record):
    """A weight for each shortlisted component, and last the negative weight of popularity."""

    weights: Weights


def choose_blend(
    job: Job, dataset: Dataset, label: str, settings: BlendSettings, evaluations: Sequence[Evaluation]
) -> TrainedModel:
    eligible = [each for each in evaluations if each.model.eligible]
    metric = guard_metric(dataset)
    floor = natural_floor(job.study, dataset, eligible)
    leader = max(eligible, key=lambda each: each.value(Views.NATURAL, metric)) if metric else None
    components = _shortlist(dataset, eligible, leader)

    def build(_: Path) -> BlendRecord:
        device = job.device
        scorers = [
            *(component.scorer(0, device) for component in components),
            log_popularity(tensors.click_counts(dataset, device)[1]),
        ]
        seen, objective = tensors.seen_items(dataset, device), held_out.validator(dataset, device)
        guard = held_out.validator(dataset, device, Objective(Views.NATURAL, metric)) if metric else None
        # A validator may see a sample of the users, so the floor is restated on that sample.
        sample_floor = (
            job.study.evaluation.min_natural_share * guard(leader.model.scorer(dataset, device))
            if guard and leader
            else 0
        )

        def merits(options: list[Weights]) -> list[tuple[float, float]]:
            naturals = guard.blends(scorers, seen, options) if guard else [0.0] * len(options)
            values = objective.blends(scorers, seen, options)
            return [(min(0.0, natural - sample_floor), value) for natural, value in zip(naturals, values, strict=True)]

        return BlendRecord(weights=_search(len(components), settings.members, merits))

    inputs = [
        [TrainedModel("", "blend", tuple(components)).inputs(dataset), leader and leader.model.inputs(dataset)],
        [held_out.view_inputs(dataset, Parts.VALIDATION), str(dataset.objective), floor, settings],
    ]
    *weights, penalty = job.workspace.stage(
        f"blend:{label}", BlendRecord, build, version=1, inputs=inputs
    ).record.weights
    chosen = tuple(
        replace(component, weight=weight) for component, weight in zip(components, weights, strict=True) if weight
    )
    return TrainedModel(label, "blend", chosen, abs(penalty))


def _shortlist(dataset: Dataset, eligible: Sequence[Evaluation], natural_leader: Evaluation | None) -> list[Component]:
    """The best on the objective, and under the guard also the best on `natural`, which helps a blend to pass it."""
    ordered = sorted(eligible, key=lambda each: -each.objective(dataset))[:SHORTLIST]
    if natural_leader:
        ordered.append(natural_leader)

    # A component brings its fit without its own penalty, so it goes by the name of a model that has none.
    def fit_of(component: Component) -> tuple[str, str]:
        return component.fits[0].digest(), component.variant

    components = [each.model.components[0] for each in eligible]
    plainest = {
        fit_of(each): each for each in sorted(components, key=lambda each: each.spec.settings.popularity_penalty == 0)
    }
    return [plainest[fit] for fit in dict.fromkeys(fit_of(each.model.components[0]) for each in ordered)]


def _search(count: int, most: int, merits: Callable[[list[Weights]], list[tuple[float, float]]]) -> Weights:
    """Add one component at a time while that helps. A merit is the shortfall under the guard, then the objective."""
    best: Weights = (0.0,) * (count + 1)
    best_merit = (-float("inf"), 0.0)
    for size in range(min(most, count)):
        options = [
            (*best[:place], weight, *best[place + 1 : -1], -penalty)
            for place in range(count)
            if not best[place]
            for weight in (WEIGHTS if size else (1.0,))
            for penalty in PENALTIES
        ]
        merit, option = max(zip(merits(options), options, strict=True), key=lambda pair: pair[0])
        if merit <= best_merit:
            break
        best, best_merit = option, merit
    return best
