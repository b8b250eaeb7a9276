"""The blend: a weighted sum of a few methods' standardised scores, less a popularity penalty, chosen on validation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from pipeline.dataset import held_out
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation
from pipeline.fitting.plan import BlendSettings
from pipeline.fitting.trained import Component, TrainedModel, Weights, terms_of
from pipeline.selection.guard import Guard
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
    job: Job, dataset: Dataset, label: str, settings: BlendSettings, eligible: Sequence[Evaluation]
) -> list[TrainedModel]:
    guard = Guard.among(dataset, eligible)
    components = _shortlist(dataset, eligible, guard.leader)

    def build(_: Path) -> BlendRecord:
        scorers = terms_of(dataset, components, job.device)
        objective, shortfalls = held_out.validator(dataset, job.device), guard.shortfalls(scorers, job.device)

        def measured(options: list[Weights]) -> list[_Option]:
            found = zip(options, shortfalls(options), objective.blends(scorers, options).T, strict=True)
            return [_Option(weights, max(0.0, shortfall), column) for weights, shortfall, column in found]

        return BlendRecord(weights=_search(len(components), settings.members, measured))

    unweighted = TrainedModel("", "blend", tuple(components))
    inputs = [unweighted.inputs(dataset), held_out.validator_inputs(dataset, dataset.objective), guard.inputs, settings]
    stage = job.workspace.stage(f"blend:{label}", BlendRecord, build, version=2, inputs=inputs)
    *weights, penalty = stage.record.weights
    chosen = tuple(replace(each, weight=weight) for each, weight in zip(components, weights, strict=True) if weight)
    return [TrainedModel(label, "blend", chosen, abs(penalty))]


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

    fitted = (model.components[0] for model in models)
    components = sorted(fitted, key=lambda each: each.spec.settings.popularity_penalty == 0)
    plainest = {fit_of(each): each for each in components}
    return [plainest[fit] for fit in dict.fromkeys(fit_of(model.components[0]) for model in wanted or models)]


def _search(count: int, most: int, measured: Callable[[list[Weights]], list[_Option]]) -> Weights:
    """Add one component at a time while that helps. The result must clearly beat the best component alone."""

    def with_one_more(start: Weights, weights: Sequence[float]) -> list[_Option]:
        grid = product((number for number in range(count) if not start[number]), weights, PENALTIES)
        return measured([(*start[:at], weight, *start[at + 1 : -1], -penalty) for at, weight, penalty in grid])

    singles = with_one_more((0.0,) * (count + 1), [1.0])
    best = max(singles, key=_Option.merit)
    alone = max((one for one in singles if not one.weights[-1]), key=_Option.merit)
    for _ in range(1, min(most, count)):
        larger = max(with_one_more(best.weights, WEIGHTS), key=_Option.merit)
        if larger.merit() <= best.merit():
            break
        best = larger
    return (best if best.clearly_beats(alone) else alone).weights
