"""The blend: a weighted sum of a few methods' standardised scores and of popularity, chosen on validation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_contracts import Parts, Views
from pipeline.dataset import held_out
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation
from pipeline.evaluation.untrained import POPULARITY
from pipeline.fitting.plan import BlendSettings
from pipeline.fitting.trained import Component, CrossFit, TrainedModel, Weights, terms_of
from pipeline.selection.cross_fitting import LearntWeights, Rows
from pipeline.selection.guard import Guard
from pipeline.storage.job import Job

SHORTLIST = 5
WEIGHTS = (0.25, 0.5, 1.0, 2.0)
# Popularity's weights. It has a positive one only where it would have made the shortlist.
PENALTIES, BONUSES = (-0.2, -0.4, -0.7, -1.0, -1.5), (0.25, 0.5, 1.0)
# In standard errors. The best of a hundred options nearly always leads by a little, through luck alone.
CLEAR_GAIN = 2.0


class _Option(NamedTuple):
    """Weights, how far they fall short of the guard, and the objective of each validation user under them."""

    weights: Weights
    shortfall: float
    per_user: NDArray[np.float64]

    def on(self, rows: Rows) -> "_Option":
        return self._replace(per_user=self.per_user[rows & ~np.isnan(self.per_user)])

    def merit(self) -> tuple[float, float]:
        return -self.shortfall, float(self.per_user.sum())

    def clearly_beats(self, other: "_Option") -> bool:
        if self.shortfall != other.shortfall:
            return self.shortfall < other.shortfall
        gain = self.per_user - other.per_user
        return len(gain) > 1 and bool(gain.mean() > CLEAR_GAIN * gain.std(ddof=1) / len(gain) ** 0.5)


def choose_blend(
    job: Job, dataset: Dataset, label: str, settings: BlendSettings, eligible: Sequence[Evaluation]
) -> list[TrainedModel]:
    """It draws on the best on the objective, and on the best on a guard's view, which helps a blend to pass that."""
    dataset = dataset.for_fitting
    guard = Guard.among(dataset, eligible)
    best = sorted(eligible, key=lambda each: -each.objective(dataset))[:SHORTLIST]
    shortlist = [each.model for each in (*best, guard.leader) if each]
    components = combinable([each.model for each in eligible], shortlist)
    has_bonus = any(model.name == POPULARITY for model in shortlist)
    return [
        search_weights(job, label, components, settings.members, guard, bonus=has_bonus).model(
            label, "blend", components
        )
    ]


def cross_fit_of(
    job: Job, dataset: Dataset, label: str, components: Sequence[Component], rivals: Sequence[Evaluation]
) -> CrossFit:
    """For the champion's blend. Its own weights have seen many of today's validation rows, and would flatter it."""
    plain = tuple(replace(each, weight=1.0) for each in components)
    return CrossFit(
        plain, search_weights(job, label, plain, len(plain), Guard.among(dataset, rivals), bonus=True).cross_fitted
    )


def combinable(models: Sequence[TrainedModel], wanted: Sequence[TrainedModel] = ()) -> list[Component]:
    """The fit of each `wanted` model, or of every model, once. Popularity is left out, since it is always a term.

    A component brings its fit without its own penalty, so it goes by the name of a model that has none.
    """

    def fit_of(component: Component) -> tuple[str, str]:
        return component.fits[0].digest(), component.variant

    fitted = [model.components[0] for model in models]
    fitted.sort(key=lambda each: each.spec.settings.popularity_penalty == 0)
    plainest = {fit_of(each): each for each in fitted}
    found = [plainest[fit] for fit in dict.fromkeys(fit_of(model.components[0]) for model in wanted or models)]
    return [each for each in found if each.name != POPULARITY] or found


def search_weights(
    job: Job,
    label: str,
    components: Sequence[Component],
    most: int,
    guard: Guard,
    *,
    bonus: bool = False,
    around_trees: bool = False,
) -> LearntWeights:
    """With a `bonus`, popularity may have a positive weight.

    `around_trees`, the first component always stays, and clicks are corrected for position as they were for it.
    """
    dataset = guard.dataset
    # `post_click` has no evidence on the items that nobody clicks, which are those that a penalty lifts.
    of_popularity = (*PENALTIES * (dataset.objective.view != Views.POST_CLICK), *BONUSES * bonus)
    of_popularity = (0.0, *of_popularity * all(each.name != POPULARITY for each in components))

    def build(_: Path) -> LearntWeights:
        scorers = terms_of(dataset, components, job.device)
        objective = held_out.validator(dataset, job.device, corrected=around_trees)
        shortfalls = guard.shortfalls(scorers, job.device)

        def measured(options: list[Weights]) -> dict[Weights, _Option]:
            found = zip(options, shortfalls(options), objective.blends(scorers, options).T.cpu().numpy(), strict=True)
            return {weights: _Option(weights, max(0.0, shortfall), column) for weights, shortfall, column in found}

        period, user = (each.cpu().numpy() for each in objective.rows)
        search = partial(
            _search, len(components), 1 if around_trees else len(components), most, of_popularity, measured
        )
        return LearntWeights.of(period, user, len(dataset.split.periods[Parts.VALIDATION]), search)

    unweighted = TrainedModel("", "blend", tuple(components)).inputs(dataset)
    inputs = [unweighted, held_out.validator_inputs(dataset, dataset.objective), guard.inputs, most, of_popularity]
    inputs.append(around_trees)
    return job.workspace.stage(f"blend:{label}", LearntWeights, build, version=3, inputs=inputs).record


def _search(
    count: int,
    starts: int,
    most: int,
    of_popularity: Sequence[float],
    measured: Callable[[list[Weights]], dict[Weights, _Option]],
    subsets: list[Rows],
) -> list[Weights]:
    """For each subset of the users, add one component at a time, beginning with one of the first `starts`.

    All subsets go in step, and share what is measured.
    """

    def with_one_more(start: Weights) -> list[Weights]:
        free, weights = (
            ([at for at in range(count) if not start[at]], WEIGHTS) if any(start) else (range(starts), [1.0])
        )
        grid = product(free, weights, of_popularity)
        return [(*start[:at], weight, *start[at + 1 : -1], popularity) for at, weight, popularity in grid]

    ways: list[list[_Option]] = [[] for _ in subsets]
    for _ in range(min(most, count)):
        steps = [with_one_more(way[-1].weights if way else (0.0,) * (count + 1)) for way in ways]
        found = measured(list(dict.fromkeys(weights for step in steps for weights in step)))
        for way, step, rows in zip(ways, steps, subsets, strict=True):
            options = [found[weights].on(rows) for weights in step]
            if not way:
                way.append(max((each for each in options if not each.weights[-1]), key=_Option.merit))
            way.append(max(options, key=_Option.merit))
    return [_simplest_of_the_best(way).weights for way in ways]


def _simplest_of_the_best(way: list[_Option]) -> _Option:
    best = max(way, key=_Option.merit)
    return next(each for each in way if not best.clearly_beats(each))
