"""The blend: a weighted sum of a few methods' standardised scores, less a popularity penalty, chosen on validation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from pipeline.config.errors import FitError
from pipeline.dataset import held_out, tensors
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation
from pipeline.fitting.plan import BlendSettings
from pipeline.fitting.trained import Component, TrainedModel, Weights
from pipeline.metrics.validator import means
from pipeline.scoring.wrappers import log_popularity
from pipeline.selection.guard import guarded_value
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record

SHORTLIST = 5
WEIGHTS = (0.25, 0.5, 1.0, 2.0)
PENALTIES = (0.0, 0.2, 0.4, 0.7, 1.0, 1.5)
# In standard errors. The best of a hundred options nearly always leads by a little, through luck alone.
CLEAR_GAIN = 2.0


class BlendRecord(Record):
    """A weight for each shortlisted component, and last the negative weight of popularity."""

    weights: Weights


class _Option(NamedTuple):
    """Weights, how far they fall short of the guard, and each validation user's objective under them."""

    weights: Weights
    shortfall: float
    per_user: Tensor

    def merit(self) -> tuple[float, float]:
        return -self.shortfall, float(self.per_user.mean())

    def clearly_beats(self, other: "_Option") -> bool:
        if self.shortfall != other.shortfall:
            return self.shortfall < other.shortfall
        gain = self.per_user - other.per_user
        return len(gain) > 1 and bool(gain.mean() > CLEAR_GAIN * gain.std() / len(gain) ** 0.5)


def choose_blend(
    job: Job, dataset: Dataset, label: str, settings: BlendSettings, evaluations: Sequence[Evaluation]
) -> TrainedModel:
    eligible = [each for each in evaluations if each.model.eligible]
    if not eligible:
        raise FitError("there is no method to blend")
    guard, leader = dataset.guard, max(eligible, key=lambda each: guarded_value(dataset, each))
    components = _shortlist(dataset, eligible, leader if guard else None)

    def build(_: Path) -> BlendRecord:
        device = job.device
        scorers = [
            *(component.scorer(0, device) for component in components),
            log_popularity(tensors.click_counts(dataset, device)[1]),
        ]
        seen, objective = tensors.seen_items(dataset, device), held_out.validator(dataset, device)
        second = held_out.validator(dataset, device, guard.on) if guard else None
        # A validator may see a sample of the users, so the floor is worked out on that sample.
        floor = guard.share * second(leader.model.scorer(dataset, device)) if guard and second else 0.0

        def measured(options: list[Weights]) -> list[_Option]:
            kept = means(second.blends(scorers, seen, options)) if second else [0.0] * len(options)
            columns = objective.blends(scorers, seen, options).T
            return [
                _Option(weights, max(0.0, floor - each), column)
                for weights, each, column in zip(options, kept, columns, strict=True)
            ]

        return BlendRecord(weights=_search(len(components), settings.members, measured))

    inputs = [
        [TrainedModel("", "blend", tuple(components)).inputs(dataset), leader.model.inputs(dataset)],
        [held_out.validator_inputs(dataset, dataset.objective), guard and [str(guard.on), guard.share], settings],
    ]
    *weights, penalty = job.workspace.stage(
        f"blend:{label}", BlendRecord, build, version=2, inputs=inputs
    ).record.weights
    chosen = tuple(
        replace(component, weight=weight) for component, weight in zip(components, weights, strict=True) if weight
    )
    return TrainedModel(label, "blend", chosen, abs(penalty))


def _shortlist(dataset: Dataset, eligible: Sequence[Evaluation], guard_leader: Evaluation | None) -> list[Component]:
    """The best on the objective, and under a guard also the best on its view, which helps a blend to pass it."""
    ordered = sorted(eligible, key=lambda each: -each.objective(dataset))[:SHORTLIST]
    if guard_leader:
        ordered.append(guard_leader)
    return distinct_components([each.model for each in eligible], [each.model for each in ordered])


def distinct_components(models: Sequence[TrainedModel], wanted: Sequence[TrainedModel] = ()) -> list[Component]:
    """The fit of each `wanted` model, or of every model, once.

    A component brings its fit without its own penalty, so it goes by the name of a model that has none.
    """

    def fit_of(component: Component) -> tuple[str, str]:
        return component.fits[0].digest(), component.variant

    components = sorted(
        (model.components[0] for model in models), key=lambda each: each.spec.settings.popularity_penalty == 0
    )
    plainest = {fit_of(each): each for each in components}
    return [plainest[fit] for fit in dict.fromkeys(fit_of(model.components[0]) for model in wanted or models)]


def _search(count: int, most: int, measured: Callable[[list[Weights]], list[_Option]]) -> Weights:
    """Add one component at a time while that helps. The result must clearly beat the best component alone."""

    def with_one_more(start: Weights, weights: Sequence[float]) -> list[_Option]:
        return measured(
            [
                (*start[:place], weight, *start[place + 1 : -1], -penalty)
                for place in range(count)
                if not start[place]
                for weight in weights
                for penalty in PENALTIES
            ]
        )

    singles = with_one_more((0.0,) * (count + 1), [1.0])
    best, alone = (
        max(singles, key=_Option.merit),
        max((one for one in singles if not one.weights[-1]), key=_Option.merit),
    )
    for _ in range(1, min(most, count)):
        larger = max(with_one_more(best.weights, WEIGHTS), key=_Option.merit)
        if larger.merit() <= best.merit():
            break
        best = larger
    return (best if best.clearly_beats(alone) else alone).weights
